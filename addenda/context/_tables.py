"""Tables of polars and Arrow, as Arrow's stream format.

A stream that a cell wrote is checked before it is read: a few bytes of it can otherwise stand for
gigabytes, by compression, by columns of nothing, or by parts that overlap.
"""

import io
import struct
from typing import Any

Buffer = bytes | bytearray | memoryview

_VALUES_PER_BYTE, _VALUES_FOR_FREE = 8, 10_000_000
_UNNAMED = "__unnamed__"  # the column of a series that has no name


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
    """Of one batch, at every depth. pyarrow does not say this, or if it is compressed, unread.

    The header is a FlatBuffer. The numbers of its fields are those of Arrow's Message.fbs.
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
