"""The model's window: how full it is, what its cache served, and when to make room in it.

`Bounds` says how much of the window each part of a prompt may take. `Meter` keeps the prompt's
size: our own count of each message, corrected by the provider's last total. It counts with
tiktoken's vocabulary, which loads in the background so that it never holds up or fails a run.
`CacheWatch` reads what a provider's counts say about its cache, and about whether it read the whole
prompt.

A policy decides what to do about a filling window. It is a pure function of a `Situation`, and
users can replace it.
"""

import contextlib
import functools
import hashlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args

from attrs import define, frozen

from addenda._util.aio import started_thread
from addenda._util.home import temp_folder
from addenda._util.log import ignoring
from addenda.context._data._images import image_tokens
from addenda.context._data._plain import Data
from addenda.context._events import (
    BreakDeclared,
    Completed,
    Event,
    Folded,
    ImagesDropped,
    Mended,
    MessageAdded,
    Miss,
    PromptFrozen,
    Rebased,
    ReplyReceived,
    RequestRetried,
    RequestSent,
    Undone,
)
from addenda.context._messages import Message, Route, System, Usage
from addenda.errors import ConfigError

if TYPE_CHECKING:
    import tiktoken

_CHARS_PER_TOKEN = 3
_MOST_RESULT_CHARS = 100_000  # a stray print is paid for at every later step

# The vocabulary, and where tiktoken downloads it from.
_NAME = "o200k_base"
_SOURCE = f"https://openaipublic.blob.core.windows.net/encodings/{_NAME}.tiktoken"
# Long runs of one character make the encoder slow, and then make it panic.
_CHUNK_CHARS = 8192

FOLD_ABOVE = 0.8
_NOTICEABLE = 0.05  # of the window
_USUAL_WINDOW = 200_000  # tokens, where it is not known
FRAMING_TOKENS = 4  # the role and the separators around each message

# Caches work in blocks, and a template's last few tokens are never reused.
_SLACK_TOKENS, _SLACK_SHARE = 128, 0.05
_TEMPLATE_TOKENS = 20  # by which a chat template may frame a step otherwise than we reckon
SMALLEST_WINDOW = 1024  # tokens, that any server has; the usual windows are multiples of it

COMPACT_ABOVE = 0.88  # the model is asked to fold first, at a lower mark
MAX_TRIES = 3  # at getting a gist, or at making a prompt fit that the provider refuses
# After a compaction, as shares of the window: the gist, and the recent steps that are kept.
GIST_SHARE, KEPT_SHARE = 0.08, 0.15
MOST_GIST_TOKENS = 4000
_PAST_THRESHOLD = 1.1
_LEAST_STEPS_APART = 5  # or a threshold that no prompt can meet would cost a gist at every step


@frozen
class Bounds:
    """The sizes of a prompt's parts. The defaults are for a window that is not known."""

    result_chars: int = 12_000
    memory_chars: int = 48_000
    context_tokens: int = 50_000
    symbols: int = 100
    files: int = 40

    @classmethod
    def for_limit(cls, limit: int | None) -> "Bounds":
        if limit is None:
            return cls()
        chars = limit * _CHARS_PER_TOKEN
        return cls(
            result_chars=min(max(chars // 12, 400), _MOST_RESULT_CHARS),
            memory_chars=max(chars * 8 // 100, 400),
            context_tokens=limit // 4,
            symbols=min(max(limit // 200, 10), 100),
            files=min(max(limit // 500, 10), 40),
        )


# Counting tokens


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
            self._loader = started_thread("vocabulary", self._load)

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
    """Estimate the tokens in `text`, at the 3.5 bytes a token that code and data run to.

    It counts bytes, not characters, so that CJK text is not undercounted.
    """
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
    default = os.environ.get("DATA_GYM_CACHE_DIR", temp_folder() / "data-gym-cache")
    name = hashlib.sha1(_SOURCE.encode(), usedforsecurity=False).hexdigest()
    return Path(os.environ.get("TIKTOKEN_CACHE_DIR", default), name)


# The prompt's size


@define(eq=False)
class _Count:
    tokens: int
    guessed: str | None  # the text, to be counted again when the vocabulary arrives
    of_images: int = 0  # a part of `tokens`


class Meter:
    """The size of a prompt in tokens, kept up to date from a session's events."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._counts = [_Count(0, None)]  # the system text's, then each message's
        self._unconfirmed: list[_Count] = []  # guesses that no provider's total has covered
        self._own = self._correction = self._reused = 0

    def add(self, event: Event, messages: Sequence[Message] = ()) -> None:
        """Update the counts for `event`.

        `messages` are the prompt's after the event, since an event such as a rebase does not hold
        them itself.
        """
        match event:
            case PromptFrozen(system):
                self._replace(0, 1, system)
            case MessageAdded(message):
                self._replace(len(self._counts), len(self._counts), message)
            case Folded(start, stop, message, system):
                with self._rewriting(system):
                    self._replace(start + 1, stop + 1, message)
            case Rebased(start, _, system):
                self._count_again(messages, start, system)
            case ImagesDropped():
                self._count_again(messages, 0, None)
            case Mended(start):
                self._count_again(messages, start, None)
            case Undone(kept=kept, frozen=frozen):
                with self._rewriting(frozen.system if frozen else None):
                    self._own -= sum(count.tokens for count in self._counts[kept + 1 :])
                    del self._counts[kept + 1 :]
                    for message in messages[kept:]:
                        self._replace(len(self._counts), len(self._counts), message)
            case ReplyReceived(reply=reply) if reply.usage.input:
                self._correction, self._reused = reply.usage.input - self._own, reply.usage.input
                self._unconfirmed = []
            case RequestSent(tokens=tokens):
                self._reused = tokens
            case BreakDeclared(tokens=lost):
                self._reused = max(self._reused - lost, 0)

    @property
    def tokens(self) -> int:
        while self.vocabulary.ready and self._unconfirmed:
            count = self._unconfirmed.pop()
            exact = self.measure(count.guessed or "") + count.of_images
            self._own += exact - count.tokens
            count.tokens, count.guessed = exact, None
        return self._own + self._correction

    @property
    def reused(self) -> int:
        """How much of the prompt the last request already had."""
        return min(self._reused, self.tokens)

    @property
    def estimated(self) -> bool:
        return bool(self._unconfirmed)

    def sizes(self) -> list[int]:
        """The system text's tokens, then each message's, scaled to the corrected total."""
        total = self.tokens
        return [count.tokens * total // max(self._own, 1) for count in self._counts]

    def measure(self, text: str) -> int:
        return self.vocabulary.count(text) + FRAMING_TOKENS

    def utilization(self, limit: int | None, fold_above: int | None = None) -> Data:
        if limit is not None:
            fold_above = min(fold_above or limit, int(limit * FOLD_ABOVE))
        stated: Data = {"tokens": self.tokens, "limit": limit, "fold_above": fold_above}
        if self.estimated:
            stated["estimated"] = True
        if fold_above and self.tokens > fold_above:
            stated["hint"] = "fold settled steps now"
        return stated

    def _count_again(self, messages: Sequence[Message], start: int, system: System | None) -> None:
        with self._rewriting(system):
            for index, message in enumerate(messages[start:], start + 1):
                self._replace(index, index + 1, message)

    @contextlib.contextmanager
    def _rewriting(self, system: System | None) -> Iterator[None]:
        """Wrap a rewrite of the counts, and scale the provider's correction with the prompt."""
        before = self._own
        yield
        if system:
            self._replace(0, 1, system)
        self._correction = self._correction * self._own // max(before, 1)
        self._unconfirmed = [count for count in self._counts if count.guessed is not None]

    def _replace(self, start: int, stop: int, part: System | Message) -> None:
        if isinstance(part, System):
            text = part.text + (part.tool_description or "")
        else:
            text = part.text + "".join(call.arguments for call in part.calls)
        guessed = None if self.vocabulary.ready else text
        images = 0 if isinstance(part, System) else sum(map(image_tokens, part.images))
        count, gone = _Count(self.measure(text) + images, guessed, images), self._counts[start:stop]
        self._own += count.tokens - sum(old.tokens for old in gone)
        self._counts[start:stop] = [count]
        if start == 0:
            self._unconfirmed = [other for other in self._unconfirmed if other is not gone[0]]
        if guessed is not None:
            self._unconfirmed.append(count)


def has_moved_noticeably(stated: Data | None, now: Data) -> bool:
    """Whether the model should be told `now`, when `stated` is the utilization that it knows."""
    if not stated or any(
        stated.get(key) != now.get(key) for key in ("limit", "fold_above", "hint")
    ):
        return True
    moved: int = abs(now["tokens"] - stated["tokens"])
    return moved >= _NOTICEABLE * int(now["limit"] or _USUAL_WINDOW)


# The provider's cache


def is_a_miss(lost: int, expected: int) -> bool:
    """Whether serving `lost` fewer tokens than `expected` is more than a cache's rounding."""
    return lost > max(_SLACK_TOKENS, expected * _SLACK_SHARE)


class CacheWatch:
    """Compares each reply's counts with those of the request before it."""

    def __init__(self) -> None:
        self._last_input: int | None = None
        self._last_start = self._start = 0.0
        self._broken = False
        self._sent: RequestSent | None = None
        self._new_image_tokens = 0  # since the last reply
        self.largest_answered = 0  # the tokens of the largest prompt that this model has taken

    def add(self, event: Event, time: float) -> None:
        match event:
            case MessageAdded(message):
                self._new_image_tokens += sum(map(image_tokens, message.images))
            case RequestSent():
                self._sent, self._start = event, time
            case RequestRetried(place=place, wait=wait) if self._sent and place == self._sent.place:
                self._start = time + wait
            case Completed(seconds=seconds, kept_warm=True):
                self._last_start = time - seconds
            case BreakDeclared(cause):
                self._broken = True
                self.largest_answered = 0 if cause == "model" else self.largest_answered
            case ReplyReceived(reply=reply) if reply.usage.input != 0:  # 0 if advice answered
                # A cache's clock starts with the request, so a long reply or cell uses it up.
                self._last_input, self._last_start = reply.usage.input, self._start
                self._broken, self._new_image_tokens = False, 0
                size = self._sent.tokens if self._sent else 0
                self.largest_answered = max(self.largest_answered, size)

    @property
    def last_used(self) -> float:
        """When the last request that was answered began. A cache's lifetime counts from then."""
        return self._last_start

    def miss(self, usage: Usage, route: Route, now: float) -> Miss | None:
        """What the cache failed to serve of the request just answered, and why. None for a hit.

        It is also None if the counts are unknown. `now` is when the request's last try started.
        """
        if usage.cache_read is None or usage.input is None or self._last_input is None:
            return None
        expected = min(self._last_input, usage.input)
        if not is_a_miss(lost := expected - usage.cache_read, expected):
            return None
        if self._broken:
            return Miss("declared break", lost)
        is_last = self._sent and self._sent.constraint.cells == "ruled out"
        if is_last and route.actions == "native":
            return Miss("cells ruled out", lost)  # `tool_choice` is part of some caches' keys
        if expected < route.cache_minimum:
            return Miss("too short to cache", lost)
        expired = route.cache_seconds is not None and now - self._last_start > route.cache_seconds
        return Miss("expired" if expired else "unexplained", lost)

    def suggests_a_cut(self, usage: Usage) -> bool:
        """Whether the server's count suggests that it read only a part of the request.

        It then counts far less of what is new than we do, or exactly a usual size of window. That
        is no proof: tokenizers differ, and a template may drop old reasoning.
        """
        sent, counted = self._sent, usage.input or 0
        if sent is None or counted < SMALLEST_WINDOW:
            return False
        expected = sent.tokens - self._new_image_tokens  # which each provider counts in its own way
        new = expected - (0 if self._broken else self._last_input or 0)
        missing = expected - counted
        return missing > max(new, 0) / 3 + _TEMPLATE_TOKENS or counted % SMALLEST_WINDOW == 0


# The policy


@frozen
class Situation:
    """What a policy knows, before each request."""

    tokens: int
    limit: int | None
    overflowed: bool  # the provider has just refused the prompt as too long
    compactions: int  # since this agent opened the session, or last handed it off
    steps_since_compaction: int | None
    fold_above: int | None = None  # the user's own threshold, in tokens


@frozen
class Decision:
    """A policy's answer. It is journaled, with its reason."""

    action: Literal["continue", "compact", "hand off"]
    reason: str


_ACTIONS = get_args(Decision.__annotations__["action"])
Policy = Callable[[Situation], Decision]


def default_policy(situation: Situation) -> Decision:
    """Compact a prompt that is nearly full, and hand off one that is refused even then."""
    if situation.overflowed and situation.steps_since_compaction == 0:
        return Decision("hand off", "the provider refused even the compacted prompt")
    if situation.overflowed:
        return Decision("compact", "the provider refused the prompt as too long")
    if situation.limit and situation.tokens > situation.limit * COMPACT_ABOVE:
        return Decision("compact", f"{situation.tokens:,} of {situation.limit:,} tokens are used")
    since, threshold = situation.steps_since_compaction, situation.fold_above
    rested = since is None or since >= _LEAST_STEPS_APART
    if threshold and rested and situation.tokens > threshold * _PAST_THRESHOLD:
        return Decision("compact", f"{situation.tokens:,} tokens are past {threshold:,}")
    return Decision("continue", "there is room")


def decide(policy: Policy, situation: Situation) -> Decision:
    """Ask `policy`, which may be a user's own, and check its answer."""
    decision = policy(situation)
    if not isinstance(decision, Decision):
        raise ConfigError(f"the policy must return a Decision, not {decision!r:.40}")
    if decision.action not in _ACTIONS or not isinstance(decision.reason, str):
        actions = ", ".join(map(repr, _ACTIONS))
        raise ConfigError(f"a Decision needs one of {actions} and a reason, not {decision!r:.80}")
    return decision
