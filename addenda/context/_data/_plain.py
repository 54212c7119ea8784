"""The two kinds of data that may cross into a prompt or a sandbox: plain and rich.

Plain data is None, bool, int, float, str, list and string-keyed dict, and nothing else. All state
passes through one converter, so all that the model reads has a literal.

Rich data is plain data with bytes, dates, decimals, arrays and frames left as they are, and a
dict's keys may also be numbers, None or dates. It is what tools take and give, and what `finish`
and `get` bring out. The session dict stays plain, since a prompt must be able to state it.
"""

import dataclasses
import datetime
import decimal
import enum
import functools
import itertools
import json
import marshal
import numbers
import operator
import pathlib
import sys
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Set, ValuesView
from typing import Any, TypeVar

from addenda.errors import StateError

Data = dict[str, Any]
T = TypeVar("T")

MAX_DEPTH = 64
MAX_ITEMS = 2_000_000
MAX_INT_BITS = 400_000
MAX_CHARS = 1_000_000_000  # of all the texts in a value, each counted as often as it occurs
RUN = 128  # items of two long lists that are compared at once
_SCALARS = frozenset({type(None), bool, float, str})
_SMALL = 1 << 64
_MANY = 64  # items, from which it pays to copy a container by columns
_TAUGHT: list[type] = []  # the types given to `register_converter`

# Each library's classes that cross in bulk. None of these libraries is imported here.
BULK = {
    "numpy": ("ndarray",),
    "pandas": ("DataFrame", "Series"),
    "polars": ("DataFrame", "Series"),
    "pyarrow": ("Table",),
}
_SMALL_LEAVES = (bytes, datetime.date, datetime.time, datetime.timedelta, decimal.Decimal)
_KEYS = (str, int, float, type(None), datetime.date)
_SHOWN_BYTES = 200
_MODULES_OF_ADDRESSES = ("ipaddress", "pydantic.networks")
_SAFE_DIGITS = 640  # `int` reads this many under any limit that the interpreter can be given

# Plain data


def to_plain(value: object, name: str = "value", *, max_items: int = MAX_ITEMS) -> Any:
    """Copy `value` as plain data. A `StateError` gives the path at fault, starting at `name`."""
    return Converter(max_items).convert_named(value, name)


def to_plain_dict(state: object) -> Data:
    return _as_session(state, Converter(MAX_ITEMS))


def to_plain_dicts(before: object, after: object) -> tuple[Data, Data]:
    """`to_plain_dict` of two states, which share the long runs of items that did not change."""
    old = _as_session(before, first := Converter(MAX_ITEMS))
    try:
        return old, _as_session(after, _SharingConverter(old, first))
    except StateError:  # perhaps only since the two were counted together
        return old, to_plain_dict(after)


def _as_session(state: object, converter: "Converter") -> Data:
    if not isinstance(plain := converter.convert_named(state, "session"), dict):
        raise StateError(f"the session must be a mapping, not {type(state).__name__}")
    return plain


def are_exact_copies(plain: list[Any], other: list[Any]) -> bool:
    """Whether a list agrees with one of plain data in every type, bit and order of keys.

    Version 2 of `marshal` writes a value alike, whichever of its parts are one object. So it writes
    a shared part each time, and `==` goes first to show that `other` is no larger than `plain`.
    """
    try:
        return plain == other and (
            all(map(operator.is_, plain, other))
            or marshal.dumps(plain, 2) == marshal.dumps(other, 2)
        )
    except Exception:  # `marshal` refuses a subclass, and an object's own `==` may raise anything
        return False


def register_converter(kind: type[T], convert: Callable[[T], object]) -> None:
    """Teach `to_plain` a type. `convert` may return anything that `to_plain` already takes."""
    _simplify.register(kind, convert)
    _TAUGHT.append(kind)


def has_own_converter(value: object) -> bool:
    return isinstance(value, tuple(_TAUGHT))


def copy_plain(value: T) -> T:
    """A deep copy of data that is already plain, in ordinary dicts and lists."""
    if isinstance(value, dict):
        return {key: copy_plain(item) for key, item in value.items()}  # type: ignore[return-value]
    if isinstance(value, list):
        if len(value) >= _MANY and (copies := _Columns(MAX_ITEMS).copy(list(value), MAX_DEPTH)):
            return copies  # type: ignore[return-value]
        return [copy_plain(item) for item in value]  # type: ignore[return-value]
    return value


def to_json(plain: Any, *, ensure_ascii: bool = True) -> str:
    """Plain data as JSON, even if an int has more digits than `json.dumps` will write."""
    write = functools.partial(to_json, ensure_ascii=ensure_ascii)
    try:
        return json.dumps(plain, ensure_ascii=ensure_ascii)
    except ValueError:
        if isinstance(plain, dict):
            return "{" + ", ".join(f"{write(k)}: {write(v)}" for k, v in plain.items()) + "}"
        if isinstance(plain, list):
            return "[" + ", ".join(map(write, plain)) + "]"
        return str(decimal.Decimal(plain))


def from_json(text: str | bytes) -> Any:
    """Read JSON whose ints may be as long as those of plain data."""

    def read_int(digits: str) -> int:
        if len(digits) > MAX_INT_BITS // 3:
            raise ValueError("an int has too many digits")
        return int(digits if len(digits) < _SAFE_DIGITS else decimal.Decimal(digits))

    return json.loads(text, parse_int=read_int)


class Unfit(Exception):
    """A part of a value that cannot be converted."""

    def __init__(self, reason: str, everywhere: bool = False) -> None:
        self.reason = reason
        self.everywhere = everywhere  # the whole value is at fault, so a long path helps nobody
        self.keys: list[str | int] = []  # innermost first: collected while unwinding


class Converter:
    """Makes one value plain, within the limits on size and depth."""

    def __init__(self, max_items: int) -> None:
        self._max_items = max_items
        self._items = 1
        self._chars = 0
        self._ancestors: set[int] = set()

    def convert_named(self, value: object, name: str) -> Any:
        try:
            return self.convert(value)
        except Unfit as refused:
            keys = refused.keys[::-1][: 3 if refused.everywhere else None]
            path = "".join(f"[{json.dumps(k, ensure_ascii=False, default=str)[:80]}]" for k in keys)
            raise StateError(f"{name}{path} {refused.reason}") from None

    def convert(self, value: Any) -> Any:
        if type(value) in _SCALARS:
            return value
        if type(value) is int:
            if value.bit_length() > MAX_INT_BITS:
                raise Unfit(f"is an int of more than {MAX_INT_BITS:,} bits")
            return value
        if id(value) in self._ancestors:
            raise Unfit("contains itself")
        if len(self._ancestors) >= MAX_DEPTH:
            raise Unfit(f"is nested more than {MAX_DEPTH} levels deep", everywhere=True)
        self._ancestors.add(id(value))
        try:
            return self._compound(value if type(value) in (dict, list) else _simplified(value))
        finally:
            self._ancestors.remove(id(value))

    def _compound(self, value: Any) -> Any:
        if type(value) not in (dict, list):
            return self.convert(value)
        self._items += len(value)
        if self._items > self._max_items:
            raise Unfit(f"takes the whole past {self._max_items:,} items", everywhere=True)
        # Copied first, since another thread may be changing it. Most items then need nothing more.
        plain = value.copy()
        if type(plain) is dict and not all(type(key) is str for key in plain):
            plain = self._with_converted_keys(plain)
        if len(plain) >= _MANY and (copies := self._copies_if_plain(_items_of(plain))):
            return copies if type(plain) is list else dict(zip(plain, copies, strict=True))
        for key, item in enumerate(plain) if type(plain) is list else plain.items():
            if type(item) is str:
                self._chars += len(item)
            elif type(item) not in _SCALARS and not (type(item) is int and -_SMALL < item < _SMALL):
                plain[key] = self._child(key, item)
        if self._chars > MAX_CHARS:
            raise Unfit(f"takes the whole past {MAX_CHARS:,} characters", everywhere=True)
        return plain

    def _copies_if_plain(self, items: list[Any]) -> list[Any] | None:
        """Quick copies of a container's items, or None unless they are plain and within limits."""
        columns = _Columns(self._max_items - self._items)
        copies = columns.copy(items, MAX_DEPTH - len(self._ancestors))
        if copies is None or self._chars + columns.chars > MAX_CHARS:
            return None
        self._items += columns.items
        self._chars += columns.chars
        return copies

    def _with_converted_keys(self, items: dict[Any, Any]) -> Data:
        plain: Data = {}
        for key, item in items.items():
            if (converted := self._key(key)) in plain:
                raise Unfit(f"has two keys that both read {converted!r:.80}")
            plain[converted] = item
        return plain

    def _key(self, key: object) -> Any:
        if type(text := self.convert(key)) is not str:
            raise Unfit(f"has a key of type {type(key).__name__}; keys must be strings")
        return text

    def _child(self, key: str | int, item: object) -> Any:
        try:
            return self.convert(item)
        except Unfit as refused:
            refused.keys.append(key)
            raise


class _SharingConverter(Converter):
    """Makes a value plain, and takes what it can from `known`, which `maker` has made.

    It does not count what it takes, so its counts start with all of `known`.
    """

    def __init__(self, known: Data, maker: Converter) -> None:
        super().__init__(maker._max_items)
        self._items, self._chars = maker._items, maker._chars
        self._known: Any = known  # its part at the path that is being converted

    def _child(self, key: str | int, item: object) -> Any:
        parent = self._known
        self._known = parent.get(key) if type(parent) is dict else None
        try:
            return super()._child(key, item)
        finally:
            self._known = parent

    def _copies_if_plain(self, items: list[Any]) -> list[Any] | None:
        if type(self._known) not in (dict, list):
            return super()._copies_if_plain(items)
        known, copies = _items_of(self._known), []
        for start in range(0, len(items), RUN):
            old, new = known[start : start + RUN], items[start : start + RUN]
            if not (run := old if are_exact_copies(old, new) else super()._copies_if_plain(new)):
                return None
            copies += run
        return copies


def _items_of(container: Any) -> list[Any]:
    return container if type(container) is list else list(container.values())


class _Columns:
    """Checks and copies many values at once, if they are plain already.

    It takes one field of all the records at a time, so that its loops run in C. It converts nothing
    and names no fault: `Converter` does that, item by item, where this gives up.
    """

    def __init__(self, max_items: int) -> None:
        self._max_items = max_items
        self.items = self.chars = 0

    def copy(self, values: list[Any], levels: int) -> list[Any] | None:
        """Copies of `values`, or None unless they are plain and at most `levels` deep."""
        try:
            return self._copies(values, levels)
        except Unfit:
            return None

    def _copies(self, values: list[Any], levels: int) -> list[Any]:
        """Copies of `values`, or that very list if it has only scalars."""
        kinds: set[Any] = set(map(type, values))
        if not kinds <= _SCALARS | ({int, dict, list} if levels else {int}):
            raise Unfit("is not plain")
        copies: dict[type, list[Any]] = {}
        for kind in kinds:
            alike: Any = values if len(kinds) == 1 else [v for v in values if type(v) is kind]
            if kind is str:
                self.chars += sum(map(len, alike))
            elif kind is int and max(map(int.bit_length, alike)) > MAX_INT_BITS:
                raise Unfit("has too large an int")
            elif kind is dict or kind is list:
                self.items += sum(map(len, alike))
                if self.items > self._max_items:
                    raise Unfit("has too many items")
                copies[kind] = list(map(kind.copy, alike))
                (self._fill_dicts if kind is dict else self._fill_lists)(copies[kind], levels - 1)
        if not copies or len(kinds) == 1:
            return next(iter(copies.values()), values)
        in_turn = {kind: iter(each) for kind, each in copies.items()}
        return [next(in_turn[type(v)]) if type(v) in in_turn else v for v in values]

    def _fill_lists(self, lists: list[list[Any]], levels: int) -> None:
        """Make shallow copies of lists deep."""
        items = list(itertools.chain.from_iterable(lists))
        if (copies := self._copies(items, levels)) is not items:
            in_turn = iter(copies)
            for each in lists:
                each[:] = itertools.islice(in_turn, len(each))

    def _fill_dicts(self, records: list[Data], levels: int) -> None:
        """Make shallow copies of dicts deep. Those of unlike sizes are taken as one column."""
        keys = list(itertools.chain.from_iterable(records))
        if not set(map(type, keys)) <= {str}:
            raise Unfit("has a key that is not text")
        values = list(itertools.chain.from_iterable(map(dict.values, records)))
        is_table = len(records) >= _MANY and len(set(map(len, records))) == 1
        width = len(records[0]) if is_table else 1
        owners = records if is_table else [record for record in records for _ in record]
        for at in range(width):
            column = values[at::width]
            if (copies := self._copies(column, levels)) is not column:
                for record, key, copy in zip(owners, keys[at::width], copies, strict=True):
                    record[key] = copy


def _simplified(value: object) -> object:
    try:
        # An enum may also be a str or an int, which dispatch would prefer.
        if isinstance(value, enum.Enum) and type(value) not in _simplify.registry:
            return value.value
        if _is_numpy_time(value) and not has_own_converter(value):  # a span passes for an int
            return str(value) if is_numpy_only_time(value) else _python_time(value)
        return _simplify(value)
    except Unfit:
        raise
    except Exception as error:
        raise Unfit(f"could not be converted: {type(error).__name__}: {error}") from error


@functools.singledispatch
def _simplify(value: Any) -> object:
    """Take `value` one step towards plain data.

    Record types are recognised by their attributes, so that their libraries need not be imported.
    """
    kind = type(value)
    if dataclasses.is_dataclass(kind):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}
    if hasattr(kind, "__attrs_attrs__"):
        return {field.name: getattr(value, field.name) for field in kind.__attrs_attrs__}
    if hasattr(kind, "__pydantic_fields__") and hasattr(kind, "model_dump"):
        return value.model_dump(by_alias=False)  # the model is shown the fields' own names
    if kind.__module__ in _MODULES_OF_ADDRESSES:
        return str(value)
    if kind.__module__ == "sqlite3" and hasattr(kind, "keys"):
        return _columns_of(value)
    if kind.__module__ == "numpy" and getattr(value, "shape", None) == ():
        return value.item()
    raise Unfit(f"is of type {kind.__name__}, which is not plain data")


def _columns_of(row: Any) -> Data:
    columns: Data = {}
    for name, item in zip(row.keys(), row, strict=True):
        if columns.setdefault(name, item) != item:
            raise Unfit(f"has two columns named {name!r:.80}; rename one with AS")
    return columns


def _is_numpy_time(value: Any) -> bool:
    is_scalar = type(value).__module__ == "numpy" and getattr(value, "shape", None) == ()
    return is_scalar and value.dtype.kind in "mM"


def _python_time(value: Any) -> object:
    """A NumPy time or span as Python's own, or None if it is missing. An int if neither fits."""
    if type(item := value.item()) is not int or not value.dtype.name.endswith("s]"):
        return item
    in_microseconds = value.astype(f"{value.dtype.kind}8[us]")
    return in_microseconds.item() if in_microseconds == value else item


def is_numpy_only_time(value: object) -> bool:
    """Whether `value` is a NumPy time or span that Python's cannot hold, as with nanoseconds."""
    return _is_numpy_time(value) and type(_python_time(value)) is int


def _in_order(items: Iterable[Any]) -> list[Any]:
    """Sort a set's items, since its own order changes with the hash seed."""

    def rank(item: Any) -> tuple[int, Any]:
        if isinstance(item, int | float) and item == item:
            return 0, item
        return (
            (1, item) if isinstance(item, str) else (2, ascii(Converter(MAX_ITEMS).convert(item)))
        )

    return sorted(items, key=rank)


def _drawn(items: Iterable[Any]) -> list[Any]:
    """List at most one item past the limit: enough to be refused, too few to exhaust memory."""
    return list(itertools.islice(items, MAX_ITEMS + 1))


for _kind in (list, tuple, deque, ValuesView):
    _simplify.register(_kind, list)
for _text_kind in (decimal.Decimal, uuid.UUID, pathlib.PurePath, datetime.timedelta):
    _simplify.register(_text_kind, str)
for _time_kind in (datetime.date, datetime.time):
    _simplify.register(_time_kind, lambda moment: moment.isoformat())
_simplify.register(Mapping, dict)
_simplify.register(Set, _in_order)
_simplify.register(range, _drawn)
_simplify.register(str, str.__str__)
_simplify.register(float, float)
_simplify.register(numbers.Integral, int)


# Rich data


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
    """A short description of a value that is too large to write out, or None for any other."""
    if isinstance(value, bytes) and len(value) > _SHOWN_BYTES:
        return f"<{len(value):,} bytes>"
    if kind := bulk_kind(type(value)):
        return f"<{' '.join(kind)} of {' x '.join(map(str, value.shape))}>"
    return None


class RichConverter(Converter):
    """Makes one value rich data. Afterwards, `is_plain` says whether all of it was plain."""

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
        is_bulk = bulk_kind(type(value)) and value.shape != ()
        if isinstance(value, _SMALL_LEAVES) or is_bulk or is_numpy_only_time(value):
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
    """Whether `value` may be a dict's key in rich data.

    An int of more than 64 bits may not, since such keys can be made to collide, and so stall
    whoever reads them.
    """
    return isinstance(value, _KEYS) and not (isinstance(value, int) and value.bit_length() > 64)
