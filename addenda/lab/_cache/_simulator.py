"""Simulating a prompt cache: what it would serve of each request, and what that would cost.

A tokenizer cuts each prompt into pieces, between which a cache marker can stand. `Traffic` plays
the pieces against a cache's rules.
"""

import bisect
import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

from attrs import evolve, frozen

from addenda.context._data._images import image_tokens
from addenda.context._messages import Message, Prompt
from addenda.context._window import FRAMING_TOKENS, choose_vocabulary
from addenda.errors import ConfigError
from addenda.lab._cache._strategies import SNAPSHOT, users_own
from addenda.models._prices import CACHES, Rules
from addenda.renderers._dialects._align import common_length

_BRANCHES_TRIED = 8  # the newest ones, where a request leaves the tree inside a piece
_LOWEST = {"block": 1, "write": 0.001}  # of the numbers in `Rules`; the others start at 0

# Tokenizers.


@frozen(eq=False)
class Piece:
    """A part of a prompt, after which a cache marker can stand.

    Pieces with equal content are the same object, so that comparing long prompts is quick.
    """

    content: str | tuple[int, ...]
    tokens: int


class Tokenizer(Protocol):
    """Cuts a prompt into pieces, and counts their tokens."""

    name: str

    def pieces(self, prompt: Prompt) -> list[Piece]: ...

    def shared(self, one: Piece, other: Piece) -> int:
        """Count the tokens that two pieces have in common at their start."""


class TextTokenizer:
    """A tokenizer that counts with the project's vocabulary, or else with its estimate."""

    def __init__(self) -> None:
        self._vocabulary = choose_vocabulary()
        self._vocabulary.load(download=False)
        exact = self._vocabulary.wait(60)
        self.name = "tiktoken's o200k_base" if exact else "an estimate of 3.5 bytes a token"
        self._piece = functools.cache(self._make)
        self._of_message: dict[int, tuple[Message, list[Piece]]] = {}
        self._last: tuple[tuple[Message, ...], list[Piece]] = (), []

    def pieces(self, prompt: Prompt) -> list[Piece]:
        system = (prompt.system.tool_description, *prompt.system.parts)
        pieces = [self._piece(text, 0) for text in system if text]
        known, of_known = self._last
        if prompt.messages[: len(known)] != known:  # else only what is new need be looked up
            known, of_known = (), []
        start, pieces = len(pieces), pieces + of_known
        for message in prompt.messages[len(known) :]:
            if id(message) not in self._of_message:  # which keeps it alive, so its id is not reused
                self._of_message[id(message)] = message, list(self._split(message))
            pieces += self._of_message[id(message)][1]
        self._last = prompt.messages, pieces[start:]
        return pieces

    def shared(self, one: Piece, other: Piece) -> int:
        text = str(one.content)[: common_length(one.content, other.content)]
        return min(self._vocabulary.count(text), one.tokens, other.tokens)

    def count(self, text: str) -> int:
        return self._vocabulary.count(text)

    def size(self, prompt: Prompt) -> int:
        return sum(map(operator.attrgetter("tokens"), self.pieces(prompt)))

    def _split(self, message: Message) -> Iterator[Piece]:
        reasoning = message.opaque.data if message.opaque else ""
        text = reasoning + message.text + "".join(call.arguments for call in message.calls)
        talk, opening, state = text.rpartition(f"\n{SNAPSHOT}")
        yield self._piece(talk if opening else text, FRAMING_TOKENS)
        yield from (self._piece(image.blob, image_tokens(image)) for image in message.images)
        if opening:  # a rival would give its snapshot a content block of its own
            yield self._piece(opening + state, 0)

    def _make(self, text: str, framing: int) -> Piece:
        return Piece(text, self._vocabulary.count(text) + framing)


# The cache.


def rules_of(caches: Iterable[str | Rules]) -> tuple[Rules, ...]:
    """Find and check each cache's rules, given as a name, as `FILE.py:NAME` or as they are."""
    found: dict[str, Rules] = {}
    for cache in caches:
        if isinstance(cache, str):
            rules = _checked(CACHES.get(cache) or users_own(cache, "cache", CACHES))
        else:
            rules = _checked(cache)
        if found.setdefault(rules.name, rules) != rules:
            raise ConfigError(f"two caches are named {rules.name!r:.60}; give each its own name")
    if not found:
        raise ConfigError("choose at least one cache")
    return tuple(found.values())


def _checked(rules: object) -> Rules:
    if not isinstance(rules, Rules) or not isinstance(rules.name, str):
        raise ConfigError(f"a cache must be a lab.Rules with a name, not {rules!r:.60}")
    whose = f"of the cache {rules.name!r:.60}"
    try:
        longer = tuple((ttl, write) for ttl, write in rules.longer)
    except (TypeError, ValueError):
        raise ConfigError(f"longer {whose} must list pairs of (ttl, write)") from None
    names = ["block", "minimum", "read", "write", "output"]
    names += ["ttl"] * bool(longer or rules.ttl is not None)
    names += ["dollars"] * (rules.dollars is not None)
    numbers = [(name, getattr(rules, name)) for name in names]
    numbers += [each for ttl, write in longer for each in (("ttl", ttl), ("write", write))]
    for name, number in numbers:
        lowest, is_whole = _LOWEST.get(name, 0), name in ("block", "minimum")
        if not isinstance(number, int if is_whole else int | float) or not (
            lowest <= number < math.inf
        ):
            kind = "a whole number" if is_whole else "a number"
            raise ConfigError(f"{name} {whose} must be {kind} from {lowest}, not {number!r:.40}")
    return evolve(rules, longer=longer)


@frozen
class Use:
    """One request's tokens, and how many a simulated cache read and wrote."""

    tokens: int
    cached: int
    written: int = 0


class Traffic:
    """Requests as paths in a tree of pieces, in which each node stands for one prefix."""

    def __init__(self, prompts: Iterable[Prompt], tokenizer: Tokenizer) -> None:
        self._prompts, self._tokenizer = list(prompts), tokenizer
        self._paths: list[list[int]] = []
        self._pieces: list[Piece] = []
        self._ends: list[int] = []  # the tokens of each node's prefix
        self._needed_until: dict[int, int] = {}
        nodes: dict[tuple[int, Piece], int] = {}
        path: list[int] = []
        last: list[Piece] = []
        for number, prompt in enumerate(self._prompts):
            pieces = tokenizer.pieces(prompt)
            path = path.copy() if pieces[: len(last)] == last else []
            for piece in pieces[len(path) :]:
                node = nodes.setdefault((path[-1] if path else -1, piece), len(nodes))
                if node == len(self._pieces):
                    self._pieces.append(piece)
                    self._ends.append(piece.tokens + (self._ends[path[-1]] if path else 0))
                path.append(node)
            self._needed_until |= dict.fromkeys(path, number)
            self._paths.append(path)
            last = pieces

    def simulate(self, rules: Rules, times: Sequence[float], *, hindsight: bool) -> list[Use]:
        """Work out what a cache with these rules reads and writes for each request.

        With `hindsight`, markers go exactly where later requests will need them.
        """
        if rules.markers:
            return list(self._with_markers(rules, times, hindsight))
        return list(self._automatic(rules, times))

    def _with_markers(self, rules: Rules, times: Sequence[float], hindsight: bool) -> Iterator[Use]:
        used: dict[int, int] = {}
        ends = [end // rules.block * rules.block for end in self._ends]
        for number, path in enumerate(self._paths):
            hit = next((n for n in reversed(path) if _alive(rules, times, used.get(n), number)), -1)
            if hindsight:
                wanted = [node for node in path if self._needed_until[node] > number]
            else:
                wanted = [path[index] for index in self._wire_markers(number)]
            marked = [node for node in wanted if ends[node] >= rules.minimum]
            cached = ends[hit] if hit >= 0 else 0
            used |= dict.fromkeys((hit, *marked), number)
            written = max(ends[marked[-1]] - cached, 0) if marked else 0
            yield Use(self._ends[path[-1]], cached, written)

    def _wire_markers(self, number: int) -> list[int]:
        """The indexes of the pieces after which the wire puts a marker.

        Those are each part of the system text, the last piece known to be stable, and the last
        piece of all.
        """
        prompt, last = self._prompts[number], len(self._paths[number]) - 1
        system = len(self._tokenizer.pieces(evolve(prompt, messages=())))
        tail = evolve(prompt, messages=prompt.messages[prompt.cached_messages :])
        return [*range(system), last - (len(self._tokenizer.pieces(tail)) - system), last]

    def _automatic(self, rules: Rules, times: Sequence[float]) -> Iterator[Use]:
        used: dict[int, int] = {}
        branches: dict[int, list[int]] = defaultdict(list)

        def alive(now: int, node: int) -> bool:
            return _alive(rules, times, used.get(node), now)

        for number, path in enumerate(self._paths):
            # A node's prefixes were used whenever it was, so the live ones come first.
            live = _leading(path, functools.partial(alive, number))
            parent, shared = (path[live - 1], self._ends[path[live - 1]]) if live else (-1, 0)
            if live < len(path):
                newest = branches[parent][-_BRANCHES_TRIED:]
                others = (b for b in newest if alive(number, b))
                piece = self._pieces[path[live]]
                inside = (self._tokenizer.shared(piece, self._pieces[other]) for other in others)
                shared += max(inside, default=0)
            for above, node in itertools.pairwise([parent, *path[live:]]):
                if node not in used:
                    branches[above].append(node)
            used |= dict.fromkeys(path, number)
            # The last token is always computed, to have something to sample from.
            tokens = self._ends[path[-1]]
            cached = min(shared, tokens - 1) // rules.block * rules.block
            cached = cached if cached >= rules.minimum else 0
            # Such a cache stores all that it can, which counts as writing if that has a price.
            stored = tokens // rules.block * rules.block
            is_charged = rules.write != 1 and stored >= rules.minimum
            yield Use(tokens, cached, stored - cached if is_charged else 0)


def _leading(path: list[int], holds: Callable[[int], bool]) -> int:
    return bisect.bisect(path, False, key=lambda node: not holds(node))


def _alive(rules: Rules, times: Sequence[float], last_use: int | None, now: int) -> bool:
    if last_use is None or (rules.one_slot and last_use != now - 1):
        return False
    return rules.ttl is None or times[now] - times[last_use] <= rules.ttl
