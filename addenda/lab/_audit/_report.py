"""Auditing a whole log: each break and each miss, and what it cost."""

import os
from collections import Counter
from collections.abc import Hashable
from pathlib import Path

from attrs import evolve, frozen

from addenda.context._messages import Usage
from addenda.context._window import estimate_tokens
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
from addenda.lab._audit._explaining import about_skipped
from addenda.lab._audit._formats import Entry
from addenda.lab._audit._lineage import Lineage, Openings
from addenda.lab._audit._log import read_log
from addenda.lab._audit._results import Audit, Finding, Request
from addenda.lab._audit._rewrites import Rewrite, rewrite_between
from addenda.models._presets import is_claude
from addenda.models._protocol import Prices

_COPIED = "a copy of a request that is counted already"
_ABOUT_BILLING = (
    "The first system block is Claude Code's billing line, which differs in every request. "
    "Anthropic does not cache by it, so it was looked past. Another server would lose its cache."
)


def audit(log: str | os.PathLike[str], *, prices: Prices | None = None) -> Audit:
    """Find what a log, a folder of logs or a stored session cost, and what lost the cache.

    `prices` replaces the listed prices of all its models, and the costs that it states.
    """
    auditor = _Auditor(prices)
    try:
        for entry in read_log(Path(log)):
            auditor.add(entry)
    except RecursionError:
        raise ConfigError(f"{log} holds JSON that is nested too deeply") from None
    report = auditor.report()
    if not report.series:
        reasons = "".join(f" {line}" for line in about_skipped(report))
        raise ConfigError(f"{log} holds no request to a model, and no counts of one.{reasons}")
    return report


@frozen
class _Link:
    """What a request's text shows: which earlier one it is compared with, and how they differ."""

    earlier: int | None = None
    broken: Break | None = None
    is_opening: bool = False  # it starts a conversation, and only shares its start with that one
    tokens: int = 0  # estimates
    shared: int = 0
    same: int = 0  # also the start of the first block that differs
    rewrite: Rewrite | None = None


class _Auditor:
    def __init__(self, prices: Prices | None) -> None:
        self.requests = self.conversations = 0
        self.series: list[Request] = []
        self.findings: list[Finding] = []
        self.notes: dict[str, None] = {}
        self._skipped, self._first_skipped = Counter[str](), dict[str, str]()
        self._frameworks = Counter[str]()
        self._originals: dict[Hashable, int] = {}  # the index of each request that may be copied
        self._openings_tokens: dict[int, int] = {}  # by conversation
        self._prices = prices
        self._splitter, self._lineage, self._openings = Splitter(), Lineage(), Openings()
        self._entries: list[Entry] = []  # of the series, without their bodies
        self._marked: dict[int, Section | None] = {}  # how far each Claude request's markers reach
        self._last_of: dict[str, int] = {}  # by the conversation's name in the log

    def report(self) -> Audit:
        return Audit(
            self.requests,
            self.conversations,
            sum(request.earlier is not None for request in self.series),
            dict(self._skipped),
            tuple(self.findings),
            tuple(self.series),
            tuple(self.notes),
            self._first_skipped,
            max(self._frameworks, key=self._frameworks.__getitem__, default=""),
        )

    def add(self, entry: Entry) -> None:
        counted = entry.usage if entry.usage and entry.usage.input else None
        if counted and (original := self._originals.get(entry.identity)) is not None:
            if entry.conversation is not None:  # a fork goes on from there
                self._last_of[entry.conversation] = original
            entry = evolve(entry, skipped=_COPIED)
        if entry.skipped:
            self._skipped[entry.skipped] += 1
            self._first_skipped.setdefault(entry.skipped, entry.place)
            return
        self.requests += 1
        self.notes |= dict.fromkeys(filter(None, [entry.note]))
        if counted and entry.identity:
            self._originals[entry.identity] = len(self.series)
        if counted or entry.body:
            self._frameworks.update(filter(None, [entry.framework]))
            self._add_request(entry, counted)

    def _add_request(self, entry: Entry, counted: Usage | None) -> None:
        link = self._by_text(entry) if entry.body else _Link()
        if entry.conversation is not None:
            if link.earlier is None:
                link = evolve(link, earlier=self._last_of.get(entry.conversation))
            self._last_of[entry.conversation] = len(self.series)
        follows = None if link.is_opening else link.earlier
        self.conversations += follows is None and not entry.is_aside
        conversation = self.conversations if follows is None else self.series[follows].conversation
        if follows is not None and counted and not counted.cache_write:  # a read keeps the lifetime
            entry = evolve(entry, lasts_an_hour=self._entries[follows].lasts_an_hour)
        usage = counted or Usage(link.tokens, link.shared)
        prices = misses.prices_of(entry, usage.input or 0, self._prices)
        opening = self._openings_tokens.setdefault(conversation, usage.input or 0)
        if broken := self._loss(entry, link, opening):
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
            session=entry.session or f"conversation {conversation}",
            reasoning=min(entry.reasoning, usage.output or 0),
            is_aside=entry.is_aside,
            rewrite=link.rewrite and link.rewrite.scaled((usage.input or 0) / (link.tokens or 1)),
            pause=None if follows is None else misses.pause_between(self._entries[follows], entry),
            has_body=bool(entry.body),
            time=entry.time,
            earlier=follows,
            after=tuple(sorted(entry.after)),
            lifetime=misses.lifetime_of(entry),
            finding=len(self.findings) - 1 if broken else None,
        )
        self.series.append(request)
        self._entries.append(evolve(entry, body=None))

    def _loss(self, entry: Entry, link: _Link, opening: int) -> Break | None:
        """Find what a request lost of the cache, if anything.

        The provider's counts say how much was lost, and the text says why if it can.
        """
        if link.earlier is None:
            return None
        earlier = self._entries[link.earlier]
        if (lost := misses.lost_between(earlier, entry)) is None:
            return link.broken
        if not lost:  # whatever differs, the cache did not mind it
            return None
        if link.is_opening:  # of which only the shared start could have been served
            assert link.broken
            return evolve(link.broken, tokens=min(lost, link.broken.tokens))
        before_it = link.same / (link.tokens or 1)
        if link.broken and link.broken.path and misses.fits_a_break(entry, before_it):
            return evolve(link.broken, tokens=lost)
        cause = misses.cause_of_miss(earlier, entry, lost, opening)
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
        at = parent.layout.shared(layout)
        shared = _tokens(layout, at)
        differing = [
            block.key for each in (parent.layout, layout) for block in each.blocks[at : at + 1]
        ]
        same = shared + estimate_tokens(os.path.commonprefix(differing))  # noqa: RUF071
        reach = self._marked.get(parent.number, Section.MESSAGES)
        if reach != Section.MESSAGES and (is_opening or not broken):
            served = _tokens(layout, _before_messages(layout, reach))
            if shared - served >= misses.LEAST_CACHED:
                broken, shared = Break("", "missing marker", None, None, shared - served), served
        if is_opening and not broken:
            return _Link(tokens=tokens, shared=shared)
        rewrite = None if is_opening else rewrite_between(parent.layout, layout)
        return _Link(parent.number, broken, is_opening, tokens, shared, same, rewrite)


def _tokens(layout: Layout, blocks: int | None = None) -> int:
    return sum(block.tokens for block in layout.blocks[:blocks])


def _before_messages(layout: Layout, reach: Section | None) -> int:
    """How many blocks lie up to a marker on the tools, or on the system text."""
    roles = {None: (), Section.TOOLS: ("model", "tools")}.get(reach, ("model", "tools", "system"))
    return next((n for n, b in enumerate(layout.blocks) if b.role not in roles), len(layout.blocks))
