"""Annotations at work: checking plain data against one, and stating one as a JSON schema."""

import functools
import inspect
import operator
import os
import types
import typing
from typing import TYPE_CHECKING, Annotated, Any

import attrs

if TYPE_CHECKING:
    from pydantic import TypeAdapter

_UNIONS = (typing.Union, types.UnionType)
_UNCHECKED = (Any, object, inspect.Parameter.empty)


class Checker:
    """pydantic does the work, but is slow to import, so plainly right values never meet it."""

    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation

    def check(self, value: Any, name: str) -> Any:
        """`value` as the annotation wants it, such as a date or a dataclass, or a `TypeError`."""
        if self.annotation in _UNCHECKED or type(value) in _members(self.annotation):
            return value
        import pydantic

        try:
            return self._adapter.validate_python(value)
        except pydantic.ValidationError as error:
            wrong = (
                name + "".join(f"[{key!r}]" for key in problem["loc"]) + f": {problem['msg']}"
                for problem in error.errors()[:5]
            )
            raise TypeError("; ".join(wrong)) from None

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
        try:
            return pydantic.TypeAdapter(Any if unresolved else _for_pydantic(self.annotation, ()))
        except (pydantic.PydanticUserError, NameError):  # a type that data cannot stand for
            return pydantic.TypeAdapter(Any)


def is_path(annotation: Any, within: tuple[type, ...] = ()) -> bool:
    """Whether a path is anywhere in it, the fields of records included."""
    if isinstance(annotation, str):
        return "Path" in annotation
    kind, parts = typing.get_origin(annotation) or annotation, list(typing.get_args(annotation))
    if isinstance(kind, type) and kind not in within:
        if issubclass(kind, os.PathLike):
            return True
        own = (base for base in kind.__mro__ if not base.__module__.startswith("pydantic"))
        parts += (hint for base in own for hint in inspect.get_annotations(base).values())
        within = (*within, kind)
    return kind is not typing.Literal and any(is_path(part, within) for part in parts)


def _members(annotation: Any) -> tuple[Any, ...]:
    return (
        typing.get_args(annotation) if typing.get_origin(annotation) in _UNIONS else (annotation,)
    )


def _for_pydantic(annotation: Any, within: tuple[type, ...]) -> Any:
    """pydantic knows no attrs classes, nor before 3.12 `typing.TypedDict`. These stand in."""
    import pydantic
    import typing_extensions

    if isinstance(annotation, type) and (attrs.has(annotation) or typing.is_typeddict(annotation)):
        if annotation in within:
            return Any
        hints = typing.get_type_hints(annotation)
        hints = {name: _for_pydantic(hint, (*within, annotation)) for name, hint in hints.items()}
        if attrs.has(annotation):
            fields = [field for field in attrs.fields(annotation) if field.init]
            optional = {f.alias for f in fields if f.default is not attrs.NOTHING}
            hints = {field.alias: hints.get(field.name, Any) for field in fields}
        else:
            optional = set(vars(annotation)["__optional_keys__"])
        keys = {n: typing.NotRequired[hint] if n in optional else hint for n, hint in hints.items()}
        make_typed_dict: Any = typing_extensions.TypedDict
        stand_in = make_typed_dict(annotation.__name__, keys)
        return Annotated[stand_in, pydantic.AfterValidator(lambda data: annotation(**data))]
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    inner = tuple(_for_pydantic(argument, within) for argument in arguments)
    if all(map(operator.is_, inner, arguments)):
        return annotation
    return functools.reduce(operator.or_, inner) if origin in _UNIONS else origin[inner]
