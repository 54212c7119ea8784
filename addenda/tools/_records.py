"""What the names in a signature stand for. To a cell, a record is a dict and an enum its value."""

import dataclasses
import enum
import inspect
import pathlib
import typing
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import MISSING
from typing import Any

import attrs

from addenda._util.log import ignoring
from addenda._util.wording import clipped
from addenda.tools._names import render_signature

_MOST_DEFINED = 20
_LINE_CHARS = 2000


@attrs.frozen
class Field:
    """One field of a record, whichever library defined the record."""

    name: str
    hint: Any
    needed: bool
    keyword: str | None  # by which the record's constructor takes it


def definitions(annotations: Iterable[Any]) -> list[str]:
    """A line for each record and enum in these, at any depth."""
    lines: dict[type, str] = {}
    pending = list(annotations)
    while pending and len(lines) < _MOST_DEFINED:
        annotation = pending.pop(0)
        kind = typing.get_origin(annotation) or annotation
        pending += typing.get_args(annotation)
        if not isinstance(kind, type) or kind in lines:
            continue
        if issubclass(kind, enum.Enum):
            values = ", ".join(repr(member.value) for member in kind)
            lines[kind] = f"{kind.__name__} = Literal[{values}]"
        elif issubclass(kind, uuid.UUID | pathlib.PurePath):
            lines[kind] = f"{kind.__name__} = str"
        elif fields := fields_of(kind):
            pending += (field.hint for field in fields)
            lines[kind] = f"{kind.__name__} = TypedDict[{{{', '.join(_entries(kind, fields))}}}]"
    return [clipped(line, _LINE_CHARS) for line in lines.values()]


def fields_of(kind: Any) -> list[Field]:
    """Those of a dataclass, an attrs class, a pydantic model, a named tuple or a TypedDict."""
    found: list[tuple[str, bool, str | None]]
    if dataclasses.is_dataclass(kind):
        found = [
            (f.name, f.default is f.default_factory is MISSING, f.name if f.init else None)
            for f in dataclasses.fields(kind)
        ]
    elif attrs.has(kind):
        found = [
            (f.name, f.default is attrs.NOTHING, f.alias if f.init else None)
            for f in attrs.fields(kind)
        ]
    elif hasattr(kind, "__pydantic_fields__"):
        found = [(name, f.is_required(), name) for name, f in kind.__pydantic_fields__.items()]
    elif hasattr(kind, "_field_defaults"):
        found = [(name, name not in kind._field_defaults, name) for name in kind._fields]
    elif hasattr(kind, "__required_keys__"):
        found = [(name, name in kind.__required_keys__, name) for name in kind.__annotations__]
    else:
        return []
    hints = hints_of(kind)
    return [Field(name, hints.get(name, Any), needed, keyword) for name, needed, keyword in found]


def hints_of(kind: type) -> dict[str, Any]:
    with ignoring(Exception):  # a name that is only imported for type checkers
        return typing.get_type_hints(kind)
    bases = reversed(kind.__mro__)
    return {name: hint for base in bases for name, hint in inspect.get_annotations(base).items()}


def _entries(kind: Any, fields: list[Field]) -> Iterator[str]:
    """Each field as a model reads it, with its description and its bounds."""
    noted = {}
    with ignoring(Exception):  # as in `hints_of`
        noted = typing.get_type_hints(kind, include_extras=True)
    for field in fields:
        hint = noted.get(field.name, field.hint)
        while typing.get_origin(hint) in (typing.Required, typing.NotRequired):
            (hint,) = typing.get_args(hint)
        if info := getattr(kind, "__pydantic_fields__", {}).get(field.name):
            hint = typing.Annotated[field.hint, info]
        text = render_signature(inspect.Signature(return_annotation=hint)).removeprefix("() -> ")
        yield f"{field.name!r}: {text if field.needed else f'NotRequired[{text}]'}"
