"""What a task is, and how its answers are judged. Both agents get the same judge."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from attrs import Factory, frozen

# An answer this long could hold the right value by listing everything.
MAX_ANSWER_CHARS = 2000
_NUMBER = re.compile(r"(?<![\w.])-?\d+(?:,\d{3})*(?:\.\d+)?")
_FIELD = re.compile(r"@(\w+)\[(.*?)\]")


@frozen
class Question:
    """One message of the user's, with the values that the answer must state."""

    prompt: str
    expect: tuple[str | float, ...] = ()
    state: Mapping[str, Any] | None = None  # the application's, as this message is sent
    fields: tuple[tuple[str, str | float], ...] = ()  # each must be stated as @name[value]

    def missing_from(self, answer: str) -> list[object]:
        """The values and the fields that `answer` does not state."""
        stated = dict(_FIELD.findall(answer))
        wrong = [f for f in self.fields if missing_from(stated.get(f[0], ""), f[1:])]
        return [*missing_from(answer, self.expect), *wrong]


@frozen
class Scenario:
    """One task. It is right if every answer is, and its tests and its effects are too."""

    questions: tuple[Question, ...]
    files: Mapping[str, str] = Factory(dict)
    tools: tuple[Callable[..., Any], ...] = ()
    tests: str | None = None  # one of the files; it is put back as it was, and must then pass
    wrong_effect: Callable[[], str | None] | None = None  # says what the tools were made to do


def missing_from(answer: str, expected: tuple[str | float, ...]) -> list[str | float]:
    """The expected values that `answer` does not state. Numbers must be right to 0.01."""
    if len(answer) > MAX_ANSWER_CHARS:
        return list(expected)
    numbers = [float(found.replace(",", "")) for found in _NUMBER.findall(answer)]

    def is_stated(value: str | float) -> bool:
        if isinstance(value, str):
            return bool(re.search(rf"(?<!\w){re.escape(value)}(?!\w)", answer, re.IGNORECASE))
        return any(abs(number - value) < 0.0101 for number in numbers)

    return [value for value in expected if not is_stated(value)]
