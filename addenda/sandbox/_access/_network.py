"""The hosts that a sandbox may reach, and the addresses that their names may lead to."""

import ipaddress
import re
import socket
from collections.abc import Callable, Sequence
from urllib.parse import urlsplit

from attrs import frozen

from addenda._util.log import ignoring
from addenda.errors import ConfigError

IP = ipaddress.IPv4Address | ipaddress.IPv6Address

_ENTRY = re.compile(r"(?:\[(?P<v6>[^]]+)]|(?P<name>[^:]+))(?::(?P<port>[0-9]{1,5}))?")
_NAME = re.compile(r"(?:\*\.)?[a-z0-9_-]{1,63}(?:\.[a-z0-9_-]{1,63}){0,30}")


@frozen
class Host:
    """A host's name, `*.name` for all beneath it, or an address. No port means every port."""

    name: str
    port: int | None = None

    @classmethod
    def parse(cls, text: str) -> "Host":
        with ignoring(ValueError, TypeError):
            if address := _address(text.strip()):
                return cls(str(address))
            if found := _ENTRY.fullmatch(text.strip()):
                port = int(found["port"]) if found["port"] else None
                name = (found["v6"] or found["name"]).rstrip(".").encode("idna").decode().lower()
                if port is None or 0 < port < 65536:
                    if address := _address("127.0.0.1" if name == "localhost" else name):
                        return cls(str(address), port)
                    if _NAME.fullmatch(name):
                        return cls(name, port)
        raise ConfigError(
            f"{text!r:.80} is not a host; write a name or an address, such as example.com, "
            "*.example.com or 127.0.0.1:8080, with no scheme or path"
        )

    @classmethod
    def of_url(cls, url: str) -> "Host":
        parts = urlsplit(url)
        usual_port = 443 if parts.scheme == "https" else 80
        return cls(cls.parse(parts.hostname or "").name, parts.port or usual_port)

    def __str__(self) -> str:
        name = f"[{self.name}]" if ":" in self.name else self.name
        return f"{name}:{self.port}" if self.port else name

    @property
    def is_name(self) -> bool:
        """Whether this is one host, known by its name."""
        return not _address(self.name) and "*" not in self.name

    @property
    def is_loopback(self) -> bool:
        return bool((address := _address(self.name)) and address.is_loopback)

    def covers(self, other: "Host") -> bool:
        is_beneath = self.name.startswith("*.") and other.name.endswith(self.name[1:])
        is_named = self.name == other.name or (is_beneath and not _address(other.name))
        return is_named and self.port in (None, other.port)


class NotAllowed(Exception):
    """A request is for a host that is not allowed. `missing` is the entry that would allow it."""

    def __init__(self, missing: Host) -> None:
        self.missing = missing


def addresses_of(
    wanted: Host, allowed: Sequence[Host], is_its_own: Callable[[str], bool] = lambda _: False
) -> list[str]:
    """The addresses at which `wanted` may be reached. Raises `NotAllowed` if there are none.

    A name is looked up once, here, so it cannot change after it is judged. One that is not allowed
    is never looked up, since the lookup itself could carry data out. Anyone can point a name at a
    private address, so such an address must be allowed too, unless it `is_its_own`.
    """
    if not any(entry.covers(wanted) for entry in allowed):
        raise NotAllowed(wanted)
    found = socket.getaddrinfo(wanted.name, wanted.port, type=socket.SOCK_STREAM)
    addresses = list(filter(None, (_address(str(each[4][0])) for each in found)))
    usable = [
        str(address)
        for address in addresses
        if (address.is_global and not address.is_multicast)
        or any(entry.covers(Host(str(address), wanted.port)) for entry in allowed)
    ]
    if not usable and any(entry.name == wanted.name for entry in allowed):
        usable = [str(address) for address in addresses[:2] if is_its_own(str(address))]
    if not usable:
        raise NotAllowed(Host(str(addresses[0]), wanted.port))
    return usable


def _address(text: str) -> IP | None:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address
