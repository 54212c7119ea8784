"""The Python that a prompt holds: writing the block and the deltas, and reading them back.

The block is the dict, shown once and frozen, at the end of the system text. A section is the
labelled delta with which each of the host's messages opens. Only that opening section counts, so
nothing that a user types or a cell prints can pass for one.

Reading is the inverse of writing. It gives blocks and deltas back as data, and executes nothing.
"""

import ast
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from attrs import evolve

from addenda._util.syntax import parse_python
from addenda.context._data._plain import Data
from addenda.context._messages import Place, Span
from addenda.context._state import Assign, Change, Delete, Extend, Key, KeyPath, Move, Replace
from addenda.errors import StateError
from addenda.renderers._literals import literal, text_literal

_MOST_CHAINED = 20  # calls of `replace` in one statement, which Python parses by recursion

_OPENING_LINE = "# The live `session` dict, as it began. Each later <context> section updates it."
_BLOCK = re.compile(r"<context>\n(`{3,})python\n#.*\nsession = (.*)\n\1\n</context>")

_SECTION = re.compile(
    r"<context [^>\n]*/>\n?"  # first, or a body could go on where a quiet section has ended
    r"|<context [^>\n]*>\n((?>(?:(?!</context>)[^\n]*\n)*))</context>\n?"
)

# Writing changes


def render_changes(changes: Iterable[Change]) -> str:
    """Write one statement for each change."""
    return "\n".join(map(render_change, changes))


def render_joined(changes: Iterable[Change]) -> str:
    """Write changes, joining neighbours that edit one string or that set keys of one dict."""
    groups = itertools.groupby(changes, _shared_by_group)
    return "\n".join(line for shared, group in groups for line in _lines(shared, list(group)))


def render_change(change: Change) -> str:
    return _commented(_statement(change), change.about)


def render_path(path: KeyPath) -> str:
    return "session" + "".join(f"[{_render_key(key)}]" for key in path)


def _render_key(key: Key) -> str:
    return f"{key.start or ''}:{key.stop}" if isinstance(key, slice) else literal(key)


def _statement(change: Change) -> str:
    target = render_path(change.path)
    match change:
        case Assign(value=value):
            return f"{target} = {literal(value)}"
        case Delete():
            return f"del {target}"
        case Extend(value=str(text)):
            return f"{target} += {text_literal(text)}"
        case Extend(value=items):
            return f"{target} += {literal(items)}"
        case Replace():
            return _replacements(change.path, [change])
        case Move(path, source, appends):
            item = f"{render_path(source[:-1])}.pop({_render_key(source[-1])})"
            if appends:
                return f"{target} += [{item}]"
            if isinstance(place := path[-1], slice):
                return f"{render_path(path[:-1])}[{place.start}:{place.stop}] = [{item}]"
            return f"{target} = {item}"


def _shared_by_group(change: Change) -> tuple[type, KeyPath, str] | None:
    """What changes must have in common to be joined. None for one that stands alone."""
    match change:
        case Replace(path):
            return Replace, path, change.about
        case Assign([_, *_, str()] as path):  # `session` itself is never the target
            return Assign, path[:-1], change.about
    return None


def _lines(shared: tuple[type, KeyPath, str] | None, group: list[Change]) -> Iterator[str]:
    if not shared or len(group) == 1:
        yield from map(render_change, group)
        return
    _, path, about = shared
    if fields := {c.path[-1]: c.value for c in group if isinstance(c, Assign)}:
        yield _commented(f"{render_path(path)} |= {literal(fields)}", about)
    edits = [change for change in group if isinstance(change, Replace)]
    for start in range(0, len(edits), _MOST_CHAINED):
        yield _commented(_replacements(path, edits[start : start + _MOST_CHAINED]), about)


def _replacements(path: KeyPath, edits: list[Replace]) -> str:
    calls = (f".replace({text_literal(edit.old)}, {text_literal(edit.new)})" for edit in edits)
    return f"{render_path(path)} = {render_path(path)}{''.join(calls)}"


def _commented(statement: str, about: str) -> str:
    return f"{statement}  # {about}" if about else statement


# Writing the block


def render_whole_block(state: Data) -> str:
    """Write the block with every key of `state`, in its order."""
    code = f"{_OPENING_LINE}\nsession = {literal(state)}"
    return f"<context>\n{fenced(code)}\n</context>"


def is_block(text: str) -> bool:
    """Whether `text` is a block, and nothing more."""
    return block_literal(text) is not None


def block_literal(text: str) -> str | None:
    match = _BLOCK.fullmatch(text.strip())
    return match and match[2]


def fenced(code: str, language: str = "python") -> str:
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`+", code)), 0)
    return f"{fence}{language}\n{code}\n{fence}"


# Writing and splitting sections


def render_section(place: Place | Span, changes: Sequence[Change], body: str = "") -> str:
    """Write dialect 1's section: two tags, and a line between them for each change."""
    return _joined(f"<context {place}>", render_changes(changes), "</context>", body)


def render_short_section(place: Place | Span, changes: Sequence[Change], body: str = "") -> str:
    """Write dialect 2's section. With no changes it is one tag, which omits a step's turn."""
    if not changes:
        label = str(place).rpartition("/")[2] if isinstance(place, Place) else place
        return _joined(f"<context {label}/>", body)
    return _joined(f"<context {place}>", render_joined(changes), "</context>", body)


def split_section(text: str) -> tuple[str, str]:
    """A host message's statements and its body, in any dialect."""
    match = _SECTION.match(text)
    if not match:
        raise StateError("the message does not open with a <context> section")
    return (match[1] or "").removesuffix("\n"), text[match.end() :]


def _joined(*parts: str) -> str:
    return "\n".join(filter(None, parts))


# Reading back


def read_block(text: str) -> Data:
    source = block_literal(text)
    state = source and read_literal(source)
    if not isinstance(state, dict):
        raise StateError("the system text does not end with a block")
    return state


def read_changes(text: str) -> list[Change]:
    """The changes that the statements of any dialect make."""
    changes, lines = [], text.encode(errors="replace").splitlines()
    for statement in _parse(text):
        rest = lines[(statement.end_lineno or 1) - 1][statement.end_col_offset :].decode()
        about = rest.partition("# ")[2]
        changes += [evolve(c, about=about) if about else c for c in _changes(statement)]
    return changes


def read_literal(text: str) -> Any:
    match _parse(text):
        case [ast.Expr(node)]:
            return _value(node)
    raise StateError(f"not a literal: {text[:80]}")


def read_arguments(text: str) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Read a call's arguments back from the text that `render_arguments` wrote."""
    match _parse(f"call({text})"):
        case [ast.Expr(ast.Call(args=args, keywords=keywords))]:
            return tuple(map(_value, args)), {str(k.arg): _value(k.value) for k in keywords}
    raise StateError(f"not the arguments of a call: {text[:80]}")


def _parse(text: str) -> list[ast.stmt]:
    try:
        return parse_python(text).body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise StateError(f"not valid Python: {error}") from None


def _changes(statement: ast.stmt) -> list[Change]:
    match statement:
        case ast.Delete([ast.Subscript() as target]):
            return [Delete(_path(target))]
        case ast.Assign([ast.Subscript() as target], value):
            return _assigned(_path(target), value)
        case ast.AugAssign(ast.Subscript() as target, ast.Add(), ast.List([item])) if (
            source := _popped(item)
        ):
            return [Move(_path(target), source, appends=True)]
        case ast.AugAssign(ast.Subscript() as target, ast.Add(), value):
            if isinstance(more := _value(value), list | str):
                return [Extend(_path(target), more)]
        case ast.AugAssign(ast.Subscript() as target, ast.BitOr(), ast.Dict() as fields):
            return [Assign((*_path(target), key), item) for key, item in _value(fields).items()]
    raise StateError(f"line {statement.lineno} is not an assignment or a del under session")


def _assigned(path: KeyPath, value: ast.expr) -> list[Change]:
    match path[-1], value:
        case slice(), ast.List([item]) if source := _popped(item):
            return [Move(path, source)]
        case str(), _ if source := _popped(value):
            return [Move(path, source)]
    return _read_replacements(path, value) or [Assign(path, _value(value))]


def _popped(node: ast.expr) -> KeyPath | None:
    match node:
        case ast.Call(ast.Attribute(owner, "pop"), [ast.Constant() as key], []):
            return (*_path(owner), _key(key))
    return None


def _read_replacements(path: KeyPath, node: ast.expr) -> list[Change]:
    """Read a chain `path.replace(...).replace(...)`, whose last call is the outermost node."""
    found: list[Change] = []
    while True:
        match node:
            case ast.Call(
                ast.Attribute(owner, "replace"),
                [ast.Constant(str(old)), ast.Constant(str(new))],
                [],
            ):
                found, node = [Replace(path, old, new), *found], owner
            case _ if found and _path(node) != path:
                raise StateError(f"line {node.lineno} assigns the edit of another string")
            case _:
                return found


def _path(node: ast.expr) -> KeyPath:
    keys = []
    while isinstance(node, ast.Subscript):
        keys.append(_key(node.slice))
        node = node.value
    if not (isinstance(node, ast.Name) and node.id == "session"):
        raise StateError(f"line {node.lineno} changes something other than session")
    return tuple(reversed(keys))


def _key(node: ast.expr) -> Key:
    match node:
        case ast.Constant(str() | int() as key):
            return key
        case ast.Slice(lower, upper, None):
            return slice(_value(lower) if lower else 0, upper and _value(upper))
    raise StateError(f"line {node.lineno} has a key that is not a string, an index or a slice")


def _value(node: ast.expr | None) -> Any:
    match node:
        case ast.Constant(None | str() | int() | float() as value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
            return -number
        case ast.List(items):
            return [_value(item) for item in items]
        case ast.Dict(keys, items) if all(isinstance(key, ast.Constant) for key in keys):
            return {_value(key): _value(item) for key, item in zip(keys, items, strict=True)}
        case ast.Call(ast.Name("float"), [ast.Constant("inf" | "-inf" | "nan" as name)], []):
            return float(name)
    raise StateError(f"line {getattr(node, 'lineno', 1)} holds something other than plain data")
