"""The names and types in a tool's signature: how they are written for a model, and checked.

To a cell, a record (such as a dataclass) is a dict, and an enum is its value. So signatures are
written in those terms, and a call's plain data is converted to what the annotations ask for. A JSON
Schema that a cell gave can be checked against in the same way.
"""

import dataclasses
import decimal
import enum
import functools
import inspect
import itertools
import json
import keyword
import operator
import os
import pathlib
import re
import types
import typing
import unicodedata
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import MISSING
from typing import TYPE_CHECKING, Annotated, Any

import attrs

from addenda._util.aio import do_nothing
from addenda._util.log import ignoring
from addenda._util.wording import clipped
from addenda.context._data._plain import Data, bulk_kind, copy_plain, to_plain, to_rich
from addenda.errors import ConfigError, StateError

if TYPE_CHECKING:
    from pydantic import TypeAdapter, ValidationError

_TAKEN = ("session", "tools", "recall")
_BOUNDS = {
    "gt": "> {}",
    "ge": ">= {}",
    "lt": "< {}",
    "le": "<= {}",
    "multiple_of": "a multiple of {}",
    "min_length": "length >= {}",
    "max_length": "length <= {}",
    "pattern": "matches {}",
}
_SIMPLE = (type(None), bool, int, float, str, decimal.Decimal)
_NOTE_CHARS = 300
_MOST_DEFINED = 20  # records and enums, for one tool
_LINE_CHARS = 2000
_UNIONS = (typing.Union, types.UnionType)
_UNCHECKED = (Any, object, inspect.Parameter.empty)
_UNKNOWN_KEY = ("extra_forbidden", "unexpected_keyword_argument")  # kinds of pydantic's errors
_MOST_CHARS = 20_000  # of a JSON Schema
_MOST_REFERENCES = 100_000  # that are followed for one value, since a few can stand for billions


# Names and signatures


def python_name(name: str) -> str:
    """Turn a tool's name into a Python identifier.

    `shell/run` is `shell_run`, `find-terms` is `find_terms`, and `ask?` is `ask`.
    """
    text = re.sub(r"\W+", "_", unicodedata.normalize("NFKC", name).rstrip("?!"))
    text = f"_{text}" if text[:1].isdigit() else text
    text = f"{text}_" if keyword.iskeyword(text) else text
    if not text.isidentifier() or not text.strip("_") or text.startswith("__") or text in _TAKEN:
        raise ConfigError(f"{name!r} cannot be the name of a tool")
    return text


def name_of(function: Callable[..., Any]) -> str:
    name = getattr(function, "__name__", None)
    if not callable(function) or not isinstance(name, str) or name == "<lambda>":
        raise ConfigError(f"a tool must be a function with a name, which {function!r} is not")
    return name


def render_signature(signature: inspect.Signature) -> str:
    """Write a signature as in a `def`.

    Postponed annotations lose their quotes, and anything that varies by run is left out.
    """
    parameters = [
        p.replace(annotation=_annotation(p.annotation), default=shown_default(p.default))
        for p in signature.parameters.values()
    ]
    returned = _annotation(signature.return_annotation)
    return str(
        inspect.Signature(parameters, return_annotation=returned, __validate_parameters__=False)
    )


class _Text(str):
    __repr__ = str.__str__


def _annotation(annotation: object) -> object:
    if annotation is inspect.Parameter.empty:
        return annotation
    if typing.get_origin(annotation) is typing.Annotated:
        kind, *metadata = typing.get_args(annotation)
        note = clipped("; ".join(dict.fromkeys(_notes(metadata))), _NOTE_CHARS)
        return _Text(f"Annotated[{_annotation(kind)}, {note!r}]") if note else _annotation(kind)
    if annotation == dict[str, Any]:
        return _Text("dict")  # it says no more
    text = _without_modules(annotation)
    for inner in _annotated_in(annotation):
        text = text.replace(_without_modules(inner), str(_annotation(inner)))
    return _Text(text)


def _without_modules(annotation: object) -> str:
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    return re.sub(r"""('[^']*'|"[^"]*")|(?:[A-Za-z_]\w*\.|<locals>\.)+(?=[\w<])""", r"\1", text)


def _annotated_in(annotation: object) -> Iterator[object]:
    for inner in typing.get_args(annotation):
        yield from [inner] if typing.get_origin(inner) is typing.Annotated else _annotated_in(inner)


def _notes(metadata: Iterable[object]) -> Iterator[str]:
    """What a type's metadata says of a value: pydantic's `Field`, its constraints, or a text."""
    for item in metadata:
        if isinstance(text := getattr(item, "description", item), str):
            yield " ".join(text.split())
        for name, form in _BOUNDS.items():
            if (bound := getattr(item, name, None)) is not None:
                yield form.format(getattr(bound, "pattern", bound))
        if isinstance(inner := getattr(item, "metadata", None), list):
            yield from _notes(inner)


def shown_default(value: object) -> object:
    """A default as it is shown: itself if it is short and simple, else `...`.

    Other defaults may hold an address, or a secret.
    """
    value = value.value if isinstance(value, enum.Enum) else value
    simple = type(value) in _SIMPLE or value is inspect.Parameter.empty
    return value if simple and (type(value) is not str or len(value) <= 16) else _Text("...")


# Records and enums


@attrs.frozen
class Field:
    """One field of a record, whichever library defined the record."""

    name: str
    hint: Any
    needed: bool
    keyword: str | None  # by which the record's constructor takes it
    default: Any  # the library's own marker, if it has none or a factory makes it


def definitions(annotations: Iterable[Any]) -> list[str]:
    """Write a line that defines each record and enum in the annotations, at any depth."""
    lines: dict[type, str] = {}
    for kind in _classes_in(annotations):
        if len(lines) == _MOST_DEFINED:
            break
        if issubclass(kind, enum.Enum):
            values = ", ".join(repr(member.value) for member in kind)
            lines[kind] = f"{kind.__name__} = Literal[{values}]"
        elif issubclass(kind, uuid.UUID | pathlib.PurePath):
            lines[kind] = f"{kind.__name__} = str"
        elif fields := fields_of(kind):
            lines[kind] = f"{kind.__name__} = TypedDict[{{{', '.join(_entries(kind, fields))}}}]"
    return [clipped(line, _LINE_CHARS) for line in lines.values()]


def _classes_in(annotations: Iterable[Any]) -> Iterator[type]:
    """Each class in the annotations and in their records' fields, once, the outermost first."""
    seen, pending = set[type](), list(annotations)
    for annotation in pending:
        kind = typing.get_origin(annotation) or annotation
        kind = type(kind) if isinstance(kind, enum.Enum) else kind  # in a `Literal`
        pending += typing.get_args(annotation)
        if isinstance(kind, type) and kind not in seen:
            seen.add(kind)
            pending += (field.hint for field in fields_of(kind))
            yield kind


def _derived_fields(kind: type) -> Iterator[str]:
    """The names of the fields that a record works out itself, so that nobody can set them."""
    yield from (field.name for field in fields_of(kind) if not field.keyword)
    yield from getattr(getattr(kind, "__pydantic_decorators__", None), "computed_fields", ())


def fields_of(kind: Any) -> list[Field]:
    """The fields of a dataclass, an attrs class, a pydantic model, a named tuple or a TypedDict."""
    found: list[tuple[str, bool, str | None, Any]]
    if dataclasses.is_dataclass(kind):
        found = [
            (
                f.name,
                f.default is f.default_factory is MISSING,
                f.name if f.init else None,
                f.default,
            )
            for f in dataclasses.fields(kind)
        ]
    elif attrs.has(kind):
        found = [
            (f.name, f.default is attrs.NOTHING, f.alias if f.init else None, f.default)
            for f in attrs.fields(kind)
        ]
    elif hasattr(kind, "__pydantic_fields__"):
        found = [
            (name, f.is_required(), name, f.default) for name, f in kind.__pydantic_fields__.items()
        ]
    elif hasattr(kind, "_field_defaults"):
        defaults = kind._field_defaults
        found = [(n, n not in defaults, n, defaults.get(n, MISSING)) for n in kind._fields]
    elif hasattr(kind, "__required_keys__"):
        found = [(n, n in kind.__required_keys__, n, MISSING) for n in kind.__annotations__]
    else:
        return []
    hints = hints_of(kind)
    return [Field(facts[0], hints.get(facts[0], Any), *facts[1:]) for facts in found]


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


# Checking against an annotation


class Checker:
    """Checks values against one annotation, and states the annotation as a JSON schema.

    pydantic does the work, but is slow to import, so a value that is plainly right passes without
    it.
    """

    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation

    @classmethod
    def insisting(cls, annotation: Any, name: str) -> "Checker":
        """Make a checker, but refuse an annotation that cannot be checked.

        The plain constructor would let any value pass for such an annotation.
        """
        if isinstance(annotation, str | dict) or _adapter_for(annotation) is None:
            raise ConfigError(
                f"{name} must be a type that data can stand for, such as a dataclass or "
                f"list[int], not {annotation!r:.80}"
            )
        return cls(annotation)

    def check(self, value: Any, name: str) -> Any:
        """Convert `value` to the annotation's type, such as a date, or raise `TypeError`."""
        if self.annotation in _UNCHECKED or type(value) in _members(self.annotation):
            return value
        import pydantic

        try:
            return self._validated(value)
        except pydantic.ValidationError as error:
            with ignoring(pydantic.ValidationError, StateError):  # such as a date, for a `str`
                return self._validated(to_plain(value))
            wrong = (
                name + "".join(f"[{key!r}]" for key in problem["loc"]) + f": {problem['msg']}"
                for problem in error.errors()[:5]
            )
            raise TypeError("; ".join(wrong)) from None

    def _validated(self, value: Any) -> Any:
        """Validate `value`, also where it differs from its type only as any value does in a cell.

        There a record has its fields' own names and its derived fields, and a tuple, an enum or a
        UUID is a list, a value or a text. pydantic's strict mode allows those only in JSON.
        """
        import pydantic
        import pydantic_core

        validate = functools.partial(self._adapter.validate_python, by_name=True)
        with ignoring(pydantic.ValidationError):
            return validate(value)
        try:
            result = validate(value, strict=False)
        except pydantic.ValidationError as error:
            value = self._as_input(value, error)
            result = validate(value, strict=False)
        try:
            return validate(value)
        except pydantic.ValidationError as error:
            try:
                text = pydantic_core.to_json(value, bytes_mode="base64")
            except pydantic_core.PydanticSerializationError:
                raise error from None
        self._adapter.validate_json(text, by_name=True)  # so a strict int is still never "5"
        return result

    def _as_input(self, value: Any, error: "ValidationError") -> Any:
        """A copy of `value`, changed where `error` shows that a field goes in unlike it came out.

        A derived field is dropped, a `Json` field is text, and a `Literal` of an enum is a member.
        """
        kinds = list(_classes_in([self.annotation]))
        derived = {name for kind in kinds for name in _derived_fields(kind)}
        members = [member for kind in kinds if issubclass(kind, enum.Enum) for member in kind]
        value = copy_plain(value)
        for problem in error.errors():
            *path, key = problem["loc"] or [""]
            record = value
            for step in path:
                with ignoring(LookupError, TypeError):  # a step may only name a union's member
                    record = record[step]
            if not isinstance(record, dict) or key not in record:
                continue
            if problem["type"] in _UNKNOWN_KEY and key in derived:
                del record[key]
            elif problem["type"] == "json_type":
                record[key] = json.dumps(record[key], default=str)
            elif problem["type"] == "literal_error":
                allowed = (member for member in members if repr(member) in problem["msg"])
                record[key] = next((m for m in allowed if m.value == record[key]), record[key])
        return value

    @property
    def takes_text(self) -> bool:
        return str in _members(self.annotation)

    def schema(self) -> dict[str, Any]:
        """The annotation as a JSON schema, with any definitions under "$defs"."""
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


def as_data(checked: Any, given: Any) -> Any:
    """What checking made of `given`, as data. A part whose type is not data stays as it was given.

    A record has the fields that were given, even those that it hides when it is dumped, and its
    fixed defaults. What it makes up, such as a new id, is left out, since that differs each time.
    """
    if checked is given:
        return given
    if getattr(checked, "__pydantic_root_model__", False):
        return as_data(checked.root, given)
    if isinstance(given, dict) and (fields := fields_of(type(checked))):
        were_set = {*given, *getattr(checked, "model_fields_set", ())}
        return given | {
            field.name: as_data(value, given.get(field.name))
            for field in fields
            if (value := getattr(checked, field.name, None)) is field.default
            or field.name in were_set
        }
    if isinstance(given, dict) and isinstance(checked, dict) and given.keys() == checked.keys():
        return {key: as_data(checked[key], item) for key, item in given.items()}
    if isinstance(given, list) and type(checked) in (list, tuple) and len(given) == len(checked):
        return [*map(as_data, checked, given)]
    with ignoring(StateError):
        return to_rich(checked)
    return given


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
    """Whether an annotation has a path type anywhere in it, the fields of records included."""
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
    """Restate an annotation, at any depth, in types that pydantic can check.

    pydantic knows no attrs classes, nor `typing.TypedDict` before Python 3.12.
    """
    import pydantic
    import typing_extensions

    if kind := bulk_kind(typing.get_origin(annotation) or annotation):
        named = pydantic.WithJsonSchema({"title": " ".join(kind)})
        return Annotated[Any, pydantic.AfterValidator(functools.partial(_of_kind, kind)), named]
    if annotation in within:  # a record that holds its own kind
        checker = Checker(annotation)
        return Annotated[
            Any,
            pydantic.AfterValidator(lambda v: checker._adapter.validate_python(v, by_name=True)),
        ]
    fields = fields_of(annotation) if isinstance(annotation, type) else []
    if fields and not issubclass(annotation, pydantic.BaseModel):
        keys, keywords = {}, {field.name: field.keyword or "" for field in fields}
        for field in fields:
            if field.keyword:
                hint = _with_stand_ins(field.hint, (*within, annotation))
                if field.keyword != field.name:
                    hint = Annotated[hint, pydantic.Field(alias=field.keyword)]
                keys[field.name] = hint if field.needed else typing.NotRequired[hint]

        def build(data: Data) -> Any:
            return annotation(**{keywords[name]: item for name, item in data.items()})

        make_typed_dict: Any = typing_extensions.TypedDict
        stand_in = make_typed_dict(annotation.__name__, keys)
        return Annotated[stand_in, pydantic.AfterValidator(build)]
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    inner = tuple(_with_stand_ins(argument, within) for argument in arguments)
    if all(map(operator.is_, inner, arguments)):
        return annotation
    return functools.reduce(operator.or_, inner) if origin in _UNIONS else origin[inner]


def _of_kind(kind: tuple[str, str], value: Any) -> Any:
    if bulk_kind(type(value)) != kind:
        raise ValueError(f"it must be a {' '.join(kind)}, not {type(value).__name__}")
    return value


# Checking against a JSON Schema


class JsonSchema:
    """Checks values against a JSON Schema that a cell gave, in place of a `Checker`.

    The model wrote the schema, and the check runs on the host. So nothing is fetched for a `$ref`,
    and `pattern` is not checked, since a regex can take for ever.
    """

    takes_text = False

    def __init__(self, schema: Data) -> None:
        import jsonschema

        self._schema = to_plain(schema, "schema")
        if len(text := json.dumps(self._schema)) > _MOST_CHARS or '"patternProperties"' in text:
            raise ValueError(
                f"a schema has up to {_MOST_CHARS:,} characters, and no patternProperties"
            )
        try:
            jsonschema.Draft202012Validator.check_schema(self._schema, format_checker=None)
        except jsonschema.SchemaError as error:
            raise ValueError(f"schema is not a JSON Schema: {error.message:.300}") from None

    def schema(self) -> Data:
        return dict(self._schema)

    def check(self, value: Any, name: str) -> Any:
        """Return `value` as plain data, or raise `TypeError` if it does not fit the schema."""
        import jsonschema
        import referencing

        standard, followed = jsonschema.Draft202012Validator, itertools.count()

        def follow(*arguments: Any) -> Iterator[Any]:
            if next(followed) > _MOST_REFERENCES:
                raise RecursionError
            yield from standard.VALIDATORS["$ref"](*arguments)

        keywords = {"$ref": follow, "$dynamicRef": do_nothing, "pattern": do_nothing}
        schema = _without_dialects(self._schema)
        validator = jsonschema.validators.extend(standard, keywords)
        plain = to_plain(value, name)
        try:
            error = next(
                validator(schema, registry=referencing.Registry()).iter_errors(plain), None
            )
        except (RecursionError, referencing.exceptions.Unresolvable):
            raise TypeError("the schema has a $ref that cannot be followed") from None
        if error:
            path = "".join(f"[{key!r}]" for key in error.absolute_path)
            raise TypeError(f"{name}{path}: {error.message:.300}")
        return plain


def _without_dialects(node: Any) -> Any:
    """Return a schema without its `$schema` keys, at any depth.

    One of those would bring the library's own validator back, with all of its keywords.
    """
    if isinstance(node, dict):
        return {key: _without_dialects(item) for key, item in node.items() if key != "$schema"}
    return [*map(_without_dialects, node)] if isinstance(node, list) else node
