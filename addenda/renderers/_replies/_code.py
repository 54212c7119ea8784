"""Finding the code in a reply: in a fence, in a call written as text, or in a garbled call.

A reply's text has a thought, parts that it only quotes, and the fence that runs.

A model writes a tool call as text when its server does not parse it. Each family of models has its
own markup, but all have a marker and then a payload. So a call is recognised by the general form of
its marker, and read if its payload is data or tagged parameters. One that cannot be read is still
an attempt to act, and is never taken for an answer.

Servers and models also garble real calls. A server garbles every call in the same way, so asking
again would not help. A repair is made only where the call cannot be what was meant as it stands.
"""

import ast
import json
import re
import warnings
from collections.abc import Container

from attrs import frozen

from addenda._util.log import ignoring
from addenda._util.syntax import parse_literal, parse_python
from addenda.context._messages import TOOL_NAME, Call

PARSE_ERRORS = (SyntaxError, ValueError, RecursionError, MemoryError)

# Thoughts, quotes and fences

_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
# Not a Markdown parser: Markdown ends a fence inside a string, or inside a README being shown.
_FENCE = re.compile(r"[ \t]*+(?:(?:[-*+]|\d{1,9}[.)])[ \t]++)?(`{3,}+|~{3,}+)(.*)")
_PYTHON = re.compile(r"(?:python3?|py)(?![\w-])(.*)", re.IGNORECASE)
_OPENED_MID_LINE = re.compile(r"```(?:python3?|py)[ \t]*$", re.IGNORECASE)
_ASIDES = {"<think>": "</think>", "<thinking>": "</thinking>", "<!--": "-->"}
_ASIDE = re.compile(r"`[^`\n]*`|(<think>|<thinking>|<!--)")
_THOUGHT = re.compile(r"\s*<(think|thinking)>.*?(?:</\1>|\Z)\s*", re.DOTALL)
_END_OF_THOUGHT = re.compile(
    r"(?:</(?:\w+:)?think(?:ing)?>|\[/THINK\]|◁/think▷|<\|channel\|>final<\|message\|>)"
)
_QUOTED_IN_LINE = re.compile(r"(?<!`)(`{1,3}+)[^`\n]++\1|<!--.*?(?:-->|$)")
_QUOTES = re.compile(r"""\\.|#|\"\"\"|'''|["']""")


@frozen
class Fence:
    """The fence that runs."""

    code: str
    start: int  # in the reply, of its opening line
    end: int  # in the reply, just past the closing fence


class BrokenFence(Exception):
    """A fence was meant to run, but where its code starts or ends is not certain."""


class FenceWatch:
    """Follows a reply as it arrives, to tell when its cell is whole."""

    _MOST_LOOKS = 20  # each reads the reply again

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._after_marks = False
        self._looks = 0

    def is_closed_by(self, piece: str) -> bool:
        """Add `piece`, and say whether the fence that runs is now closed, with its line ended."""
        self._pieces.append(piece)
        self._after_marks = self._after_marks or "``" in "".join(self._pieces[-2:])
        if not self._after_marks or "\n" not in piece or self._looks == self._MOST_LOOKS:
            return False
        self._after_marks, self._looks = "`" in piece.rpartition("\n")[2], self._looks + 1
        try:
            return first_fence("".join(self._pieces).rpartition("\n")[0]) is not None
        except BrokenFence:
            return False


def without_thought(text: str) -> str:
    """A reply without the thought that some servers leave at its start.

    Some templates open the thought themselves, so that the reply only closes it.
    """
    if thought := _THOUGHT.match(text):
        return text[thought.end() :]
    return text[_end_of_unopened_thought(text) :].lstrip("\n")


def _end_of_unopened_thought(text: str) -> int:
    """The index at which words start after a thought that is only closed, or 0 if none is.

    A closing tag that the text merely mentions does not count.
    """
    tag = _END_OF_THOUGHT.search(text) and _END_OF_THOUGHT.search(mask_quoted(text))
    if not tag or "<think" in (before := text[: tag.start()]):
        return 0
    after = text[tag.end() :]
    in_sentence = re.search(r"[\w,:] \Z", before[-2:]) and re.match(r"[,.;)]| [a-z]|\Z", after)
    if in_sentence or before.endswith(('"', "'", "(", "*", "\n    ")):
        return 0
    return len(text) - len(after.lstrip())


def mask_quoted(text: str) -> str:
    """`text` with a backtick for each character of its fences, code spans, quotes and comments."""
    pieces, position = [], 0
    while line := _LINE.match(text, position):
        end, words = line.end(), line[0].lstrip()
        if (opening := _FENCE.match(line[0])) and "`" not in opening[2]:
            end = _skip_fence(text, end, opening[1])
        elif words.startswith("<!--") and "-->" not in words:
            end = close + len("-->") if (close := text.find("-->", end)) >= 0 else len(text)
        elif not words.startswith(">"):
            pieces.append(_QUOTED_IN_LINE.sub(lambda quoted: "`" * len(quoted[0]), line[0]))
            position = end
            continue
        pieces.append("`" * (end - position))
        position = end
    return "".join(pieces)


def first_fence(text: str) -> Fence | None:
    """Find the first Python fence that runs. Raise `BrokenFence` if its extent is uncertain.

    A fence does not run if it is quoted, inside another fence, commented out, or part of a thought.
    """
    fence = _first_fence(text, 0)
    # Some templates open the thinking themselves, so that the reply only closes it.
    if fence and "<think" not in text[: fence.end]:
        rest = text[fence.end :]
        if words_start := _end_of_unopened_thought(rest):
            return _first_fence(text, fence.end + words_start)
    return fence


def sound_fence(text: str) -> Fence | None:
    """Find the first Python fence that runs. Return None if there is none, or it is broken."""
    try:
        return first_fence(text)
    except BrokenFence:
        return None


def _first_fence(text: str, position: int) -> Fence | None:
    line_end = 0
    while position < len(text):
        # A line may hold many asides, so it is neither copied nor measured again after each.
        if position >= line_end:
            line_end = _LINE.match(text, position).end()  # type: ignore[union-attr]
        start, position = position, line_end
        if opening := _FENCE.match(text, start, line_end):
            python = _PYTHON.match(opening[2].strip())
            if python and not python[1]:
                return _read_code(
                    text, start, position, opening[1], indent=opening.start(1) - start
                )
            if python and python[1].strip() != "show":
                raise BrokenFence("only `show` may follow ```python on its line")
            position = position if "`" in opening[2] else _skip_fence(text, position, opening[1])
        elif aside := next((a for a in _ASIDE.finditer(text, start, line_end) if a[1]), None):
            close = text.find(_ASIDES[aside[1]], aside.end())
            if close < 0:
                if text.find("```", position) >= 0 and not _THOUGHT.match(text, start, line_end):
                    raise BrokenFence(f"its {aside[1]} is never closed")
                return None
            position = close + len(_ASIDES[aside[1]])
        elif _OPENED_MID_LINE.search(words := text[start:line_end].strip()) and words[0] != ">":
            raise BrokenFence("its ```python fence does not start on a line of its own")
    return None


def _skip_fence(text: str, position: int, marks: str) -> int:
    """The index just past a fence that is only shown. An inner fence with a language nests."""
    depth = 1
    while depth and (line := _LINE.match(text, position)):
        position = line.end()
        if (inner := _FENCE.match(line[0])) and inner[1].startswith(marks):
            depth += 1 if inner[2].strip() else -1
    return position


def _read_code(text: str, start: int, position: int, marks: str, indent: int) -> Fence:
    closing = re.compile(rf"[ \t]*+{marks}{marks[0]}*+\s*")
    margin = re.compile(rf"^[ \t]{{0,{indent}}}")
    code: list[str] = []
    quote = ""
    while line := _LINE.match(text, position):
        if not quote and closing.fullmatch(line[0]):
            return Fence("\n".join(code), start, position + len(line[0].rstrip()))
        code.append(margin.sub("", line[0].rstrip("\r\n")))
        position, quote = line.end(), _open_quote(code[-1], quote)
    raise BrokenFence("its ```python fence is never closed, or ends inside a string")


def _open_quote(line: str, quote: str) -> str:
    """The quote of the string that is still open after `line`, given the one open before it."""
    position = 0
    while match := _QUOTES.search(line, position):
        position = match.end()
        if quote and match[0].startswith(quote):
            position, quote = match.start() + len(quote), ""
        elif not quote and match[0] == "#":
            break
        elif not quote and match[0][0] != "\\":
            quote = match[0]
    return quote if len(quote) == 3 or line.endswith("\\") else ""


# Calls that are written as text


# Sessions of 0.2 call our tool `python`, and so do models that were trained on such a tool.
_OUR_TOOL = re.compile(r"\b(?:run_)?python\b")
_MARKER = re.compile(
    r"""
      <[^<>\n]{0,20}?(?:tool|function)[_▁-]?(?:calls?|use|code|request)[^<>\n]{0,80}>
    | <(?:\w+:)?(?:function|invoke|tool(?=.{1,12}python)|parameter)(?:=|\ name=)[^<>\n]{1,80}>
    | <\|(?:python_tag|python_start|action_start|start_action)\|>
    | <(?:code|python|execute\w{0,20})>(?=\r?\n[^<]{0,2000}?[(=])
    | \[tool_(?:calls?|request)\] | functools(?=\[\{)
    | (?:<\|start\|>)?(?:assistant\ ?)?(?:<\|channel\|>)?(?:(?:commentary|analysis)\ )?
      \bto=(?:functions\.\w+|(?:run_)?python)
    | \[?(?:functions\.)?(?:run_)?python\(\s*code\s*=
    | (?:action:\s*)?(?:\[\s{0,20})?\{[^\n]{0,80}?\s{0,20}(?:"type":\ "function",\s{0,20})?
      ["'](?:name|tool|tool_name|function|action)["']\s*:\s*["'](?P<name>[^"'\n]{1,80})["']\s*,\s*
      ["'](?:arguments|parameters|args|input|action_input|code)["']
    | \{\s{0,20}["']arguments["']\s*:\s*\{\s{0,20}["']code["']
    | \{\s{0,20}"code"\s*:\s*"(?=(?>(?:[^"\\(]|\\.){0,2000})\((?>(?:[^"\\]|\\.){0,2000})"\s*\})
    """,
    re.VERBOSE | re.IGNORECASE,
)
_CALL_FENCE = re.compile(r"^ {0,3}`{3,}tool_(?:code|calls?)[ \t\r]*$", re.MULTILINE)
_ONLY_A_FENCE = re.compile(r"\s*```(?:json|xml)?[ \t\r]*\n\s*+((?>(?:(?!```).)*))```\s*", re.DOTALL)
_ONLY_NAMED = re.compile(r""" (?!python\b)[a-z]+ [a-z]|[,.;)"'*]""")  # as in "<tool_call> is a tag"
_CLOSERS = re.compile(r"(?:\s|[\]}`]|<[^<>\n]{1,60}>|\[[/A-Z_]{1,30}\])*+")
_CLOSERS_IN_LINE = re.compile(r"^(?:[\]}]|<[^<>]{1,60}>)*")
_SENTENCE_GOES_ON = re.compile(r"""[,.;)"']| +[a-z(]""")
_ENDS_SENTENCE = re.compile(r"(?<!e\.g)(?<!i\.e)[.!?…。]\s*$")
_MOST_MARKERS = 50  # that turn out to be only mentioned; each may have been read to its end
_CODE_PARAMETER = re.compile(
    r"""(?:<[^<>\n]{0,20}param\w*(?:=|\ name=)["']?code["']?[^<>\n]{0,40}>
        | <arg_key>code</arg_key>\s*<arg_value>)""",
    re.VERBOSE,
)
_PARAMETER_END = re.compile(r"</[^<>\n]{0,20}(?:param\w*|arg_value)>")
_BRACE_OR_STRING = re.compile(r"""[{}]|('''|\"\"\"|'|")(?>(?:\\.|(?!\1).)*)\1?""", re.DOTALL)
_MAX_HEAD_CHARS = 300  # from a marker to its payload
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input", "action_input")


@frozen
class WrittenCall:
    """An attempt at a tool call in a reply's text."""

    start: int
    call: Call | None  # None if it could not be read
    opens_reply: bool  # so it is surely meant, since nothing introduces it as an example
    ends_reply: bool


def find_written_call(text: str, tools: Container[str]) -> WrittenCall | None:
    """The first call in `text` that is not quoted. `tools` are the names that cells can call."""
    if (fence := _ONLY_A_FENCE.fullmatch(text)) and _is_call(_MARKER.match(fence[1]), tools):
        call, _ = _read(text, 0)
        return WrittenCall(0, call, opens_reply=False, ends_reply=True)
    words, position = mask_quoted(text), 0
    for _ in range(_MOST_MARKERS):
        if not (marker := _MARKER.search(words, position)):
            break
        if _is_call(marker, tools) and (written := _attempt_at(marker, text)):
            return written
        # The rest of a mentioned call's line is mentioned too.
        line_end = words.find("\n", marker.end())
        position = len(words) if line_end < 0 else line_end
    call_fence = _CALL_FENCE.search(text)
    if call_fence and "```" not in text[: call_fence.start()]:
        return WrittenCall(call_fence.start(), None, opens_reply=False, ends_reply=False)
    return None


def plain_name(name: str) -> str:
    """A call's name without what servers add to it, as in `functions.python:0<|channel|>json`."""
    words = re.findall(r"[A-Za-z_][\w-]*", re.split(r"<|\s", name.strip(), maxsplit=1)[0])
    return TOOL_NAME if words and _OUR_TOOL.fullmatch(words[-1].lower()) else name


def read_object(text: str, start: int = 0) -> tuple[object, int]:
    """The object that opens at `start`, in JSON or with Python's quotes, and where it ends."""
    try:
        return json.JSONDecoder(strict=False).raw_decode(text, start)  # a raw newline is clear
    except (ValueError, RecursionError) as error:
        depth = 0
        for token in _BRACE_OR_STRING.finditer(text, start):
            depth += {"{": 1, "}": -1}.get(token[0], 0)
            if depth <= 0:
                with ignoring(*PARSE_ERRORS, TypeError), warnings.catch_warnings(action="ignore"):
                    return parse_literal(text[start : token.end()]), token.end()
                break
        raise ValueError(str(error)) from None


def _is_call(marker: re.Match[str] | None, tools: Container[str]) -> bool:
    """Whether `marker` starts a tool call.

    Bare JSON may be data that the user asked for, so it must name one of our tools.
    """
    if marker is None:
        return False
    return not marker["name"] or plain_name(marker["name"]) == TOOL_NAME or marker["name"] in tools


def _attempt_at(marker: re.Match[str], text: str) -> WrittenCall | None:
    """Read the attempted call at `marker`.

    Return None if the marker is only part of a sentence, or of an indented example.
    """
    start = marker.start()
    before = text[max(start - 200, 0) : start].rpartition("\n")[2]
    if marker[0].endswith((">", "]")) and _ONLY_NAMED.match(text, marker.end()):
        return None
    call, end = _read(text, start)
    after = _CLOSERS_IN_LINE.sub("", text[end : end + 200].partition("\n")[0], count=1)
    sentence_goes_on = call is not None and bool(_SENTENCE_GOES_ON.match(after))
    opens_reply = not text[:start].strip()
    if not before.strip():
        is_example = not opens_reply and len(before.expandtabs(4)) >= 4
        if is_example and text[max(start - 400, 0) : start].rstrip(" \t").endswith("\n\n"):
            return None
    elif not _ENDS_SENTENCE.search(before):
        is_quoted = sentence_goes_on or before.endswith(('"', "'", "("))
        # In a sentence, what cannot be read as a call is something else, such as `Vec<ToolCall>`.
        if is_quoted or (call is None and not before.rstrip().endswith(":")):
            return None
    ends_reply = bool(_CLOSERS.fullmatch(text, end))
    return WrittenCall(start, call, opens_reply and not sentence_goes_on, ends_reply)


def _read(text: str, start: int) -> tuple[Call | None, int]:
    """The call that begins at `start`, if it can be read, and where it ends."""
    return _read_parameter(text, start) or _read_data(text, start) or (None, start)


def _read_parameter(text: str, start: int) -> tuple[Call, int] | None:
    """A call whose code stands between tags, as in `<parameter=code>...</parameter>`."""
    opening = _CODE_PARAMETER.search(text, start, start + _MAX_HEAD_CHARS)
    if not opening or "{" in (head := text[start : opening.start()]):
        return None
    if not (closing := _PARAMETER_END.search(text, opening.end())):
        return None
    code = text[opening.end() : closing.start()].strip("\r\n")
    return Call("", _name_in(head), json.dumps({"code": code})), closing.end()


def _read_data(text: str, start: int) -> tuple[Call, int] | None:
    """A call whose payload is an object: the whole call, or only its arguments."""
    if (brace := text.find("{", start, start + _MAX_HEAD_CHARS)) < 0:
        return None
    try:
        data, end = read_object(text, brace)
        if isinstance(data, dict) and isinstance(data.get("function"), dict):
            data = data["function"]
        if not isinstance(data, dict):
            return None
        name = data.get("name") or data.get("tool") or _name_in(text[start:brace])
        arguments = next((data[key] for key in _ARGUMENT_KEYS if key in data), data)
        written = arguments if isinstance(arguments, str) else json.dumps(arguments)
    except (ValueError, TypeError, RecursionError):
        return None
    return (Call("", str(name), written), end) if name else None


def _name_in(head: str) -> str:
    return TOOL_NAME if _OUR_TOOL.search(head) else ""


# Garbled calls

_LONGEST_REPAIRED = 100_000
_OPENING_FENCE = re.compile(r"\A\s*(`{3,}|~{3,})[ \t]*(?:python3?|py|ipython)?[ \t\r]*\n", re.I)
_COMMENT_STRING_OR_ESCAPE = re.compile(
    r"""\#(?>(?:(?!\\n).)*) | ('''|\"\"\"|'|")(?>(?:\\.|(?!\1).)*)\1? | (?P<escape>\\[nt])""",
    re.VERBOSE,
)


def code_in(arguments: str) -> str:
    """The cell that a call's arguments hold. A `ValueError` says why there is none."""
    data = _read_arguments(arguments)
    if not isinstance(data, dict) or not isinstance(code := data.get("code"), str):
        raise ValueError('a call has no string as its "code"')
    return code if len(code) > _LONGEST_REPAIRED else _unfenced(_with_line_breaks(code))


def parse_code(code: str) -> ast.Module | None:
    """The tree of `code`, or None if it is not Python. Nothing is run."""
    with ignoring(*PARSE_ERRORS), warnings.catch_warnings(action="ignore"):
        return parse_python(code)
    return None


def _read_arguments(arguments: str) -> object:
    text = arguments.strip()
    if not text.startswith(("{", "[", '"')) and "(" in text and parse_code(text):
        return {"code": text}  # some models were trained on a `python` tool that takes bare code
    try:
        data, end = read_object(text)
        if isinstance(data, str):  # encoded twice
            data, _ = read_object(data.strip())
    except ValueError as error:
        raise ValueError(f"a call's arguments are not valid JSON ({error})") from None
    if not re.fullmatch(r"(?:[\s\]}]|<[^<>]*>)*+", text[end:]):  # stray closers do no harm
        raise ValueError("a call's arguments are not valid JSON (more follows them)")
    if isinstance(data, dict) and "code" not in data:
        return data.get("arguments") or data.get("parameters")
    return data


def _unfenced(code: str) -> str:
    """The inside of a fence that holds all of `code`."""
    as_python, found = _OPENING_FENCE.subn(r"\1python\n", code)
    with ignoring(BrokenFence):
        fence = first_fence(as_python) if found else None
        if fence and not as_python[fence.end :].strip():
            return fence.code
    return code


def _with_line_breaks(code: str) -> str:
    """Restore the line breaks of code that was escaped twice.

    Such code is one line, with a backslash and an n for each break.
    """
    if "\n" in code.strip() or "\\n" not in code:
        return code
    as_given = parse_code(code)
    unescaped = [_COMMENT_STRING_OR_ESCAPE.sub(_unescape, code)]
    with ignoring(ValueError):
        unescaped.insert(0, json.loads(f'"{code}"', strict=False))
    for candidate in unescaped:
        tree = parse_code(_unfenced(candidate))
        # If the line is Python as it stands, a break matters only where a comment hid code.
        if tree and (as_given is None or _actions(tree) > _actions(as_given)):
            return candidate
    return code


def _unescape(match: re.Match[str]) -> str:
    return {"\\n": "\n", "\\t": "\t"}[match[0]] if match["escape"] else match[0]


def _actions(tree: ast.Module) -> int:
    """Count a tree's statements, except bare names, which a comment's words can pass for."""
    return sum(
        not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Name))
        for statement in tree.body
    )
