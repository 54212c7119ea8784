"""How large the prompt is: the provider's last count, plus our own of what came after it."""

from addenda.context._events import (
    BreakDeclared,
    Event,
    MessageAdded,
    PromptFrozen,
    ReplyReceived,
    RequestSent,
)
from addenda.context._plain import Data
from addenda.context._vocabulary import Vocabulary

FOLD_ABOVE = 0.8
_FRAMING_TOKENS = 4  # the role and the separators around each message


class Meter:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._tokens = self._reused = 0
        self._guesses: list[tuple[str, int]] = []  # counted again when the vocabulary arrives

    def add(self, event: Event) -> None:
        match event:
            case PromptFrozen(system) if not self._tokens:
                self._count(system.text + (system.tool_description or ""))
            case MessageAdded(message):
                self._count(message.text + "".join(call.arguments for call in message.calls))
            case ReplyReceived(reply=reply) if reply.usage.input:
                self._tokens = self._reused = reply.usage.input
                self._guesses = []
            case RequestSent(tokens=tokens):
                self._reused = tokens
            case BreakDeclared(tokens=lost):
                self._reused = max(self._reused - lost, 0)

    @property
    def tokens(self) -> int:
        if self._vocabulary.ready:
            while self._guesses:
                text, guess = self._guesses.pop()
                self._tokens += self._vocabulary.count(text) - guess
        return self._tokens

    @property
    def reused(self) -> int:
        """How much of the prompt the last request already had."""
        return min(self._reused, self.tokens)

    @property
    def estimated(self) -> bool:
        return bool(self._guesses)

    def utilization(self, limit: int | None) -> Data:
        fold_above = None if limit is None else int(limit * FOLD_ABOVE)
        stated = {"tokens": self.tokens, "limit": limit, "fold_above": fold_above}
        return stated | {"estimated": True} if self.estimated else stated

    def _count(self, text: str) -> None:
        exact = self._vocabulary.ready
        tokens = self._vocabulary.count(text)
        self._tokens += tokens + _FRAMING_TOKENS
        if not exact:
            self._guesses.append((text, tokens))
