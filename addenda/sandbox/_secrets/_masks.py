"""Placeholders for a workspace's secrets, in text that leaves the sandbox and in saved variables.

Inside the sandbox a secret is itself, so programs work. A secret that was once known stays known.
"""

import hashlib
import html
import re
import shlex
import threading
import time
import urllib.parse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from addenda._util.secrets import spellings_of, with_text_changed
from addenda.renderers._dialects._align import common_length
from addenda.sandbox._secrets._files import SecretFiles
from addenda.sandbox._secrets._finding import PLACEHOLDER, Secret, secrets_in

_SEARCHING_SHARE = 0.05  # of the time, at most, for seeking new files in all the workspace
_SHORTEST_PART, _SHORTEST_CUT_PART = 14, 6  # of a secret: anywhere, and beside an ellipsis
_BETWEEN = r"""["']?[ \t]{0,40}[=:, \t][ \t]{0,40}(?:b?["'])?"""
_IN_URL = r"://[^\s/:@]{0,200}:"
_REMOVED_SETTING = re.compile(r"""(-(?:export )?([A-Z][A-Z\d_]{0,99})=["']?)[^\s"'\\<$]{6,}""")
_MOST_HELD_CHARS = 4096
_COMPRESSED = (b"\x1f\x8b\x08", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"7z\xbc\xaf")


class Masks:
    """The secrets of the workspace at `root`, if there is one. Any thread may use it."""

    def __init__(self, root: Path | None) -> None:
        self._files = root and SecretFiles(root)
        self._lock = threading.Lock()
        self._next_search = 0.0
        self._by_placeholder: dict[str, Secret] = {}  # with its newest value
        self._anywhere: dict[str, Secret] = {}  # by each spelling, the longest first
        self._words: dict[Secret, re.Pattern[str]] = {}
        self._in_bytes: dict[bytes, bytes] = {}
        self._names: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._by_placeholder)

    def refresh(self) -> None:
        """Read the secret files that are new or have changed."""
        if not self._files:
            return
        with self._lock:
            everywhere = (began := time.monotonic()) >= self._next_search
            found = list(self._files.new_secrets(everywhere=everywhere))
            if everywhere:
                self._next_search = began + (time.monotonic() - began) / _SEARCHING_SHARE
            if found:
                self._add(found)

    def note_file(self, real: str) -> None:
        """Note a secret file that is new, or about to be made."""
        if self._files:
            with self._lock:
                self._files.note(real)

    def remember(self, path: str, text: str) -> None:
        """Know the secrets that a file once held."""
        with self._lock:
            newest = self._by_placeholder
            self._add(list(secrets_in(path, text)))
            self._by_placeholder = self._by_placeholder | newest

    def _add(self, secrets: list[Secret]) -> None:
        anywhere, words = dict(self._anywhere), dict(self._words)
        for secret in secrets:
            if secret.only_after is None:
                anywhere |= {
                    each: secret for each in _spellings(secret.value) if each not in anywhere
                }
            else:
                name = (
                    _IN_URL
                    if secret.only_after == "url"
                    else re.escape(secret.only_after) + _BETWEEN
                )
                words[secret] = re.compile(f"({name}){re.escape(secret.value)}(?![\\w-])", re.I)
        self._anywhere = dict(sorted(anywhere.items(), key=lambda pair: -len(pair[0])))
        encoded = (spelling.encode(errors="replace") for spelling in self._anywhere)
        self._in_bytes = {data: _stand_in(data) for data in encoded}
        self._words = words
        self._names = self._names | {secret.place.rpartition(":")[2] for secret in secrets}
        self._by_placeholder = self._by_placeholder | {s.placeholder: s for s in secrets}

    # Text

    def hide(self, text: str) -> str:
        """Put placeholders for the secrets in `text`, and for long parts of them."""
        if not text or not self:
            return text
        for spelling, secret in self._anywhere.items():
            text = text.replace(spelling, secret.placeholder)
        for secret, pattern in self._words.items():
            text = pattern.sub(rf"\1{secret.placeholder}", text) if secret.value in text else text
        for spelling, secret in self._anywhere.items() if len(text) >= _SHORTEST_CUT_PART else ():
            text = _without_parts(text, spelling, secret.placeholder)
        return _REMOVED_SETTING.sub(self._without_old_value, text)

    def _without_old_value(self, line: re.Match[str]) -> str:
        """A diff may show a secret's earlier value, which no file holds any more."""
        return f"{line[1]}<secret:old:{line[2]}>" if line[2] in self._names else line[0]

    def hide_in(self, data: Any) -> Any:
        """A copy of some data, with `hide` applied to each text in it."""
        return with_text_changed(data, self.hide) if self else data

    def stream(self, on_text: Callable[[str], None]) -> Callable[[str | None], None]:
        """Make a function that hides secrets in text which comes in pieces. None ends the text."""
        held = ""

        def add(piece: str | None) -> None:
            nonlocal held
            text = held + (piece or "")
            end = len(text) if piece is None else self._end_of_what_is_safe(text)
            text, held = text[:end], text[end:]
            if text:
                on_text(self.hide(text))

        return add

    def _end_of_what_is_safe(self, text: str) -> int:
        """Where to cut `text`, since its last line may go on to hold a secret."""
        line = max(text.rfind("\n") + 1, len(text) - _MOST_HELD_CHARS)
        last = text[line:]
        if any(secret.only_after and secret.only_after in last for secret in self._words):
            return line
        starts_one = last and any(_ends_in_start_of(last, spelling) for spelling in self._anywhere)
        return line if starts_one or (self._words and "://" in last) else len(text)

    # Files

    def are_in(self, data: bytes) -> bool:
        """Whether a file's bytes hold a secret, or may have one compressed in them."""
        if any(value in data for value in self._in_bytes) or (self and _may_be_archive(data)):
            return True
        words = (p for secret, p in self._words.items() if secret.value.encode() in data)
        return any(pattern.search(data.decode(errors="replace")) for pattern in words)

    def to_put_back(self, text: str, old: str, *, is_secret_file: bool) -> dict[str, str]:
        """The values for the placeholders in a file's new `text`, as its `old` text spelt them.

        An ordinary file gets only a secret that it held before, or this would spread secrets.
        """
        values = {}
        for placeholder in set(PLACEHOLDER.findall(text)) & self._by_placeholder.keys():
            spellings = _spellings(self._by_placeholder[placeholder].value)
            held = [spelling for spelling in spellings if spelling in old]
            if placeholder not in old and (held or is_secret_file):
                values[placeholder] = (held or spellings)[0]
        return values

    # Saved variables

    def hide_in_pickle(self, data: bytes) -> bytes:
        """Put a stand-in of the same length for each secret, so that a pickle still loads."""
        for value, stand_in in self._in_bytes.items():
            data = data.replace(value, stand_in)
        return data

    def restore_in_pickle(self, data: bytes) -> bytes:
        """Undo `hide_in_pickle`, for the secrets that are still known."""
        for value, stand_in in self._in_bytes.items():
            data = data.replace(stand_in, value)
        return data


def _spellings(value: str) -> list[str]:
    """A value as it is, and as Python, JSON, a URL, a page and a shell write it."""
    in_bytes = repr(value.encode(errors="replace"))[2:-1]
    others = urllib.parse.quote(value, safe="", errors="replace"), html.escape(value)
    in_a_shell = shlex.quote(value)[1:-1] if "'" in value else value
    return list(dict.fromkeys([value, *spellings_of(value), in_bytes, *others, in_a_shell]))


def _may_be_archive(data: bytes) -> bool:
    """Whether a file may hold other files. A workbook is a zip too, but names its own parts."""
    is_a_document = b"[Content_Types].xml" in data or data[30:38] == b"mimetype"
    return data.startswith(_COMPRESSED) or (data.startswith(b"PK\3\4") and not is_a_document)


def _stand_in(value: bytes) -> bytes:
    """Make bytes as long as a secret, with too little of its hash to give it away."""
    digest = hashlib.sha256(value).hexdigest()[:4].encode()
    return (b"\x1a" + digest).ljust(len(value) - 1, b"~") + b"\x1b"


def _without_parts(text: str, secret: str, placeholder: str) -> str:
    """Replace what a slice, a cut or a wrapped line has left of a secret."""
    size = _SHORTEST_CUT_PART
    for offset in (*range(0, len(secret) - size, size), len(secret) - size):
        kept, done = [], 0
        while (at := text.find(secret[offset : offset + size], done)) >= 0:
            before = common_length(text[max(at - offset, done) : at][::-1], secret[:offset][::-1])
            after = common_length(text[at : at + len(secret) - offset], secret[offset:])
            start, end = at - before, at + after
            is_head = before == offset and text.startswith(("...", "…", "**", "\n[..."), end)
            ends_line = text[end : end + 1] in ("", "\n") and text[start - 1 : start] in "=\"'"
            is_head = is_head or (before == offset and start > 0 and ends_line)
            is_tail = offset + after == len(secret) and text.endswith(("...", "…", "]\n"), 0, start)
            is_a_part = end - start >= _SHORTEST_PART or is_head or is_tail
            kept.append(text[done:start] + placeholder if is_a_part else text[done:end])
            done = end
        text = "".join([*kept, text[done:]]) if kept else text
    return text


def _ends_in_start_of(text: str, secret: str) -> bool:
    tail = text[-len(secret) :]
    return any(
        secret.startswith(tail[at:]) for at, letter in enumerate(tail) if letter == secret[0]
    )
