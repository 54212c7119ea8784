"""Frozen classes as JSON data, and back, with nothing coerced."""

import re
from typing import Any, TypeVar

import cattrs
from cattrs.gen import make_dict_structure_fn, make_dict_unstructure_fn, override

from addenda.context._api import Image, Place, System

T = TypeVar("T")


def unstructured(value: object) -> Any:
    """`value` as JSON data. Fields at their default are left out."""
    return _CONVERTER.unstructure(value)


def structured(fields: object, kind: type[T], name: str) -> T:
    """JSON data as a `kind`, with nothing coerced. A `ValueError` says what is wrong."""
    try:
        return _CONVERTER.structure(fields, kind)
    except Exception as error:
        why = cattrs.transform_error(error, name)[0]
        raise ValueError(re.sub(r"(?s)^unknown error .* @", "invalid value @", why)[:300]) from None


def _exactly(value: Any, kind: type) -> Any:
    if type(value) is not kind and (type(value), kind) != (int, float):
        raise TypeError(f"expected {kind.__name__}")
    if type(value) is int and value.bit_length() > 63:
        raise ValueError("too large")
    return kind(value)


_CONVERTER = cattrs.Converter(omit_if_default=True)
_CONVERTER.register_unstructure_hook(Place, str)
_CONVERTER.register_structure_hook(Place, lambda text, _: Place.parse(text))
for _kind in (str, int, float, bool):
    _CONVERTER.register_structure_hook(_kind, _exactly)
_NO_BYTES: dict[str, Any] = {"_source": override(omit=True)}  # which are in the blob store
_CONVERTER.register_unstructure_hook(
    Image, make_dict_unstructure_fn(Image, _CONVERTER, **_NO_BYTES)
)
_CONVERTER.register_structure_hook(Image, make_dict_structure_fn(Image, _CONVERTER, **_NO_BYTES))
# Formats 1 and 2 stated no name for the tool, which was always "python".
_CONVERTER.register_unstructure_hook(
    System,
    make_dict_unstructure_fn(
        System, _CONVERTER, _cattrs_omit_if_default=True, tool_name=override(omit_if_default=False)
    ),
)
_read_system = make_dict_structure_fn(System, _CONVERTER)
_CONVERTER.register_structure_hook(
    System, lambda fields, _: _read_system({"tool_name": "python", **fields}, System)
)
