"""How large the prompt is: our count of each message, corrected by the provider's last total."""

import contextlib
from collections.abc import Iterator, Sequence

from attrs import define

from addenda.context._events import (
    BreakDeclared,
    Event,
    Folded,
    ImagesDropped,
    Mended,
    MessageAdded,
    PromptFrozen,
    Rebased,
    ReplyReceived,
    RequestSent,
    Undone,
)
from addenda.context._images import image_tokens
from addenda.context._messages import Message, System
from addenda.context._plain import Data
from addenda.context._vocabulary import Vocabulary

FOLD_ABOVE = 0.8
_NOTICEABLE = 0.05  # of the window
_USUAL_WINDOW = 200_000  # tokens, where it is not known
FRAMING_TOKENS = 4  # the role and the separators around each message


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
        """`messages` are the prompt's after the event, which a rebase does not hold itself."""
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
        """The provider's correction is taken to shrink with the prompt."""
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
