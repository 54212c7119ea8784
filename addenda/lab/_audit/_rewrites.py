"""A part of a prompt that each request writes anew with few changes, as an agent's state is.

It may be replaced in the system prompt, move along with the last message, or be added again with
each one. In all three cases the later request has a new block that is much like one of the earlier.
"""

import os

from attrs import frozen

from addenda._util.secrets import part_without_keys
from addenda.context._window import estimate_tokens
from addenda.lab._audit._blocks import Block, Layout
from addenda.renderers import render_delta

_LEAST_TOKENS = 50
_MOST_CHANGED = 0.5  # of its size, for a block to count as the same part
_SECTION_TOKENS = 20  # for the tags around a delta
_SIGN_CHARS, _AROUND = 20, 60


@frozen
class Rewrite:
    """A part that a request has written again. Its tokens are estimates."""

    path: str
    excerpt: str  # around its first change
    tokens: int
    replaced: int  # the tokens of its earlier copy, if that has left the prompt
    delta: int  # the tokens that would have stated the changes

    def scaled(self, factor: float) -> "Rewrite":
        sizes = (round(size * factor) for size in (self.tokens, self.replaced, self.delta))
        return Rewrite(self.path, self.excerpt, *sizes)


def rewrite_between(earlier: Layout, later: Layout) -> Rewrite | None:
    """Find the largest such part in `later`."""
    start = earlier.shared(later)
    old_keys, new_keys = ({b.key for b in each.blocks[start:]} for each in (earlier, later))
    gone = [block for block in earlier.blocks[start:] if block.key not in new_keys]
    candidates = [block for block in gone or earlier.blocks[-3:] if _is_a_text(block)]
    added = enumerate(later.blocks[start:], start)
    fresh = [(at, block) for at, block in added if block.key not in old_keys and _is_a_text(block)]
    for at, new in sorted(fresh, key=lambda pair: -pair[1].tokens)[:2]:
        for old in [block for block in candidates if _may_be_alike(block, new)][-1:]:
            delta = estimate_tokens(render_delta({"state": old.value}, {"state": new.value}) or "")
            if delta <= new.tokens * _MOST_CHANGED:
                first = max(len(os.path.commonprefix([old.value, new.value])) - _AROUND, 0)  # noqa: RUF071
                excerpt = part_without_keys(new.value, first, first + 2 * _AROUND)
                replaced = old.tokens * bool(gone)
                return Rewrite(
                    later.path(at), excerpt, new.tokens, replaced, delta + _SECTION_TOKENS
                )
    return None


def _is_a_text(block: Block) -> bool:
    is_the_agents = not block.from_model and block.role != "tool"
    return is_the_agents and isinstance(block.value, str) and block.tokens >= _LEAST_TOKENS


def _may_be_alike(old: Block, new: Block) -> bool:
    """A quick first test, since most texts have nothing in common."""
    if old.role != new.role or not new.tokens / 2 < old.tokens < new.tokens * 2:
        return False
    starts = range(0, len(old.value), len(old.value) // 8)
    return sum(old.value[at : at + _SIGN_CHARS] in new.value for at in starts) >= 4
