"""The chat's terminal: printed lines scroll away above a redrawn part that ends in the input.

The input completes commands, the model's variables after `/py`, and the workspace's paths.
"""

import inspect
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator

from prompt_toolkit import ANSI, PromptSession
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.patch_stdout import patch_stdout
from rich.console import Console, RenderableType
from rich.segment import Segment
from rich.text import Text

from addenda._util.log import ignoring
from addenda.frontends._chat._conversation import Conversation
from addenda.frontends._terminal.keyboard import terminal_output, typed_history
from addenda.frontends._terminal.output import inert

Parts = Iterable[tuple[str, RenderableType]]


class Screen:
    """Draws the chat on a terminal, and reads the keys."""

    def __init__(
        self,
        *,
        live: Callable[[int], tuple[Parts, Text]],
        completer: Completer,
        on_line: Callable[[str], bool],
        on_interrupt: Callable[[], bool],
    ) -> None:
        """Set up the input and its keys.

        `live(width)` gives the unfinished parts and the status line. `on_line` returns whether to
        keep the line in the history, and `on_interrupt` whether it had anything to stop.
        """
        self._live = live
        self._on_line = on_line
        self._on_interrupt = on_interrupt
        self._output = terminal_output()
        self._session: PromptSession[str] = PromptSession(
            self._message,
            multiline=True,
            prompt_continuation="  ",
            history=typed_history("chat"),
            completer=completer,
            complete_while_typing=Condition(self._naming_a_command),
            reserve_space_for_menu=min(self._output.get_size().rows // 3, 8),
            key_bindings=self._keys(),
            refresh_interval=0.2,
            erase_when_done=True,
            enable_suspend=True,
            enable_open_in_editor=True,
            output=self._output,
        )
        self._session.default_buffer.accept_handler = self._accept  # the default ends the prompt
        self._session.app.min_redraw_interval = 0.03

    async def run(self, started: Callable[[], None]) -> None:
        """Read the keys and redraw, until Ctrl-D is pressed or `leave` is called."""
        with ignoring(EOFError), patch_stdout():  # for what an extension prints
            await self._session.prompt_async(pre_run=started, set_exception_handler=False)

    def leave(self) -> None:
        if self._session.app.is_running and not self._session.app.is_done:
            self._session.app.exit(result="")

    def offer(self, text: str) -> None:
        """Put `text` on the line to be edited, unless something has been typed there."""
        if not self._session.default_buffer.text:
            self._session.default_buffer.insert_text(text)

    def redraw(self) -> None:
        self._session.app.invalidate()

    def show(self, gutter: str, what: RenderableType) -> None:
        if self._session.app.is_running:
            self._session.app.renderer.erase()
        self._output.write_raw("\n".join(self._drawn([(gutter, what)])) + "\n")
        self._output.flush()
        self.redraw()

    def _accept(self, buffer: Buffer) -> bool:
        if not (line := buffer.text.strip()) or not self._on_line(line):
            buffer.reset()  # so that it stays out of the history
        return False

    def _naming_a_command(self) -> bool:
        """Whether a command's name is being typed. Only then is there a menu to keep room for."""
        return bool(re.fullmatch(r"/[\w-]*", self._session.default_buffer.text))

    def _message(self) -> ANSI:
        size = self._output.get_size()
        parts, status = self._live(size.columns)
        status.truncate(size.columns - 1, overflow="ellipsis")
        recent = self._drawn(parts)[-max(min(size.rows // 2, size.rows - 4), 1) :]
        return ANSI("\n".join([*recent, "", *self._drawn([("", status)]), "> "]))

    def _drawn(self, parts: Parts) -> list[str]:
        width, file = self._output.get_size().columns, io.StringIO()
        console = Console(file=file, width=width, force_terminal=True, color_system="standard")
        for gutter, what in parts:
            options = console.options.update(width=max(width - len(gutter) - 1, 4), overflow="fold")
            lines = Text("\n").join(map(_as_text, console.render_lines(what, options, pad=False)))
            # Markdown pads lists, tables and code with empty lines; the view does the spacing.
            drawn = list(itertools.dropwhile(lambda line: not line.plain, lines.split()))
            while drawn and not drawn[-1].plain:
                drawn.pop()
            for number, line in enumerate(drawn):
                margin = gutter if number == 0 or "│" in gutter else " " * len(gutter)
                console.print(Text.assemble((margin, "dim"), line), soft_wrap=True)
        return file.getvalue().split("\n")[:-1]

    def _keys(self) -> KeyBindings:
        keys = KeyBindings()
        typing = Condition(lambda: self._session.app.current_buffer is self._session.default_buffer)

        @keys.add("enter", filter=typing)
        def send(event: KeyPressEvent) -> None:
            buffer = event.current_buffer
            if buffer.document.text_before_cursor.endswith("\\"):
                buffer.delete_before_cursor()
                buffer.insert_text("\n")
            else:
                buffer.validate_and_handle()

        @keys.add("escape", "enter")
        def new_line(event: KeyPressEvent) -> None:
            event.current_buffer.insert_text("\n")

        @keys.add("c-c", filter=typing)
        @keys.add("<sigint>")
        def interrupt(event: KeyPressEvent) -> None:
            if not self._on_interrupt():
                if not event.current_buffer.text:
                    self.show("", Text("Ctrl-D or /quit leaves.", "dim"))
                event.current_buffer.reset()

        return keys


def _as_text(segments: list[Segment]) -> Text:
    line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
    line.rstrip()
    return line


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
