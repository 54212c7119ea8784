"""Ways to save common objects that pickle refuses, cannot read back, or brings back changed."""

import contextlib
import copyreg
import mmap
import operator
import os
import pickle
import pkgutil
import sys
from typing import Any

_DATABASE_SETTINGS = ("row_factory", "text_factory", "isolation_level")


def reduce(value: Any) -> Any:
    """As `__reduce__` would give it, or `NotImplemented` for any other object."""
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
    """Whether it has `__getattr__`, and leaves pickling to Python."""
    return (
        hasattr(kind, "__getattr__")
        and not issubclass(kind, type)  # an enum's metaclass has one too
        and not hasattr(kind, "__setstate__")
        and (kind.__reduce__, kind.__reduce_ex__) == (object.__reduce__, object.__reduce_ex__)
        and kind not in copyreg.dispatch_table
    )


def _reduce_element(element: Any) -> Any:
    """An element is saved as its place in its parent, so that it comes back in the same tree."""
    if (parent := element.getparent()) is not None:
        return operator.getitem, (parent, parent.index(element))
    etree, tree = sys.modules["lxml.etree"], element.getroottree()
    if isinstance(tree.parser, etree.HTMLParser):  # its text need not be well-formed XML
        return NotImplemented
    return etree.fromstring, (etree.tostring(tree if tree.getroot() is element else element),)


def _reduce_database(database: Any) -> Any:
    """Only one in memory. A file keeps its own data, and how it was opened cannot be read back."""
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
    """It is opened again, since a copy would silently stop writing to the file."""
    if array.mode in (None, "c"):  # it was a copy already
        return NotImplemented
    if isinstance(array.base, mmap.mmap) and array.filename:
        mode, order = array.mode.replace("w+", "r+"), "C" if array.flags.c_contiguous else "F"
        return type(array), (array.filename, array.dtype, mode, array.offset, array.shape, order)
    if array.flags.writeable:
        raise pickle.PicklingError
    return NotImplemented


def _reduce_tensor(tensor: Any) -> Any:
    """With its gradient. Its graph cannot be saved, so `backward` must fail, not do nothing."""
    if not tensor.is_leaf:
        return tensor.detach().__reduce_ex__(5)
    if tensor.grad is None:
        return NotImplemented
    return (*tensor.__reduce_ex__(5), (None, {"grad": tensor.grad}), None, None, _set_state)


def _reduce_proxy(value: Any) -> Any:
    """Pickle asks the empty new object for `__setstate__`, and `__getattr__` would recurse."""
    return (*object.__reduce_ex__(value, 5), _set_state)


# Stored pickles call these by name, so none may be renamed or removed.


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


STORED_BY_NAME = (_database, _set_state)
