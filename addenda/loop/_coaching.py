"""Coaching: the help that only small models need. All of it is here, behind `coaching=`.

By the time such a model reads a message, the instructions are a thousand tokens behind it, and it
guesses at files, denies that it has tools, or repeats its last cell. It does follow an example, and
a line of code that it is shown. So it gets three things:

- a worked example among its instructions;
- a **reminder** in brackets after the user's message, and after a result where it is likely to go
  wrong. A reminder holds nothing of any file, so the model still decides what it reads;
- a **constraint** on its reply there, such as its first words, since it often ignores a request.

Its turn also ends once it only repeats itself.
"""

import ast
import json
import os
import re
from collections import deque
from collections.abc import Iterator
from itertools import dropwhile, islice
from pathlib import Path

from addenda._util.files import read_beneath
from addenda.context._data._plain import Data
from addenda.context._messages import TOOL_NAME, Constraint, Message
from addenda.context._state import RESERVED_KEYS
from addenda.journal._log import Log
from addenda.loop._calls._toolbox import Toolbox
from addenda.loop._limits import Repeats
from addenda.loop._options import Coaching
from addenda.renderers._dialects._statements import fenced
from addenda.renderers._literals import literal
from addenda.renderers._replies._code import parse_code
from addenda.renderers._values import cut_text
from addenda.sandbox._cell import Cell
from addenda.tools._op import Op

_SMALL_BELOW = 5_000_000_000  # parameters
_ECHOES_OF_NEED = 2  # replies that only copy the host, after which a model is taken to be small
_REPEATS_OF_NEED = 3  # likewise: runs in a row of one cell, with one result
_MOST_REPEATS = 3  # a model that a reminder has not moved by then never stops
_LAST_REPLY_TOKENS = 300  # a longer last reply has run into a loop
_MOST_NAMED = 4  # of files, and of keys
_MOST_TOOLS = 8
_RECENT_MESSAGES = 20
_SEARCHED_CHARS = 5000  # of a message, for the names of files
_SOURCE_CHARS = 200_000
_WHOLE_FILE_BYTES = 2000
_RARE_WORD = 3  # times in a file, at most
_RESULT_CHARS = 200  # a longer output is data to work on, and not yet a result
_TASK_CHARS = 400
_SIGNATURE_CHARS = 200
_HOW_TO_WORK = """\
Work one cell at a time.{narration}
{steps}"""
_LOOK = """\
Look. You have not seen a file until you print it, so your first cell only prints the files that \
the task is about: all of a program, the first lines of data. Never guess or make up contents."""
_COMPUTE = """\
Compute in code, even simple sums, and print the result. After an error, fix its cause; never \
repeat a cell."""
_CHANGE = """\
To change a file, call `edit` or `write`, then check it. `save_function(path, f)` puts a function \
that you defined in place of the file's own."""
_ANSWER = "Answer from what was printed, in words, with no cell."
_EXAMPLE = """\
For example, asked for the longest trip in trips.csv, you first look:
{}
That shows a column `Length`, with text such as `3.5 km`, so you convert it and compute:
{}
That prints 41.2, so you answer: The longest trip is 41.2 km."""
_AS_CALL = f"(a call of {TOOL_NAME}, whose code is {{}})"
_EXAMPLE_CELLS = (
    'print(read("trips.csv", end_line=5))',
    """\
import pandas as pd
trips = pd.read_csv("trips.csv")
trips["km"] = trips["Length"].replace(r"[^0-9.-]", "", regex=True).astype(float)
print(trips["km"].max())""",
)

# In these, {cell} is how a cell is written in the present mode of action.
_CELL_OR_ANSWER = "Reply with one short {cell}, or with the answer."
# With no words before its code, a small model drops half of the task, or repeats its last cell.
_PLAN = (
    'First say all that must be done, starting with "I need to". Then write one complete {cell} '
    "that does it."
)
_MEND = 'First say why, starting with "It failed because". Then write a corrected {cell}.'
_ANSWER_OR_CELL = "If those lines hold the answer, give it in words. If not, write one {cell}."
_ONLY_READ = "Read the data from `session`; do not fetch it or assign to it."
_ANSWER_NOW = "If that is the answer, give it in one sentence, with no code."
_ANOTHER_WAY = "That way does not work, so I will use a different and simpler one:"
_START_AGAIN = "Write a {cell} that does it in a different and simpler way."
_AS_NUMBERS = (
    "Amounts with signs or commas are text, so first convert their column: "
    'df[column] = df[column].replace(r"[^0-9.-]", "", regex=True).astype(float)'
)
_HOW_TO_SAVE = "That cell left the file as it was. If it must change, reply with just this cell:"
_FIND = (
    'It may need a change. First say what is wrong with it, starting with "The mistake is". '
    "Then write the corrected function in a {cell}."
)
_NARRATION = re.compile(r'First say [^"]*"[^"]*"\. Then write')
_CHANGES_A_FILE = re.compile(r"\b(?:edit|write|save_function)\(")
_AMOUNT = re.compile(r"""[$€£¥] ?\d|\d%|["\t;]\d{1,3}(?:,\d{3})+\b""")
_LAST_ASSIGNED = re.compile(r"^(\w{1,80}) = ")
_READ = re.compile(r"""(?<![\w.])read\(["']([^"'\n]{1,200})["']""")
_START_READ = re.compile(rf"{_READ.pattern}[^()\n]{{0,40}}end_line=")
_NAMES_A_FORM = re.compile(
    r"\b(?:format|(?:answer|reply|respond) (?:with|in|as|only|using))\b", re.I
)
_SENTENCE_START = re.compile(r"(?<=\D[.?!]\s)(?=[A-Z])")
_PARAGRAPH_BREAK = re.compile(r"(?<!:)\n\n(?![-*+] |\d+[.)] )")  # a list stays with its heading
_FILE_NAME = re.compile(r"(?<![\w./-])\w[\w./-]{0,200}\.\w{1,10}")


class Coach:
    """Decides whether a session's model needs coaching, and writes what it is then told."""

    def __init__(self, choice: Coaching, log: Log, toolbox: Toolbox) -> None:
        self.said = deque[str](maxlen=_RECENT_MESSAGES)  # the newest reminders
        self.constraint = Constraint()  # on the next reply
        self.awaits_a_look = False  # the user has named files that the model has not seen
        self._choice, self._log, self._toolbox = choice, log, toolbox
        self._needy: set[str] = set()  # the models that have shown the need
        self._echoes = 0
        self._state: Data = {}
        self._repeats = Repeats()
        self._has_result = False  # the last cell printed what may be the answer

    @property
    def is_on(self) -> bool:
        if self._choice != "auto":
            return bool(self._choice)
        route = self._log.transcript.route
        assert route
        return (route.parameters or _SMALL_BELOW) < _SMALL_BELOW or route.model in self._needy

    @property
    def has_given_up(self) -> bool:
        """Whether the model repeats one cell in spite of its reminders, so the turn should end."""
        return self._repeats.count >= _MOST_REPEATS and self.is_on

    @property
    def last_constraint(self) -> Constraint:
        """The constraint on a stopped turn's last reply. It claims only an answer that was seen."""
        words = "The answer is" if self._has_result else "I could not finish. So far, I found"
        if not self.is_on:
            return Constraint("ruled out")
        return Constraint("ruled out", words, max_tokens=_LAST_REPLY_TOKENS)

    def note_echo(self) -> None:
        """Count a reply that only copied the host's words."""
        self._echoes += 1
        if self._echoes >= _ECHOES_OF_NEED:
            self._note_need()

    def instructions(self, state: Data) -> str:
        """The steps of the work and an example, as far as this agent has what they name."""
        if not self.is_on:
            return ""
        built_in = self._toolbox.built_in
        steps = [_LOOK * ("read" in built_in), _COMPUTE, _CHANGE * ("edit" in built_in), _ANSWER]
        numbered = (f"{n}. {step}" for n, step in enumerate(filter(None, steps), start=1))
        narration = " Before a cell, say in a sentence what it must do." * self._uses_fences
        text = _HOW_TO_WORK.format(narration=narration, steps="\n".join(numbered))
        has_files = "read" in built_in and state["workspace"]["files"]
        if not has_files or "pandas" not in state["env"]["packages"]:  # the example needs both
            return text
        cells = (
            fenced(c) if self._uses_fences else _AS_CALL.format(json.dumps(c))
            for c in _EXAMPLE_CELLS
        )
        return f"{text}\n\n{_EXAMPLE.format(*cells)}"

    def after_message(self, text: str, state: Data) -> str | None:
        """The reminder for the user's message `text`: what is at hand, and how to start."""
        self._state, self._repeats, self._has_result = state, Repeats(), False
        self.constraint, self.awaits_a_look = Constraint(), False
        return self._say(self._how_to_start(text)) if self.is_on else None

    def after_cell(self, code: str, cell: Cell, state: Data) -> str | None:
        """The reminder for a cell's result, if the model is likely to go wrong there."""
        self._state, output = state, cell.stdout + cell.shown
        self._repeats.add((code, cell.status, output))
        self._has_result = cell.status == "ok" and bool(output) and not _only_looks(code)
        self.constraint, self.awaits_a_look = Constraint(), False
        # Any model may repeat a cell that works, as when it waits for something to change.
        if not self.is_on and cell.error and self._repeats.count >= _REPEATS_OF_NEED:
            self._note_need()
        return self._say(self._how_to_go_on(code, cell)) if self.is_on else None

    def before_last_request(self) -> str | None:
        """The reminder for the last request of a turn that was stopped."""
        if self._repeats.count >= _REPEATS_OF_NEED:  # it went round in a circle until the limit
            self._note_need()
        return self._say(f"[The task: {self._task}]") if self.is_on else None

    def _note_need(self) -> None:
        route = self._log.transcript.route
        assert route
        if route.provider != "script":  # a scripted model cannot be coached
            self._needy.add(route.model)
        self._echoes, self._repeats = 0, Repeats()

    def _say(self, reminder: str | None) -> str | None:
        if reminder:
            cell = "```python cell" if self._uses_fences else f"call of {TOOL_NAME}"
            if not self._uses_fences:  # some models cannot put words before a call
                reminder = _NARRATION.sub("Make", reminder)
            self.said.append(reminder := reminder.replace("{cell}", cell))
        return reminder

    def _how_to_start(self, text: str) -> str:
        known = self._files_in_replies()
        if unseen := [name for name in self._files_in(text) if name not in known][:_MOST_NAMED]:
            looks = "; ".join(self._look_at(name, text[:_SEARCHED_CHARS]) for name in unseen)
            self.awaits_a_look = True
            self.constraint = Constraint("required", only_cell=looks)
            return f"[Reply with one short {{cell}} that only looks at the files: {looks}]"
        parts = []
        if paths := list(islice(_paths_of_data(self._state), _MOST_NAMED)):
            parts.append(f"The user's data, as it is now, is in {', '.join(paths)}.")
        if tools := self._tools():
            return f"[{' '.join([*parts, *tools, _PLAN])}]"
        if (self._state.get("workspace") or {}).get("files"):
            parts.append("Print a file before you rely on it.")
        if paths:
            return f"[{' '.join([*parts, _PLAN, _ONLY_READ])}]"
        return f"[{' '.join([_CELL_OR_ANSWER, *parts])}]"

    def _how_to_go_on(self, code: str, cell: Cell) -> str | None:
        rewritten, is_repeat = list(self._rewritten(code)), self._repeats.count > 1
        saves = (f"save_function({literal(file)}, {name})" for file, name, new in rewritten if new)
        if cell.status == "ok" and (edits := "\n".join(saves)):
            self.constraint = Constraint(only_cell=edits)
            return f"[{_HOW_TO_SAVE}]\n{fenced(edits)}"
        if cell.status == "error" and is_repeat:
            self.constraint = Constraint("required", _ANOTHER_WAY)
            return f"[{' '.join(['That same cell failed before.', *self._tools(), _START_AGAIN])}]"
        if cell.status == "error":
            self.constraint = Constraint("allowed", "It failed because")
            return f"[{' '.join([*self._tools(), _MEND])}]"
        if cell.status != "ok":
            return None
        if not (cell.stdout or cell.stderr or cell.shown or cell.images):
            if rewritten and not any(_CHANGES_A_FILE.search(text) for text in self._replies):
                return f"[That is the code that the file already has. {_FIND}]"
            if rewritten:
                return "[The file has just that code. If the work is done, answer with no code.]"
            if last := _LAST_ASSIGNED.search(code.rstrip().rpartition("\n")[2]):
                return f"[That printed nothing. To see its result, run print({last[1]})]"
            return "[To see a result, print it. If the work is done, answer with no code.]"
        output, read = cell.stdout + cell.shown, _READ.search(code)
        if is_repeat and not _only_looks(code):
            return "[That is the same cell again. Change it, or answer if it printed the answer.]"
        if _only_looks(code) and "grep(" in code:
            return f"[The task: {self._task}\n{_ANSWER_OR_CELL}]"
        if _only_looks(code) or (read and _is_table(read[1])):
            self.constraint = Constraint("required", "I need to")
        elif len(output) <= _RESULT_CHARS:
            if form := cut_text(_about_the_form(self._request), _TASK_CHARS):
                return f"[When you answer, keep to this: {form}]"
            return f"[{_ANSWER_NOW}]" if "session[" in code else None
        how = [_PLAN, *(self._how_to_load(read[1], code, output) if read else [])]
        return f"[The task: {self._task}\nIf that is not yet done: {' '.join(how)}]"

    @property
    def _uses_fences(self) -> bool:
        route = self._log.transcript.route
        return route is not None and route.actions == "fenced"

    @property
    def _request(self) -> str:
        return "".join(self._log.transcript.request[-1:])[:_SEARCHED_CHARS]

    @property
    def _task(self) -> str:
        return cut_text(self._request, _TASK_CHARS)

    def _tools(self) -> list[str]:
        """Show how to call the application's tools. Given only names, a model writes its own."""
        if not (given := self._toolbox.given):
            return []
        if len(given) > _MOST_TOOLS:
            return ["Call the listed tools, which already exist."]
        lines = "".join(
            f"\nresult = tools.{_call_of(op)}  # {op.summary}"
            for op in self._toolbox.table
            if op.python_name in given
        )
        return [f"These functions already exist. Call them, and keep what they return:{lines}\n"]

    def _how_to_load(self, name: str, code: str, output: str) -> Iterator[str]:
        """How to work on a file of which a cell has just printed `output`."""
        if _is_table(name) and "pandas" in self._state["env"]["packages"]:
            header = "".join(output.splitlines()[1:2])
            mark = max(",\t;|", key=header.count)
            separator = "" if mark == "," else f", sep={literal(mark)}"
            load = f"df = pd.read_csv({literal(name)}{separator})"
            yield f"Start it with: import pandas as pd; {load}"
            yield from [f"\n{_AS_NUMBERS}"] if _AMOUNT.search(output) else []
        elif _only_looks(code):
            yield f"To go through the whole file, write: for line in open({literal(name)}):"

    def _look_at(self, name: str, request: str) -> str:
        """The code that shows a small file, or another's start and the lines asked about."""
        if os.path.getsize(self._folder / name) <= _WHOLE_FILE_BYTES:
            return f"print(read({literal(name)}))"
        start = f"print(read({literal(name)}, end_line=5))"
        words = dict.fromkeys(re.findall(r"[^\W\d]\w{3,40}", request.replace(name, "")))
        text = "" if _is_table(name) else self._text_of(name)
        rare = [word for word in words if 0 < text.count(word) <= _RARE_WORD][:_MOST_NAMED]
        search = f"; print(grep({literal('|'.join(rare))}, {literal(name)}))"
        return start + (search if rare else "")

    def _text_of(self, name: str) -> str:
        root = Path(self._state["workspace"]["root"])
        return read_beneath(root, str(self._folder / name), _SOURCE_CHARS) or ""

    def _rewritten(self, code: str) -> Iterator[tuple[str, str, bool]]:
        """Each function of a file that the cell defines: file, name, and whether they differ."""
        defined = {} if _CHANGES_A_FILE.search(code) else _functions(code)
        if not defined or "edit" not in self._toolbox.table:
            return
        sources = [file for file in self._files_in_replies() if file.endswith(".py")]
        for file in sources[-_MOST_NAMED:]:
            stored = _functions(self._text_of(file))
            for name in sorted(defined.keys() & stored.keys()):
                yield file, name, defined[name] != stored[name]

    @property
    def _replies(self) -> list[str]:
        """The model's recent replies, each with its code."""
        recent = self._log.transcript.messages[-_RECENT_MESSAGES:]
        return [_with_code(message) for message in recent if message.role == "assistant"]

    def _files_in_replies(self) -> list[str]:
        return list(dict.fromkeys(name for text in self._replies for name in self._files_in(text)))

    def _files_in(self, text: str) -> list[str]:
        """The files that `text` names, if the built-in tools are there to reach them."""
        if "read" not in self._toolbox.built_in:
            return []
        names = dict.fromkeys(_FILE_NAME.findall(text[:_SEARCHED_CHARS]))
        return [name for name in names if ".." not in name and os.path.isfile(self._folder / name)]

    @property
    def _folder(self) -> Path:
        workspace = self._state["workspace"]
        return Path(workspace.get("cwd") or workspace["root"])


def _about_the_form(request: str) -> str:
    """What a request says from a sentence that names a form of answer to its paragraph's end.

    A part of a sentence may lack its "not", so where its start is in doubt, as at a line end or in
    a list, more is quoted. A sentence with ```python is about a cell, and a model that is reminded
    of it never answers.
    """
    parts = []
    for paragraph in _PARAGRAPH_BREAK.split(request):
        sentences = (each for each in _SENTENCE_START.split(paragraph) if "```python" not in each)
        parts.append("".join(dropwhile(lambda each: not _NAMES_A_FORM.search(each), sentences)))
    return " ".join(filter(None, parts))


def _call_of(op: Op) -> str:
    """A call of a tool, such as `find(name=..., page=1)`.

    A small model copies the line that it is shown, so that must be Python, and not a signature.
    """
    match parse_code(f"def {op.signatures[-1]}: pass"):
        case ast.Module([ast.FunctionDef(args=stated)]):
            plain = [*stated.posonlyargs, *stated.args]
            defaults = [None] * (len(plain) - len(stated.defaults)) + stated.defaults
            pairs = zip([*plain, *stated.kwonlyargs], [*defaults, *stated.kw_defaults], strict=True)
            given = (
                f"{name.arg}=" * (name not in stated.posonlyargs)
                + (ast.unparse(default) if default else "...")
                for name, default in pairs
            )
            return f"{op.python_name}({cut_text(', '.join(given), _SIGNATURE_CHARS)})"
    return f"{op.python_name}(...)"


def _paths_of_data(state: Data) -> Iterator[str]:
    """The expressions that reach the user's data.

    A small model loops over whatever it is shown, so a list in a small dict is named itself.
    """
    for key, value in state.items():
        if key in RESERVED_KEYS:
            continue
        is_small = isinstance(value, dict) and len(value) <= _MOST_NAMED
        if is_small and any(isinstance(inner, list) for inner in value.values()):
            yield from (f"session[{literal(key)}][{literal(name)}]" for name in value)
        else:
            yield f"session[{literal(key)}]"


def _with_code(reply: Message) -> str:
    return "\n".join([reply.text, *(json.loads(call.arguments)["code"] for call in reply.calls)])


def _is_table(name: str) -> bool:
    return name.lower().endswith((".csv", ".tsv"))


def _only_looks(code: str) -> bool:
    """Whether a cell shows the start of some data, which is not yet a result."""
    return bool(_START_READ.search(code)) or ".head(" in code.rstrip().rpartition("\n")[2]


def _functions(code: str) -> dict[str, str]:
    """The code's top-level functions, each in a form that leaves out layout and docstring."""
    nodes = tree.body if (tree := parse_code(code)) else []
    try:
        functions = [node for node in nodes if isinstance(node, ast.FunctionDef)]
        for function in functions:
            if ast.get_docstring(function) is not None:
                del function.body[0]
        return {function.name: ast.dump(function) for function in functions}
    except RecursionError:
        return {}
