"""Messages between the host and the processes that it starts.

The host sends pickles, since they trust it. They send JSON, since it does not trust them.
"""

import decimal
import json
import os
import pickle
import socket
import struct
import sys
import time
from collections.abc import Callable
from typing import Any

from addenda.context._plain import MAX_INT_BITS

MAX_MESSAGE_BYTES = 64 << 20
_SPIN_SECONDS = 100e-6 if (os.cpu_count() or 1) > 1 else 0
_LENGTH = struct.Struct("!I")
_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False)


class Garbage(Exception):
    """The other side sent something that is not a message."""


def pack_order(order: object) -> bytes:
    payload = pickle.dumps(order, 5)
    return _LENGTH.pack(len(payload)) + payload


def receive_order(channel: socket.socket) -> Any:
    """The host's next message. Raises `EOFError` when the host is gone."""
    (length,) = _LENGTH.unpack(_exactly(channel, _LENGTH.size))
    return pickle.loads(_exactly(channel, length))


def pack_report(report: object) -> bytes:
    try:
        text = _ENCODER.encode(report) if report else "{}"
    except ValueError:  # an int past the interpreter's limit on decimal digits
        limit = sys.get_int_max_str_digits()
        sys.set_int_max_str_digits(0)
        try:
            text = _ENCODER.encode(report)
        finally:
            sys.set_int_max_str_digits(limit)
    payload = text.encode("utf-8", "surrogatepass")
    if len(payload) > MAX_MESSAGE_BYTES:
        raise ValueError(f"more than {MAX_MESSAGE_BYTES >> 20} MB cannot be sent to the host")
    return _LENGTH.pack(len(payload)) + payload


class ReportReader:
    """Puts one untrusted message together from whatever has arrived."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Any:
        """The message, or None while it is incomplete."""
        if not data:
            raise EOFError
        buffer = self._buffer
        buffer += data
        if len(buffer) < _LENGTH.size:
            return None
        (length,) = _LENGTH.unpack_from(buffer)
        if length > MAX_MESSAGE_BYTES or len(buffer) > _LENGTH.size + length:
            raise Garbage
        if len(buffer) < _LENGTH.size + length:
            return None
        self._buffer = bytearray()
        try:
            report = _DECODER.decode(buffer[_LENGTH.size :].decode("utf-8", "surrogatepass"))
        except (ValueError, RecursionError):
            raise Garbage from None
        if not isinstance(report, dict):
            raise Garbage
        return report


def spin(ready: Callable[[int], list[tuple[int, int]]]) -> list[tuple[int, int]]:
    """Poll for a moment without sleeping, since waking a core takes longer than a small cell."""
    until = time.perf_counter() + _SPIN_SECONDS
    while not (events := ready(0)) and time.perf_counter() < until:
        pass
    return events


def receive_report(channel: socket.socket) -> Any:
    reader = ReportReader()
    while (report := reader.feed(channel.recv(1 << 18))) is None:
        pass
    return report


def _read_int(digits: str) -> int:
    if len(digits) < 600:
        return int(digits)
    if len(digits) > MAX_INT_BITS // 3:
        raise ValueError("too many digits")
    return int(decimal.Decimal(digits))


_DECODER = json.JSONDecoder(parse_int=_read_int)


def _exactly(channel: socket.socket, size: int) -> bytes:
    parts = []
    while size:
        if not (part := channel.recv(size, socket.MSG_WAITALL)):
            raise EOFError
        parts.append(part)
        size -= len(part)
    return b"".join(parts)
