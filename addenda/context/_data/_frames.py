"""Data frames of pandas, polars and Arrow, taken apart for a parcel and put together again.

A table of polars or Arrow is written in Arrow's stream format. A stream that a cell wrote is
checked before it is read: a few bytes of it can otherwise stand for gigabytes, by compression, by
columns of nulls, or by buffers that overlap.

A frame of pandas is taken apart into Arrow tables and rich data. Arrow alone would turn labels into
text, guess one type for a column of objects, and fail on the bins of `cut`. So it gets only the
columns that it gives back exactly, named by their positions.
"""

import contextlib
import io
import struct
from typing import Any

Buffer = bytes | bytearray | memoryview
Parts = dict[str, Any]

_VALUES_PER_BYTE, _VALUES_FOR_FREE = 8, 10_000_000
_UNNAMED = "__unnamed__"  # the column of a series that has no name
# A range index takes no bytes to state, but as categories it would be written out in full.
_LONGEST_RANGE = 1 << 27


# Tables of polars and Arrow


def write_table(table: Any, library: str, kind: str) -> Buffer:
    if library == "polars":  # which needs no pyarrow
        frame = table.to_frame(table.name or _UNNAMED) if kind == "Series" else table
        if any(dtype.is_object() for dtype in frame.dtypes):
            raise TypeError("a column of polars' Object type has no raw form; use .to_list()")
        frame.write_ipc_stream(file := io.BytesIO(), compression="uncompressed")
        return file.getbuffer()
    import pyarrow

    with pyarrow.ipc.new_stream(sink := pyarrow.BufferOutputStream(), table.schema) as writer:
        writer.write_table(table)
    return memoryview(sink.getvalue()).cast("B")


def read_table(data: Buffer, library: str, kind: str) -> Any:
    table = _checked(data)
    if library != "polars":
        return table
    import polars

    frame = polars.DataFrame(polars.from_arrow(table))
    if kind != "Series":
        return frame
    return frame.to_series().alias("") if frame.columns == [_UNNAMED] else frame.to_series()


def _checked(data: Buffer) -> Any:
    import pyarrow

    buffer, values = pyarrow.py_buffer(data), 0
    for message in pyarrow.ipc.MessageReader.open_stream(buffer):
        if message.metadata_version != pyarrow.ipc.MetadataVersion.V5:
            raise ValueError("the table is in an old format")
        if message.type != "schema":
            values += _values_in(message.metadata.to_pybytes(), message.type == "dictionary")
    if values > _VALUES_FOR_FREE + _VALUES_PER_BYTE * len(data):
        raise ValueError("the table has far more values than bytes")
    table = pyarrow.ipc.open_stream(buffer).read_all()
    table.validate()
    if _has_overlaps(table, len(data)):
        raise ValueError("the table's columns overlap")
    table.validate(full=True)
    return table


def _has_overlaps(table: Any, size: int) -> bool:
    return bool(sum(column.get_total_buffer_size() for column in table.columns) > 2 * size)


def _values_in(header: bytes, is_dictionary: bool) -> int:
    """Count the values of one batch, at every depth, and refuse a batch that is compressed.

    pyarrow tells neither without reading the batch, so this reads the header. That is a FlatBuffer,
    and the numbers of its fields are those of Arrow's Message.fbs.
    """
    batch = _field(header, _followed(header, 0), 2)
    batch = _field(header, batch, 1) if is_dictionary else batch
    if _field(header, batch, 3):
        raise ValueError("the table is compressed")
    if not (nodes := _field(header, batch, 1)):
        return 0
    (count,) = struct.unpack_from("<I", header, nodes)
    lengths = struct.iter_unpack("<QQ", header[nodes + 4 : nodes + 4 + 16 * count])
    return sum(length for length, _ in lengths)


def _field(header: bytes, table: int, number: int) -> int:
    """Where a field of a FlatBuffer's table points, or 0 if it is absent."""
    layout = table - struct.unpack_from("<i", header, table)[0]
    slot = 4 + 2 * number
    is_listed = slot < struct.unpack_from("<H", header, layout)[0]
    offset = struct.unpack_from("<H", header, layout + slot)[0] if is_listed else 0
    return _followed(header, table + offset) if offset else 0


def _followed(header: bytes, at: int) -> int:
    return at + int(struct.unpack_from("<I", header, at)[0])


# Frames of pandas


def taken_apart(value: Any) -> Parts:
    """Take a frame or a series of pandas apart, into Arrow tables and rich data."""
    is_series = value.ndim == 1
    columns = [value] if is_series else [column for _, column in value.items()]
    parts = {"index": _index_apart(value.index), "values": _columns_apart(columns)}
    if is_series:
        return parts | {"name": _as_data(value.name)}
    return parts | {"labels": _index_apart(value.columns)}


def put_together(parts: Parts) -> Any:
    import pandas

    index, columns = _index_together(parts["index"]), _columns_together(parts["values"])
    if "name" in parts:
        return columns[0].set_axis(index).rename(_as_label(parts["name"]))
    frame = pandas.concat(columns, axis=1) if columns else pandas.DataFrame(index=index)
    return frame.set_axis(index).set_axis(_index_together(parts["labels"]), axis=1)


def _index_apart(index: Any) -> Parts:
    import pandas

    names = {"names": [*map(_as_data, index.names)]}
    if isinstance(index, pandas.RangeIndex):
        return names | {"range": [index.start, index.stop, index.step]}
    levels = [index.get_level_values(n).to_series() for n in range(index.nlevels)]
    return names | {
        "levels": _columns_apart(levels),
        "is_multi": isinstance(index, pandas.MultiIndex),
        "freq": None if index.dtype.kind not in "mM" else index.freqstr,
    }


def _index_together(parts: Parts) -> Any:
    import pandas

    names = [*map(_as_label, parts["names"])]
    if "range" in parts:
        if len(numbers := range(*parts["range"])) > _LONGEST_RANGE:
            raise ValueError("an index is too long")
        return pandas.RangeIndex(numbers, name=names[0])
    levels = _columns_together(parts["levels"], are_labels=True)
    if parts["is_multi"]:
        return pandas.MultiIndex.from_arrays(levels, names=names)
    index = pandas.Index(levels[0], dtype=levels[0].dtype, tupleize_cols=False).rename(names[0])
    with contextlib.suppress(ValueError):  # a calendar of the cell's own has no name here
        return type(index)(index, freq=parts["freq"]) if parts["freq"] else index
    return index


def _columns_apart(columns: list[Any]) -> Parts:
    import pandas
    import pyarrow

    for_arrow, forms = {}, list[Parts]()
    for position, column in enumerate(column.reset_index(drop=True) for column in columns):
        form: Parts = {}
        if isinstance(column.dtype, pandas.CategoricalDtype):
            form = {
                "categories": _index_apart(column.cat.categories),
                "ordered": column.cat.ordered,
            }
            column = column.cat.codes
        elif column.dtype == object and pandas.api.types.infer_dtype(column) == "string":
            form = {"missing": _as_data(next(iter(column[column.isna()]), None))}
        elif column.dtype == object:
            form = {"objects": [*map(_as_data, column)]}
        if "objects" not in form:
            for_arrow[str(position)] = column
        forms.append(form)
    frame = pandas.DataFrame(for_arrow, copy=False)
    return {
        "forms": forms,
        "table": pyarrow.Table.from_pandas(frame, preserve_index=False, nthreads=1),
    }


def _columns_together(parts: Parts, *, are_labels: bool = False) -> list[Any]:
    import pandas

    # Many views may share one text, which pandas would copy for each of them.
    if "_view" in str(parts["table"].schema.types):
        raise ValueError("a column of views cannot be a pandas column")
    frame, columns = parts["table"].to_pandas(use_threads=False), []
    for position, form in enumerate(parts["forms"]):
        if "objects" in form:
            objects = [*map(_as_label, form["objects"])] if are_labels else form["objects"]
            columns.append(pandas.Series(objects, dtype=object))
            continue
        column = frame[str(position)].reset_index(drop=True)
        if "categories" in form:
            categories = _index_together(form["categories"])
            column = pandas.Series(
                pandas.Categorical.from_codes(column, categories, form["ordered"])
            )
        elif "missing" in form:
            column = column.astype(object).where(column.notna(), form["missing"])
        columns.append(column)
    return columns


def _as_data(value: Any) -> Any:
    """Turn pandas' own objects that are not rich data into None or text."""
    if type(value) in (str, int, float):
        return value
    import numpy
    import pandas

    kinds = pandas.Period, pandas.Interval, numpy.dtype, pandas.api.extensions.ExtensionDtype
    return None if value is pandas.NA else str(value) if isinstance(value, kinds) else value


def _as_label(value: Any) -> Any:
    return tuple(map(_as_label, value)) if isinstance(value, list) else value
