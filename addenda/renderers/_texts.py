"""Data that is mostly text, shown as text: a file's lines, `grep`'s matches, a command's output.

As a literal, such text is one long line of escapes, which a model misreads and then miscopies.
"""

import re
from typing import Any

from addenda._util.sequences import common_length
from addenda.renderers._literals import literal
from addenda.renderers._screen import as_on_screen

_MOST_PARTS = 20
_MORE_LINES = "[{:,} more lines are not shown]"
_HEADING = re.compile(r"^\[([^\n]{1,500}), lines (\d{1,12})-(\d{1,12})( of \d+)?\]$", re.MULTILINE)


def as_text(value: Any) -> str | None:
    """None if `value` reads better as a literal."""
    if (text := tool_result_as_text(value)) is not None:
        return text
    if not isinstance(value, dict | list | tuple) or len(value) > _MOST_PARTS:
        return None
    parts = dict(value.items() if isinstance(value, dict) else enumerate(value))
    texts = {key: _lines_of(part) for key, part in parts.items()}
    if all(text is None for text in texts.values()):
        return None
    if not all(_is_scalar(key) and (texts[key] or _is_scalar(parts[key])) for key in parts):
        return None
    return "\n".join(
        f"[{literal(key)}]:\n{text}" if text else f"[{literal(key)}]: {literal(parts[key])}"
        for key, text in texts.items()
    )


def tool_result_as_text(value: Any) -> str | None:
    """The result of `read`, `grep` or `shell`, known by its keys. Other keys follow in brackets."""
    match value:
        case {"path": str(), "line": int(), "end_line": int(), "text": str(text), **rest}:
            place = f"{value['path']}, lines {value['line']}-{value['end_line']}"
            lines = rest.pop("lines", None)
            total = f" of {lines}" if lines else ""
            unseen = lines - value["end_line"] if isinstance(lines, int) else 0
            more = _MORE_LINES.format(unseen) if unseen > 0 else ""
            return _joined(f"[{place}{total}]", text, more, *_others(rest))
        case {"exit_code": int() | None as code, "stdout": str(out), "stderr": str(err), **rest}:
            out, err = as_on_screen(out), as_on_screen(err)
            return _joined(out, err and f"[stderr]\n{err}", *_others({"exit_code": code, **rest}))
        case {"matches": list(matches), **rest} if lines := _match_lines(matches):
            return _joined(lines, *_others(rest))
        case [_, _, *_] if isinstance(value, list):
            return _match_lines(value)
    return None


def with_cut_located(whole: str, shown: str) -> str:
    """`shown`, which is `whole` with its middle cut out, and the line at which that cut starts.

    If the cut is in a file that `read` gave, that file's heading then names only the lines before.
    """
    if shown == whole:
        return shown
    head = whole[: common_length(whole, shown)]
    if "\n" not in head:
        return shown
    *_, heading = None, *_HEADING.finditer(head)
    line = int(heading[2]) + head.count("\n", heading.end()) - 1 if heading else 0
    if not heading or line > int(heading[3]):
        return (
            f"{shown.rstrip()}\n[the cut starts in line {head.count(chr(10)) + 1:,} of this output]"
        )
    path, last = heading[1], max(line - 1, int(heading[2]))
    shown = f"{shown[: heading.start(3)]}{last}{shown[heading.end(3) :]}"
    return f"{shown.rstrip()}\n[read({literal(path)}, line={line}) goes on from the cut]"


def _match_lines(matches: list[Any]) -> str | None:
    """As `grep` prints them: `path:12: text` for a match, and `path-11- text` for its context."""
    lines: dict[tuple[object, object], str] = {}
    for found in matches:
        fields: dict[str, Any] = found
        match found:
            case {"path": str(path), "line": int(at), "text": text, **rest} if _is_context(rest):
                before, after = fields.get("before", []), fields.get("after", [])
                for number, near in enumerate([*before, text, *after], at - len(before)):
                    lines.setdefault((path, number), f"{path}-{number}- {near}")
                lines[path, at] = f"{path}:{at}: {text}"
            case _:
                return None
    return "\n".join(lines.values()) or None


def _is_context(fields: dict[Any, Any]) -> bool:
    return all(key in ("before", "after") and type(near) is list for key, near in fields.items())


def _lines_of(part: object) -> str | None:
    """A short text keeps its quotes and escapes, which may be what the model is looking at."""
    if isinstance(part, str):
        return part.removesuffix("\n") if part.strip().count("\n") >= 2 else None
    return tool_result_as_text(part)


def _is_scalar(value: object) -> bool:
    return value is None or type(value) in (bool, int, float, str)


def _others(fields: dict[Any, Any]) -> list[str]:
    return [f"[{key}: {value!r}]" for key, value in fields.items()]


def _joined(*parts: str) -> str:
    return "\n".join(part.removesuffix("\n") for part in parts if part)
