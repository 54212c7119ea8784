"""How the user has set up pip, uv, npm and cargo: their mirrors, proxy, certificates and logins.

Their own files of settings hold passwords, so the sandbox cannot read those. It gets new ones, with
only the settings that say where packages come from. The logins stay in the host, whose proxy adds
them to requests.
"""

import base64
import configparser
import netrc
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from attrs import field, frozen

from addenda._util.log import ignoring
from addenda._util.text import decode_settings
from addenda.errors import ConfigError
from addenda.sandbox._access._network import Host

_URL = re.compile(r"https?://\S+")
_PIP_KEYS = ("index-url", "extra-index-url", "find-links", "no-index", "trusted-host")
_UV_KEYS = ("index-url", "extra-index-url", "index-strategy", "allow-insecure-host")
_UV_INDEX_KEYS = ("name", "url", "default", "explicit", "format")
_CARGO_SOURCE_KEYS = ("registry", "replace-with", "directory", "local-registry")
_UV_VARIABLES = ("UV_INDEX", "UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL")
_NPM_LOGIN = re.compile(r"(//.+):(_authToken|_auth|_password)")
_FAULTS_OF_SETTINGS = (ValueError, TypeError, LookupError, AttributeError, RecursionError, OSError)
_IS_KEYS_NAME = re.compile("(?i)token|key|secret|pass|auth")
_INDEX_FOLDER = re.compile(r"(?<=/)(?:\+?simple|index)/?$")  # the packages lie beside it
_PLAIN_PATH = re.compile(r"(?i)(?!.*(?:/\.|//|%2[de]|%5c|%25|\\|;))/.*")
# A part of a path that may be a key: long, and with digits or capitals. An id of 36 is none.
_KEY_IN_PATH = re.compile(
    r"(?<=/auth/)[\w-]{16,}|(?<=/)(?![\da-f-]{36}(?:/|$))(?=[\w-]*[\dA-Z])(?=[\w-]*\w{14})[\w-]{16,}(?=/|$)"
)


@frozen
class Login:
    """How to log in for a registry's packages, which lie beneath one path.

    That is by an `Authorization` header, or by a `key` in the path, which the sandbox knows only
    as its `stand_in`.
    """

    host: Host
    is_tls: bool
    path: str
    header: str = field(default="", repr=False)
    key: str = field(default="", repr=False)

    @property
    def stand_in(self) -> str:
        return _stand_in(self.key)

    def covers(self, method: str, path: str) -> bool:
        """Whether a request only reads packages. Under "-/", npm has the user's account."""
        is_accounts = path.lower().replace("%2f", "/").startswith(f"{self.path.lower()}-/")
        is_inside = path.startswith(self.path) and not is_accounts
        return method in ("GET", "HEAD") and is_inside and bool(_PLAIN_PATH.fullmatch(path))


@frozen
class Installers:
    """The user's settings for installing packages. Only `logins` and `proxy` can hold a key."""

    files: Mapping[str, str]  # for the sandbox's home folder, by path
    variables: Mapping[str, str]
    mirrors: tuple[str, ...]  # as URLs
    certificates: tuple[str, ...]  # files of authorities to trust
    logins: tuple[Login, ...]
    proxy: str | None = field(repr=False)  # for where the environment names none

    @property
    def hosts(self) -> set[Host]:
        """The hosts that the user has named as registries."""
        return {*map(Host.of_url, self.mirrors), *(login.host for login in self.logins)}


def read_installers() -> Installers:
    """Read the settings as they are now. Those that their own tool would refuse are passed over."""
    reader = _Reader()
    for read in (reader.pip, reader.uv, reader.npm, reader.cargo, reader.netrc):
        with ignoring(ConfigError, *_FAULTS_OF_SETTINGS):
            read()
    return Installers(
        reader.files,
        reader.variables,
        tuple(dict.fromkeys(reader.mirrors)),
        tuple(dict.fromkeys(filter(None, reader.certificates))),
        tuple(reader.logins),
        next(filter(None, reader.proxies), None),
    )


class _Reader:
    """Gathers the parts of `Installers`, with a method for each tool."""

    def __init__(self) -> None:
        self.files: dict[str, str] = {}
        self.variables: dict[str, str] = {}
        self.mirrors: list[str] = []
        self.certificates: list[str | None] = []
        self.logins: list[Login] = []
        self.proxies: list[str | None] = []
        self._keys: list[str] = []  # values of variables that the settings name
        self._config = os.environ.get("XDG_CONFIG_HOME") or "~/.config"

    def pip(self) -> None:
        paths = ("/etc/xdg/pip", "/etc", "~/.pip", f"{self._config}/pip")
        settings, named = dict[str, str](), os.environ.get("PIP_CONFIG_FILE")
        for text in _texts(*(f"{path}/pip.conf" for path in paths if named != os.devnull), named):
            parser = configparser.RawConfigParser()
            with ignoring(configparser.Error):
                parser.read_string(text)
            for section in filter(parser.has_section, ("global", "install")):
                settings |= {key.replace("_", "-"): text for key, text in parser.items(section)}
        settings |= _from_variables("PIP_")
        self.certificates.append(settings.get("cert"))
        self.proxies.append(settings.get("proxy"))
        for key in ("extra-index-url", "find-links") if "no-index" not in settings else ():
            # Only URLs are kept, since a folder is out of reach.
            settings[key] = " ".join(_URL.findall(settings.get(key, "")))
        kept = {key: " ".join(settings[key].split()) for key in _PIP_KEYS if settings.get(key)}
        if kept:
            lines = (f"{key} = {self._clean(value)}\n" for key, value in kept.items())
            self.files[".config/pip/pip.conf"] = "".join(["[global]\n", *lines])

    def uv(self) -> None:
        given = {name: os.environ[name] for name in _UV_VARIABLES if name in os.environ}
        self.variables |= {name: self._clean(value) for name, value in given.items()}
        named = os.environ.get("UV_CONFIG_FILE")
        settings = _toml("/etc/uv/uv.toml", f"{self._config}/uv/uv.toml", named)
        kept = _only(settings, _UV_KEYS)
        if pips := _only(settings.get("pip", {}), _UV_KEYS):
            kept["pip"] = pips
        if indexes := [_only(index, _UV_INDEX_KEYS) for index in settings.get("index", ())]:
            kept["index"] = indexes
        for index in indexes:
            name = re.sub(r"\W", "_", index.get("name", "")).upper()
            if password := os.environ.get(f"UV_INDEX_{name}_PASSWORD"):
                user = os.environ.get(f"UV_INDEX_{name}_USERNAME", "")
                self._add_login(index["url"], basic_login(user, password))
        self._add_toml(".config/uv/uv.toml", kept)

    def npm(self) -> None:
        given, settings = _from_variables("NPM_CONFIG_"), dict[str, str]()
        paths = "/etc/npmrc", "/usr/etc/npmrc", "/usr/local/etc/npmrc", given.get("globalconfig")
        for text in _texts(*paths, given.get("userconfig", "~/.npmrc")):
            names = (name for name in re.findall(r"\${(\w+)}", text) if _IS_KEYS_NAME.search(name))
            self._keys += filter(None, map(os.environ.get, names))
            pairs = (line.partition("=") for line in os.path.expandvars(text).splitlines())
            settings |= {key.strip(): value.strip().strip("\"'") for key, _, value in pairs}
        settings |= given
        self.certificates.append(settings.get("cafile"))
        self.proxies.append(settings.get("https-proxy") or settings.get("proxy"))
        kept = [k for k in settings if re.fullmatch(r"(@[\w.-]+:)?registry|strict-ssl", k)]
        kept += settings.keys() & {"omit-lockfile-registry-resolved", "audit", "fund"}
        if kept:
            self.files[".npmrc"] = "".join(f"{k}={self._clean(settings[k])}\n" for k in kept)
        for key, secret in settings.items():
            if found := _NPM_LOGIN.fullmatch(key):
                is_plain = any(url.startswith(f"http:{found[1][:-1]}") for url in self.mirrors)
                header = f"Bearer {secret}" if found[2] == "_authToken" else f"Basic {secret}"
                if found[2] == "_password":
                    user = settings.get(f"{found[1]}:username", "")
                    header = basic_login(user, base64.b64decode(secret).decode())
                self._add_login(f"{'http' if is_plain else 'https'}:{found[1]}", header)

    def cargo(self) -> None:
        folder = os.environ.get("CARGO_HOME") or "~/.cargo"
        settings = _toml(f"{folder}/config", f"{folder}/config.toml")
        tokens = _toml(f"{folder}/credentials", f"{folder}/credentials.toml").get("registries", {})
        self.certificates.append(settings.get("http", {}).get("cainfo"))
        self.proxies.append(settings.get("http", {}).get("proxy"))
        kept: dict[str, Any] = {}
        for name, source in settings.get("source", {}).items():
            kept.setdefault("source", {})[name] = _only(source, _CARGO_SOURCE_KEYS)
        for name, registry in settings.get("registries", {}).items():
            kept.setdefault("registries", {})[name] = own = _only(registry, ("index",))
            prefix = f"CARGO_REGISTRIES_{name.upper().replace('-', '_')}"
            own |= {"index": index} if (index := os.environ.get(f"{prefix}_INDEX")) else {}
            token = os.environ.get(f"{prefix}_TOKEN") or (registry | tokens.get(name, {})).get(
                "token"
            )
            if token and own.get("index", "").startswith("sparse+http"):  # a git host gets none
                self._add_login(own["index"].removeprefix("sparse+"), token)
                own |= {"token": "added-by-the-proxy", "credential-provider": "cargo:token"}
        self._add_toml(".cargo/config.toml", kept)

    def netrc(self) -> None:
        with ignoring(netrc.NetrcParseError):
            logins = self.mirrors and netrc.netrc(os.environ.get("NETRC")).hosts
            for url in self.mirrors:
                if logins and (login := logins.get(urlsplit(url).hostname or "")):
                    self._add_login(url, basic_login(login[0], login[2]))

    def _clean(self, value: Any) -> Any:
        """Copy a setting without the logins in its URLs. Each URL is noted as a mirror."""
        if isinstance(value, dict):
            return {key: self._clean(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self._clean(each) for each in value]
        return _URL.sub(self._clean_url, value) if isinstance(value, str) else value

    def _clean_url(self, found: re.Match[str]) -> str:
        parts = urlsplit(found[0])
        url = parts._replace(netloc=parts.netloc.rpartition("@")[2], query="").geturl()
        host, keys = Host.of_url(url), [*self._keys, *_KEY_IN_PATH.findall(parts.path)]
        if key := next((key for key in keys if key in parts.path), None):
            url, start = url.replace(key, _stand_in(key)), parts.path.partition(key)[0]
            self.logins.append(
                Login(host, parts.scheme == "https", start + _stand_in(key), key=key)
            )
        self.mirrors.append(url)
        if parts.username or parts.password:
            user, password = unquote(parts.username or ""), unquote(parts.password or "")
            self._add_login(url, basic_login(user, password))
        return url

    def _add_login(self, url: str, header: str) -> None:
        path = _INDEX_FOLDER.sub("", urlsplit(url).path).rstrip("/")
        self.logins.append(Login(Host.of_url(url), url.startswith("https"), f"{path}/", header))

    def _add_toml(self, path: str, settings: dict[str, Any]) -> None:
        if settings:
            import tomli_w

            self.files[path] = tomli_w.dumps(self._clean(settings))


def basic_login(user: str, password: str) -> str:
    """The value of a header that logs in by name and password."""
    return f"Basic {base64.b64encode(f'{user}:{password}'.encode()).decode()}"


def _stand_in(key: str) -> str:
    """Text of the same length, so that a page which holds the key can be passed on as it comes."""
    return "key-withheld".ljust(len(key), "-")[: len(key)]


def _texts(*paths: str | None) -> Iterator[str]:
    for path in (Path(os.path.expanduser(path)) for path in paths if path):
        if os.path.isfile(path):
            with ignoring(ConfigError, OSError):
                yield decode_settings(path.read_bytes(), path)


def _toml(*paths: str | None) -> dict[str, Any]:
    return {key: value for text in _texts(*paths) for key, value in tomllib.loads(text).items()}


def _only(table: Mapping[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: table[key] for key in keys if key in table}


def _from_variables(prefix: str) -> dict[str, str]:
    """The settings in the environment, under the names that a file gives them."""
    names = (name for name in os.environ if name.upper().startswith(prefix))
    return {name[len(prefix) :].lower().replace("_", "-"): os.environ[name] for name in names}
