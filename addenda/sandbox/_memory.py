"""What `session["memory"]` may hold. The worker applies this, and the host again to its report."""

from addenda.context._plain import Data, to_plain
from addenda.errors import StateError
from addenda.renderers._literals import literal, shorter_than

_MOST_NAMED = 5


def settle(previous: Data, proposed: object, limit: int) -> tuple[Data, list[str]]:
    """`proposed` as plain data of at most `limit` characters, and why entries were put back."""
    if not isinstance(proposed, dict):
        return previous, ['session["memory"] must stay a dict, so it was put back']
    memory: Data = {}
    problems: list[str] = []

    def put_back(key: str, why: str) -> None:
        if key in previous:
            memory[key] = previous[key]
        else:
            memory.pop(key, None)
        problems.append(f"{why}, so it was {'put back' if key in previous else 'removed'}")

    too_big = f"would take memory past its {limit:,} characters (keep big data in variables)"
    for key, value in list(proposed.items()):
        try:
            # In its place, so that its depth is counted as the whole dict's will be.
            entry = to_plain({"memory": {key: value}}, "session", max_items=limit)["memory"]
        except StateError as error:
            put_back(key, str(error))
            continue
        memory.update(entry)

    growth = {key: _size(key, memory, limit) - _size(key, previous, limit) for key in memory}
    excess = sum(_size(key, memory, limit) for key in memory) - limit
    for key in sorted(memory, key=growth.__getitem__)[::-1]:
        if excess <= 0 or growth[key] <= 0:
            break
        put_back(key, f'session["memory"][{literal(key[:80])}] {too_big}')
        excess -= growth[key]
    if len(problems) > _MOST_NAMED:
        problems[_MOST_NAMED:] = [f"and so were {len(problems) - _MOST_NAMED:,} more entries"]
    return memory, problems


def _size(key: str, memory: Data, limit: int) -> int:
    if key not in memory:
        return 0
    entry = {key: memory[key]}
    return len(literal(entry)) if shorter_than(entry, limit + 1) else limit + 1
