"""A tool's name in Python, and how it is written for a model."""

import inspect
import keyword
import re
import typing
import unicodedata
from collections.abc import Callable
from typing import Any

from addenda.errors import ConfigError

_TAKEN = ("session", "tools", "recall")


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
    return str(signature.replace(parameters=parameters, return_annotation=returned))


class _Text(str):
    __repr__ = str.__str__


def _annotation(annotation: object) -> object:
    if annotation is inspect.Parameter.empty:
        return annotation
    if typing.get_origin(annotation) is typing.Annotated:
        return _annotation(typing.get_args(annotation)[0])
    if annotation == dict[str, Any]:
        return _Text("dict")  # it says no more
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    return _Text(
        re.sub(r"""('[^']*'|"[^"]*")|(?:[A-Za-z_]\w*\.|<locals>\.)+(?=[\w<])""", r"\1", text)
    )


def _default(value: object) -> object:
    """Only short, simple defaults are shown: others may hold an address, or a secret."""
    simple = (
        value is None or type(value) in (bool, int, float, str) or value is inspect.Parameter.empty
    )
    return value if simple and (type(value) is not str or len(value) <= 16) else _Text("...")
