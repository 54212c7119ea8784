"""Hiding keys in text, before it is stored, logged or shown."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

REDACTED = "[redacted]"
SHORTEST_SECRET = 8  # shorter values are stand-ins such as "none", and common in text
_LONGEST_KEY, _ENOUGH_OF_A_KEY = 2000, 100  # characters

_WORDS = r"(?:key|token|secret|password|passwd|credentials?|authorization|cookie)"
_SECRET_NAME = re.compile(rf"{_WORDS}(?:$|[_.-])", re.IGNORECASE)
_ANY_KEY_NAME = re.compile(r"(?<!api)(?<!api[_-])(?<!secret_)key(?:$|[_.-])", re.IGNORECASE)
_PLAIN_WORDS = re.compile(r"(?:[A-Z]?[a-z]{1,13}|[A-Z]{1,13}|v?\d{1,4})", re.ASCII)
# As in `--api-key X`, `API_KEY=X` and `?token=X`.
_IN_COMMAND = re.compile(rf"""(?:{_WORDS}=|-{_WORDS}\s+)["']?([^\s"'&]+)""", re.IGNORECASE)
_SHAPES = re.compile(
    r"\b(?:sk|xai|glpat|xox[abp])-(?=[\w-]{0,200}\d)[\w-]{20,}"
    r"|\b(?:gh[pousr]|github_pat|gsk|hf)_(?=\w{0,200}\d)\w{30,}"
    r"|\bAKIA[A-Z0-9]{16}\b|\bAIza[\w-]{35}"
    r"|(?<=Bearer )[\w.~+/=-]{16,}"
    r"|(?<=://)[^\s/:@]{1,200}:[^\s/@]{1,500}(?=@)"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[^-]*(?:-----END [A-Z ]{0,20}PRIVATE KEY-----)?",
    re.ASCII,
)


class Secrets:
    """A set of values that must not get out. With `by_shape`, also whatever looks like a key."""

    def __init__(self, values: Iterable[str | None] = (), *, by_shape: bool = False) -> None:
        self._by_shape = by_shape
        self._spellings: set[str] = set()
        self._known: re.Pattern[str] | None = None
        self.add(values)

    @classmethod
    def around(cls, settings: Mapping[str, str]) -> "Secrets":
        """Collect the keys in the environment and in `settings`, to hide in text from anywhere.

        Whatever has the shape of a key is hidden too.
        """
        named = [*os.environ.items(), *settings.items()]
        values = {value.strip() for name, value in named if _names_a_secret(name, value)}
        values.update(*map(_IN_COMMAND.findall, settings.values()))
        long_enough = (value for value in values if len(value) >= SHORTEST_SECRET)
        return cls((value for value in long_enough if not os.path.exists(value)), by_shape=True)

    def add(self, values: Iterable[str | None]) -> None:
        spellings = {spelling for value in values for spelling in spellings_of(value or "")}
        if not spellings <= self._spellings:
            self._spellings |= spellings
            longest_first = sorted(self._spellings, key=len, reverse=True)
            self._known = re.compile("|".join(map(_pattern, longest_first)))

    def hide(self, text: str) -> str:
        if self._known:
            text = self._known.sub(REDACTED, text)
        return _SHAPES.sub(REDACTED, text) if self._by_shape else text

    def hide_in(self, data: Any) -> Any:
        """A copy of some data, with `hide` applied to each text in it."""
        return with_text_changed(data, self.hide)


def with_text_changed(data: Any, change: Callable[[str], str]) -> Any:
    """A copy of lists and dicts, with `change` applied to each string and bytes in them."""
    if isinstance(data, str):
        return change(data)
    if isinstance(data, bytes):
        return change(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")
    if isinstance(data, list):
        return [with_text_changed(item, change) for item in data]
    if isinstance(data, dict):
        return {with_text_changed(k, change): with_text_changed(v, change) for k, v in data.items()}
    return data


def part_without_keys(text: str, start: int, end: int) -> str:
    """`text[start:end]`, with stars for whatever has the shape of a key, even one that it cuts."""
    first = max(start - _LONGEST_KEY, 0)
    around = _SHAPES.sub(lambda key: "*" * len(key[0]), text[first : end + _ENOUGH_OF_A_KEY])
    return around[start - first : end - first]


def has_shape_of_key(value: str) -> bool:
    return _SHAPES.search(value) is not None


def is_plain_words(value: str) -> bool:
    """Whether a value is only words and small numbers, such as "products" or "user-cache:v2"."""
    return all(_PLAIN_WORDS.fullmatch(word) for word in re.split(r"[-_.:/ ]+", value) if word)


def _names_a_secret(name: str, value: str) -> bool:
    """Whether a setting is a secret by its name. `CACHE_KEY=products` is not."""
    is_any_key = _ANY_KEY_NAME.search(name) and is_plain_words(value)
    return bool(_SECRET_NAME.search(name)) and not is_any_key


def spellings_of(value: str) -> Iterator[str]:
    """The spellings of a value: as it is, and as Python and JSON write it between quotes."""
    if value := value.strip():
        yield from (value, repr(value)[1:-1], json.dumps(value)[1:-1])


def _pattern(value: str) -> str:
    """The regular expression that finds `value`.

    A very short value matches only as a word, or "1" would be cut out of every number.
    """
    return re.escape(value) if len(value) > 3 else rf"(?<!\w){re.escape(value)}(?!\w)"
