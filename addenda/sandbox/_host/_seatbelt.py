"""The profile with which macOS's Seatbelt keeps a process within its `Walls`.

The operations that programs need are those that Codex and Chromium allow. We do not use nono, whose
profile always lets a process ask the system's resolver, and so send data out in a name.

It has never run on a Mac, so `_proof` tries it before any cell does.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence

from addenda.errors import SandboxError
from addenda.sandbox._protocol import Walls
from addenda.sandbox._writes._guards import NAMES_OF_SETTINGS, Guards

PROGRAM = "/usr/bin/sandbox-exec"

_ALWAYS = """\
(version 1)
(deny default)
(allow process-exec process-fork pseudo-tty ipc-posix-sem ipc-posix-shm)
(allow signal (target same-sandbox))
(allow process-info* (target same-sandbox))
(allow file-read-metadata)
(allow file-read* (literal "/") (literal "/dev/random") (literal "/dev/urandom"))
(allow file-read* file-write-data (literal "/dev/null") (literal "/dev/zero") (subpath "/dev/fd"))
(allow file-read* file-write* file-ioctl (literal "/dev/ptmx") (literal "/dev/tty")
  (literal "/dev/dtracehelper"))
(allow file-read* file-write* file-ioctl
  (require-all (regex #"^/dev/ttys[0-9]+$") (extension "com.apple.sandbox.pty")))
(allow file-ioctl (regex #"^/dev/ttys[0-9]+$"))
(allow iokit-open (iokit-registry-entry-class "RootDomainUserClient"))
(allow system-mac-syscall (mac-policy-name "vnguard")
  (require-all (mac-policy-name "Sandbox") (mac-syscall-number 67)))
(allow system-socket (socket-domain AF_UNIX))
(allow sysctl-write (sysctl-name "kern.grade_cputype"))
; Not all of sysctl, which also gives other processes' arguments and variables.
(allow sysctl-read (sysctl-name-prefix "hw.") (sysctl-name-prefix "machdep.cpu.")
  (sysctl-name-prefix "kern.os") (sysctl-name-prefix "kern.max") (sysctl-name-prefix "sysctl.")
  (sysctl-name-prefix "kern.proc.pid.") (sysctl-name-prefix "net.routetable.")
  (sysctl-name-prefix "kern.sysv.")
  (sysctl-name "kern.argmax") (sysctl-name "kern.hostname") (sysctl-name "kern.version")
  (sysctl-name "kern.usrstack64") (sysctl-name "kern.secure_kernel") (sysctl-name "vm.loadavg"))
; These two change a file through a descriptor that is only open for reading.
(deny system-fcntl (fcntl-command 80 110))
"""
# No service that has the keychain, or that starts programs outside the sandbox.
_SERVICES = (
    *("system.opendirectoryd.libinfo", "system.opendirectoryd.membership", "bsd.dirhelper"),
    *("system.notification_center", "PowerManagement.control"),
)
_FOR_THE_NETWORK = (
    *("networkd", "trustd.agent", "ocspd"),
    *("SystemConfiguration.DNSConfiguration", "SystemConfiguration.configd"),
)
# In any repository. A new `.git` is refused too, since a folder of hooks could be given that name.
_OF_GIT = r"/\.git(/(.*/)?(hooks(/.*)?|config|config\.worktree|commondir))?$"


def profile(walls: Walls, temp: str, reached: Sequence[int], published: Sequence[int]) -> str:
    """Write the profile. Of the loopback it allows the ports `reached`, and the `published`."""
    services = (*_SERVICES, *(_FOR_THE_NETWORK if walls.network else ()))
    rules = [
        _rule("allow mach-lookup", "global-name", (f"com.apple.{name}" for name in services)),
        _rule("allow file-read* file-map-executable", "subpath", (*walls.read, *walls.write)),
        _rule("allow file-read-data", "literal", walls.listed),
        _rule("allow file-write*", "subpath", walls.write),
        f"(allow network-bind network-inbound (local unix-socket (subpath {_quoted(temp)})))",
        f"(allow network-outbound (remote unix-socket (subpath {_quoted(temp)})))",
        *_network_rules(walls, reached, published),
        *_guard_rules(walls.guarded),  # the last rule that fits decides
    ]
    return _ALWAYS + "\n".join(filter(None, rules))


def _network_rules(walls: Walls, reached: Sequence[int], published: Sequence[int]) -> Iterator[str]:
    if walls.network:
        yield "(allow system-socket)"
        yield '(allow network-outbound (literal "/private/var/run/mDNSResponder"))'
    for address in ["*:*"] if walls.network else [f"localhost:{port}" for port in published]:
        yield f'(allow network-bind network-inbound (local ip "{address}"))'
    own = [f"localhost:{port}" for port in (*reached, *published)]
    for address in ["*:*"] if walls.network else own:
        yield f'(allow network-outbound (remote ip "{address}"))'


def _guard_rules(roots: Sequence[str]) -> Iterator[str]:
    """Refuse the guarded files beneath each root, except those that are roots themselves."""
    settings = (f"/{re.escape(name)}(/.*)?$" for name in NAMES_OF_SETTINGS)
    patterns = (*settings, r"\.code-workspace$", _OF_GIT)
    regexes = " ".join(f'(regex #"{_in_any_case(pattern)}")' for pattern in patterns)
    for root in sorted(roots, key=len):
        named = (f"(subpath {_quoted(path)})" for path in Guards(roots).named_from(root))
        inside = f"(subpath {_quoted(root)}) (require-not (literal {_quoted(root)}))"
        installed = '(require-not (regex #"/(node_modules|site-packages)/"))'
        yield f"(allow file-write* (subpath {_quoted(root)}))"
        yield (
            f"(deny file-write* (require-all {inside} {installed} "
            f"(require-any {regexes} {' '.join(named)})))"
        )


def _in_any_case(pattern: str) -> str:
    """A pattern for a disk on which `.GIT` is `.git`."""
    return re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", pattern)


def _rule(head: str, kind: str, values: Iterable[str]) -> str:
    """A rule for these values. With none it would hold for everything, so there is no rule."""
    filters = " ".join(f"({kind} {_quoted(value)})" for value in values)
    return f"({head} {filters})" if filters else ""


def _quoted(text: str) -> str:
    if not text.isprintable():
        raise SandboxError(f"the sandbox cannot be given {text!r}, which has a control character")
    return json.dumps(text, ensure_ascii=False)
