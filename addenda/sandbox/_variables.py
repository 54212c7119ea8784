"""An application's objects, made ready to become variables of the cells."""

import keyword
from collections.abc import Mapping
from pickle import PickleBuffer
from typing import Any

import cloudpickle

from addenda.context._api import MAX_PARCEL_BYTES, bulk_kind, pack
from addenda.errors import ConfigError, StateError
from addenda.sandbox._bridge import for_worker

# By name: "parcel" with a parcel's fields, or "pickle" with a pickle and its buffers.
Packed = dict[str, tuple[str, Any, list[PickleBuffer] | None]]


def pack_variables(variables: Mapping[str, object], *, pickles: bool) -> Packed:
    """With `pickles`, the worker has the host's libraries, and so can unpickle their objects."""
    if not isinstance(variables, Mapping):
        raise ConfigError(f"variables must be a mapping, not {type(variables).__name__}")
    packed: Packed = {}
    for name, value in variables.items():
        check_name(name)
        if bulk_kind(type(value)) and not pickles:
            packed[name] = "parcel", *for_worker(pack(value, f"the variable {name}"))
            continue
        buffers: list[PickleBuffer] = []
        try:
            data = cloudpickle.dumps(value, 5, buffer_callback=buffers.append)
        except Exception as error:
            raise StateError(f"the variable {name} cannot be pickled: {error}") from None
        if len(data) + sum(len(buffer.raw()) for buffer in buffers) > MAX_PARCEL_BYTES:
            raise StateError(f"the variable {name} has more than {MAX_PARCEL_BYTES >> 20:,} MB")
        packed[name] = "pickle", data, buffers
    return packed


def check_name(name: object) -> None:
    is_name = isinstance(name, str) and name.isidentifier() and not keyword.iskeyword(name)
    if not is_name or name == "session" or str(name).startswith("__"):
        raise ConfigError(f"{name!r:.60} cannot be the name of a variable")
