"""What the chat's input completes: commands, sessions, the model's variables, and files."""

import heapq
import inspect
import itertools
import os
import re
import time
from collections.abc import Iterator, Mapping

from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document

from addenda.frontends._chat._conversation import Conversation, about
from addenda.frontends._chat._mentions import mention_of
from addenda.frontends._terminal.output import inert
from addenda.workspace._scanning import Privacy

_MOST_FILES, _MOST_OFFERED = 50_000, 50
_FRESH_SECONDS = 5


class ChatCompleter(Completer):
    """Offers completions for what is being typed in the chat."""

    def __init__(self, conversation: Conversation) -> None:
        self._conversation = conversation
        self._paths = PathCompleter(
            get_paths=lambda: [str(conversation.agent.workspace)], expanduser=True
        )
        self._listed: tuple[float, list[str]] = -_FRESH_SECONDS, []

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterator[Completion]:
        agent, typed = self._conversation.agent, document.text_before_cursor
        word = document.get_word_before_cursor(WORD=True)
        if re.fullmatch(r"/[\w-]*", typed):
            commands = {f"/{name}": inspect.getdoc(f) or "" for name, f in agent.commands.items()}
            yield from _starting_with(typed, commands)
        elif typed.startswith("/resume "):
            wanted = typed.removeprefix("/resume ")
            for session in self._conversation.earlier_sessions():
                if wanted.lower() in f"{session.id} {session.first_prompt}".lower():
                    yield Completion(session.id, -len(wanted), display_meta=inert(about(session)))
        elif event.completion_requested and typed.startswith("/py "):
            tools = {op.python_name: op.summary for op in agent.tools}
            names = {"session": "", **tools, **agent.session.get("symbols", {})}
            yield from _starting_with(re.split(r"\W", typed)[-1], names)
        elif word.startswith("@") and not word.startswith(("@/", "@~", "@../")):
            for path in _best_matches(word[1:], self._files()):
                yield Completion(f"{mention_of(path)} ", -len(word), display=inert(path))
        elif event.completion_requested:
            yield from self._paths.get_completions(Document(word.lstrip("@!")), event)

    def _files(self) -> list[str]:
        if time.monotonic() > self._listed[0] + _FRESH_SECONDS:
            files = _unignored(str(self._conversation.agent.workspace))
            found = list(itertools.islice(files, _MOST_FILES))
            self._listed = time.monotonic(), found
        return self._listed[1]


def _unignored(root: str) -> Iterator[str]:
    """The files and folders that git would not ignore, without those that hold secrets."""
    privacy = Privacy(root, {})
    for parent, folders, files in os.walk(root):
        prefix = f"{os.path.relpath(parent, root)}/".removeprefix("./")
        folders[:] = [name for name in folders if not privacy.why(prefix + name, is_folder=True)]
        yield from (f"{prefix}{name}/" for name in folders)
        yield from (prefix + n for n in files if not privacy.why(prefix + n, is_folder=False))


def _best_matches(typed: str, paths: list[str]) -> list[str]:
    """The paths that have the typed letters in order, first those with them in the name."""
    wanted = typed.lower()
    in_order = re.compile("".join(f"[^{re.escape(c)}]*+{re.escape(c)}" for c in wanted))

    def rank(path: str) -> tuple[bool, bool, bool, int]:
        whole, name = path.lower(), os.path.basename(path.rstrip("/")).lower()
        return not name.startswith(wanted), wanted not in name, wanted not in whole, len(path)

    return heapq.nsmallest(_MOST_OFFERED, (p for p in paths if in_order.match(p.lower())), key=rank)


def _starting_with(start: str, described: Mapping[str, str]) -> Iterator[Completion]:
    for name, text in described.items():
        if name.startswith(start):
            yield Completion(name, -len(start), display_meta=inert(text.partition("\n")[0]))
