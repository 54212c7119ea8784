"""The chat's terminal: printed lines scroll away above a redrawn part that ends in the input."""

import io
import itertools
import re
from collections.abc import Callable, Iterable

from prompt_toolkit import ANSI, PromptSession
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.completion import Completer
from prompt_toolkit.filters import Condition, has_completions
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.patch_stdout import patch_stdout
from rich.console import Console, RenderableType
from rich.segment import Segment
from rich.text import Text

from addenda._util.log import ignoring
from addenda.context._data._images import Image
from addenda.errors import JournalError
from addenda.frontends._chat._markdown import Unwrapped
from addenda.frontends._terminal.keyboard import terminal_output, typed_history
from addenda.frontends._terminal.results import escape_for, saved_as_file

Parts = Iterable[tuple[str, RenderableType]]


class Screen:
    """Draws the chat on a terminal, and reads the keys."""

    def __init__(
        self,
        *,
        live: Callable[[int], tuple[Parts, Text]],
        completer: Completer,
        on_line: Callable[[str], bool],
        on_paste: Callable[[str], str],
        on_interrupt: Callable[[], bool],
        is_busy: Callable[[], bool],
    ) -> None:
        """Set up the input and its keys.

        `live(width)` gives the unfinished parts and the status line. `on_line` returns whether to
        keep the line in the history, and `on_interrupt` whether it had anything to stop. `on_paste`
        returns the text to insert.
        """
        self._live = live
        self._on_line = on_line
        self._on_paste = on_paste
        self._on_interrupt, self._is_busy = on_interrupt, is_busy
        self._output = terminal_output()
        self._session: PromptSession[str] = PromptSession(
            self._message,
            multiline=True,
            prompt_continuation="  ",
            history=typed_history("chat"),
            completer=completer,
            complete_while_typing=Condition(self._has_a_menu),
            complete_in_thread=True,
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
        self._session.app.ttimeoutlen = 0.1  # after which an Esc is no start of another key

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

    def choose(self, start: str) -> None:
        """Put `start` on the line, and open the menu of what may follow it."""
        self._session.default_buffer.insert_text(start, fire_event=False)
        self._session.default_buffer.start_completion(select_first=True)

    def redraw(self) -> None:
        self._session.app.invalidate()

    def show(self, gutter: str, what: RenderableType) -> None:
        self._print("\n".join(self._drawn([(gutter, what)])))

    def show_picture(self, image: Image) -> None:
        with ignoring(JournalError):
            if escape := escape_for(image, self._output.get_size().columns):
                return self._print(escape)
        return self.show("  ", Unwrapped(saved_as_file(image)))

    def _print(self, text: str) -> None:
        if self._session.app.is_running:
            self._session.app.renderer.erase()
        self._output.write_raw(f"{text}\n")
        self._output.flush()
        self.redraw()

    def _accept(self, buffer: Buffer) -> bool:
        if not (line := buffer.text.strip()) or not self._on_line(line):
            buffer.reset()  # so that it stays out of the history
        return False

    def _has_a_menu(self) -> bool:
        """Whether a command, a session or a mention is being typed. Only those have a menu."""
        typed = self._session.default_buffer.document.text_before_cursor
        return bool(re.fullmatch(r"/[\w-]*|/resume .*|(?s:.*\s)?@\S*", typed))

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
            room = max(width - len(gutter) - 1, 4)
            if isinstance(what, Unwrapped) and what.widest > room:
                room = what.length
            options = console.options.update(width=room, overflow="fold")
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
            elif (menu := buffer.complete_state) and not buffer.text.startswith("/"):
                chosen = menu.current_completion or menu.completions[0]
                is_typed_out = menu.original_document.text_before_cursor.endswith(
                    chosen.text.strip()
                )
                buffer.validate_and_handle() if is_typed_out else buffer.apply_completion(chosen)
            else:
                buffer.validate_and_handle()

        @keys.add("escape", "enter")
        def new_line(event: KeyPressEvent) -> None:
            event.current_buffer.insert_text("\n")

        # A key with Alt comes as an Esc too, but with the rest of it right behind.
        is_alone = Condition(lambda: not self._session.app.key_processor.input_queue)

        @keys.add(
            "escape", filter=is_alone & (has_completions | Condition(self._is_busy)), eager=True
        )
        def escape(event: KeyPressEvent) -> None:
            if event.current_buffer.complete_state:
                event.current_buffer.cancel_completion()
                if event.current_buffer.text == "/resume ":
                    event.current_buffer.reset()
            else:
                self._on_interrupt()

        @keys.add(Keys.BracketedPaste, filter=typing)
        def paste(event: KeyPressEvent) -> None:
            text, buffer = re.sub("\r\n?", "\n", event.data), event.current_buffer
            buffer.insert_text(text if buffer.text.startswith(("/", "!")) else self._on_paste(text))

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
