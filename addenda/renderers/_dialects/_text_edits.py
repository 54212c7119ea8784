"""A string's edits: replacements that each name their place by the words around it, and an append.

The changed lines are found first, then the changed words in them. Each such gap is then widened
until the text to be replaced occurs only once, and is long enough for a reader to recognise.
"""

import itertools
import re
from collections.abc import Iterator

from attrs import evolve, frozen

from addenda.context._state import Change, Extend, KeyPath, Replace
from addenda.renderers._dialects._align import Gap, anchored_gaps

_LINE = re.compile(r"[^\n]*\n|[^\n]+")
_WORD = re.compile(r"[ \t]*(?:\w{1,80}|[^ \t])|[ \t]+")
_WORD_PART = re.compile(r"\w{0,20}")
_LEAST_ANCHOR = 12  # characters, without the white space at its ends
_JOINED_WITHIN = 12  # characters; to quote fewer twice is cheaper than another `replace`
# The characters that searches may read: for each character of the text, and at least.
_READ_PER_CHARACTER, _LEAST_READ = 1000, 2_000_000_000


@frozen
class _Edit:
    """A gap, in characters, with the unchanged text that is quoted on either side of it."""

    gap: Gap
    before: int  # the length of the text before the gap
    until: int  # where the text after the gap ends, in the old string


def edit_text(old: str, new: str, path: KeyPath) -> list[Change] | None:
    """The changes that turn `old` into `new`. None if finding their places takes too long."""
    if new.startswith(old):
        return [Extend(path, new[len(old) :])]
    gaps, appended = list(_word_gaps(old, new)), []
    if gaps[-1].old.start == len(old):
        appended = [Extend(path, new[gaps.pop().new.start :])]
    budget = max(_LEAST_READ, _READ_PER_CHARACTER * len(old))
    edits: list[_Edit] = []
    for gap in gaps:
        reached = edits[-1].until + _JOINED_WITHIN if edits else -1
        if gap.old.start > reached:
            edit, read = _anchored(gap, old, new)
            if (budget := budget - read) < 0:
                return None
            if not edits or gap.old.start - edit.before > reached:
                edits.append(edit)
                continue
        edits[-1] = _joined(edits[-1], gap)
    return [*(_replacement(edit, old, new, path) for edit in edits), *appended]


def _word_gaps(old: str, new: str) -> Iterator[Gap]:
    for lines in _gaps_of(_LINE, old, new):
        olds, news = old[lines.old.start : lines.old.stop], new[lines.new.start : lines.new.stop]
        for words in _gaps_of(_WORD, olds, news):
            yield words.shifted(lines.old.start, lines.new.start)


def _gaps_of(piece: re.Pattern[str], old: str, new: str) -> Iterator[Gap]:
    """Where two texts differ, in characters, when both are cut into such pieces."""
    olds, news = piece.findall(old), piece.findall(new)
    old_at, new_at = (list(itertools.accumulate(map(len, p), initial=0)) for p in (olds, news))
    for gap in anchored_gaps(olds, news):
        yield Gap(
            range(old_at[gap.old.start], old_at[gap.old.stop]),
            range(new_at[gap.new.start], new_at[gap.new.stop]),
        )


def _anchored(gap: Gap, old: str, new: str) -> tuple[_Edit, int]:
    """The narrowest edit that finds `gap`, and how many characters were read to be sure of it."""
    text = new[: gap.new.start] + old[gap.old.start :]  # all earlier gaps are closed by then
    start, stop, read = gap.new.start, gap.new.start + len(gap.old), 0
    for left, right in _widenings(text, start, stop):
        anchor = text[left:right]
        if len(anchor.strip()) >= _LEAST_ANCHOR:
            first = text.find(anchor)
            other = text.find(anchor, left + 1) if first == left else first
            read += len(text) if other < 0 else other
            if other < 0:
                break
    return _Edit(gap, start - left, gap.old.stop + right - stop), read


def _widenings(text: str, start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Ever wider runs around `start:stop`, of whole words. The last is the whole text."""
    yield start, stop
    width = 4
    while width < len(text):
        left, right = max(start - width, 0), min(stop + width, len(text))
        left -= _rest_of_word(text[max(left - 20, 0) : left + 1][::-1]) if left < start else 0
        right += _rest_of_word(text[right - 1 : right + 20]) if right > stop else 0
        yield from ((left, stop), (start, right), (left, right))
        width += max(width // 2, 4)
    yield 0, len(text)


def _rest_of_word(text: str) -> int:
    """How many characters follow the first one, in the word that it belongs to."""
    word = _WORD_PART.match(text)
    return max(word.end() - 1, 0) if word else 0


def _joined(edit: _Edit, later: Gap) -> _Edit:
    """Extend `edit` over a `later` gap. Its text still occurs only once, since it only grows."""
    gap = Gap(range(edit.gap.old.start, later.old.stop), range(edit.gap.new.start, later.new.stop))
    return evolve(edit, gap=gap, until=max(edit.until, later.old.stop))


def _replacement(edit: _Edit, old: str, new: str, path: KeyPath) -> Replace:
    olds, news = edit.gap.old, edit.gap.new
    before, after = new[news.start - edit.before : news.start], old[olds.stop : edit.until]
    return Replace(
        path,
        before + old[olds.start : olds.stop] + after,
        before + new[news.start : news.stop] + after,
    )
