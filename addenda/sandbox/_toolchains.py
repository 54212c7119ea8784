"""The user's toolchains: what a sandbox must read, and be told, to run them as a terminal does.

They are found from the host's PATH and a few variables, without running anything. Only the parts
that hold programs and libraries are granted, since credentials often lie right beside them.
"""

import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from attrs import frozen

from addenda._util.log import ignoring

# Beside a `bin` folder. In a folder that many programs share, only the first few are theirs alone.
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
_CERTIFICATES = (
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "PIP_CERT"),
    *("NODE_EXTRA_CA_CERTS", "GIT_SSL_CAINFO", "CARGO_HTTP_CAINFO"),
)
_CHOICES = (
    *("TZ", "RUSTUP_TOOLCHAIN", "PYENV_VERSION", "RBENV_VERSION", "NODENV_VERSION"),
    *("GOENV_VERSION", "UV_SYSTEM_CERTS", "UV_NATIVE_TLS"),
)
# Tools look for these in every folder above the workspace, and fail if one cannot be read.
_FOUND_FROM_BELOW = (".tool-versions", ".python-version", ".cargo/config.toml", ".cargo/config")
_MAVENS_SETTINGS = (Path("/etc/maven/settings.xml"), Path("/etc/maven/toolchains.xml"))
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
    """As the host's variables name them now."""
    names = ("HOME", "PATH", *_MANAGERS, *_INSTALLATIONS, *_CERTIFICATES)
    return _found(tuple((name, os.environ[name]) for name in names if name in os.environ))


def chosen_versions() -> dict[str, str]:
    """And the time zone."""
    return {name: os.environ[name] for name in _CHOICES if name in os.environ}


def search_path() -> list[str]:
    return [p for p in os.environ.get("PATH", os.defpath).split(os.pathsep) if os.path.isabs(p)]


@functools.lru_cache(8)
def _found(settings: tuple[tuple[str, str], ...]) -> tuple[Toolchain, ...]:
    home, variables, found = Path.home().resolve(), dict(settings), []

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
    for settings_file in (*(home / name for name in _FOUND_FROM_BELOW), *_MAVENS_SETTINGS):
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
    """Landlock cannot leave a file out of a folder, so then its other entries are named instead."""
    if not path.is_dir():
        return [path] if path.exists() else []
    entries = list(path.iterdir())
    kept = [entry for entry in entries if not _CREDENTIALS.fullmatch(entry.name)]
    return [path] if len(kept) == len(entries) else [e for e in kept if not e.is_symlink()]


def _unless_it_has_a_key(file: Path) -> Iterator[Path]:
    text = file.read_bytes()
    if file.suffix == ".xml":  # the stock ones explain passwords in their comments
        text = re.sub(rb"(?s)<!--.*?-->", b"", text)
    if not re.search(rb"(?i)token|pass(?:word|phrase)|secret|httpHeaders|://[^/\s]*@", text):
        yield file
