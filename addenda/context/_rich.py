"""Rich data: plain data, with bytes, dates, decimals, arrays and frames left as they are.

It is what tools take and give, and what `finish` and `get` bring out. A dict's keys may also be
numbers, None or dates. The session dict stays plain, since a prompt must be able to state it.
"""

import datetime
import decimal
import sys
from typing import Any

from addenda.context._plain import MAX_ITEMS, Converter, Unfit, has_own_converter

# By the library's name, its classes that cross in bulk. None of these libraries is imported here.
BULK = {
    "numpy": ("ndarray",),
    "pandas": ("DataFrame", "Series"),
    "polars": ("DataFrame", "Series"),
    "pyarrow": ("Table",),
}
_SMALL_LEAVES = (bytes, datetime.date, datetime.time, datetime.timedelta, decimal.Decimal)
_KEYS = (str, int, float, type(None), datetime.date)
_SHOWN_BYTES = 200


def to_rich(value: object, name: str = "value") -> Any:
    """A copy of `value`'s containers as rich data, or a `StateError` with the path at fault."""
    return RichConverter(named_tuples_are_records=True).convert_named(value, name)


def bulk_kind(kind: object) -> tuple[str, str] | None:
    """The library and the class, if `kind` is a frame's, a column's or an array's."""
    for library, names in BULK.items():
        for name in names if library in sys.modules else ():
            known = getattr(sys.modules[library], name, None)
            if isinstance(kind, type) and isinstance(known, type) and issubclass(kind, known):
                return library, name
    return None


def describe_bulk(value: Any) -> str | None:
    """What stands in a text for a value that is too large to write out. None for any other."""
    if isinstance(value, bytes) and len(value) > _SHOWN_BYTES:
        return f"<{len(value):,} bytes>"
    if kind := bulk_kind(type(value)):
        return f"<{' '.join(kind)} of {' x '.join(map(str, value.shape))}>"
    return None


class RichConverter(Converter):
    """`is_plain` says afterwards whether it met nothing but plain data."""

    def __init__(self, *, named_tuples_are_records: bool) -> None:
        super().__init__(MAX_ITEMS)
        self.is_plain = True
        self._named_tuples_are_records = named_tuples_are_records

    def convert(self, value: Any) -> Any:
        if type(value) in (dict, list, str, int, float) or has_own_converter(value):
            return super().convert(value)
        if isinstance(value, bytearray | memoryview):
            value = bytes(value)
        if isinstance(value, datetime.datetime) and value != value:  # pandas' missing time
            return None
        if isinstance(value, _SMALL_LEAVES) or (bulk_kind(type(value)) and value.shape != ()):
            self.is_plain = False
            return value
        if (
            self._named_tuples_are_records
            and isinstance(value, tuple)
            and hasattr(value, "_fields")
        ):
            value = dict(zip(value._fields, value, strict=True))
        return super().convert(value)

    def _key(self, key: object) -> Any:
        if not is_key(converted := self.convert(key)):
            raise Unfit(f"has a key of type {type(key).__name__}; use text, a number or a date")
        self.is_plain &= type(converted) is str
        return converted


def is_key(value: object) -> bool:
    """Larger ints are not, since they can be made to collide, and so stall whoever reads them."""
    return isinstance(value, _KEYS) and not (isinstance(value, int) and value.bit_length() > 64)
