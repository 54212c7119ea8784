"""Simulating a prompt cache: what it would serve of each request, and what that would cost.

A tokenizer cuts each prompt into pieces, between which a cache marker can stand. `Traffic` plays
the pieces against a cache's rules. `bill_for` prices the result, so that the user can agree to an
experiment before it is sent.
"""

import bisect
import functools
import itertools
import json
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

from attrs import evolve, frozen

from addenda.context._data._images import image_tokens
from addenda.context._messages import Message, Prompt, Route, Usage
from addenda.context._window import FRAMING_TOKENS, choose_vocabulary
from addenda.errors import ModelError
from addenda.lab._cache._sending import Sender
from addenda.lab._cache._strategies import SNAPSHOT
from addenda.models._presets import PRESETS
from addenda.models._prices import Rules, priced
from addenda.models._protocol import ModelSettings, Prices
from addenda.models._registry import encode_request
from addenda.renderers._dialects._align import common_length

_BRANCHES_TRIED = 8  # the newest ones, where a request leaves the tree inside a piece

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


class ServerTokenizer:
    """A tokenizer that has llama-server apply its own chat template and vocabulary.

    Those requests do not touch the server's cache.
    """

    name = "the server's own template and vocabulary"

    def __init__(self, sender: Sender, settings: ModelSettings) -> None:
        from addenda.models._wires._access import endpoint_of

        self._sender, self._endpoint = sender, endpoint_of(sender.route.provider, settings)[0]

    def pieces(self, prompt: Prompt) -> list[Piece]:
        body = json.loads(encode_request(self._sender.route, prompt) or "{}")
        match self._ask("/apply-template", body):
            case {"prompt": str(text)}:
                match self._ask("/tokenize", {"content": text, "add_special": True}):
                    case {"tokens": list(tokens)}:
                        return [Piece(tuple(tokens), len(tokens))]
        raise ModelError("the server did not tokenize a prompt")

    def shared(self, one: Piece, other: Piece) -> int:
        return common_length(one.content, other.content)

    def is_offered(self) -> bool:
        match self._ask("/props", None):
            case {"default_generation_settings": dict(), "chat_template": str()}:
                return True
        return False

    def _ask(self, path: str, body: object) -> object:
        return self._sender.blocking.run(lambda: self._endpoint.get(path, body=body))


def server_tokenizer(sender: Sender, settings: ModelSettings) -> ServerTokenizer | None:
    if sender.route.provider not in ("chat", "llamacpp"):
        return None
    server = ServerTokenizer(sender, settings)
    return server if server.is_offered() else None


# The cache.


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
        ends = self._ends
        for number, path in enumerate(self._paths):
            hit = next((n for n in reversed(path) if _alive(rules, times, used.get(n), number)), -1)
            if hindsight:
                wanted = [node for node in path if self._needed_until[node] > number]
            else:
                wanted = [path[index] for index in self._wire_markers(number)]
            marked = [node for node in wanted if ends[node] >= rules.minimum]
            cached = ends[hit] if hit >= 0 else 0
            used |= dict.fromkeys((hit, *marked), number)
            yield Use(ends[path[-1]], cached, max(ends[marked[-1]] - cached, 0) if marked else 0)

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
            yield Use(tokens, cached if cached >= rules.minimum else 0)


def _leading(path: list[int], holds: Callable[[int], bool]) -> int:
    return bisect.bisect(path, False, key=lambda node: not holds(node))


def _alive(rules: Rules, times: Sequence[float], last_use: int | None, now: int) -> bool:
    if last_use is None or (rules.one_slot and last_use != now - 1):
        return False
    return rules.ttl is None or times[now] - times[last_use] <= rules.ttl


# The bill.


@frozen
class Bill:
    """What is about to be sent. Dollars are None where the model's prices are unknown."""

    model: str
    requests: int
    tokens: int
    predicted_dollars: float | None
    uncached_dollars: float | None


def bill_for(route: Route, settings: ModelSettings, uses: Sequence[Use]) -> Bill:
    preset = PRESETS.get(route.provider)
    free = route.provider == "local" or (preset and preset.free)
    prices = settings.prices or (Prices(0, 0) if free else None)

    def dollars(usages: Iterable[Usage]) -> float | None:
        provider = preset.price_provider if preset else None
        costs = [priced(u, provider, route.model, settings.cache_ttl, prices).cost for u in usages]
        return None if None in costs else sum(cost or 0 for cost in costs)

    output = settings.max_output_tokens
    return Bill(
        f"{route.provider}:{route.model}",
        len(uses),
        sum(use.tokens for use in uses),
        dollars(Usage(use.tokens, use.cached, use.written, output) for use in uses),
        dollars(Usage(use.tokens, 0, use.tokens, output) for use in uses),
    )
