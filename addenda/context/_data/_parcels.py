"""Parcels: rich data in the form in which it crosses between the host and a worker, or is stored.

A parcel is a tree of plain data, and the raw buffers that its tagged leaves point to. Opening one
runs no code of its sender's, so the host can open a worker's. Only a worker takes pickles.
"""

import datetime
import decimal
import io
import itertools
import pickle
import struct
import zoneinfo
from collections.abc import Sequence
from typing import Any

from attrs import frozen

from addenda.context._data._frames import Buffer, put_together, read_table, taken_apart, write_table
from addenda.context._data._plain import (
    RichConverter,
    bulk_kind,
    from_json,
    is_key,
    is_numpy_only_time,
    to_json,
    to_plain,
)
from addenda.errors import StateError

MAX_PARCEL_BYTES = 1 << 30
_TAG = "$"
_HEADER_LENGTH = struct.Struct("!I")
_MOST_DIGITS = 10_000  # of a decimal, and of its exponent's value


@frozen
class Parcel:
    """Rich data as a tree of plain data, and the buffers that its tags point to.

    If `parts` is None, `tree` is the value itself, and holds no tags.
    """

    tree: Any
    parts: Sequence[Buffer] | None = None

    def open(self, *, trusted: bool = False) -> Any:
        """Rebuild the value. Only a worker passes `trusted`, since it trusts its host."""
        tree = self.tree if trusted else to_plain(self.tree)
        if self.parts is None:
            return tree
        try:
            return _Opener(self.parts, trusted).open(tree)
        except StateError:
            raise
        except ImportError as error:
            raise StateError(f"the value needs {error.name}, which is not installed") from None
        except Exception as error:  # each library raises errors of its own
            raise StateError(f"the value cannot be read: {error!s:.300}") from None

    def as_bytes(self) -> bytes:
        sizes = None if self.parts is None else [len(part) for part in self.parts]
        header = to_json({"tree": self.tree, "sizes": sizes}).encode()
        return b"".join([_HEADER_LENGTH.pack(len(header)), header, *(self.parts or ())])

    @classmethod
    def from_bytes(cls, data: bytes) -> "Parcel":
        try:
            start = _HEADER_LENGTH.size + _HEADER_LENGTH.unpack_from(data)[0]
            header = from_json(data[_HEADER_LENGTH.size : start])
            if header["sizes"] is None:
                return cls(header["tree"])
            ends = itertools.pairwise(itertools.accumulate(header["sizes"], initial=start))
            return cls(header["tree"], [memoryview(data)[a:b] for a, b in ends])
        except (ValueError, TypeError, LookupError, RecursionError, struct.error):
            raise StateError("the stored value is damaged") from None


def pack(value: object, name: str, *, from_cell: bool = False, pickles: bool = False) -> Parcel:
    """Pack `value` as a parcel, or raise `StateError`.

    With `pickles`, arrays and frames are pickled, which is quick and exact, but only for a worker
    that has the host's own libraries.
    """
    converter = RichConverter(named_tuples_are_records=not from_cell)
    rich = converter.convert_named(value, name)
    if converter.is_plain:
        return Parcel(rich)
    packer = _Packer(pickles)
    try:
        tree = packer.pack(rich)
    except ImportError as error:
        raise StateError(f"{name} needs {error.name} to cross, which is not installed") from None
    except Exception as error:
        raise StateError(f"{name} cannot cross: {error!s:.300}") from None
    return Parcel(tree, packer.parts)


class _Packer:
    def __init__(self, pickles: bool) -> None:
        self.parts: list[Buffer] = []
        self._pickles = pickles
        self._bytes = 0

    def pack(self, value: Any) -> Any:
        match value:
            case None | str() | int() | float():
                return value
            case list():
                return [self.pack(item) for item in value]
            case dict() if _TAG not in value and all(type(key) is str for key in value):
                return {key: self.pack(item) for key, item in value.items()}
        return {_TAG: self._tagged(value)}

    def _tagged(self, value: Any) -> list[Any]:
        match value:
            case dict():
                return ["dict", [[self.pack(key), self.pack(item)] for key, item in value.items()]]
            case bytes():
                return ["bytes", self._add(value)]
            case datetime.datetime(tzinfo=zone):
                name = getattr(zone, "key", None) or getattr(zone, "zone", None)  # as in pytz
                moment = ["datetime", datetime.datetime.isoformat(value), name]
                return _with_nanoseconds(moment, getattr(value, "nanosecond", 0))
            case datetime.date():
                return ["date", value.isoformat()]
            case datetime.time(tzinfo=zone):
                if zone and value.utcoffset() is None:
                    raise TypeError(f"a time in {zone} has no offset without a date")
                return ["time", value.isoformat()]
            case datetime.timedelta():
                span = ["timedelta", value.days, value.seconds, value.microseconds]
                return _with_nanoseconds(span, getattr(value, "nanoseconds", 0))
            case decimal.Decimal():
                return ["decimal", str(value)]
        if is_numpy_only_time(value):
            return ["scalar", self._add(_write_array(value))]
        library, kind = bulk_kind(type(value)) or ("", "")
        if self._pickles:
            return ["pickle", self._add(pickle.dumps(value, 5))]
        if library == "numpy":
            return ["array", self._add(_write_array(value))]
        if library == "pandas":
            parts = RichConverter(named_tuples_are_records=False).convert_named(
                taken_apart(value), "it"
            )
            return ["pandas", self.pack(parts)]
        return ["table", library, kind, self._add(write_table(value, library, kind))]

    def _add(self, part: Buffer) -> int:
        self._bytes += len(part)
        if self._bytes > MAX_PARCEL_BYTES:
            raise ValueError(f"it has more than {MAX_PARCEL_BYTES >> 20:,} MB")
        self.parts.append(part)
        return len(self.parts) - 1


class _Opener:
    def __init__(self, parts: Sequence[Buffer], trusted: bool) -> None:
        self._parts = dict(enumerate(parts))  # each is taken once, so a small tree stays small
        self._trusted = trusted

    def open(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self.open(item) for item in node]
        if isinstance(node, dict) and _TAG in node:
            return self._tagged(node[_TAG])
        if isinstance(node, dict):
            return {key: self.open(item) for key, item in node.items()}
        return node

    def _tagged(self, fields: object) -> Any:
        match fields:
            case ["dict", list(pairs)]:
                opened = [(self.open(key), self.open(item)) for key, item in pairs]
                if all(is_key(key) for key, _ in opened):
                    return dict(opened)
            case ["bytes", int(part)]:
                return bytes(self._parts.pop(part))
            case ["datetime", str(text), (str() | None) as zone]:
                moment = datetime.datetime.fromisoformat(text)
                return moment.astimezone(zoneinfo.ZoneInfo(zone)) if zone else moment
            case ["date", str(text)]:
                return datetime.date.fromisoformat(text)
            case ["time", str(text)]:
                return datetime.time.fromisoformat(text)
            case ["timedelta", int(days), int(seconds), int(microseconds)]:
                return datetime.timedelta(days, seconds, microseconds)
            case ["nanoseconds", ["datetime" | "timedelta", *_] as rest, int(count)]:
                import pandas

                of_pandas = pandas.Timestamp if rest[0] == "datetime" else pandas.Timedelta
                return of_pandas(self._tagged(rest)) + pandas.Timedelta(count, "ns")
            case ["scalar", int(part)]:
                return _read_array(self._parts.pop(part))[()]
            case ["decimal", str(text)] if len(text) <= _MOST_DIGITS:
                if abs((number := decimal.Decimal(text)).adjusted()) <= _MOST_DIGITS:
                    return number
            case ["array", int(part)]:
                return _read_array(self._parts.pop(part))
            case ["table", str(library), str(kind), int(part)]:
                return read_table(self._parts.pop(part), library, kind)
            case ["pandas", dict(parts)]:
                return put_together(self.open(parts))
            case ["pickle", int(part)] if self._trusted:
                return pickle.loads(self._parts.pop(part))
        raise StateError("the value holds a part that is unknown or too large")


def _with_nanoseconds(tagged: list[Any], count: int) -> list[Any]:
    """Add to a tagged time or span the nanoseconds that only pandas' own types have."""
    return ["nanoseconds", tagged, count] if count else tagged


def _write_array(array: Any) -> Buffer:
    import numpy

    if array.dtype.hasobject or isinstance(array, numpy.ma.MaskedArray):
        raise TypeError("an array of objects, or a masked one, has no raw form; use .tolist()")
    if not (kind := type(array)).__module__.startswith("numpy"):  # it may have units, say
        raise TypeError(f"a {kind.__name__} is more than its numbers; use numpy.asarray()")
    numpy.save(file := io.BytesIO(), array, allow_pickle=False)
    return file.getbuffer()


def _read_array(data: Buffer) -> Any:
    import numpy

    array = numpy.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    if array.size > len(data):
        raise ValueError("the array has more items than bytes")
    return array
