"""Which saved variables may have changed, found without reading them.

A cell can change a variable by naming it, or by naming another that shares objects with it, or by
calling a function that does. What this misses is a change made through a reference that only a
module holds. So the small variables are pickled again at every save, and all of them at the last.
"""

from collections.abc import Iterable, Iterator, Sequence
from types import CodeType

from addenda.sandbox._worker._saving._index import Group

# Through these, code can reach a variable without naming it.
_REACH_ALL = frozenset(
    {"globals", "locals", "vars", "eval", "exec", "__main__", "modules", "gc", "recall"}
)
_ALWAYS_CHECKED_BYTES = 2 << 20


def names_in(code: CodeType) -> Iterator[str]:
    """The globals and attributes that `code` names, in the functions that it defines too."""
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from names_in(constant)


def unchanged(groups: Sequence[Group], named: set[str], unsaved: Iterable[str]) -> list[Group]:
    """Those of `groups` that need no pickling, after cells that had the names `named` in them."""
    named, kept = set(named), list(groups)
    while reached := [group for group in kept if not named.isdisjoint(group.names)]:
        kept = [group for group in kept if named.isdisjoint(group.names)]
        named.update(name for group in reached for name in group.globals_used)
    if not named.isdisjoint([*_REACH_ALL, *unsaved]):  # what an unsaved one holds is unknown
        return []
    large, total = [], 0
    for group in sorted(kept, key=lambda group: group.size):
        if (total := total + group.size) > _ALWAYS_CHECKED_BYTES:
            large.append(group)
    return large
