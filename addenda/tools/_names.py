"""A tool's name in Python, and how it is written for a model."""

import inspect
import keyword
import re
import typing
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from addenda._util.wording import clipped
from addenda.errors import ConfigError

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
_NOTE_CHARS = 300


def python_name(name: str) -> str:
    """`shell/run` is `shell_run`, `find-terms` is `find_terms`, and `ask?` is `ask`."""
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
    """As in a `def`, without quotes around postponed annotations or anything that varies by run."""
    parameters = [
        p.replace(annotation=_annotation(p.annotation), default=_default(p.default))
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


def _default(value: object) -> object:
    """Only short, simple defaults are shown: others may hold an address, or a secret."""
    simple = (
        value is None or type(value) in (bool, int, float, str) or value is inspect.Parameter.empty
    )
    return value if simple and (type(value) is not str or len(value) <= 16) else _Text("...")
