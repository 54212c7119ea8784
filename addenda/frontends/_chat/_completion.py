"""Completing commands, the model's variables after /py, and the workspace's paths."""

import inspect
import re
from collections.abc import Iterator

from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document

from addenda.frontends._chat._conversation import Conversation
from addenda.frontends._terminal.output import inert


class ChatCompleter(Completer):
    """Offers completions for what is being typed in the chat."""

    def __init__(self, conversation: Conversation) -> None:
        self._conversation = conversation
        self._paths = PathCompleter(get_paths=lambda: [str(conversation.agent.workspace)])

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterator[Completion]:
        agent, typed = self._conversation.agent, document.text_before_cursor
        if re.fullmatch(r"/[\w-]*", typed):
            commands = {f"/{name}": inspect.getdoc(f) or "" for name, f in agent.commands.items()}
            yield from _starting_with(typed, commands)
        elif event.completion_requested and typed.startswith("/py "):
            tools = {op.python_name: op.summary for op in agent.tools}
            names = {"session": "", **tools, **agent.session.get("symbols", {})}
            yield from _starting_with(re.split(r"\W", typed)[-1], names)
        elif event.completion_requested:
            word = Document(document.get_word_before_cursor(WORD=True))
            yield from self._paths.get_completions(word, event)


def _starting_with(start: str, described: dict[str, str]) -> Iterator[Completion]:
    for name, about in described.items():
        if name.startswith(start):
            yield Completion(name, -len(start), display_meta=inert(about.partition("\n")[0]))
