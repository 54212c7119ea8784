"""tiktoken's vocabulary, loaded in the background so that it never holds up or fails a run."""

import functools
import hashlib
import os
import tempfile
import threading
from pathlib import Path
from typing import TYPE_CHECKING

from addenda._util.log import ignoring
from addenda.errors import ConfigError

if TYPE_CHECKING:
    import tiktoken

_NAME = "o200k_base"
_SOURCE = f"https://openaipublic.blob.core.windows.net/encodings/{_NAME}.tiktoken"
# Long runs of one character make the encoder slow, and then make it panic.
_CHUNK_CHARS = 8192


class Vocabulary:
    """Counts tokens: by estimate at first, and exactly once the vocabulary has loaded."""

    def __init__(self, mode: str = "download") -> None:
        self._mode = mode
        self._encoding: tiktoken.Encoding | None = None
        self._loader: threading.Thread | None = None

    def load(self, *, download: bool) -> None:
        """Start loading, once. Without `download`, only a copy on disk is used."""
        if self._loader or self._mode == "off":
            return
        if (download and self._mode == "download") or _cached_file().is_file():
            self._loader = threading.Thread(target=self._load, name="vocabulary", daemon=True)
            self._loader.start()

    def wait(self, seconds: float) -> bool:
        if self._loader is not None:
            self._loader.join(seconds)
        return self.ready

    @property
    def ready(self) -> bool:
        return self._encoding is not None

    def count(self, text: str) -> int:
        """The tokens in `text`: an estimate until the vocabulary is ready."""
        if self._encoding is None:
            return estimate_tokens(text)
        starts = range(0, len(text), _CHUNK_CHARS)
        return sum(len(self._encoding.encode_ordinary(text[i : i + _CHUNK_CHARS])) for i in starts)

    def _load(self) -> None:
        with ignoring(Exception):  # offline or damaged: counts stay estimates
            import tiktoken

            self._encoding = tiktoken.get_encoding(_NAME)


def estimate_tokens(text: str) -> int:
    """Code and data run to about 3.5 bytes a token. Bytes, so that CJK text is not undercounted."""
    return (len(text.encode("utf-8", "replace")) * 2 + 6) // 7


def choose_vocabulary() -> Vocabulary:
    """The process's vocabulary, as far as `ADDENDA_VOCABULARY` allows it."""
    mode = os.environ.get("ADDENDA_VOCABULARY") or "download"
    if mode not in ("download", "cached", "off"):
        raise ConfigError(f"ADDENDA_VOCABULARY must be download, cached or off, not {mode!r}")
    return _shared(mode)


@functools.cache
def _shared(mode: str) -> Vocabulary:
    return Vocabulary(mode)


def _cached_file() -> Path:
    """Where tiktoken keeps its download; it offers no way to ask."""
    default = os.environ.get("DATA_GYM_CACHE_DIR", Path(tempfile.gettempdir(), "data-gym-cache"))
    name = hashlib.sha1(_SOURCE.encode(), usedforsecurity=False).hexdigest()
    return Path(os.environ.get("TIKTOKEN_CACHE_DIR", default), name)
