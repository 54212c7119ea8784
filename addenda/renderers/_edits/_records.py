"""Lists of records: which field identifies one, and how a comment names it."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

from addenda.renderers._literals import literal
from addenda.renderers._sameness import likeness

_MOST_FIELDS = 30  # of a record, that are considered
_SAMPLE = 50  # records, on which the fields are compared
_MOST_CHARS = 60  # of a name in a comment
_MOST_NAMED = 10
# Where the data cannot tell two fields apart, their names do. The best comes first.
_LIKELY_NAMES = (r"(?i)_?(id|key|uu?id|pk)", r"(?i)sku|number|code|slug|name|path", r".*(_id|Id)")


def id_field(old: Sequence[Any], new: Sequence[Any], changed: Sequence[Any]) -> str | None:
    """The field by which a record of `old` is known again in `new`, if there is one.

    It is text or a whole number, and no two records of one list share it. A rank or a price may be
    so too, so the best field is the one that leads from the `changed` records of `new` to those of
    `old` that are most like them.
    """
    if not old or not all(type(item) is dict for item in itertools.chain(old, new)):
        return None
    fields = itertools.islice(old[0], _MOST_FIELDS)
    unique = [name for name in fields if _is_unique(name, old) and _is_unique(name, new)]

    def merit(name: str) -> tuple[bool | int, ...]:
        known = {record[name]: record for record in old}
        pairs = [(known[r[name]], r) for r in changed[:_SAMPLE] if r[name] in known]
        agreeing = sum(likeness(before, after) for before, after in pairs)
        is_short = len(literal(old[0][name])) <= _MOST_CHARS
        is_rank = type(old[0][name]) is int and old[0][name] in (0, 1)
        return (
            agreeing,
            *(bool(re.fullmatch(p, name)) for p in _LIKELY_NAMES),
            is_short,
            not is_rank,
        )

    # A field that is plainly named as the identifier is believed, at every step alike.
    plain = [name for name in unique if re.fullmatch(_LIKELY_NAMES[0], name)]
    return max(plain or unique, key=merit, default=None)


def name_records(field: str | None, records: Sequence[Any]) -> str:
    """Such as `id 1017`, for a comment. It is one short line, whatever the records hold."""
    if field is None:
        return ""
    label = name_key(field)
    if len(records) > _MOST_NAMED:
        return f"{label} {_short(records[0][field])} to {_short(records[-1][field])}"
    return f"{label} {', '.join(_short(record[field]) for record in records)}"


def name_key(key: object) -> str:
    """A dict's key, for a comment. It is quoted unless it is one plain word."""
    return str(key) if re.fullmatch(r"\w{1,30}", str(key), re.ASCII) else _short(str(key))


def _is_unique(name: str, records: Sequence[dict[str, Any]]) -> bool:
    values = [record.get(name) for record in records]
    return set(map(type, values)) <= {str, int} and len(set(values)) == len(values)


def _short(value: str | int) -> str:
    if isinstance(value, str):
        return literal(value if len(value) <= _MOST_CHARS else value[:_MOST_CHARS] + "...")
    return literal(value)[:_MOST_CHARS]
