"""What a cache would serve of each request."""

import bisect
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from attrs import evolve, frozen

from addenda.context._api import Prompt
from addenda.lab._cache._tokens import Piece, Tokenizer
from addenda.models._api import Rules

_BRANCHES_TRIED = 8  # of the newest, where a request leaves the tree inside a piece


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
        """With `hindsight`, markers go exactly where later requests will need them."""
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
        """After each part of the system text, after what is known to be stable, and at the end."""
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
