"""Finding a workspace's secrets: the files that hold them, and the values in those."""

import collections
import itertools
import json
import os
import re
import urllib.parse
from collections.abc import Iterator
from pathlib import Path

from attrs import frozen

from addenda._util.files import read_beneath
from addenda._util.log import ignoring
from addenda._util.secrets import has_shape_of_key, is_plain_words

PLACEHOLDER = re.compile(r"<secret:[^<>\s]+>")

# Names of files and folders in which keys tend to be.
_SECRET_FILE = re.compile(
    r"(?!.*\.(example|sample|template|dist|pub)$)"
    r"(\.env([.-].*)?|\.envrc|.*\.env|\.dev\.vars|[._]netrc"
    r"|\.(npmrc|pypirc|pgpass|git-credentials|ssh|aws|gnupg|secrets)"
    r"|id_(rsa|dsa|ecdsa|ed25519).*|.*\.(pem|key|p12|pfx|jks|keystore|tfvars)"
    r"|\.?(credentials|secrets?)(\.(json|toml|ya?ml|ini))?"
    r"|(client_secret|service[-_]account).*\.json)",
    re.IGNORECASE,
)
_CODE = re.compile(r"\.(py|pyi|js|jsx|ts|tsx|go|rs|java|rb|php|cs|c|h|cpp|md|html|sh|tf)$")
_NOT_SEARCHED = frozenset({".git", ".venv", "node_modules", "__pycache__", "site-packages"})
_MOST_FOLDERS, _MOST_FILES, _MOST_CHARS, _MOST_IN_A_FILE = 300_000, 1000, 200_000, 200

_SETTING = re.compile(
    r"""(?<![\w.-])(?P<name>[A-Za-z_][\w.-]{0,99})["']?[ \t]*[=:][ \t]*"""
    r"""(?:"(?P<double>(?:[^"\\]|\\.)*)"|'(?P<single>[^']*)'|(?P<bare>[^\s"'{\[|>][^\n]*))""",
    re.DOTALL,
)
_IN_URL = re.compile(r"://[^\s/:@]*:([^\s/]+)@|[?&]\w*(?:key|token|secret|sig)=([\w%.~+-]+)", re.I)
_IN_NETRC = re.compile(r"\bpassword\s+(\S+)")
_IN_PGPASS = re.compile(r"^(?:[^:\n#]+:){4}(.+)$", re.MULTILINE)
_PRIVATE_KEY = re.compile(r"BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----([^-]*)")
_LINE_OF_A_KEY = re.compile(r"(?:\\n)?([A-Za-z0-9+/=]{16,})")

_NAMES_A_PASSWORD = re.compile(
    r"(pass(word|wd|phrase)?|pwd?|secret|token|credentials?|auth(orization)?|salt|cookie"
    r"|(api|access|secret|private|signing|encryption|master|license|auth)[_.-]?key)(_base)?_?\d*$",
    re.IGNORECASE,
)
_NAMES_A_KEY = re.compile(r"key_?\d*$", re.IGNORECASE)
_NAMES_NO_SECRET = re.compile(r"(id|sha|hash|commit|version|name|model|bucket|host)$|public", re.I)
_NO_VALUE = re.compile(r"(?i)true|false|null|none|\d{0,7}|\$\{?\w+}?|\$\(.*|[~.]*/[\w./-]*")
_SHORTEST, _LONGEST_WORD, _SHORTEST_RANDOM = 6, 13, 24


@frozen
class Secret:
    """One secret value. `place` is its file and its name there, such as ".env:PASSWORD"."""

    place: str
    value: str
    # For a password that is an ordinary word: the name after which alone it counts as secret.
    only_after: str | None = None

    @property
    def placeholder(self) -> str:
        return f"<secret:{re.sub(r'[^A-Za-z0-9_./:#-]', '_', self.place)}>"


def is_named_as_secret(name: str) -> bool:
    """Whether a file or a folder with this name tends to hold keys."""
    return _SECRET_FILE.fullmatch(name) is not None


def secrets_in(path: str, text: str) -> Iterator[Secret]:
    """The secrets in the text of one secret file."""
    counts, seen = collections.Counter[str](), set[tuple[str, str | None]]()
    for name, value, is_a_word in _named_values(path, text):
        key = value, name if is_a_word else None
        counts[name] += 1  # placeholders too, so that the others keep their numbers
        if key not in seen and not PLACEHOLDER.search(value) and len(seen) < _MOST_IN_A_FILE:
            seen.add(key)
            yield Secret(f"{path}:{name}" + f"#{counts[name]}" * (counts[name] > 1), *key)


def _named_values(path: str, text: str) -> Iterator[tuple[str, str, bool]]:
    """Each secret's name and value, and whether it is an ordinary word."""
    for key in _PRIVATE_KEY.findall(text):
        yield from (("key", line, False) for line in _LINE_OF_A_KEY.findall(key))
    for password, parameter in _IN_URL.findall(text):
        for value in dict.fromkeys([password or parameter, urllib.parse.unquote(password)]):
            yield from _as_password("url", value)
    name = os.path.basename(path)
    if pattern := _IN_NETRC if "netrc" in name else _IN_PGPASS if name == ".pgpass" else None:
        for value in pattern.findall(text):
            yield from _as_password("password", value)
    elif len(words := text.split()) == 1 and not _SETTING.search(words[0].rstrip("=")):
        yield from _as_password("key", words[0])
    for setting in _SETTING.finditer(text):
        name, value = setting["name"], _value_of(setting)
        if "PRIVATE KEY" in value:
            continue
        if _NAMES_A_PASSWORD.search(name):
            yield from _as_password(name, value)
        elif not _NO_VALUE.fullmatch(value) and _is_a_key(name, value):
            yield name, value, False


def _value_of(setting: re.Match[str]) -> str:
    if (quoted := setting["double"]) is not None:
        with ignoring(ValueError):
            return str(json.loads(f'"{quoted}"', strict=False))
        return quoted
    return setting["single"] or re.split(r"\s#", setting["bare"] or "")[0].strip()


def _as_password(name: str, value: str) -> Iterator[tuple[str, str, bool]]:
    if not _NO_VALUE.fullmatch(value):
        is_a_word = re.fullmatch(r"[A-Za-z][a-z_-]*|[A-Z]+", value) and len(value) <= _LONGEST_WORD
        yield name, value, bool(is_a_word) or len(value) < _SHORTEST


def _is_a_key(name: str, value: str) -> bool:
    """Whether a value that is not named as a password looks like a key."""
    if "://" in value:
        return bool(re.search(r"webhook|dsn", name, re.IGNORECASE))
    if has_shape_of_key(value):
        return True
    if is_plain_words(value) or _NAMES_NO_SECRET.search(name):
        return False
    if _NAMES_A_KEY.search(name):
        return len(value) >= 8
    is_mixed = re.search(r"\d[A-Za-z]+\d[A-Za-z]+\d", value) and re.fullmatch(r"[\w+/=.-]+", value)
    return len(value) >= _SHORTEST_RANDOM and bool(is_mixed)


@frozen
class _Folder:
    modified: int
    folders: tuple[str, ...]
    secret_files: tuple[str, ...]


class SecretFiles:
    """Reads the secret files under `root`, each again only when it has changed."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._folders: dict[str, _Folder] = {}
        self._stamps: dict[str, object] = {}  # of the secret files

    def new_secrets(self, *, everywhere: bool) -> Iterator[Secret]:
        """The secrets of changed files. New files are sought at the top, or else `everywhere`."""
        paths = dict.fromkeys([*self._stamps, *self._search(everywhere)])
        for path in itertools.islice(paths, _MOST_FILES):
            with ignoring(OSError):
                status = os.stat(f"{self._root}/{path}")
                stamp = status.st_ino, status.st_size, status.st_ctime_ns
                if self._stamps.get(path) != stamp:
                    self._stamps[path] = stamp
                    yield from secrets_in(path, read_beneath(self._root, path, _MOST_CHARS) or "")

    def _search(self, everywhere: bool) -> Iterator[str]:
        pending = [""]
        for folder in pending:
            with ignoring(OSError):
                modified = os.lstat(f"{self._root}/{folder}").st_mtime_ns
                if folder not in self._folders or self._folders[folder].modified != modified:
                    self._folders[folder] = self._list(folder, modified)
                yield from self._folders[folder].secret_files
                if everywhere and len(pending) < _MOST_FOLDERS:
                    pending += self._folders[folder].folders

    def _list(self, folder: str, modified: int) -> _Folder:
        folders, files = [], []
        is_secret = any(map(is_named_as_secret, folder.split("/")))
        with os.scandir(f"{self._root}/{folder}") as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    folders += [] if entry.name in _NOT_SEARCHED else [f"{folder}{entry.name}/"]
                elif is_named_as_secret(entry.name) or (is_secret and not _CODE.search(entry.name)):
                    files.append(folder + entry.name)
        return _Folder(modified, tuple(sorted(folders)), tuple(sorted(files)))
