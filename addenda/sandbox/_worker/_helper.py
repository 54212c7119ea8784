"""A helper: it runs addenda's own file tools inside the walls, and none of the model's code."""

import contextlib
import os
import pkgutil
import socket

from addenda.sandbox._protocol import CHANNEL_FD, describe_exception, pack_report, receive_order


def serve() -> None:
    channel = socket.socket(fileno=CHANNEL_FD)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            function, arguments = receive_order(channel)
            try:
                report = pack_report({"result": pkgutil.resolve_name(function)(*arguments)})
            except Exception as error:
                report = pack_report({"failure": describe_exception(error)})
            channel.sendall(report)
    os._exit(0)
