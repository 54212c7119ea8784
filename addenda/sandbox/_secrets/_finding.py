"""What counts as a secret: the names of the files that hold them, and the values in those."""

import collections
import itertools
import json
import os
import re
import urllib.parse
from collections.abc import Iterator

from attrs import frozen

from addenda._util.log import ignoring
from addenda._util.secrets import has_shape_of_key, is_plain_words

PLACEHOLDER = re.compile(r"<secret:[^<>\s]+>")

# Names of files and folders in which keys tend to be.
_SECRET_FILE = re.compile(
    r"(?!.*\.(example|sample|template|dist|pub)$)"
    r"(\.env([._~-].*)?|\.envrc|\.flaskenv|.*\.env~?|\.dev\.vars|[._]netrc"
    r"|\.(npmrc|pypirc|pgpass|git-credentials|ssh|aws|gnupg|secrets)"
    r"|id_(rsa|dsa|ecdsa|ed25519).*|.*\.(pem|key|p12|pfx|jks|keystore|tfvars)"
    r"|\.?(credentials|secrets?)(\.(json|toml|ya?ml|ini))?"
    r"|(client_secret|service[-_]account).*\.json)",
    re.IGNORECASE,
)
_GIT_SETTINGS = re.compile(r"(\.git(/modules/.+)?|^\.\./.*)/config$")
_MOST_IN_A_FILE, _MOST_SETTINGS = 200, 10_000

_NAME = r"(?P<name>[A-Za-z_][\w.-]{0,99})"
# The value is only looked ahead at, so that settings inside it are found too.
_SETTING = re.compile(
    rf"""(?<![\w.-]){_NAME}["']?[ \t]*(?::-|[=:])[ \t]*"""
    r"""(?=(?:"{3}|'{3})(?P<triple>.{1,4000}?)(?:"{3}|'{3})"""
    r"""|"(?P<double>(?:[^"\\]|\\.){0,4000})"|'(?P<single>[^']{0,4000})'|(?P<bare>[^\n]{1,4000}))""",
    re.DOTALL,
)
_YAML_BLOCK = re.compile(
    rf"^( *){_NAME}: *(?:[|>][+-]?)?\n(?=((?:\1[ -].*\n?){{1,50}}))", re.MULTILINE
)
_END_OF_BARE = re.compile(r"""\s+[\w.-]+[=:]|[;&]\s*[\w ]+=|,\s|\s*[;,}"']+\s*$|\s}""")
_VARIABLE = re.compile(r"\$\{[^}]*}?|\$\([^)]*\)?|^\$[A-Z_][A-Z_0-9]*$")
_IN_URL = re.compile(r"(?:://[^\s/:@]*|\w(?=:\S+@tcp\()):([^\s/]+)@")
_IN_GIT_SETTINGS = re.compile(
    r"(?i)https?://(\w{20,}|glpat-[\w.-]+)[:@]|authorization: *\w+ +([^\s\"]+)"
)
_IN_NETRC = re.compile(r"\bpassword\s+(\S+)")
_IN_PGPASS = re.compile(r"^(?:[^:\n#]+:){4}(.+)$", re.MULTILINE)
_PRIVATE_KEY = re.compile(r"BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----([^-]*)")
_LINE_OF_A_KEY = re.compile(r"(?:\\n)?([A-Za-z0-9+/=]{16,})")
_TOKEN = re.compile(r"[\w+/=-]{24,}")

_NAMES_A_PASSWORD = re.compile(
    r"(pass(word|wd|phrase)?|pwd?|secret|token|credential|auth(orization)?|salt|cookie|sig"
    r"|(api|access|secret|private|signing|encryption|master|license|auth|account)[_.-]?key)"
    r"s?\d*($|[_.-])",
    re.IGNORECASE,
)
_NAMES_A_KEY = re.compile(r"key_?\d*$", re.IGNORECASE)
_NAMES_NO_SECRET = re.compile(
    r"(^|[_.-])(id|sha|hash|commit|version|name|model|bucket|host|domain|file|path|dir|prefix|type"
    r"|header|method|provider|user(name)?|ttl|expir\w*|algorithm|audience|issuer|region)$|public",
    re.IGNORECASE,
)
_NO_SECRET = re.compile(
    r"(?i:true|false|null|none)|\d{0,7}|[|>][+-]?|[\[{](?:[\s\"'].*|\w+:.*)?|\w+://.*"
    r"|[~.]*/[a-z0-9_./-]*|[\w./-]+\.(?:json|pem|key|ya?ml|txt|p12|crt|pub)"
)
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
    # A placeholder has a colon, and would pass for a setting.
    text = PLACEHOLDER.sub(lambda found: f"<secret-{found.start()}>", text)
    for name, value, is_a_word in _named_values(path, text):
        key = value, name if is_a_word else None
        if key in seen or len(seen) == _MOST_IN_A_FILE:
            continue
        seen.add(key)
        counts[name] += 1  # placeholders too, so that the others keep their numbers
        if "<secret-" not in value:
            yield Secret(f"{path}:{name}" + f"#{counts[name]}" * (counts[name] > 1), *key)


def _named_values(path: str, text: str) -> Iterator[tuple[str, str, bool]]:
    """Each secret's name and value, and whether it is an ordinary word."""
    for key in _PRIVATE_KEY.findall(text):
        yield from (("key", line, False) for line in _LINE_OF_A_KEY.findall(key))
    for password in _IN_URL.findall(text):
        for value in dict.fromkeys([password, urllib.parse.unquote(password)]):
            yield from _as_password("url", value)
    if _GIT_SETTINGS.search(path):  # whose other values, such as branches, may look random
        for user, header in _IN_GIT_SETTINGS.findall(text):
            yield from _as_password("token", user or header)
        return
    name = os.path.basename(path)
    if pattern := _IN_NETRC if "netrc" in name else _IN_PGPASS if name == ".pgpass" else None:
        for value in pattern.findall(text):
            yield from _as_password("password", value)
    elif len(words := text.split()) == 1 and not _SETTING.search(words[0].rstrip("=")):
        yield from _as_password("key", words[0])
    elif name.endswith(".csv"):
        yield from (("key", token, False) for token in _TOKEN.findall(text) if _is_random(token))
    for name, value in _settings(text):
        if "PRIVATE KEY" in value:
            continue
        if _NAMES_A_PASSWORD.search(name) and not _NAMES_NO_SECRET.search(name):
            yield from _as_password(name, value)
        yield from ((name, key, False) for key in _keys_in(name, value))


def _settings(text: str) -> Iterator[tuple[str, str]]:
    """Names with their values, in any of the usual formats."""
    for setting in itertools.islice(_SETTING.finditer(text), _MOST_SETTINGS):
        value = setting["triple"] or setting["single"] or setting["double"] or ""
        if setting["double"]:
            with ignoring(ValueError):
                value = json.loads(f'"{value}"', strict=False)
        elif setting["bare"]:
            whole = re.split(r"(?:^|\s)#", setting["bare"])[0].strip()
            before = text[max(setting.start() - 200, 0) : setting.start()].rpartition("\n")[2]
            has_own_line = before.strip() in ("", "export") and " " not in whole
            value = whole if has_own_line else _END_OF_BARE.split(whole)[0]
        yield from ((setting["name"], part.strip()) for part in _VARIABLE.split(value))
    for _, name, lines in _YAML_BLOCK.findall(text):
        items = (line.strip(" -\"'") for line in lines.splitlines())
        yield from ((name, item) for item in items if ": " not in f"{item} ")


def _as_password(name: str, value: str) -> Iterator[tuple[str, str, bool]]:
    if not _NO_SECRET.fullmatch(value):
        is_a_word = (
            re.fullmatch(r"[A-Za-z][a-z_-]*|[A-Z]+|\d+", value) and len(value) <= _LONGEST_WORD
        )
        is_a_sentence = " " in value and is_plain_words(value)
        yield (
            name,
            _without_header(value),
            bool(is_a_word) or is_a_sentence or len(value) < _SHORTEST,
        )


def _keys_in(name: str, value: str) -> Iterator[str]:
    """The parts of a value that look like a key, whatever it is called."""
    if _NAMES_NO_SECRET.search(name) and not has_shape_of_key(value):
        return
    if "://" in value:
        is_secret = re.search(r"hook|dsn", name, re.IGNORECASE)
        yield from (part for part in re.split(r"[/@?&=]", value) if is_secret and _is_random(part))
    elif " " in value or _NO_SECRET.fullmatch(value) or _SETTING.search(value.rstrip("=")):
        return
    elif has_shape_of_key(value) or _is_random(value):
        yield _without_header(value)
    elif _NAMES_A_KEY.search(name) and len(value) >= 8 and not is_plain_words(value):
        yield value


def _is_random(value: str) -> bool:
    is_mixed = re.search(r"\d[A-Za-z]+\d\w*[A-Za-z]\w*\d", value) and re.fullmatch(
        r"[\w+/=.-]+", value
    )
    return len(value) >= _SHORTEST_RANDOM and bool(is_mixed)


def _without_header(value: str) -> str:
    """A value without the first part of a JSON web token, which they all share."""
    return re.sub(r"^eyJ[\w-]+\.(?=eyJ)", "", value)
