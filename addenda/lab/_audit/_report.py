"""Auditing a whole log: each break and each miss, and what it cost."""

import os
from collections import Counter
from pathlib import Path

from attrs import evolve, frozen

from addenda.context._messages import Usage
from addenda.errors import ConfigError
from addenda.lab._audit import _results as misses
from addenda.lab._audit._blocks import (
    Layout,
    Section,
    Splitter,
    is_billing_line,
    last_marked_section,
)
from addenda.lab._audit._breaks import Break
from addenda.lab._audit._formats import Entry
from addenda.lab._audit._lineage import Lineage, Openings
from addenda.lab._audit._log import read_log
from addenda.lab._audit._results import Audit, Finding, Request
from addenda.models._presets import is_claude
from addenda.models._protocol import Prices

_ABOUT_BILLING = (
    "The first system block is Claude Code's billing line, which differs in every request. "
    "Anthropic does not cache by it, so it was looked past. Another server would lose its cache."
)


def audit(log: str | os.PathLike[str], *, prices: Prices | None = None) -> Audit:
    """Find what lost the cache in a log, or in a folder of logs.

    `prices` replaces the models' listed prices.
    """
    auditor, skipped = _Auditor(prices), Counter[str]()
    try:
        for entry in read_log(Path(log)):
            if entry.skipped:
                skipped[entry.skipped] += 1
            else:
                auditor.add(entry)
    except RecursionError:
        raise ConfigError(f"{log} holds JSON that is nested too deeply") from None
    if not auditor.series:
        reasons = "".join(f"; {count:,} skipped: {why}" for why, count in skipped.items())
        raise ConfigError(f"{log} holds no request to a model, and no counts of one{reasons}")
    return Audit(
        auditor.requests,
        auditor.conversations,
        len(auditor.series) - auditor.conversations,
        dict(skipped),
        tuple(auditor.findings),
        tuple(auditor.series),
        tuple(auditor.notes),
    )


@frozen
class _Link:
    """What a request's text shows: which earlier one it is compared with, and how they differ."""

    earlier: int | None = None
    broken: Break | None = None
    is_opening: bool = False  # it starts a conversation, and only shares its start with that one
    tokens: int = 0  # estimates
    shared: int = 0


class _Auditor:
    def __init__(self, prices: Prices | None) -> None:
        self.requests = self.conversations = 0
        self.series: list[Request] = []
        self.findings: list[Finding] = []
        self.notes: dict[str, None] = {}
        self._prices = prices
        self._splitter, self._lineage, self._openings = Splitter(), Lineage(), Openings()
        self._entries: list[Entry] = []  # of the series, without their bodies
        self._marked: dict[int, Section | None] = {}  # how far each Claude request's markers reach
        self._last_of: dict[str, int] = {}  # by the conversation's name in the log

    def add(self, entry: Entry) -> None:
        self.requests += 1
        counted = entry.usage if entry.usage and entry.usage.input else None
        if not counted and not entry.body:
            return
        link = self._by_text(entry) if entry.body else _Link()
        if entry.conversation is not None:
            if link.earlier is None:
                link = evolve(link, earlier=self._last_of.get(entry.conversation))
            self._last_of[entry.conversation] = len(self.series)
        follows = None if link.is_opening else link.earlier
        self.conversations += follows is None
        conversation = self.conversations if follows is None else self.series[follows].conversation
        if follows is not None and counted and not counted.cache_write:  # a read keeps the lifetime
            entry = evolve(entry, lasts_an_hour=self._entries[follows].lasts_an_hour)
        usage = counted or Usage(link.tokens, link.shared)
        prices = misses.prices_of(entry, usage.input or 0, self._prices)
        if broken := self._loss(entry, link):
            assert link.earlier is not None
            is_fresh = broken.cause == "missing marker"
            written = 0 if is_fresh else usage.cache_write
            cost = misses.cost_of_loss(
                broken.tokens, broken.tokens if written is None else written, prices
            )
            places = self.series[link.earlier].place, entry.place
            self.findings.append(Finding(*places, conversation, entry.model, broken, cost))
        paid = misses.paid_for(usage, prices, are_given=bool(self._prices))
        request = Request(
            place=entry.place,
            conversation=conversation,
            model=entry.model,
            usage=evolve(usage, cost=paid) if counted else usage,
            counted=bool(counted),
            prices=prices,
            has_body=bool(entry.body),
            time=entry.time,
            earlier=follows,
            after=tuple(sorted(entry.after)),
            lifetime=misses.lifetime_of(entry),
            finding=len(self.findings) - 1 if broken else None,
        )
        self.series.append(request)
        self._entries.append(evolve(entry, body=None))

    def _loss(self, entry: Entry, link: _Link) -> Break | None:
        """Find what a request lost of the cache, if anything.

        The provider's counts say how much was lost, and the text says why if it can.
        """
        if link.earlier is None:
            return None
        earlier = self._entries[link.earlier]
        if (lost := misses.lost_between(earlier, entry)) is None:
            return link.broken
        if link.is_opening:  # of which only the shared start could have been served
            assert link.broken
            return evolve(link.broken, tokens=min(lost, link.broken.tokens))
        if link.broken and link.broken.path:
            return evolve(link.broken, tokens=lost)
        cause = misses.cause_of_miss(earlier, entry, lost)
        if cause == "changed setting":
            was, now = (f"reasoning: {each.setting or 'default'}" for each in (earlier, entry))
            return Break("", cause, was, now, lost)
        if cause == "changed model":
            return Break("", cause, earlier.model, entry.model, lost)
        return cause and Break("", cause, None, None, lost)

    def _by_text(self, entry: Entry) -> _Link:
        assert entry.body
        system, number = entry.body.get("system"), len(self.series)
        if isinstance(system, list) and any(map(is_billing_line, system[:1])):
            self.notes[_ABOUT_BILLING] = None
        layout = self._splitter.layout(entry.body)
        placed, parent, broken = self._lineage.add(number, layout)
        tokens, is_opening = _tokens(layout), parent is None
        if is_claude(entry.model):
            self._marked[number] = last_marked_section(entry.body)
        if not parent:
            parent, broken = self._openings.add(placed)
        if not parent:
            return _Link(tokens=tokens)
        shared = _tokens(layout, parent.layout.shared(layout))
        reach = self._marked.get(parent.number, Section.MESSAGES)
        if reach != Section.MESSAGES and (is_opening or not broken):
            served = _tokens(layout, _before_messages(layout, reach))
            if shared - served >= misses.LEAST_CACHED:
                broken, shared = Break("", "missing marker", None, None, shared - served), served
        if is_opening and not broken:
            return _Link(tokens=tokens, shared=shared)
        return _Link(parent.number, broken, is_opening, tokens, shared)


def _tokens(layout: Layout, blocks: int | None = None) -> int:
    return sum(block.tokens for block in layout.blocks[:blocks])


def _before_messages(layout: Layout, reach: Section | None) -> int:
    """How many blocks lie up to a marker on the tools, or on the system text."""
    roles = {None: (), Section.TOOLS: ("model", "tools")}.get(reach, ("model", "tools", "system"))
    return next((n for n, b in enumerate(layout.blocks) if b.role not in roles), len(layout.blocks))
