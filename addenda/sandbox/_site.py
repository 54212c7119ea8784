"""`Site`: all that the processes of one sandbox share."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable

from addenda._util.log import ignoring
from addenda.errors import SandboxError
from addenda.sandbox._access import Access
from addenda.sandbox._environment import make_home
from addenda.sandbox._hosts import Host
from addenda.sandbox._launch import Namespaces, Opening
from addenda.sandbox._proxy import Proxy
from addenda.sandbox._spawn import new_warden

NO_PROXY_HERE = (
    "hosts cannot be allowed one by one here, where the sandbox gets neither namespaces nor a look "
    "at its sockets; `addenda doctor` says more, and --allow-net allows them all"
)


class Site:
    """A warden with its namespaces and limits, a temp folder, the variables, and a proxy.

    It outlasts a worker that is killed, so jobs and temp files do too. Without `on_refusal` there
    is no proxy, since nothing is refused or no wall could pin the sandbox to one.
    """

    def __init__(
        self, access: Access, namespaces: Namespaces, on_refusal: Callable[[Host], None] | None
    ) -> None:
        self.temp = os.path.realpath(tempfile.mkdtemp(prefix="addenda-"))
        self._proxy: Proxy | None = None
        with contextlib.ExitStack() as parts:
            parts.callback(_remove, self.temp)  # in case the warden was killed
            granted = map(str, (self.temp, access.interpreter, *access.read, *access.write))
            hides_nothing = not any(f"{path}/".startswith("/dev/shm/") for path in granted)
            self.warden = new_warden(
                namespaces, Opening(access.resources, self.temp, hides_nothing)
            )
            parts.callback(self.warden.close)
            self.enclosure = enclosure = self.warden.enclosure
            port = None
            can_pin = enclosure.namespaces or enclosure.sees_sockets
            if on_refusal and can_pin and (listener := self.warden.listen("127.0.0.1", 0)):
                port, self._proxy = listener.getsockname()[1], Proxy((), on_refusal)
                self._proxy.serve(listener)
                parts.callback(self._proxy.close)
            for host in access.hosts if on_refusal else ():
                self.allow(host)
            self.variables = make_home(access, self.temp, port)
            self.close = parts.pop_all().close

    def allow(self, host: Host) -> None:
        """A port of the host's loopback also appears on the sandbox's, for any kind of client."""
        if not self._proxy:
            raise SandboxError(NO_PROXY_HERE)
        self._proxy.allowed.append(host)
        if (
            host.is_loopback
            and host.port
            and (listener := self.warden.listen(host.name, host.port))
        ):
            self._proxy.serve(listener, only_to=host)


def _remove(folder: str) -> None:
    with ignoring(RecursionError):
        shutil.rmtree(folder, ignore_errors=True)
