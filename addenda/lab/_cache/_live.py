"""Experiments on a real endpoint.

`measure` sends a session's requests, and sets what the endpoint reports beside what the simulator
predicts. `check_model` sends a few small requests that show what works with a model, for `addenda
doctor --model`. Neither spends money before `confirm` has agreed to the bill.
"""

import contextlib
import io
import json
import random
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from attrs import evolve, frozen

from addenda._util.aio import Blocking, always_yes, close_if_possible, do_nothing
from addenda._util.wording import counted
from addenda.context._data._images import image_of
from addenda.context._messages import Message, Place, Prompt, Reply, Route, System, Usage
from addenda.errors import ConfigError, ModelError
from addenda.lab._cache._recording import arms, paused, rebased, recorded
from addenda.lab._cache._simulator import Piece, TextTokenizer, Traffic, Use, rules_of
from addenda.lab._cache._strategies import OURS, STRATEGIES, Choice, without_reasoning
from addenda.lab._sessions._history import History
from addenda.models._presets import PRESETS
from addenda.models._prices import Rules, priced, rules_for
from addenda.models._protocol import (
    Fragment,
    Model,
    ModelSettings,
    Prices,
    read_stream,
    with_retries,
)
from addenda.models._registry import create_model, encode_request
from addenda.renderers._dialects._align import common_length
from addenda.renderers._replies._code import without_thought

MOST_REPEATS = 100
_MAX_RETRIES = 3
_REPLY_TOKENS = 1024  # a model may think first
_LEAST_CACHED, _LINE_TOKENS = 1024, 8
_SMALL_REQUEST = 200  # tokens
_NO_WINDOW = "unknown, so nothing is folded before an overflow; give --context-limit"

# Sending prompts outside any session.


class Sender:
    """A blocking wrapper around a model, for a caller that is not async."""

    def __init__(self, model: Model, blocking: Blocking) -> None:
        self._model, self.blocking = model, blocking
        self.route = self.describe()

    def describe(self) -> Route:
        return self.blocking.run(self._model.describe)

    def send(
        self, prompt: Prompt, on_fragment: Callable[[Fragment], object] = do_nothing
    ) -> tuple[Reply, float]:
        """Send a prompt, and return the reply and the seconds to its first token."""

        async def ask() -> tuple[Reply, float]:
            started, arrivals = time.monotonic(), list[float]()

            def note(fragment: Fragment) -> None:
                arrivals.append(time.monotonic())
                on_fragment(fragment)

            reply = await read_stream(self._model, prompt, note)
            return reply, min(arrivals, default=time.monotonic()) - started

        return self.blocking.run(lambda: with_retries(ask, _MAX_RETRIES))

    def fitted(self, prompt: Prompt) -> Prompt:
        """Remove from a prompt what was meant only for the model that the session had."""
        tool = prompt.system.tool_description if self.route.actions == "native" else None
        return evolve(prompt, system=evolve(prompt.system, tool_description=tool), effort=None)


@contextlib.contextmanager
def sender_to(model: str | Model, settings: ModelSettings) -> Iterator[Sender]:
    with contextlib.ExitStack() as stack:
        if isinstance(model, str):
            model = create_model(model, settings)
            stack.callback(close_if_possible, model)
        yield Sender(model, stack.enter_context(contextlib.closing(Blocking())))


class ServerTokenizer:
    """A tokenizer that has llama-server apply its own chat template and vocabulary.

    Those requests do not touch the server's cache.
    """

    name = "the server's own template and vocabulary"

    def __init__(self, sender: Sender, settings: ModelSettings) -> None:
        from addenda.models._wires._access import endpoint_of

        self._sender, self._endpoint = sender, endpoint_of(sender.route.provider, settings)[0]

    def pieces(self, prompt: Prompt) -> list[Piece]:
        body = json.loads(encode_request(self._sender.route, prompt) or "{}")
        match self._ask("/apply-template", body):
            case {"prompt": str(text)}:
                match self._ask("/tokenize", {"content": text, "add_special": True}):
                    case {"tokens": list(tokens)}:
                        return [Piece(tuple(tokens), len(tokens))]
        raise ModelError("the server did not tokenize a prompt")

    def shared(self, one: Piece, other: Piece) -> int:
        return common_length(one.content, other.content)

    def is_offered(self) -> bool:
        match self._ask("/props", None):
            case {"default_generation_settings": dict(), "chat_template": str()}:
                return True
        return False

    def _ask(self, path: str, body: object) -> object:
        return self._sender.blocking.run(lambda: self._endpoint.get(path, body=body))


def server_tokenizer(sender: Sender, settings: ModelSettings) -> ServerTokenizer | None:
    if sender.route.provider not in ("chat", "llamacpp"):
        return None
    server = ServerTokenizer(sender, settings)
    return server if server.is_offered() else None


@frozen
class Bill:
    """What is about to be sent. Dollars are None where the model's prices are unknown."""

    model: str
    requests: int
    tokens: int
    predicted_dollars: float | None
    uncached_dollars: float | None


def bill_for(route: Route, settings: ModelSettings, uses: Sequence[Use]) -> Bill:
    preset = PRESETS.get(route.provider)
    free = route.provider == "local" or (preset and preset.free)
    prices = settings.prices or (Prices(0, 0) if free else None)

    def dollars(usages: Iterable[Usage]) -> float | None:
        provider = preset.price_provider if preset else None
        costs = [priced(u, provider, route.model, settings.cache_ttl, prices).cost for u in usages]
        return None if None in costs else sum(cost or 0 for cost in costs)

    output = settings.max_output_tokens
    return Bill(
        f"{route.provider}:{route.model}",
        len(uses),
        sum(use.tokens for use in uses),
        dollars(Usage(use.tokens, use.cached, use.written, output) for use in uses),
        dollars(Usage(use.tokens, 0, use.tokens, output) for use in uses),
    )


# Measuring a session's requests.


@frozen
class Trial:
    """One arm's requests, sent once to a cold cache.

    After an `error`, it holds only the requests that were answered.
    """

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
    strategies: Iterable[Choice] = tuple(STRATEGIES),
    switches: Iterable[str] = (),
    cache: str | Rules | None = None,
    repeats: int = 1,
    confirm: Callable[[Bill], bool] = always_yes,
    progress: Callable[[str, int, Usage], object] = lambda *_: None,
) -> Measurement | None:
    """Send each arm's requests to `model`, asking for a few tokens of reply each.

    Gives None if `confirm` declines the bill.
    """
    if not 1 <= repeats <= MOST_REPEATS:
        raise ConfigError(f"repeats must be from 1 to {MOST_REPEATS}")
    order, requests = arms(strategies, switches) * repeats, recorded(history)
    random.shuffle(order)
    fewest = 16 if model.startswith("openai") else 1
    settings = evolve(settings or ModelSettings(), max_output_tokens=fewest)
    with sender_to(model, settings) as sender:
        exact = server_tokenizer(sender, settings)
        (rules,) = rules_of([cache or ("llama.cpp" if exact else rules_for(sender.route))])
        tokenizer = exact if exact and not rules.markers else TextTokenizer()
        plans = []
        for arm in order:
            mark = secrets.token_hex(8)
            sent = rebased(paused(requests, 0), rules) if arm.strategy == OURS else requests
            prompts = [_cold(sender.fitted(p), mark) for p in arm.prompts(sent)]
            # They go without pauses, and with markers where the wire puts them.
            uses = Traffic(prompts, tokenizer).simulate(rules, [0] * len(prompts), hindsight=False)
            plans.append((arm.name, prompts, uses))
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
    """Start a prompt with `mark`, which no cache has seen.

    Its reasoning is dropped, since signed reasoning would not survive that change.
    """
    tool, anchor = prompt.system.tool_description, prompt.system.anchor
    system = evolve(
        prompt.system, tool_description=tool and f"{mark} {tool}", anchor=f"{mark}\n{anchor}"
    )
    return without_reasoning(evolve(prompt, system=system))


# Checking a model.


@frozen
class Check:
    """One thing that was tried. `works` is None for what is worth knowing but is no fault."""

    name: str
    works: bool | None
    finding: str


def check_model(
    model: str, settings: ModelSettings, confirm: Callable[[Bill], bool], *, vision: bool | None
) -> Iterator[Check]:
    """Try a model's key, streaming, usage, cache, tool calls and images, and yield each finding.

    Nothing is sent that costs money before `confirm` has agreed.
    """
    settings = evolve(settings, max_output_tokens=settings.max_output_tokens or _REPLY_TOKENS)
    try:
        with sender_to(model, settings) as sender:
            size = int(max(sender.route.cache_minimum, _LEAST_CACHED) * 1.25)
            largest = (2 * size, 2 * size, _SMALL_REQUEST, _SMALL_REQUEST)
            uses = [Use(tokens, 0, tokens) for tokens in largest]
            if confirm(bill_for(sender.route, settings, uses)):
                yield from _checks(sender, size, sender.route.vision if vision is None else vision)
    except ModelError as error:
        yield Check("key" if error.fault == "auth" else "request", False, str(error))


def _checks(sender: Sender, size: int, sees: bool) -> Iterator[Check]:
    stated = sender.route
    # The random start keeps an earlier run's entry from passing for this one's.
    filler = "\n".join(f"Line {n:04} is only filler." for n in range(size // _LINE_TOKENS))
    system = System(None, f"Check {secrets.token_hex(8)}.\n{filler}", "", "Be brief.")
    asked = Message("user", Place(1), "Count from 1 to 5.", kind="turn")
    pieces: list[Fragment] = []
    first, _ = sender.send(Prompt(system, (asked,)), pieces.append)
    yield Check("key", True, "accepted")
    yield Check(
        "streaming",
        len(pieces) > 1 or None,
        f"the reply came in {counted(len(pieces) or 1, 'piece')}",
    )
    yield _usage(first)
    said = Message("assistant", Place(1, 1), without_thought(first.text).strip() or "1 2 3 4 5")
    again = Message("user", Place(2), "Now say OK.", kind="turn")
    second, _ = sender.send(Prompt(system, (asked, said, again), cached_messages=1))
    yield _cache(first, second)
    yield _native_call(sender)
    unseen = Check("images", None, "not sent, since it is not known to see; --vision sends them")
    yield _image(sender) if sees else unseen
    route = sender.describe()
    limit = route.context_limit
    yield Check("window", bool(limit) or None, f"{limit:,} tokens" if limit else _NO_WINDOW)
    if changes := _changes(stated, route):
        yield Check("adapted", None, changes)


def _usage(reply: Reply) -> Check:
    usage = reply.usage
    if usage.input is None:
        return Check("usage", None, "not reported, so costs are unknown")
    cost = "an unknown cost" if usage.cost is None else f"${usage.cost:.4f}"
    return Check("usage", True, f"{usage.input:,} tokens in and {usage.output} out, for {cost}")


def _cache(first: Reply, second: Reply) -> Check:
    if (read := second.usage.cache_read) is None or not first.usage.input:
        return Check("cache", None, "unknown: the server does not say what it reuses")
    counts = f"the second request read {read:,} tokens, and the first had {first.usage.input:,}"
    if read * 2 >= first.usage.input:
        return Check("cache", True, f"hit: {counts}")
    return Check("cache", False, f"missed: {counts}; a gateway may need --cache-markers")


def _native_call(sender: Sender) -> Check:
    otherwise = "so cells are written in fences"
    if sender.route.actions != "native":
        return Check("native call", None, f"the server says that it has none, {otherwise}")
    system = System("Run a cell of Python.", "Act by calling your tool.", "", "")
    try:
        reply, _ = sender.send(Prompt(system, (Message("user", Place(1), "Run print(6 * 7)."),)))
    except ModelError as error:
        return Check("native call", None, f"refused, {otherwise}: {error}")
    if reply.calls:
        return Check("native call", True, "arrived")
    return Check("native call", None, "none arrived; if that lasts, cells are written in fences")


def _image(sender: Sender) -> Check:
    from PIL import Image

    Image.new("RGB", (64, 64), "green").save(file := io.BytesIO(), "PNG")
    question = "What colour is this image? Answer in one word."
    message = Message("user", Place(1), question, images=(image_of(file.getvalue()),))
    try:
        reply, _ = sender.send(Prompt(System(None, "", "", ""), (message,)))
    except ModelError as error:
        return Check("images", False, str(error))
    if "green" in reply.text.lower():
        return Check("images", True, "it named the colour of one")
    return Check("images", None, f"it took one, but called green {reply.text!r:.60}")


def _changes(before: Route, after: Route) -> str:
    old, new = json.loads(before.wire_options), json.loads(after.wire_options)
    names = sorted(name for name in old | new if old.get(name) != new.get(name))
    return ", ".join(f"{name}: {json.dumps(new.get(name, False))}" for name in names)
