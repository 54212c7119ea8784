"""The parts of the system that every confined process may read, and run without asking."""

import functools
import glob
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from addenda._util.log import ignoring

_LIBRARIES = (
    *("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/share", "/usr/local/lib", "/nix/store"),
    *("/usr/local/share", "/etc/ld.so.cache", "/etc/fonts", "/var/cache/fontconfig"),
)
_PROGRAMS = (
    *("/bin", "/sbin", "/usr/bin", "/usr/sbin", "/usr/libexec", "/usr/include"),
    *("/usr/local/bin", "/usr/local/sbin", "/usr/local/libexec", "/usr/local/include"),
)
# What libraries probe, and the settings without which Java, Maven or TLS will not start.
_FACTS = (
    *("/etc/localtime", "/etc/timezone", "/etc/mime.types", "/etc/*[-_]release", "/etc/*_version"),
    *("/etc/hosts", "/etc/nsswitch.conf", "/etc/host.conf", "/etc/gai.conf", "/etc/services"),
    *("/etc/protocols", "/etc/matplotlibrc", "/etc/python3*", "/etc/java*", "/etc/crypto-policies"),
    *("/etc/maven/m2.conf", "/etc/maven/logging", "/etc/ssl/certs", "/etc/ssl/cert.pem"),
    *("/etc/ssl/openssl.cnf", "/etc/pki/tls/certs", "/etc/pki/ca-trust", "/etc/manpath.config"),
    *("/proc/cpuinfo", "/proc/meminfo", "/proc/stat", "/proc/uptime", "/proc/loadavg"),
    *("/sys/devices/system/cpu", "/sys/devices/system/node", "/sys/kernel/mm/transparent_hugepage"),
)
_CGROUP_LIMITS = (
    *("cgroup.controllers", "cpu.max", "cpuset.cpus.effective", "memory.max", "memory.high"),
    *("memory.current", "cpu.cfs_quota_us", "cpu.cfs_period_us", "memory.limit_in_bytes"),
)
# Libraries run these by themselves, to find fonts, cores and other libraries.
_PROBES = ("fc-list", "lscpu", "ldconfig", "ldconfig.real", "uname")


@functools.cache
def system_paths(*, network: bool) -> tuple[str, ...]:
    facts = (path for pattern in _FACTS for path in glob.glob(pattern))
    resolver = ["/etc/resolv.conf"] if network else []
    return real_paths((*_LIBRARIES, *_PROGRAMS, *facts, *_cgroup_files(), *resolver))


@functools.cache
def probing_programs() -> tuple[str, ...]:
    found = (shutil.which(name, path="/usr/bin:/usr/sbin:/bin:/sbin") for name in _PROBES)
    return real_paths(filter(None, found))


def real_paths(paths: Iterable[str | Path]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(os.path.realpath(path) for path in paths if os.path.exists(path)))


def _cgroup_files() -> list[Path]:
    """Of the groups that we are in. Their other files list processes."""
    root = Path("/sys/fs/cgroup")
    folders = {root}
    with ignoring(OSError, ValueError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            own = root / controllers / group.lstrip("/")
            folders.update(folder for folder in (own, *own.parents) if folder.is_relative_to(root))
    return [folder / name for folder in sorted(folders) for name in _CGROUP_LIMITS]
