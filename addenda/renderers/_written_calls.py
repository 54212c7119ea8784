"""Tool calls that a model wrote as text, because its server did not parse them.

Each family of models has its own markup, but all have a marker and then a payload. So a call is
recognised by the general form of its marker, and read if its payload is data or tagged
parameters. One that cannot be read is still an attempt to act, and is never taken for an answer.
"""

import json
import re
import warnings
from collections.abc import Container

from attrs import frozen

from addenda._util.log import ignoring
from addenda._util.syntax import parse_literal
from addenda.context._api import TOOL_NAME, Call
from addenda.renderers._fences import mask_quoted

PARSE_ERRORS = (SyntaxError, ValueError, RecursionError, MemoryError)

# Sessions of 0.2 call it `python`, and so do models that were trained on such a tool.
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
    """Bare JSON may be data that the user asked for, so it must name one of our tools."""
    if marker is None:
        return False
    return not marker["name"] or plain_name(marker["name"]) == TOOL_NAME or marker["name"] in tools


def _attempt_at(marker: re.Match[str], text: str) -> WrittenCall | None:
    """None if the marker is only part of a sentence, or of an indented example."""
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
    """The call that starts there, if it can be read, and where it ends."""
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
