"""What a cache would serve of each request."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from attrs import evolve, frozen

from addenda.context._messages import Prompt
from addenda.lab._cache._rules import Rules
from addenda.lab._cache._tokens import Piece, Tokenizer

_BRANCHES_TRIED = 8  # of the newest, where a request leaves the tree inside a piece


@frozen
class Use:
    tokens: int
    cached: int
    written: int = 0


class Traffic:
    """Requests as paths in a tree of pieces, in which each node stands for one prefix."""

    def __init__(self, prompts: Iterable[Prompt], tokenizer: Tokenizer) -> None:
        self._prompts, self._tokenizer = list(prompts), tokenizer
        self._paths: list[list[int]] = []
        self._pieces: list[Piece] = []
        self._needed_until: dict[int, int] = {}
        nodes: dict[tuple[int, Piece], int] = {}
        for number, prompt in enumerate(self._prompts):
            path, node = [], -1
            for piece in tokenizer.pieces(prompt):
                node = nodes.setdefault((node, piece), len(nodes))
                if node == len(self._pieces):
                    self._pieces.append(piece)
                path.append(node)
            self._needed_until |= dict.fromkeys(path, number)
            self._paths.append(path)

    def simulate(self, rules: Rules, times: Sequence[float], *, hindsight: bool) -> list[Use]:
        """With `hindsight`, markers go exactly where later requests will need them."""
        if rules.markers:
            return list(self._with_markers(rules, times, hindsight))
        return list(self._automatic(rules, times))

    def _with_markers(self, rules: Rules, times: Sequence[float], hindsight: bool) -> Iterator[Use]:
        used: dict[int, int] = {}
        for number, path in enumerate(self._paths):
            ends = self._ends(path)
            long_enough = [i for i in range(len(path)) if ends[i] >= rules.minimum]
            hits = [i for i in long_enough if _alive(rules, times, used.get(path[i]), number)]
            if hindsight:
                marked = [i for i in long_enough if self._needed_until[path[i]] > number]
            else:
                marked = [i for i in self._wire_markers(number) if ends[i] >= rules.minimum]
            cached = ends[hits[-1]] if hits else 0
            used |= {path[i]: number for i in (*hits[-1:], *marked)}
            yield Use(ends[-1], cached, max(ends[marked[-1]] - cached, 0) if marked else 0)

    def _wire_markers(self, number: int) -> list[int]:
        """After each part of the system text, after what is known to be stable, and at the end."""
        prompt, last = self._prompts[number], len(self._paths[number]) - 1
        system = len(self._tokenizer.pieces(evolve(prompt, messages=())))
        tail = evolve(prompt, messages=prompt.messages[prompt.cached_messages :])
        return [*range(system), last - (len(self._tokenizer.pieces(tail)) - system), last]

    def _automatic(self, rules: Rules, times: Sequence[float]) -> Iterator[Use]:
        used: dict[int, int] = {}
        branches: dict[int, list[int]] = defaultdict(list)
        for number, path in enumerate(self._paths):
            ends, shared = self._ends(path), 0
            for parent, node, end in zip([-1, *path], path, ends, strict=False):
                if _alive(rules, times, used.get(node), number):
                    shared = end
                    continue
                newest = branches[parent][-_BRANCHES_TRIED:]
                others = (b for b in newest if _alive(rules, times, used[b], number))
                piece = self._pieces[node]
                inside = (self._tokenizer.shared(piece, self._pieces[other]) for other in others)
                shared += max(inside, default=0)
                break
            for parent, node in zip([-1, *path], path, strict=False):
                if node not in used:
                    branches[parent].append(node)
            used |= dict.fromkeys(path, number)
            # The last token is always computed, to have something to sample from.
            cached = min(shared, ends[-1] - 1) // rules.block * rules.block
            yield Use(ends[-1], cached if cached >= rules.minimum else 0)

    def _ends(self, path: list[int]) -> list[int]:
        return list(accumulate(self._pieces[node].tokens for node in path))


def _alive(rules: Rules, times: Sequence[float], last_use: int | None, now: int) -> bool:
    if last_use is None or (rules.one_slot and last_use != now - 1):
        return False
    return rules.ttl is None or times[now] - times[last_use] <= rules.ttl
