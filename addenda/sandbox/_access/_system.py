"""What every confined process gets of the host's system: folders, toolchains and git.

The user's toolchains are to run as they do in a terminal. They are found from the host's PATH and a
few variables, without running anything. Only the parts that hold programs and libraries are
granted, since credentials often lie right beside them.

Git gets a few of the user's settings, and the workspace's repository.
"""

import functools
import glob
import mimetypes
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from attrs import frozen

from addenda._util.git import folders_from_repository, linked_repository
from addenda._util.home import users_home
from addenda._util.log import ignoring
from addenda.sandbox._access._proxy import CERTIFICATE_FILES

# System files that every process may read, and programs that it may run without asking

_LIBRARIES = (
    *("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/share", "/usr/local/lib", "/nix/store"),
    *("/usr/local/share", "/etc/ld.so.cache", "/etc/fonts", "/var/cache/fontconfig"),
    # macOS's. Not all of /System, beneath which lies the whole disk again.
    *("/System/Library", "/System/Cryptexes/OS", "/System/iOSSupport", "/Library/Apple"),
    *("/Library/Frameworks", "/Library/Fonts", "/Library/Developer", "/Applications/Xcode.app"),
    *("/var/db/timezone", "/var/db/dyld", "/var/select", "/opt/homebrew/Cellar"),
    "/usr/local/Cellar",
)
_PROGRAMS = (
    *("/bin", "/sbin", "/usr/bin", "/usr/sbin", "/usr/libexec", "/usr/include"),
    *("/usr/local/bin", "/usr/local/sbin", "/usr/local/libexec", "/usr/local/include"),
)
_OF_HOMEBREW = ("openssl*/openssl.cnf", "openssl*/cert.pem", "ca-certificates")
# What libraries probe, and the settings without which Java, Maven or TLS will not start.
_FACTS = (
    *("/etc/localtime", "/etc/timezone", "/etc/mime.types", "/etc/*[-_]release", "/etc/*_version"),
    *("/etc/hosts", "/etc/nsswitch.conf", "/etc/host.conf", "/etc/gai.conf", "/etc/services"),
    *("/etc/protocols", "/etc/matplotlibrc", "/etc/python3*", "/etc/java*", "/etc/crypto-policies"),
    *("/etc/maven/m2.conf", "/etc/maven/logging", "/etc/ssl/certs", "/etc/ssl/cert.pem"),
    *("/etc/ssl/openssl.cnf", "/etc/pki/tls/certs", "/etc/pki/ca-trust", "/etc/manpath.config"),
    *map(str, mimetypes.knownfiles),
    *(f"{brew}/etc/{name}" for brew in ("/opt/homebrew", "/usr/local") for name in _OF_HOMEBREW),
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
    """The files that state the limits of our control groups. Their other files list processes."""
    root = Path("/sys/fs/cgroup")
    folders = {root}
    with ignoring(OSError, ValueError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            own = root / controllers / group.lstrip("/")
            folders.update(folder for folder in (own, *own.parents) if folder.is_relative_to(root))
    return [folder / name for folder in sorted(folders) for name in _CGROUP_LIMITS]


# The user's toolchains

# What is granted beside a `bin` folder. Where many programs share the parent folder, as in
# ~/.local, only the first tuple applies, since the other names may hold anything there.
_BESIDE_PROGRAMS = ("lib", "lib64", "libexec", "include")
_BESIDE_ONE_TOOLCHAIN = (
    *("share", "pyvenv.cfg", "ssl/cacert.pem", "ssl/openssl.cnf"),
    *("jmods", "release", "boot", "conf/security", "conf/logging", "conf/logging.properties"),
    *("conf/net.properties", "src", "pkg", "go.env", "VERSION", "Cellar"),
)
# The variable that names a version manager's folder, and where that is under the home folder.
_MANAGERS = {
    "RUSTUP_HOME": ".rustup",
    "PYENV_ROOT": ".pyenv",
    "RBENV_ROOT": ".rbenv",
    "NODENV_ROOT": ".nodenv",
    "GOENV_ROOT": ".goenv",
    "ASDF_DATA_DIR": ".asdf",
    "MISE_DATA_DIR": ".local/share/mise",
    "VOLTA_HOME": ".volta",
}
_INSTALLATIONS = ("JAVA_HOME", "GOROOT", "M2_HOME", "GRADLE_HOME")
_CERTIFICATES = ("SSL_CERT_DIR", *CERTIFICATE_FILES)
_CHOICES = (
    *("TZ", "RUSTUP_TOOLCHAIN", "PYENV_VERSION", "RBENV_VERSION", "NODENV_VERSION"),
    *("GOENV_VERSION", "UV_SYSTEM_CERTS", "UV_NATIVE_TLS"),
)
# Tools look for these in every folder above the workspace, and fail if one cannot be read.
_FOUND_FROM_BELOW = (".tool-versions", ".python-version", ".cargo/config.toml", ".cargo/config")
# Maven and cargo fail if they cannot read these.
_SYSTEMS_SETTINGS = ("/etc/maven/settings.xml", "/etc/maven/toolchains.xml", "/etc/gitconfig")
_CREDENTIALS = re.compile(r"\.?(credentials.*|netrc|npmrc|pypirc|env|git-credentials)|auth\.json")
_SYSTEM_PREFIXES = (Path("/"), Path("/usr"), Path("/usr/local"))
_MOST_LINKS = 500  # followed in one folder


@frozen
class Toolchain:
    """One thing that the user has installed. `named` is the path that led to it."""

    named: Path
    read: tuple[str, ...]  # real paths
    variable: str | None  # which must be set to `named`
    steps: tuple[str, ...]  # the real folders on the way to it, each ending in a slash


def toolchains() -> tuple[Toolchain, ...]:
    """Find the toolchains that the host's environment variables name at this moment."""
    names = ("HOME", "PATH", *_MANAGERS, *_INSTALLATIONS, *_CERTIFICATES)
    return _found(tuple((name, os.environ[name]) for name in names if name in os.environ))


def chosen_versions() -> dict[str, str]:
    """The host's variables that choose tool versions, uv's certificates and the time zone."""
    return {name: os.environ[name] for name in _CHOICES if name in os.environ}


def search_path() -> list[str]:
    return [p for p in os.environ.get("PATH", os.defpath).split(os.pathsep) if os.path.isabs(p)]


@functools.lru_cache(8)
def _found(settings: tuple[tuple[str, str], ...]) -> tuple[Toolchain, ...]:
    home, variables, found = users_home().resolve(), dict(settings), []

    def add(named: Path, paths: Iterator[Path], variable: str | None = None) -> None:
        with ignoring(OSError, RuntimeError):
            if named.is_absolute() and named.exists():
                narrow = (p.resolve() for p in paths if not home.is_relative_to(p.resolve()))
                parts = (str(part) for path in narrow for part in _without_credentials(path))
                steps = tuple(f"{step.resolve()}/" for step in (named, *named.parents))
                found.append(Toolchain(named, tuple(dict.fromkeys(parts)), variable, steps))

    for folder in map(Path, dict.fromkeys(search_path())):
        add(folder, _with_linked_programs(folder, home))
    for variable, usual in _MANAGERS.items():
        add(root := Path(variables.get(variable) or home / usual), iter([root]), variable)
    for variable in variables.keys() & _INSTALLATIONS:
        add(root := Path(variables[variable]), _installation(root / "bin", home), variable)
    for variable in variables.keys() & _CERTIFICATES:
        add(bundle := Path(variables[variable]), iter([bundle]), variable)
    if str(users_own := home / ".local/bin") in search_path():  # for `pip install --user`
        add(users_own.parent, iter([]), "PYTHONUSERBASE")
    for settings_file in (
        *(home / name for name in _FOUND_FROM_BELOW),
        *map(Path, _SYSTEMS_SETTINGS),
    ):
        add(settings_file, _unless_it_has_a_key(settings_file))
    return tuple(found)


def _with_linked_programs(folder: Path, home: Path) -> Iterator[Path]:
    """A folder of the PATH, and the installations that its links lead to, as pipx's do."""
    yield from _installation(folder := folder.resolve(), home)
    if folder.parent in _SYSTEM_PREFIXES[:2] or home.is_relative_to(folder):
        return
    links = [entry for entry in folder.iterdir() if entry.is_symlink()][:_MOST_LINKS]
    programs = {link.resolve() for link in links if link.is_file() and os.access(link, os.X_OK)}
    for program in sorted(programs):
        if program.parent.name == "bin":
            yield from _installation(program.parent, home)
        elif program.parent != folder:
            yield program


def _installation(programs: Path, home: Path) -> Iterator[Path]:
    yield programs
    if programs.name in ("bin", "sbin") and (prefix := programs.parent) not in _SYSTEM_PREFIXES:
        if prefix == home:  # whose `lib` may be anything
            return
        is_shared = prefix == home / ".local"
        names = (*_BESIDE_PROGRAMS, *(() if is_shared else _BESIDE_ONE_TOOLCHAIN))
        is_go = (prefix / "go.env").exists()  # elsewhere, `src` holds the user's projects
        names += ("opt",) if (prefix / "Cellar").exists() else ()  # Homebrew's links into it
        yield from (prefix / name for name in names if is_go or name not in ("src", "pkg"))


def _without_credentials(path: Path) -> list[Path]:
    """The paths to grant for `path`: itself, or if it holds credentials, its other entries.

    Landlock cannot leave one file out of a folder.
    """
    if not path.is_dir():
        return [path] if path.exists() else []
    entries = list(path.iterdir())
    kept = [entry for entry in entries if not _CREDENTIALS.fullmatch(entry.name)]
    return [path] if len(kept) == len(entries) else [e for e in kept if not e.is_symlink()]


def _unless_it_has_a_key(file: Path) -> Iterator[Path]:
    text = file.read_bytes()
    if file.suffix == ".xml":  # the stock ones explain passwords in their comments
        text = re.sub(rb"(?s)<!--.*?-->", b"", text)
    if not re.search(
        rb"(?i)token|pass(?:word|phrase)|secret|httpHeaders|extraHeader|://[^/\s]*@", text
    ):
        yield file


# Git

_WHERE_SETTINGS_ARE = ("HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL")


@frozen
class GitSettings:
    """The user's name and ignore file, without their other settings, which may hold tokens."""

    name: str
    email: str
    ignore_file: Path

    def as_config(self) -> str:
        name, email, ignore_file = (
            re.sub(r'["\\]', r"\\\g<0>", str(value))
            for value in (self.name, self.email, self.ignore_file)
        )
        return (
            f'[safe]\ndirectory = *\n[user]\nname = "{name}"\nemail = "{email}"\n'
            f'[core]\nexcludesFile = "{ignore_file}"\n'
        )


@frozen
class Repository:
    """The parts of the workspace's repository that lie outside it."""

    read: tuple[Path, ...] = ()
    listed: tuple[Path, ...] = ()


def git_settings() -> GitSettings:
    return _users_settings(tuple(map(os.environ.get, _WHERE_SETTINGS_ARE)))


def repository_around(workspace: Path, is_untrusted: Callable[[Path], bool]) -> Repository:
    """Find what git must read outside a workspace that is a subfolder or a linked worktree.

    A repository that holds the home folder is never granted.
    """
    folders = folders_from_repository(workspace)
    root, above = folders[0], folders[-2::-1]
    read = [folder / name for folder in above for name in (".gitignore", ".gitattributes")]
    read = [path for path in (*read, root / ".git") if not path.is_symlink()]
    read += filter(None, [linked_repository(root, is_untrusted)])
    outside = [path for path in read if path.exists() and not path.is_relative_to(workspace)]
    return Repository(tuple(outside), (root,) if above else ())


@functools.lru_cache(8)
def _users_settings(variables: tuple[str | None, ...]) -> GitSettings:
    """Read the user's global git settings. `variables` serves only as the key of the cache."""
    settings = {}
    if git := shutil.which("git", path=f"{os.defpath}{os.pathsep}/usr/local/bin"):
        command = [git, "config", "--global", "--includes", "--null", "--list"]
        said = subprocess.run(command, capture_output=True, cwd="/", check=False).stdout
        for entry in said.decode(errors="replace").split("\0"):
            key, _, value = entry.partition("\n")
            settings[key] = " ".join(value.splitlines())
    usual = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "git", "ignore")
    return GitSettings(
        settings.get("user.name") or "addenda",
        settings.get("user.email") or "addenda@localhost",
        Path(os.path.realpath(os.path.expanduser(settings.get("core.excludesfile") or usual))),
    )
