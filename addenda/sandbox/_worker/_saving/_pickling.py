"""How a cell's objects are pickled where cloudpickle's way would change what they mean."""

import contextlib
import functools
import io
import os
import pickle
import sys
import types
from collections.abc import Iterator
from typing import Any

import cloudpickle

from addenda.sandbox._worker._calls import Job
from addenda.sandbox._worker._saving import _unpicklable

_HELPERS = "_addenda_saved"  # the name under which stored pickles find the functions below
_CLOUDPICKLE = {name: sys.modules[name] for name in ("cloudpickle", "cloudpickle.cloudpickle")}
_CACHED = type(functools.cache(len))
_DISPATCHING = functools.singledispatch(len).__code__  # type: ignore[attr-defined]
_FILES = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO)
_FUNCTION_STATE = (
    *("__name__", "__qualname__", "__module__", "__doc__", "__dict__"),
    *("__defaults__", "__kwdefaults__", "__annotations__"),
)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Use it within `our_modules`."""

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        # These hold locks or weak references, so they are made anew.
        if kind is functools.cached_property:
            return kind, (value.func,), {"attrname": value.attrname}
        if kind is functools.singledispatchmethod:
            return kind, (value.func,), {**value.dispatcher.registry}, None, None, _register
        if kind is types.FunctionType and value.__code__ is _DISPATCHING:
            default, registry = vars(value)["__wrapped__"], {**vars(value)["registry"]}
            if value.__module__ == "__main__":
                return functools.singledispatch, (default,), registry, None, None, _register
        # cloudpickle would give a function a copy of its globals; it must share the cells' own.
        if kind is types.FunctionType and value.__globals__ is vars(sys.modules["__main__"]):
            state = {name: getattr(value, name) for name in _FUNCTION_STATE}
            return _new_function, (value.__code__, value.__closure__), state, None, None, _fill
        if kind is types.CellType:  # by identity, so that closures go on sharing it
            state = {}
            with contextlib.suppress(ValueError):  # it is empty
                state = {"cell_contents": value.cell_contents}
            return _new_cell, (), state, None, None, _fill
        if kind is _CACHED and value.__module__ == "__main__":
            return _cached, (value.__wrapped__, value.cache_parameters())
        if kind in _FILES:  # cloudpickle would pass off an open file's contents as the file
            if not value.closed:
                raise pickle.PicklingError
            return _closed_file, (value.name,)
        if kind is Job:
            return _job, (value.id,)
        if (reduced := super().reducer_override(value)) is not NotImplemented:
            return reduced
        return _unpicklable.reduce(value)


class FindsOurModules:
    """Has an unpickler find our cloudpickle and helpers.

    With `our_modules`, a library that is imported while loading would take them for its own.
    """

    def find_class(self, module: str, name: str) -> Any:
        if module == _HELPERS:
            return {function.__name__: function for function in _STORED_BY_NAME}[name]
        if module in _CLOUDPICKLE:
            return getattr(_CLOUDPICKLE[module], name)
        return super().find_class(module, name)  # type: ignore[misc]


class Unpickler(FindsOurModules, pickle.Unpickler):
    """Loads what `Pickler` wrote."""


@contextlib.contextmanager
def our_modules() -> Iterator[None]:
    """Our cloudpickle and helpers, for a while: the cells' environment may have none, or others."""
    helpers = types.ModuleType(_HELPERS)
    for function in _STORED_BY_NAME:
        function.__module__ = _HELPERS
        setattr(helpers, function.__name__, function)
    ours = {**_CLOUDPICKLE, _HELPERS: helpers}
    theirs = {name: sys.modules[name] for name in ours if name in sys.modules}
    sys.modules.update(ours)
    try:
        yield
    finally:
        for name in ours:
            sys.modules.pop(name, None)
        sys.modules.update(theirs)


# Stored pickles call these by name, so none may be renamed or removed.


def _new_function(code: types.CodeType, cells: Any) -> types.FunctionType:
    return types.FunctionType(code, vars(sys.modules["__main__"]), None, None, cells)


def _new_cell() -> types.CellType:
    return types.CellType()


def _fill(target: object, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(target, name, value)


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _register(dispatcher: Any, registry: dict[type, Any]) -> None:
    for kind, function in registry.items():
        dispatcher.register(kind, function)


def _closed_file(name: str) -> object:
    """What a `with open(...) as file` leaves behind."""
    with open(os.devnull, "rb", 0) as file:
        file.name = name
        return file


def _job(number: int) -> Job:
    return Job(number)


def from_parts(*parts: bytes) -> Any:
    """An object that the worker pickled for the saver. Only a polars frame has several parts."""
    loaded = [pickle.loads(part) for part in parts]
    return loaded[0] if len(loaded) == 1 else sys.modules["polars"].concat(loaded)


_STORED_BY_NAME = (
    *(_new_function, _new_cell, _fill, _cached, _register, _closed_file, _job, from_parts),
    *_unpicklable.STORED_BY_NAME,
)
