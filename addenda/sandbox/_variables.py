"""An application's objects, made ready to become variables of the cells."""

import keyword
from collections.abc import Mapping
from typing import Any

import cloudpickle

from addenda.context._api import MAX_PARCEL_BYTES, bulk_kind, pack
from addenda.errors import ConfigError, StateError
from addenda.sandbox._bridge import for_worker

# By name: a parcel's fields, or a pickle.
Packed = dict[str, tuple[Any, list[bytes] | None] | bytes]


def pack_variables(variables: Mapping[str, object], *, pickles: bool) -> Packed:
    """With `pickles`, the worker has the host's libraries, and so can unpickle their objects."""
    if not isinstance(variables, Mapping):
        raise ConfigError(f"variables must be a mapping, not {type(variables).__name__}")
    packed: Packed = {}
    for name, value in variables.items():
        check_name(name)
        if bulk_kind(type(value)) and not pickles:
            packed[name] = for_worker(pack(value, f"the variable {name}"))
            continue
        try:
            packed[name] = data = cloudpickle.dumps(value, 5)
        except Exception as error:
            raise StateError(f"the variable {name} cannot be pickled: {error}") from None
        if len(data) > MAX_PARCEL_BYTES:
            raise StateError(f"the variable {name} has more than {MAX_PARCEL_BYTES >> 20:,} MB")
    return packed


def check_name(name: object) -> None:
    is_name = isinstance(name, str) and name.isidentifier() and not keyword.iskeyword(name)
    if not is_name or name == "session" or str(name).startswith("__"):
        raise ConfigError(f"{name!r:.60} cannot be the name of a variable")
