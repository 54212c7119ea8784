"""Pickling a cell's objects so that they come back meaning the same.

`Pickler` takes over where cloudpickle's way would change what an object means. `reduce` adds ways
to save common objects that pickle refuses, cannot read back, or brings back changed.
"""

import contextlib
import copyreg
import functools
import io
import mmap
import operator
import os
import pickle
import pkgutil
import sys
import types
from collections.abc import Iterator
from typing import Any

import cloudpickle

from addenda.sandbox._worker._calls import Job

_HELPERS = "_addenda_saved"  # the name under which stored pickles find `_STORED_BY_NAME`
_CLOUDPICKLE = {name: sys.modules[name] for name in ("cloudpickle", "cloudpickle.cloudpickle")}
_CACHED = type(functools.cache(len))
_DISPATCHING = functools.singledispatch(len).__code__  # type: ignore[attr-defined]
_FILES = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO)
_FUNCTION_STATE = (
    *("__name__", "__qualname__", "__module__", "__doc__", "__dict__"),
    *("__defaults__", "__kwdefaults__", "__annotations__"),
)
_DATABASE_SETTINGS = ("row_factory", "text_factory", "isolation_level")


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """The pickler for cells' objects. Use it within `our_modules`."""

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
        return reduce(value)


class FindsOurModules:
    """A mixin with which an unpickler finds our cloudpickle and helpers.

    `our_modules` would not do here: a library that is imported while loading would take them for
    its own.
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
    """Put our cloudpickle and helpers in `sys.modules` for the length of a block.

    The cells' environment may have no cloudpickle, or another version.
    """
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


# Common objects of libraries


def reduce(value: Any) -> Any:
    """Reduce a known kind of object as `__reduce__` would, or else return `NotImplemented`."""
    kind = type(value)
    match kind.__module__, kind.__name__:
        case "lxml.etree", "_ElementTree":
            return operator.methodcaller("getroottree"), (value.getroot(),)
        case "lxml.etree", "_Element":
            return _reduce_element(value)
        case "sqlite3", "Connection":
            return _reduce_database(value)
        case "numpy", "memmap":
            return _reduce_mapped_file(value)
        case ("torch", "Tensor") | ("torch.nn.parameter", "Parameter"):
            return _reduce_tensor(value)
        case "os", "_Environ" if value is os.environ:
            return pkgutil.resolve_name, ("os:environ",)
        case "matplotlib", "RcParams" if value is sys.modules["matplotlib"].rcParams:
            return pkgutil.resolve_name, ("matplotlib:rcParams",)
    return _reduce_proxy(value) if _is_plain_proxy(kind) else NotImplemented


def _is_plain_proxy(kind: Any) -> bool:
    """Whether the class `kind` has `__getattr__`, and leaves pickling to Python."""
    return (
        hasattr(kind, "__getattr__")
        and not issubclass(kind, type)  # an enum's metaclass has one too
        and not hasattr(kind, "__setstate__")
        and (kind.__reduce__, kind.__reduce_ex__) == (object.__reduce__, object.__reduce_ex__)
        and kind not in copyreg.dispatch_table
    )


def _reduce_element(element: Any) -> Any:
    """Reduce an lxml element to its place in its parent, so that it comes back in the same tree."""
    if (parent := element.getparent()) is not None:
        return operator.getitem, (parent, parent.index(element))
    etree, tree = sys.modules["lxml.etree"], element.getroottree()
    if isinstance(tree.parser, etree.HTMLParser):  # its text need not be well-formed XML
        return NotImplemented
    return etree.fromstring, (etree.tostring(tree if tree.getroot() is element else element),)


def _reduce_database(database: Any) -> Any:
    """Reduce a SQLite connection, but only to a database in memory.

    A file keeps its own data, and how it was opened cannot be read back.
    """
    main_file, *attached = (file for _, _, file in _pragma(database, "database_list"))
    if os.path.isabs(main_file) or attached or database.in_transaction:
        return NotImplemented
    with contextlib.closing(sys.modules["sqlite3"].connect(":memory:")) as fresh:
        additions = ("function_list", "collation_list")
        if any(_pragma(database, name) != _pragma(fresh, name) for name in additions):
            return NotImplemented  # those that a cell added cannot be read back either
    [(pages,)] = _pragma(database, "page_count")
    [(checks_keys,)] = _pragma(database, "foreign_keys")
    settings = {name: getattr(database, name) for name in _DATABASE_SETTINGS}
    return _database, (database.serialize() if pages else b"", checks_keys, settings)


def _pragma(database: Any, name: str) -> list[Any]:
    cursor = sys.modules["sqlite3"].Cursor(database)  # made so, it has no row factory
    return list(cursor.execute(f"PRAGMA {name}"))


def _reduce_mapped_file(array: Any) -> Any:
    """Reduce a `numpy.memmap` so that its file is opened again.

    A copy would silently stop writing to the file.
    """
    if array.mode in (None, "c"):  # it was a copy already
        return NotImplemented
    if isinstance(array.base, mmap.mmap) and array.filename:
        mode, order = array.mode.replace("w+", "r+"), "C" if array.flags.c_contiguous else "F"
        return type(array), (array.filename, array.dtype, mode, array.offset, array.shape, order)
    if array.flags.writeable:
        raise pickle.PicklingError
    return NotImplemented


def _reduce_tensor(tensor: Any) -> Any:
    """Reduce a torch tensor, with its gradient.

    Its graph cannot be saved, so it is detached: `backward` must fail, and not silently do nothing.
    """
    if not tensor.is_leaf:
        return tensor.detach().__reduce_ex__(5)
    if tensor.grad is None:
        return NotImplemented
    return (*tensor.__reduce_ex__(5), (None, {"grad": tensor.grad}), None, None, _set_state)


def _reduce_proxy(value: Any) -> Any:
    """Reduce an object that has `__getattr__`, with our own function to set its state.

    Pickle would ask the empty new object for `__setstate__`, and `__getattr__` would recurse.
    """
    return (*object.__reduce_ex__(value, 5), _set_state)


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
    """Make a closed file, like the one that `with open(...) as file` leaves behind."""
    with open(os.devnull, "rb", 0) as file:
        file.name = name
        return file


def _job(number: int) -> Job:
    return Job(number)


def from_parts(*parts: bytes) -> Any:
    """Load an object that the worker pickled for the saver. Only a polars frame has many parts."""
    loaded = [pickle.loads(part) for part in parts]
    return loaded[0] if len(loaded) == 1 else sys.modules["polars"].concat(loaded)


def _database(content: bytes, checks_keys: int, settings: dict[str, Any]) -> object:
    import sqlite3

    database = sqlite3.connect(":memory:")
    if content:
        database.deserialize(content)
    database.execute(f"PRAGMA foreign_keys = {checks_keys:d}")
    for name, value in settings.items():
        setattr(database, name, value)
    return database


def _set_state(target: object, state: Any) -> None:
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    if attributes:
        vars(target).update(attributes)
    for name, value in slots.items():
        object.__setattr__(target, name, value)


_STORED_BY_NAME = (
    *(_new_function, _new_cell, _fill, _cached, _register, _closed_file, _job, from_parts),
    *(_database, _set_state),
)
