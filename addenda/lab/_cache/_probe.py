"""Does a model know the current values after many deltas, as well as when they are re-rendered?"""

import itertools
import random
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Literal

from attrs import frozen

from addenda._util.callbacks import always_yes, do_nothing
from addenda.context._api import TOOL_NAME, Actions, Assign, Call, Message, Place, Prompt
from addenda.errors import ConfigError
from addenda.lab._cache._bill import Bill, bill_for
from addenda.lab._cache._sending import sender_to
from addenda.lab._cache._simulator import Use
from addenda.lab._cache._steps import StepReader
from addenda.lab._cache._strategies import OURS, make_strategy
from addenda.lab._cache._tokens import TextTokenizer
from addenda.models._api import Model, ModelSettings
from addenda.renderers._api import render_block, render_section, render_system, without_thought

MOST_DELTAS, MOST_TRIALS = 400, 100
_KEYS = ("pens", "ink", "paper", "clips")


@frozen
class Answer:
    """What the model said that one key holds, after so many deltas."""

    strategy: str
    deltas: int
    key: str
    expected: int
    reply: str
    verdict: Literal["right", "stale", "other"]  # stale: a value that the key had earlier


@frozen
class _Question:
    deltas: int
    key: str
    values: tuple[int, ...]  # all that the key has held
    prompt: Prompt


def probe(
    model: str | Model,
    settings: ModelSettings | None = None,
    *,
    deltas: Iterable[int] = (1, 10, 50),
    trials: int = 5,
    strategies: Iterable[str] = (OURS, "rerender"),
    confirm: Callable[[Bill], bool] = always_yes,
    progress: Callable[[Answer], object] = do_nothing,
) -> list[Answer] | None:
    """Ask for each number that the deltas have changed. None if `confirm` declines."""
    depths = set(deltas)
    if not depths or not all(1 <= depth <= MOST_DELTAS for depth in depths):
        raise ConfigError(f"the numbers of deltas must be from 1 to {MOST_DELTAS}")
    if not 1 <= trials <= MOST_TRIALS:
        raise ConfigError(f"trials must be from 1 to {MOST_TRIALS}")
    rewriters, answers = {name: make_strategy(name) for name in strategies}, []
    settings = settings or ModelSettings()

    def asked(actions: Actions) -> Iterator[tuple[str, _Question, Prompt]]:
        for trial, (name, strategy) in itertools.product(range(trials), rewriters.items()):
            for question in _questions(trial, depths, actions):
                yield name, question, strategy.rewrite(StepReader().read(question.prompt))

    with sender_to(model, settings) as sender:
        route, size = sender.route, TextTokenizer().size
        sizes = (size(prompt) for *_, prompt in asked(route.actions))
        if not confirm(bill_for(route, settings, [Use(n, 0, n) for n in sizes])):
            return None
        for name, question, prompt in asked(route.actions):
            reply, _ = sender.send(prompt)
            answers.append(_judged(name, question, without_thought(reply.text)))
            progress(answers[-1])
    return answers


def _judged(strategy: str, question: _Question, reply: str) -> Answer:
    *earlier, now = question.values
    first = re.search(r"\b\d{3}\b", reply)
    said = int(first[0]) if first else None
    verdict: Literal["right", "stale", "other"] = (
        "right" if said == now else "stale" if said in earlier else "other"
    )
    return Answer(strategy, question.deltas, question.key, now, reply, verdict)


def _questions(seed: int, depths: set[int], actions: Actions) -> Iterator[_Question]:
    chance = random.Random(seed)
    unused = chance.sample(range(100, 1000), 900)  # no value comes twice, so a guess shows
    held = {key: [unused.pop()] for key in _KEYS}
    system = render_system(actions, "", render_block({"stock": {k: held[k][0] for k in _KEYS}}))
    messages = [_turn(1, "Watch the stock.")]
    for step in range(1, max(depths) + 1):
        place, changes = Place(1, step), []
        for key in chance.sample(_KEYS, 2):
            held[key].append(unused.pop())
            changes.append(Assign(("stock", key), held[key][-1]))
        call = Call(f"call_{step}", TOOL_NAME, '{"code": "wait()"}')
        result = render_section(place, changes, "ok")
        messages.append(Message("assistant", place, "", (call,)))
        messages.append(Message("tool", place, result, call_id=call.id, kind="result"))
        for key, values in held.items():
            if step in depths and len(values) > 1:
                ask = f'What is session["stock"]["{key}"] now? Run no code; give only the number.'
                ending = (Message("assistant", Place(1, step + 1), "Done."), _turn(2, ask))
                prompt = Prompt(system, (*messages, *ending), cached_messages=len(messages))
                yield _Question(step, key, tuple(values), prompt)


def _turn(number: int, text: str) -> Message:
    section = render_section(Place(number), [Assign(("turn",), number)], text)
    return Message("user", Place(number), section, kind="turn")
