"""A person in the model's seat, who is shown just what a model would be sent."""

import asyncio
import codeop
import contextlib
import json
import re
import warnings
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.lexers import PygmentsLexer
from pygments.lexers.python import PythonLexer

from addenda._util.log import ignoring
from addenda.context._messages import TOOL_NAME, Call, Prompt, Reply, Route
from addenda.errors import AddendaError
from addenda.frontends._terminal.keyboard import terminal_output, typed_history
from addenda.frontends._terminal.output import has_screen, tell_user, write_out
from addenda.frontends._terminal.piped import input_lines
from addenda.lab._replay import staged
from addenda.lab._sessions import History
from addenda.loop import Agent
from addenda.loop._recipes.commands import is_command
from addenda.renderers._dialects._statements import fenced
from addenda.renderers._for_people import render_message, render_prompt

_SAY = re.compile(r"/say\s+")
_HELP = "Type Python. In a real session, /say TEXT answers in prose. Ctrl-D or /quit leaves."


class Keyboard:
    """Reads whole cells, typed or piped. A block ends with a blank line, as in Python's REPL."""

    def __init__(self) -> None:
        self._lines = input_lines()
        self._session: PromptSession[str] | None = None
        if has_screen():
            keys = KeyBindings()
            keys.add("enter")(_send_if_finished)
            keys.add("escape", "enter")(lambda event: event.current_buffer.newline())
            self._session = PromptSession(
                multiline=True,
                prompt_continuation="... ",
                lexer=PygmentsLexer(PythonLexer),
                history=typed_history("repl"),
                key_bindings=keys,
                output=terminal_output(),
            )

    def read(self, label: str = ">>> ") -> str:
        """Read the next entry that is not blank. Raises EOFError at the end, or on `/quit`."""
        while True:
            try:
                text = (
                    self._session.prompt(label, in_thread=True) if self._session else self._piped()
                )
            except KeyboardInterrupt:
                if not self._session:
                    raise
            else:
                if text.strip() == "/quit":
                    raise EOFError
                if text.strip() == "/help":
                    tell_user(_HELP)
                elif text.strip():
                    return text.strip("\n")

    def _piped(self) -> str:
        lines = []
        for line in self._lines:
            lines.append(line)
            if not _unfinished("\n".join(lines)):
                break
        if not lines:
            raise EOFError
        return "\n".join(lines)


def _send_if_finished(event: KeyPressEvent) -> None:
    buffer = event.current_buffer
    if _unfinished(buffer.text):
        buffer.newline()
        buffer.insert_text("    " if buffer.text.rstrip().endswith(":") else "")
    else:
        buffer.validate_and_handle()


def _unfinished(code: str) -> bool:
    last = code.rpartition("\n")[2]
    try:
        with warnings.catch_warnings(action="ignore"):
            incomplete = codeop.compile_command(code, symbol="exec") is None
    except (SyntaxError, ValueError, OverflowError, RecursionError, MemoryError):
        return False  # the sandbox will say what is wrong
    return incomplete or (bool(last.strip()) and last[0].isspace())


class Person:
    """A model whose replies are typed: a cell, or prose after `/say`."""

    def __init__(self, keyboard: Keyboard) -> None:
        self._keyboard = keyboard
        self._seen: Prompt | None = None

    async def describe(self) -> Route:
        return Route("script", "person")

    async def stream(self, prompt: Prompt) -> AsyncIterator[Reply]:
        if self._seen and prompt.extends(self._seen):
            for message in prompt.messages[len(self._seen.messages) :]:
                if message.role != "assistant":
                    write_out(render_message(message))
        else:
            write_out(render_prompt(prompt))
        try:
            typed = self._keyboard.read(">>> " if prompt.system.block else "answer> ")
        except EOFError:
            raise asyncio.CancelledError from None  # so the journal says it was cancelled
        self._seen = prompt if prompt.system.block else self._seen
        if _SAY.match(typed) or not prompt.system.block:  # or it is a question from ask()
            yield Reply(_SAY.sub("", typed, count=1))
        elif prompt.system.actions == "fenced":
            yield Reply(fenced(typed))
        else:
            call = Call(f"call_{len(prompt.messages)}", TOOL_NAME, json.dumps({"code": typed}))
            yield Reply(calls=(call,))


def play_for_real(
    open_agent: Callable[[Person], Agent], task: str, goal: str | None, check: str | None
) -> None:
    """Let a person play the model in a stored session, whose cells change the real workspace."""
    keyboard = Keyboard()
    with open_agent(Person(keyboard)) as agent:
        if goal is not None:
            agent.set_goal(goal, check=check)
        tell_user(f"Session {agent.session_id}. {_HELP}")
        with ignoring(EOFError, asyncio.CancelledError):
            while True:
                with _ctrl_c_stops_the_cell():
                    if error := agent.run(task).error:
                        tell_user(error)
                task = _next_message(keyboard, agent)


def _next_message(keyboard: Keyboard, agent: Agent) -> str:
    """Read the user's next message. Commands before it, such as /undo, run as in the chat."""
    while True:
        line = keyboard.read("user> ")
        if not is_command(line, agent.commands):
            return line
        try:
            tell_user(agent.command(line) or "")
        except AddendaError as error:
            tell_user(str(error))


def play_at(history: History, step: str, workspace: Path | None) -> None:
    """Let a person try cells at a step of a stored session, in a scratch folder.

    Nothing is stored, and the session's own workspace is left alone.
    """
    prompt, keyboard = history.prompt(step), Keyboard()
    with staged(history, workspace, tell_user) as stage:
        try:
            cells = list(stage.cells(before=step))
            differing = [cell.place for cell in cells if not cell.same]
            other = f"; {', '.join(differing[:5])} gave another result" if differing else ""
            rebuilt = f"{len(cells)} earlier cells were run again in a scratch folder{other}"
        except KeyboardInterrupt:
            rebuilt = "stopped running the earlier cells, so some variables and files are missing"
        stage.move_to(step)
        write_out(render_prompt(prompt))
        tell_user(f"{rebuilt}. {_HELP}")
        with ignoring(EOFError):
            while True:
                with _ctrl_c_stops_the_cell():
                    if _SAY.match(typed := keyboard.read()):
                        tell_user("only cells can be tried here; to go on, use `repl --resume ID`")
                    else:
                        write_out(render_message(stage.attempt(typed)))


def _ctrl_c_stops_the_cell() -> contextlib.AbstractContextManager[None]:
    """Let Ctrl-C stop just the cell, if someone is at a terminal to type the next one."""
    return ignoring(KeyboardInterrupt) if has_screen() else contextlib.nullcontext()
