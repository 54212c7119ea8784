"""The same requests, sent to a real endpoint, beside what the simulator predicts for them."""

import random
import secrets
from collections.abc import Callable, Iterable, Sequence

from attrs import evolve, frozen

from addenda._util.callbacks import always_yes
from addenda.context._api import Prompt, Usage
from addenda.errors import ConfigError, ModelError
from addenda.lab._cache._bill import Bill, bill_for
from addenda.lab._cache._recording import paused, rebased, recorded
from addenda.lab._cache._sending import Sender, sender_to
from addenda.lab._cache._simulator import Traffic, Use
from addenda.lab._cache._strategies import OURS, STRATEGIES, without_reasoning
from addenda.lab._cache._switches import arm_name, arms, prompts_of
from addenda.lab._cache._tokens import TextTokenizer, server_tokenizer
from addenda.lab._sessions._history import History
from addenda.models._api import ModelSettings, Rules, rules_for, rules_named

MOST_REPEATS = 100


@frozen
class Trial:
    """One arm's requests, sent once from cold. After an `error`, those that were answered."""

    strategy: str
    predicted: tuple[Use, ...]
    reported: tuple[Usage, ...]
    first_token_seconds: tuple[float, ...]
    error: str | None = None

    @property
    def usage(self) -> Usage:
        """The sum of what was reported."""
        return sum(self.reported[1:], self.reported[0]) if self.reported else Usage()

    @property
    def predicted_cached(self) -> int:
        """The tokens that the simulator expected the cache to serve."""
        return sum(use.cached for use in self.predicted)

    @property
    def computed(self) -> int | None:
        """The tokens that the cache did not serve, if the endpoint says."""
        total = self.usage
        if total.input is None or total.cache_read is None:
            return None
        return total.input - total.cache_read


@frozen
class Measurement:
    """What `measure` gives: what a real endpoint reported, beside the prediction."""

    model: str
    rules: Rules
    tokenizer: str
    trials: tuple[Trial, ...]  # in the order in which they ran


def measure(
    history: History,
    model: str,
    settings: ModelSettings | None = None,
    *,
    strategies: Iterable[str] = tuple(STRATEGIES),
    switches: Iterable[str] = (),
    cache: str | Rules | None = None,
    repeats: int = 1,
    confirm: Callable[[Bill], bool] = always_yes,
    progress: Callable[[str, int, Usage], object] = lambda *_: None,
) -> Measurement | None:
    """Send each arm's requests to `model`, for a few tokens each. None if `confirm` declines."""
    if not 1 <= repeats <= MOST_REPEATS:
        raise ConfigError(f"repeats must be from 1 to {MOST_REPEATS}")
    order, requests = arms(strategies, switches) * repeats, recorded(history)
    random.shuffle(order)
    fewest = 16 if model.startswith("openai") else 1
    settings = evolve(settings or ModelSettings(), max_output_tokens=fewest)
    with sender_to(model, settings) as sender:
        exact = server_tokenizer(sender, settings)
        rules = rules_named(cache or ("llama.cpp" if exact else rules_for(sender.route)))
        tokenizer = exact if exact and not rules.markers else TextTokenizer()
        plans = []
        for strategy, switch in order:
            mark = secrets.token_hex(8)
            sent = rebased(paused(requests, 0), rules) if strategy == OURS else requests
            prompts = [_cold(sender.fitted(p), mark) for p in prompts_of(sent, strategy, switch)]
            # They go without pauses, and with markers where the wire puts them.
            uses = Traffic(prompts, tokenizer).simulate(rules, [0] * len(prompts), hindsight=False)
            plans.append((arm_name(strategy, switch), prompts, uses))
        every_use = [use for *_, uses in plans for use in uses]
        if not confirm(bill_for(sender.route, settings, every_use)):
            return None
        trials = tuple(_trial(sender, *plan, progress) for plan in plans)
    if not any(trial.reported for trial in trials):
        raise ModelError(trials[0].error or "the model gave no reply")
    return Measurement(model, rules, tokenizer.name, trials)


def _trial(
    sender: Sender,
    name: str,
    prompts: Sequence[Prompt],
    predicted: Sequence[Use],
    progress: Callable[[str, int, Usage], object],
) -> Trial:
    reported, waits, failure = [], [], None
    try:
        for number, prompt in enumerate(prompts, start=1):
            reply, seconds = sender.send(prompt)
            reported.append(reply.usage)
            waits.append(round(seconds, 4))
            progress(name, number, reply.usage)
    except ModelError as error:  # one arm may outgrow the window, and the others are paid for
        failure = str(error)
    return Trial(name, tuple(predicted[: len(reported)]), tuple(reported), tuple(waits), failure)


def _cold(prompt: Prompt, mark: str) -> Prompt:
    """Starting with `mark`, which no cache has seen. Signed reasoning would not survive that."""
    tool, anchor = prompt.system.tool_description, prompt.system.anchor
    system = evolve(
        prompt.system, tool_description=tool and f"{mark} {tool}", anchor=f"{mark}\n{anchor}"
    )
    return without_reasoning(evolve(prompt, system=system))
