"""Annotations at work: checking plain data against one, and stating one as a JSON schema."""

import functools
import inspect
import operator
import os
import types
import typing
from typing import TYPE_CHECKING, Annotated, Any

from addenda._util.log import ignoring
from addenda.context._api import bulk_kind, to_plain
from addenda.errors import ConfigError, StateError
from addenda.tools._records import fields_of, hints_of

if TYPE_CHECKING:
    from pydantic import TypeAdapter

_UNIONS = (typing.Union, types.UnionType)
_UNCHECKED = (Any, object, inspect.Parameter.empty)


class Checker:
    """pydantic does the work, but is slow to import, so plainly right values never meet it."""

    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation

    @classmethod
    def insisting(cls, annotation: Any, name: str) -> "Checker":
        """Refuses an annotation that cannot be checked, where otherwise any value would pass."""
        if isinstance(annotation, str | dict) or _adapter_for(annotation) is None:
            raise ConfigError(
                f"{name} must be a type that data can stand for, such as a dataclass or "
                f"list[int], not {annotation!r:.80}"
            )
        return cls(annotation)

    def check(self, value: Any, name: str) -> Any:
        """`value` as the annotation wants it, such as a date or a dataclass, or a `TypeError`."""
        if self.annotation in _UNCHECKED or type(value) in _members(self.annotation):
            return value
        import pydantic

        try:
            return self._adapter.validate_python(value)
        except pydantic.ValidationError as error:
            with ignoring(pydantic.ValidationError, StateError):  # such as a date, for a `str`
                return self._adapter.validate_python(to_plain(value))
            wrong = (
                name + "".join(f"[{key!r}]" for key in problem["loc"]) + f": {problem['msg']}"
                for problem in error.errors()[:5]
            )
            raise TypeError("; ".join(wrong)) from None

    @property
    def takes_text(self) -> bool:
        return str in _members(self.annotation)

    def schema(self) -> dict[str, Any]:
        """With any definitions under "$defs"."""
        import pydantic

        try:
            return self._adapter.json_schema()
        except pydantic.PydanticUserError:
            return {}

    @functools.cached_property
    def _adapter(self) -> "TypeAdapter[Any]":
        import pydantic

        unresolved = isinstance(self.annotation, str) or self.annotation in _UNCHECKED
        return (None if unresolved else _adapter_for(self.annotation)) or pydantic.TypeAdapter(Any)


def _adapter_for(annotation: Any) -> "TypeAdapter[Any] | None":
    import pydantic
    import typing_extensions

    make_alias: Any = typing_extensions.TypeAliasType  # a bare record would take no config
    for restated in (False, True):
        with ignoring(Exception):  # it fails in many ways on what it does not know
            alias = make_alias("Value", _with_stand_ins(annotation, ()) if restated else annotation)
            # A misspelt key must not quietly leave its field at the default.
            adapter = pydantic.TypeAdapter[Any](alias, config={"extra": "forbid"})
            if getattr(adapter, "pydantic_complete", True):  # else a name in it is unknown
                return adapter
    return None


def is_path(annotation: Any, within: tuple[type, ...] = ()) -> bool:
    """Whether a path is anywhere in it, the fields of records included."""
    if isinstance(annotation, str):
        return "Path" in annotation
    kind, parts = typing.get_origin(annotation) or annotation, list(typing.get_args(annotation))
    if isinstance(kind, type) and kind not in within:
        if issubclass(kind, os.PathLike):
            return True
        own = (base for base in kind.__mro__ if not base.__module__.startswith("pydantic"))
        hints = hints_of(kind)
        parts += (hints.get(name) for base in own for name in inspect.get_annotations(base))
        within = (*within, kind)
    return kind is not typing.Literal and any(is_path(part, within) for part in parts)


def _members(annotation: Any) -> tuple[Any, ...]:
    return (
        typing.get_args(annotation) if typing.get_origin(annotation) in _UNIONS else (annotation,)
    )


def _with_stand_ins(annotation: Any, within: tuple[type, ...]) -> Any:
    """pydantic knows no attrs classes, nor before 3.12 `typing.TypedDict`, at any depth."""
    import pydantic
    import typing_extensions

    if kind := bulk_kind(typing.get_origin(annotation) or annotation):
        named = pydantic.WithJsonSchema({"title": " ".join(kind)})
        return Annotated[Any, pydantic.AfterValidator(functools.partial(_of_kind, kind)), named]
    if annotation in within:  # a record that holds its own kind
        checker = Checker(annotation)
        return Annotated[
            Any, pydantic.AfterValidator(lambda v: checker._adapter.validate_python(v))
        ]
    fields = fields_of(annotation) if isinstance(annotation, type) else []
    if fields and not issubclass(annotation, pydantic.BaseModel):
        keys = {}
        for field in fields:
            if field.keyword:
                hint = _with_stand_ins(field.hint, (*within, annotation))
                keys[field.keyword] = hint if field.needed else typing.NotRequired[hint]
        make_typed_dict: Any = typing_extensions.TypedDict
        stand_in = make_typed_dict(annotation.__name__, keys)
        return Annotated[stand_in, pydantic.AfterValidator(lambda data: annotation(**data))]
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    inner = tuple(_with_stand_ins(argument, within) for argument in arguments)
    if all(map(operator.is_, inner, arguments)):
        return annotation
    return functools.reduce(operator.or_, inner) if origin in _UNIONS else origin[inner]


def _of_kind(kind: tuple[str, str], value: Any) -> Any:
    if bulk_kind(type(value)) != kind:
        raise ValueError(f"it must be a {' '.join(kind)}, not {type(value).__name__}")
    return value
