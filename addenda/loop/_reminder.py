"""Lines that remind a small model how to work, at the end of the message that it answers.

By the time such a model reads a message, the instructions are a thousand tokens behind it, and it
guesses at files, denies that it has tools, or copies the section. It does follow a line of code
that it is shown. A reminder holds nothing of any file, so the model still decides what it reads.
"""

import ast
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from attrs import frozen

from addenda._util.files import read_beneath
from addenda.context._api import RESERVED_KEYS, Data, Message, Route
from addenda.loop._tools import Toolbox
from addenda.models._api import is_self_hosted
from addenda.renderers._api import cut_text, fenced, literal, parse_code
from addenda.sandbox._api import Cell

_MOST_NAMED = 4  # of files, and of keys
_MOST_TOOLS = 8
_RECENT_MESSAGES = 20
_SEARCHED_CHARS = 5000  # of a message, for the names of files
_SOURCE_CHARS = 200_000
_WHOLE_FILE_BYTES = 2000
_RESULT_CHARS = 200  # a longer output is data to work on, and not yet a result
_TASK_CHARS = 400
_SIGNATURE_CHARS = 200
_CELL_OR_ANSWER = "Reply with one short ```python cell, or with the answer."
# With no words before its code, a small model drops half of the task, or repeats its last cell.
_HOW_TO_WORK = (
    'First say all that must be done, starting with "I need to". Then write one complete '
    "```python cell that does it."
)
_HOW_TO_MEND = (
    'First say why, starting with "It failed because". Then write a corrected ```python cell.'
)
_HOW_TO_FIND = (
    'If it must be changed, first say what is wrong with it, starting with "The mistake is". '
    "Then write the corrected function in a ```python cell."
)
_HOW_TO_END = (
    'If an earlier cell printed the answer, reply with one sentence, starting with "The answer '
    'is", and no code.'
)
_CHANGES_A_FILE = re.compile(r"\b(?:edit|write|save_function)\(")
_START_READ = re.compile(r"""\bread\(["']([^"'\n]{1,200})["'][^()\n]{0,40}end_line=""")
_FILE_NAME = re.compile(r"(?<![\w./-])\w[\w./-]{0,200}\.\w{1,10}")


def needs_reminder(route: Route) -> bool:
    """A model that cannot even call tools, on a server of the user's own, is a small one."""
    return route.actions == "fenced" and is_self_hosted(route.provider)


@frozen
class Reminder:
    """Writes the lines, from the dict, the tools and the messages so far."""

    state: Data
    toolbox: Toolbox
    messages: Sequence[Message]
    request: Sequence[str]  # the user's words in this turn

    def after_message(self, text: str) -> str:
        """For the user's message `text`: what is at hand, and how to start."""
        known = self._files_in_replies()
        if unseen := [name for name in self._files_in(text) if name not in known][:_MOST_NAMED]:
            looks = "; ".join(map(self._look_at, unseen))
            return f"[Reply with one short ```python cell that only looks at the files: {looks}]"
        parts = []
        if keys := [f"session[{literal(key)}]" for key in self.state if key not in RESERVED_KEYS]:
            parts.append(f"The user's data, as it is now, is in {', '.join(keys[:_MOST_NAMED])}.")
        if tools := self._tools():
            return f"[{' '.join([*parts, *tools, _HOW_TO_WORK])}]"
        if (self.state.get("workspace") or {}).get("files"):
            parts.append("Print a file before you rely on it.")
        return f"[{' '.join([_CELL_OR_ANSWER, *parts])}]"

    def after_cell(self, code: str, cell: Cell, *, is_repeat: bool) -> str | None:
        """For a cell's result, where the model is likely to go wrong or round in a circle."""
        rewritten = list(self._rewritten(code))
        saves = (f"save_function({literal(file)}, {name})" for file, name, new in rewritten if new)
        if cell.status == "ok" and (edits := "\n".join(saves)):
            advice = "No file was changed. If the task is to change it, reply with just this cell:"
            return f"[{advice}]\n{fenced(edits)}"
        if cell.status == "error":
            repeat = ["That same cell failed before."] if is_repeat else []
            return f"[{' '.join([*repeat, *self._tools(), _HOW_TO_MEND])}]"
        if cell.status != "ok":
            return None
        if not (cell.stdout or cell.stderr or cell.shown or cell.images):
            if rewritten and not any(_CHANGES_A_FILE.search(m.text) for m in self._replies):
                return f"[That is the code that the file already has. {_HOW_TO_FIND}]"
            if rewritten:
                return "[The file has just that code. If the work is done, answer with no code.]"
            if is_repeat:
                return f"[That is the same cell again, and it prints nothing. {_HOW_TO_END}]"
            return "[To see a result, print it. If the work is done, answer with no code.]"
        start_read = _START_READ.search(code)
        if is_repeat and not start_read:
            return "[That is the same cell again. Change it, or answer if it printed the answer.]"
        if len(cell.stdout + cell.shown) > _RESULT_CHARS or start_read or ".head(" in code:
            task = cut_text(" ".join(self.request[-1:]), _TASK_CHARS)
            how = [_HOW_TO_WORK, *([self._how_to_load(start_read[1])] if start_read else [])]
            return f"[The task: {task}\nIf that is not yet done: {' '.join(how)}]"
        return None

    def _tools(self) -> list[str]:
        """The application's tools. Told only their names, a small model writes its own."""
        if not (given := self.toolbox.given):
            return []
        if len(given) > _MOST_TOOLS:
            return ["Call the listed tools, which already exist."]
        lines = "".join(
            f"\nresult = tools.{cut_text(op.signatures[-1], _SIGNATURE_CHARS)}  # {op.summary}"
            for op in self.toolbox.table
            if op.python_name in given
        )
        return [f"These functions already exist. Call them, and keep what they return:{lines}\n"]

    def _how_to_load(self, name: str) -> str:
        if name.lower().endswith((".csv", ".tsv")) and "pandas" in self.state["env"]["packages"]:
            return "Import pandas to load a table."
        return f"To go through the whole file, write: for line in open({literal(name)}):"

    def _look_at(self, name: str) -> str:
        is_small = os.path.getsize(self._folder / name) <= _WHOLE_FILE_BYTES
        return f"print(read({literal(name)}{'' if is_small else ', end_line=5'}))"

    def _rewritten(self, code: str) -> Iterator[tuple[str, str, bool]]:
        """Each function of a file that the cell defines: file, name, and whether they differ."""
        defined = {} if _CHANGES_A_FILE.search(code) else _functions(code)
        if not defined or "edit" not in self.toolbox.table:
            return
        sources = [file for file in self._files_in_replies() if file.endswith(".py")]
        for file in sources[-_MOST_NAMED:]:
            root = Path(self.state["workspace"]["root"])
            stored = _functions(read_beneath(root, str(self._folder / file), _SOURCE_CHARS) or "")
            for name in sorted(defined.keys() & stored.keys()):
                yield file, name, defined[name] != stored[name]

    @property
    def _replies(self) -> list[Message]:
        return [m for m in self.messages[-_RECENT_MESSAGES:] if m.role == "assistant"]

    def _files_in_replies(self) -> list[str]:
        return list(dict.fromkeys(name for m in self._replies for name in self._files_in(m.text)))

    def _files_in(self, text: str) -> list[str]:
        """The files that `text` names, if the built-in tools are there to reach them."""
        if "read" not in self.toolbox.table or "read" in self.toolbox.given:
            return []
        names = dict.fromkeys(_FILE_NAME.findall(text[:_SEARCHED_CHARS]))
        return [name for name in names if ".." not in name and os.path.isfile(self._folder / name)]

    @property
    def _folder(self) -> Path:
        workspace = self.state["workspace"]
        return Path(workspace.get("cwd") or workspace["root"])


def _functions(code: str) -> dict[str, str]:
    """The top-level ones, each in a form that leaves out its layout and its docstring."""
    nodes = tree.body if (tree := parse_code(code)) else []
    try:
        functions = [node for node in nodes if isinstance(node, ast.FunctionDef)]
        for function in functions:
            if ast.get_docstring(function) is not None:
                del function.body[0]
        return {function.name: ast.dump(function) for function in functions}
    except RecursionError:
        return {}
