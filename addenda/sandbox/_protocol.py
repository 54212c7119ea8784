"""What the host and its processes say to each other, and how those messages travel.

The host sends orders as pickles, since its processes trust it. They send reports as JSON, since it
does not trust them. An exception crosses as data, and the other side raises one like it.

The worker and the warden import this too, so it loads nothing that only the host has.
"""

import builtins
import contextlib
import errno
import functools
import itertools
import json
import pickle
import re
import select
import socket
import struct
import sys
import time
import zlib
from collections.abc import Sequence
from typing import Any, Literal

from attrs import frozen

from addenda.context._data._parcels import MAX_PARCEL_BYTES, Parcel
from addenda.context._data._plain import MAX_INT_BITS, MAX_ITEMS, to_plain
from addenda.errors import StateError

Namespaces = Literal["none", "all", "all but the network"]  # that a sandbox is to have, if it can

# A worker's descriptors, after stdout and stderr.
CHANNEL_FD, CALLS_FD, REVIVAL_FD = 3, 4, 5
# The names by which a warden tells a worker from its two kinds of fork.
WORKER_NAME, STANDBY_NAME, SAVER_NAME = "addenda-worker", "addenda-standby", "addenda-saver"
# Calls to the host that are not tools. These names are not identifiers, so no tool has one.
JOB_CALL, PROGRAM_CALL, PICTURE_CALL, VALUE_CALL = "a job", "a program", "a picture", "a value"
# Calls that only a warden can make, on a socket of its own.
WRITE_CALL, METADATA_CALL, COPY_METADATA_CALL = "a write", "read metadata", "copy metadata"
# What stands for a secret in saved variables. The shortest are too like any bytes to be told apart.
STAND_IN = re.compile(rb"\x1a[0-9a-f]{4}~~+\x1b")
AS_A_FILE = "the file of "  # before a blob's name, when a worker asks to map it

MAX_MESSAGE_BYTES = 64 << 20
MAX_MESSAGE_ITEMS = MAX_ITEMS + 100  # once parsed, an item takes up to 60 times its bytes
MAX_VALUE_CHARS, MAX_VALUE_ITEMS = 1_000_000, 100_000  # of a cell's value, as data
MAX_BLOB_BYTES = 4 << 20  # saved variables travel, and are stored, in pieces of this size
LOSES_SENT_SOCKETS, _TAKING_SECONDS = sys.platform == "darwin", 10
_LENGTH = struct.Struct("!I")
_ORDER_HEAD = struct.Struct("!II")  # its length, and how many buffers follow it
_UP_TO_AN_ITEM = re.compile(rb'(?:"(?:[^"\\]++|\\.?)*+"?|\[]|{}|[^",\[{]++)*+.?', re.DOTALL)
_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False)


# What the host asks of a warden and a worker, and what a warden says that it can do


@frozen
class Walls:
    """What the kernel is to allow. Paths are real paths, and cover all that is beneath them."""

    landlock_abi: int
    read: tuple[str, ...]
    write: tuple[str, ...]
    network: bool
    listed: tuple[str, ...] = ()  # folders whose names can be read, but not their files
    # A worker's programs need approval, except for these and its own interpreter's pools.
    free_programs: tuple[str, ...] = ()
    # The broker can refuse the fork that passes the limit. But a signal during its wait fails the
    # fork, which dash takes for fatal. So where programs may run, processes are only counted.
    brokers_forks: bool = False
    # The paths of `write` in which the broker makes every change, and the user's among those.
    brokered: tuple[str, ...] = ()
    guarded: tuple[str, ...] = ()
    only_with_broker: tuple[str, ...] = ()  # the paths of `write` that are read-only without one
    # Where there are no namespaces, the broker opens terminals, and leads /dev/shm to a folder.
    brokers_terminals: bool = False
    shared_memory: str | None = None


@frozen
class Recording:
    """Where a warden keeps its ledgers of a workspace, and how many old bytes one may keep."""

    root: str
    folder: str
    room: int
    git: str | None = None  # the workspace's repository, if that lies outside it


@frozen
class Resources:
    """How much of the machine a process and its children may use."""

    memory_mb: int
    processes: int
    file_mb: int
    disk_mb: int


@frozen
class WardenSetup:
    """A warden's first order. Its `resources` are for all that runs beneath it, together."""

    resources: Resources
    temp: str | None = None  # removed when the warden ends, even if the host was killed
    own_shared_memory: bool = False  # not if a granted path lies in /dev/shm


@frozen
class Capabilities:
    """What this machine lets a warden give a sandbox, beyond Landlock and a filter."""

    namespaces: bool = False  # its own /proc, loopback and terminals
    shared_memory: bool = False  # its own /dev/shm
    copies_descriptors: bool = False  # the broker can take a copy of its caller's socket
    sees_memory: bool = True  # it can read a call's arguments, without which there is no broker


@frozen
class Launch:
    """A process to start. It gets the descriptors sent along as 1, 2, 3 and so on."""

    role: Literal["worker", "helper", "program"]
    argv: tuple[str, ...] | None  # None: run by the code that the fork server has loaded
    cwd: str
    env: dict[str, str]
    walls: Walls | None

    @property
    def is_worker(self) -> bool:
        return self.role == "worker"


@frozen
class WorkerSetup:
    """A worker's first order."""

    policy: str  # which of its rule sets it applies to cells
    workspace: str
    # Else the standard library's ways to start programs are closed, and pools start by a fork.
    programs: Literal["any", "only pools", "none"]
    has_shared_memory: bool
    keeps_standby: bool  # not where the system's libraries forbid going on in a fork
    bytecode: str | None  # a folder of compiled modules, for packages that came without
    environments: Sequence[str]  # the project's own, whose packages join the interpreter's


@frozen
class SaveOrder:
    """What the host asks of one save of the variables."""

    room: int  # in bytes
    # How to look for changes: by the names that cells used; in every variable; or as if nothing
    # were stored.
    look: Literal["cheaply", "everywhere", "afresh"]
    only_if_needed: bool  # save only if no standby could serve for a rollback


# Sending and receiving


class Garbage(Exception):
    """The other side sent something that is not a message."""


def send_with(channel: socket.socket, data: bytes, fds: Sequence[int]) -> None:
    """Send a few bytes with descriptors. macOS fails an empty list, and one that finds no room."""
    while fds:
        try:
            socket.send_fds(channel, [data], fds)
            return
        except OSError as error:
            if error.errno != errno.EMSGSIZE:
                raise
            time.sleep(0.001)
    channel.sendall(data)


def wait_until_taken(*answering: socket.socket) -> None:
    """Wait for a sign that a socket which was sent has arrived, before our copy is closed.

    macOS may destroy a socket that is in a message and open nowhere.
    """
    if LOSES_SENT_SOCKETS:
        select.select(answering, [], [], _TAKING_SECONDS)


def own_loopback(temp: str) -> tuple[str, str]:
    """The addresses that stand for 127.0.0.1 and ::1, in a sandbox on the host's network."""
    number = zlib.crc32(temp.encode(errors="replace"))
    block = f"127.{1 + number % 254}.{number >> 24}"
    return f"{block}.1", f"{block}.2"


def pack_order(order: object) -> bytes:
    payload = pickle.dumps(order, 5)
    return _ORDER_HEAD.pack(len(payload), 0) + payload


def send_order(channel: socket.socket, order: object) -> None:
    """Send an order that may be large. Each `PickleBuffer` in it follows as it is, uncopied."""
    buffers: list[pickle.PickleBuffer] = []
    payload = pickle.dumps(order, 5, buffer_callback=buffers.append)
    channel.sendall(_ORDER_HEAD.pack(len(payload), len(buffers)) + payload)
    for buffer in buffers:
        send_blob(channel, buffer.raw())


def receive_order(channel: socket.socket) -> Any:
    """The host's next message. Raises `EOFError` when the host is gone."""
    length, count = _ORDER_HEAD.unpack(receive_exactly(channel, _ORDER_HEAD.size))
    payload, buffers = receive_into(channel, length), []
    for _ in range(count):
        (size,) = _LENGTH.unpack(receive_exactly(channel, _LENGTH.size))
        buffers.append(receive_into(channel, size))
    return pickle.loads(payload, buffers=buffers)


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
    if len(payload) > MAX_MESSAGE_ITEMS and most_items(payload) > MAX_MESSAGE_ITEMS:
        raise ValueError(f"more than {MAX_ITEMS:,} items cannot be sent to the host")
    return _LENGTH.pack(len(payload)) + payload


def ask_host(calls: socket.socket, name: str, arguments: Parcel, folder: str) -> Any:
    """Call the host from inside the sandbox. Returns the failure or None, and the result.

    `arguments` holds "args" and "kwargs". Its parts follow the message, as they are. Each call gets
    a socket of its own. So threads and forked children can call at once with no lock, and an
    interrupt in the middle of one call cannot garble another.
    """
    sizes = {} if arguments.parts is None else {"parts": [*map(len, arguments.parts)]}
    message = pack_report({"name": name, "folder": folder, **arguments.tree, **sizes})
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.settimeout(None)  # whatever default a cell has set
        send_with(calls, b"c", [theirs.fileno()])
        if not LOSES_SENT_SOCKETS:
            theirs.close()
        try:
            for part in (message, *(arguments.parts or ())):
                ours.sendall(part)
            wait_until_taken(ours)
            theirs.close()
            return receive_order(ours)
        except (EOFError, OSError):
            return ("ConnectionError", ["ConnectionError"], ["the host hung up"]), None


class ReportReader:
    """Puts one untrusted message together from whatever has arrived."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Any:
        """Add bytes that have arrived. Returns the message, or None while it is incomplete."""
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
        return parse_report(buffer[_LENGTH.size :])


def parse_report(payload: bytes | bytearray) -> dict[str, Any]:
    if len(payload) > MAX_MESSAGE_ITEMS and most_items(payload) > MAX_MESSAGE_ITEMS:
        raise Garbage
    try:
        report = _DECODER.decode(payload.decode("utf-8", "surrogatepass"))
    except (ValueError, RecursionError):
        raise Garbage from None
    if not isinstance(report, dict):
        raise Garbage
    return report


def most_items(payload: bytes | bytearray) -> int:
    """An upper bound on the items in this JSON, found without building them.

    It is exact where it could decide whether the message has too many.
    """
    rough = sum(map(payload.count, b",[{"))
    if rough <= MAX_MESSAGE_ITEMS:
        return rough
    pieces = itertools.islice(_UP_TO_AN_ITEM.finditer(payload), MAX_MESSAGE_ITEMS + 3)
    return sum(1 for _ in pieces) - 2  # the last two lead up to the end


def receive_report(channel: socket.socket) -> Any:
    """Wait for one untrusted message.

    The socket's timeout is for the whole message, so that a trickle cannot hold the host.
    """
    reader, started = ReportReader(), time.monotonic()
    while (report := reader.feed(channel.recv(1 << 18))) is None:
        if time.monotonic() - started > (channel.gettimeout() or float("inf")):
            raise TimeoutError
    return report


def receive_length(channel: socket.socket) -> int:
    """Read the length of an untrusted message, for a reader that must make room for it first."""
    (length,) = _LENGTH.unpack(receive_exactly(channel, _LENGTH.size))
    if length > MAX_MESSAGE_BYTES:
        raise Garbage
    return int(length)


def part_sizes(request: dict[str, Any]) -> list[int]:
    """The checked sizes of the buffers that follow an untrusted call."""
    sizes = request.get("parts", [])
    if type(sizes) is not list or not all(type(size) is int and size >= 0 for size in sizes):
        raise Garbage
    if sum(sizes) > MAX_PARCEL_BYTES:
        raise Garbage
    return sizes


def receive_into(channel: socket.socket, size: int) -> bytearray:
    """Read exactly `size` bytes into one new buffer, for data that is too large to copy."""
    left = memoryview(buffer := bytearray(size))
    while left:
        if not (received := channel.recv_into(left)):
            raise EOFError
        left = left[received:]
    return buffer


def send_blob(channel: socket.socket, data: bytes | memoryview) -> None:
    channel.sendall(_LENGTH.pack(len(data)))
    channel.sendall(data)


def receive_blob(channel: socket.socket) -> bytes:
    if (length := receive_length(channel)) > MAX_BLOB_BYTES:
        raise Garbage
    return receive_exactly(channel, length)


def receive_exactly(channel: socket.socket, size: int) -> bytes:
    parts = []
    while size:
        if not (part := channel.recv(min(size, 1 << 20), socket.MSG_WAITALL)):
            raise EOFError
        parts.append(part)
        size -= len(part)
    return b"".join(parts)


def _read_int(digits: str) -> int:
    """Parse an integer by halves, since `int` refuses long ones and would take quadratic time."""
    if len(digits) < 600:
        return int(digits)
    if len(digits) > MAX_INT_BITS // 3:
        raise ValueError("too many digits")
    if digits[0] == "-":
        return -_read_int(digits[1:])
    half = len(digits) // 2
    return int(_read_int(digits[:-half]) * 10**half + _read_int(digits[-half:]))


_DECODER = json.JSONDecoder(parse_int=_read_int)


# Exceptions across a process boundary


class EndCell(Exception):
    """Raised by a tool to end the cell that called it, without an error."""


def describe_exception(error: BaseException) -> tuple[str, list[str], list[Any]]:
    """Turn an exception into data: its name, its built-in bases and its arguments."""
    if isinstance(error, EndCell):
        return EndCell.__name__, ["SystemExit"], []
    kind = TypeError if isinstance(error, StateError) else type(error)
    bases = [
        base.__name__
        for base in kind.__mro__
        if vars(builtins).get(base.__name__) is base and issubclass(base, Exception)
    ]
    args: list[Any] = [str(error)]
    if isinstance(error, OSError) and isinstance(error.errno, int) and error.strerror:
        args = [error.errno, str(error.strerror), error.filename and str(error.filename)]
    elif isinstance(error, KeyError):
        with contextlib.suppress(StateError):
            args = to_plain(error.args)
    return kind.__name__, bases or ["Exception"], args


def rebuild_exception(name: str, bases: list[str], args: list[Any]) -> BaseException:
    """Make an exception from its description, with the same name and the same built-in base.

    So the `except` clauses for built-in classes that caught the original catch this one.
    """
    for base in (vars(builtins).get(base_name) for base_name in bases):
        if isinstance(base, type) and issubclass(base, BaseException):
            with contextlib.suppress(TypeError):  # it needs other arguments
                return _exception_class(name, base.__name__)(*args)
    return Exception(*args)


@functools.lru_cache(256)
def _exception_class(name: str, base_name: str) -> type[BaseException]:
    base: type[BaseException] = vars(builtins)[base_name]
    return base if name == base.__name__ else type(name, (base,), {"__module__": "builtins"})
