"""Mistakes that break caches, made on purpose."""

import datetime
import random
import re
from collections.abc import Callable, Iterable, Iterator

from attrs import evolve

from addenda.context._api import Prompt
from addenda.errors import ConfigError
from addenda.lab._cache._recording import Request
from addenda.lab._cache._steps import StepReader
from addenda.lab._cache._strategies import OURS, make_strategy, without_reasoning

_SIGNATURES = re.compile(r"(?<=```python\n)def .*?\n(?=```)", re.S)


def _clock(prompt: Prompt, number: int, time: float) -> Prompt:
    """The time, at the top of the system prompt."""
    now = datetime.datetime.fromtimestamp(time, datetime.UTC).isoformat(timespec="milliseconds")
    anchor = f"It is {now} (request {number + 1}).\n{prompt.system.anchor}"
    return evolve(prompt, system=evolve(prompt.system, anchor=anchor))


def _shuffled_tools(prompt: Prompt, number: int, time: float) -> Prompt:
    """The tools' signatures, in a new order each time."""

    def shuffled(match: re.Match[str]) -> str:
        tools = re.split(r"^(?=def )", match[0], flags=re.M)
        return "".join(random.Random(number).sample(tools, len(tools)))

    instructions = _SIGNATURES.sub(shuffled, prompt.system.instructions, count=1)
    return evolve(prompt, system=evolve(prompt.system, instructions=instructions))


def _stripped_reasoning(prompt: Prompt, number: int, time: float) -> Prompt:
    """Only the newest reply keeps its reasoning."""
    roles = [message.role for message in reversed(prompt.messages)]
    return without_reasoning(prompt, roles.index("assistant") + 1 if "assistant" in roles else 0)


SWITCHES: dict[str, Callable[[Prompt, int, float], Prompt]] = {
    "clock": _clock,
    "shuffled-tools": _shuffled_tools,
    "stripped-reasoning": _stripped_reasoning,
}


def arms(strategies: Iterable[str], switches: Iterable[str]) -> list[tuple[str, str | None]]:
    """Each strategy as it is, and then the first of them under each switch."""
    chosen: list[tuple[str, str | None]] = [(name, None) for name in dict.fromkeys(strategies)]
    if not chosen:
        raise ConfigError("choose at least one strategy")
    for name, _ in chosen:
        make_strategy(name)
    for switch in dict.fromkeys(switches):
        if switch not in SWITCHES:
            raise ConfigError(f"there is no switch {switch!r:.60}; choose {', '.join(SWITCHES)}")
        chosen.append((chosen[0][0], switch))
    return chosen


def arm_name(strategy: str, switch: str | None) -> str:
    return f"{strategy} + {switch}" if switch else strategy


def prompts_of(requests: Iterable[Request], strategy: str, switch: str | None) -> Iterator[Prompt]:
    reader, rewriter = StepReader(), make_strategy(strategy)
    for number, request in enumerate(requests):
        prompt = request.prompt
        if strategy != OURS:  # which need not be taken apart, and that is most of the work
            prompt = rewriter.rewrite(reader.read(prompt))
        yield SWITCHES[switch](prompt, number, request.time) if switch else prompt
