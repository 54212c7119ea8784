"""Auditing a whole log: each break, and what it cost."""

import functools
import os
from collections import Counter
from pathlib import Path

from attrs import frozen

from addenda.errors import ConfigError
from addenda.lab._audit._blocks import Splitter
from addenda.lab._audit._breaks import Break
from addenda.lab._audit._lineage import Lineage
from addenda.lab._audit._log import read_log
from addenda.models._api import Prices, listed_prices

# A body names its model but not who serves it, so the maker's prices are taken.
_PROVIDERS = ("anthropic", "openai", "google", "deepseek")


@frozen
class Finding:
    """A break between two requests of a log."""

    earlier: str  # where the two requests are in the log, such as "line 7"
    later: str
    conversation: int
    model: str
    broken: Break
    cost: float | None  # US dollars; None where the model's prices are unknown


@frozen
class Audit:
    """What `audit` found in a log."""

    requests: int
    conversations: int
    compared: int  # the requests that continue, repeat or branch from an earlier one
    skipped: dict[str, int]  # how many entries, for each reason
    findings: tuple[Finding, ...]

    @property
    def tokens(self) -> int:
        """An estimate of those that all the breaks lost."""
        return sum(finding.broken.tokens for finding in self.findings)

    @property
    def cost(self) -> float | None:
        """None if that of any break is unknown."""
        known = [finding.cost for finding in self.findings if finding.cost is not None]
        return sum(known) if len(known) == len(self.findings) else None


def audit(log: str | os.PathLike[str], *, prices: Prices | None = None) -> Audit:
    """Find the broken prefixes in a log of requests. `prices` replaces the listed ones."""
    splitter, lineage = Splitter(), Lineage()
    places: list[str] = []
    findings: list[Finding] = []
    skipped: Counter[str] = Counter()
    try:
        for entry in read_log(Path(log)):
            if entry.body is None:
                skipped[entry.skipped] += 1
                continue
            layout = splitter.layout(entry.body)
            placed, parent, broken = lineage.add(len(places), layout)
            places.append(entry.place)
            if parent and broken:
                size = sum(block.tokens for block in layout.blocks)
                cost = _cost(broken.tokens, prices or _listed(layout.model, round(size, -3)))
                where = places[parent.number], entry.place, placed.conversation
                findings.append(Finding(*where, layout.model, broken, cost))
    except RecursionError:
        raise ConfigError(f"{log} holds JSON that is nested too deeply") from None
    if not places:
        reasons = "".join(f"; {count:,} skipped: {why}" for why, count in skipped.items())
        raise ConfigError(f'{log} holds no request with "messages" or "input" to audit{reasons}')
    compared = len(places) - lineage.conversations
    return Audit(len(places), lineage.conversations, compared, dict(skipped), tuple(findings))


def _cost(tokens: int, prices: Prices | None) -> float | None:
    """Of writing these tokens to the cache again, over reading them from it."""
    if prices is None:
        return None
    read = prices.input if prices.cache_read is None else prices.cache_read
    return tokens * ((prices.cache_write or prices.input) - read) / 1e6


@functools.lru_cache(maxsize=1024)
def _listed(model: str, prompt_tokens: int) -> Prices | None:
    name = model.rpartition("/")[2]
    found = (listed_prices(provider, name, prompt_tokens) for provider in _PROVIDERS)
    return next(filter(None, found), None)
