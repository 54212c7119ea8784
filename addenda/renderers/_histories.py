"""The sections in someone else's history of messages: signing them, and reading them back.

A framework may drop, repeat, reorder or cut messages, and anyone may write text that looks like a
section. So each section that changes something has twelve digits in its label. The first six are a
checksum of the section, which tells it from text that only looks like one. The last six are the
checksum of the section that it follows, which shows whether the chain is whole.
"""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from attrs import define, field

from addenda._util.log import ignoring
from addenda.context._data._plain import Data, copy_plain
from addenda.context._state import apply
from addenda.errors import StateError
from addenda.renderers._dialects._edits import count_tokens
from addenda.renderers._dialects._patches import Patches
from addenda.renderers._dialects._statements import read_changes, read_literal

RESTATEMENT = "session = "  # opens a section that gives the whole dict again

_SECTION = re.compile(
    r"<context t(?P<number>\d{1,9})(?: (?P<checksum>\d{6})(?P<follows>\d{6}))?>\n"
    r"(?:(?P<statements>(?>(?:(?!</?context)[^\n]*\n)*))</context>)?"
)
_LOOKS_LIKE_ONE = re.compile(r"\s*<context[^>]*>\s*(?:del )?session")
_MODELS_OWN = ("assistant", "model", "ai", "response", "reasoning", "function_call")
_DEEPEST = 20  # levels of a message that are searched for text


def checksum(*parts: object) -> str:
    digest = hashlib.sha256(ascii(parts).encode()).digest()
    return f"{int.from_bytes(digest[:8]) % 1_000_000:06}"


def signed_section(number: int, follows: str, statements: str) -> str:
    label = f"t{number} {checksum(number, follows, statements)}{follows}"
    return f"<context {label}>\n{statements}\n</context>"


@define(eq=False)
class Reading:
    """What a model knows that has read a block and then some messages.

    Sections up to the number `unsigned` count without a checksum, since release 0.2 wrote none.
    """

    state: Data
    last: str  # the checksum of the newest section, or of the block
    unsigned: int
    number: int = 0
    is_whole: bool = True  # each section followed the one that it was written after
    has_look_alike: bool = False  # a text since the newest restatement opens with a false section
    stated_tokens: int = 0
    patches: Patches = field(factory=Patches)
    # Copies, so that an edit in place is noticed.
    _messages: list[object] = field(factory=list, init=False)

    def can_go_on_in(self, history: Sequence[object]) -> bool:
        """Whether `history` starts with all that was read. Texts are compared by identity first."""
        return list(history[: len(self._messages)]) == self._messages

    def read(self, history: Sequence[object]) -> None:
        """Read the messages of `history` that follow those that were read."""
        for message in history[len(self._messages) :]:
            self._messages.append(_copied(message, _DEEPEST))
            for text in texts_for_the_model(message):
                last = self.last
                for section in _SECTION.finditer(text) if "<context t" in text else ():
                    self._read_section(section)
                if self.last == last and _LOOKS_LIKE_ONE.match(text):
                    self.has_look_alike = True

    def _read_section(self, section: re.Match[str]) -> None:
        number, follows = int(section["number"]), section["follows"]
        statements = (section["statements"] or "").removesuffix("\n")
        if follows:
            is_ours = section["checksum"] == checksum(number, follows, statements)
        else:
            is_ours = number <= self.unsigned and section.start() == 0
        if not is_ours or section.start() > 0:
            # One of ours may have been cut, or joined to other text. Who knows how that is read.
            self.is_whole &= not is_ours and follows != self.last
            return
        self.number = max(self.number, number)
        self.is_whole &= follows == self.last
        self.last = section["checksum"] or checksum(number)
        self.stated_tokens += count_tokens(statements)
        self._run(statements)

    def _run(self, statements: str) -> None:
        """Apply statements, without running any code. One that does not fit is passed over."""
        is_whole, self.is_whole = self.is_whole, False
        with ignoring(StateError):
            if statements.startswith(RESTATEMENT):
                state = read_literal(statements.removeprefix(RESTATEMENT))
                if isinstance(state, dict):
                    self.state, self.is_whole, self.has_look_alike = copy_plain(state), True, False
                    self.patches = Patches()
                return
            for change in read_changes(statements):
                try:
                    apply(self.state, [change])
                    self.patches.note([change])
                except (LookupError, TypeError, ValueError):
                    is_whole = False
            self.is_whole = is_whole


def texts_for_the_model(message: Any, depth: int = _DEEPEST) -> Iterator[str]:
    """The texts in a message of any SDK's, unless the model itself wrote it."""
    message = message.model_dump() if hasattr(message, "model_dump") else message
    if isinstance(message, str):
        yield message
    elif depth and isinstance(message, Mapping):
        if not any(message.get(key) in _MODELS_OWN for key in ("role", "type", "kind")):
            yield from texts_for_the_model(list(message.values()), depth)
    elif depth and isinstance(message, list | tuple):
        for part in message:
            yield from texts_for_the_model(part, depth - 1)
    elif depth and hasattr(message, "__dict__") and not isinstance(message, type):
        yield from texts_for_the_model(vars(message), depth - 1)


def _copied(value: object, depth: int) -> object:
    if depth and type(value) is dict:
        return {key: _copied(item, depth - 1) for key, item in value.items()}
    if depth and type(value) is list:
        return [_copied(item, depth - 1) for item in value]
    return value
