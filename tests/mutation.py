"""Seeded damage to real inputs. `ADDENDA_FUZZ=N` makes N times the rounds, from another seed."""

import copy
import json
import os
import random
import re

from addenda.errors import AddendaError

EFFORT = int(os.environ.get("ADDENDA_FUZZ", "1"))
ODD = [
    *(None, True, False, 0, 1, -1, 7, 2**62, 10**400, 0.5, -1e308, float("nan"), float("inf")),
    *("", " ", "x", "1", "{", "[]", "{}", '{"a": 1}', "\0", "\ud800", "é\u2028", "../x", "~\0"),
    *("t0", "t9/i9", [], {}, [None], [[]], [{}], ["x"], {"type": "x"}, {"": None}),
]
SCRAPS = [
    *(b"\n", b"\r", b"\0", b"\xff", b"\xef\xbb\xbf", b'"', b"\\", b"{", b"}", b"[" * 2000, b"]"),
    *(b",", b"-", b"9" * 5000, b"```", b"```python\n", b"<think>", b"<!--", b"'''", b"\\ud800"),
]


def rounds(count):
    """A source of chance for each round. A failure's output ends with its seed."""
    for number in range(count * EFFORT):
        print(seed := f"{EFFORT}/{number}")
        yield random.Random(seed)


def scratched(chance, data):
    for _ in range(chance.randint(1, 3)):
        start, other = (chance.randint(0, len(data)) for _ in range(2))
        insert = chance.choice([b"", chance.choice(SCRAPS), data[other : other + 30]])
        data = data[:start] + insert + data[start + chance.choice([0, 0, 1, 9, len(data)]) :]
    return data


def scratched_text(chance, text):
    return scratched(chance, text.encode(errors="replace")).decode(errors="replace")


def altered(chance, values):
    """A copy of a list of JSON values, with a part or two replaced, dropped, doubled or moved."""
    values = copy.deepcopy(values)
    for _ in range(chance.choice([1, 1, 2])):
        slots = list(_slots(values))
        (parent, key), (other, other_key) = chance.choice(slots), chance.choice(slots)
        match chance.randrange(6), parent[key]:
            case 0, _ if parent is not values or len(values) > 1:
                del parent[key]
            case 1, value if isinstance(parent, list):
                parent.insert(chance.randint(0, len(parent)), copy.deepcopy(value))
            case 2, _:
                parent[key] = copy.deepcopy(other[other_key])
            case 3, str(text):
                parent[key] = scratched_text(chance, text)
            case 4, value if alike := [odd for odd in ODD if type(odd) is type(value)]:
                parent[key] = copy.deepcopy(chance.choice(alike))
            case _:
                parent[key] = copy.deepcopy(chance.choice(ODD))
    return values


def damaged_lines(chance, data):
    """JSON Lines, mostly still valid JSON, so that the damage gets past the first check."""
    if chance.random() < 0.15:
        return scratched(chance, data)
    values = [json.loads(line) for line in data.splitlines()]
    if chance.random() < 0.2:
        values.insert(chance.randrange(len(values)), chance.choice(values))
        del values[chance.randrange(len(values))]
    else:
        values = altered(chance, values)
    return b"".join(json.dumps(value).encode() + b"\n" for value in values)


def _slots(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from _slots(value[key])


class Tries:
    """Counts the tries that got through, and those that were refused with one clear line."""

    def __init__(self):
        self.passed = self.refused = 0
        self.refusal = None  # of the last try

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        self.passed += error is None
        self.refused += error is not None
        self.refusal = error
        if not isinstance(error, AddendaError):
            return False
        assert str(error).splitlines() == [str(error)], "a refusal is one line"
        assert re.search(r"[a-z]+ [a-z]+", str(error)), "a refusal gives its cause in words"
        assert len(str(error)) < 2000, "a refusal does not echo its input"
        return True


def as_lines(*values):
    return b"".join(json.dumps(value).encode() + b"\n" for value in values)


def assert_whole_lines_kept(path, before):
    assert path.read_bytes().startswith(before[: before.rfind(b"\n") + 1].rstrip())
