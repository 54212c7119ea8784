"""Adding up what agents say that they used."""

import attrs

from addenda.context._messages import Usage


def stated_sum(total: Usage, more: Usage) -> Usage:
    """Unlike `+`, it lets no step that died without figures hide what the others cost."""
    pairs = zip(attrs.astuple(total), attrs.astuple(more), strict=True)
    return Usage(*(b if a is None else a + (b or 0) for a, b in pairs))
