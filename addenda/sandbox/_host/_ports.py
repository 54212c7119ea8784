"""The ports of a sandbox that are published: the host's loopback leads to each of them."""

import contextlib
import functools
import socket
from collections.abc import Callable

from addenda._util.log import ignoring
from addenda.errors import ConfigError, SandboxError
from addenda.sandbox._access._proxy import Relay
from addenda.sandbox._host._wardens import Instance


class Ports:
    """Passes connections from the host's loopback into the instance that is running, if one is."""

    def __init__(self, instance: Callable[[], Instance | None]) -> None:
        self.published: dict[int, int] = {}  # the host's port, by the sandbox's
        self._instance = instance
        self._relay = Relay()
        self._was_visited = False

    def publish(self, port: int, *, or_any_free: bool = False) -> int:
        """Open a port on the host's loopback. Returns its number there."""
        if port not in self.published:
            try:
                listener = socket.create_server(("127.0.0.1", port))
            except OSError as error:
                if not or_any_free:
                    why = (error.strerror or "").partition(" (")[0].lower()
                    raise ConfigError(f"the port {port} cannot be published: {why}") from None
                listener = socket.create_server(("127.0.0.1", 0))
            self.published[port] = listener.getsockname()[1]
            self._relay.serve(listener, functools.partial(self._connect, port))
        return self.published[port]

    def listening(self) -> list[int]:
        """The ports on which the sandbox's programs listen, if it has a loopback of its own."""
        return sorted({port for _, port in self._addresses()})

    def was_visited(self, *, forget: bool) -> bool:
        """Whether anyone has been connected to a published port since that was last forgotten."""
        was_visited = self._was_visited
        if forget:
            self._was_visited = self._relay.is_in_use
        return was_visited or self._was_visited

    def close(self) -> None:
        self._relay.close()

    def _addresses(self) -> list[tuple[str, int]]:
        """The proxy's port is not among these, so nobody else can use the user's logins."""
        with ignoring(SandboxError):
            if (instance := self._instance()) and instance.has_own_ports:
                return list(instance.warden.ask("addresses")["addresses"])
        return []

    def _connect(
        self, port: int, _client: socket.socket, stack: contextlib.ExitStack
    ) -> socket.socket | None:
        self._was_visited = True
        for host in (host for host, its_port in self._addresses() if its_port == port):
            with ignoring(OSError, SandboxError):
                family = socket.AF_INET6 if ":" in host else socket.AF_INET
                instance = self._instance()
                if inside := instance and instance.warden.new_socket(family):
                    self._relay.track(inside, stack).connect((host, port))
                    return inside
        return None
