"""Strategies: the ways of carrying changing state in a prompt.

A strategy rewrites each of addenda's requests into its own. It is given a `StepView`: our prompt,
and the same prompt taken apart into conversation and state. The simulator applies strategies to a
recording, and `with_strategy` applies one to a real session. Sending nothing is always cheapest, so
a user's strategy is priced only if each of its prompts conveys the state.

The docstrings of the built-in strategies are shown in reports.
"""

import contextlib
import copy
import functools
import pkgutil
import re
import types
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from pathlib import Path
from typing import Protocol

from attrs import evolve, frozen

from addenda._util.aio import close_if_possible
from addenda._util.text import python_source, read_bytes
from addenda.context._data._plain import Data, copy_plain
from addenda.context._messages import Message, Prompt, Reply, Route, System, sendable
from addenda.context._state import KeyPath
from addenda.errors import ConfigError, JournalError, StateError
from addenda.models._protocol import Fragment, Model
from addenda.renderers._dialects._dialects import body_of, dialect_of, section_of, state_of
from addenda.renderers._dialects._statements import render_path
from addenda.renderers._literals import literal

OURS = "addenda"
SNAPSHOT = "<state>\n"
_ON_SNAPSHOTS = "The latest <state> shows its value now, so don't print it."
_RESULTS_KEPT = 3
_ESCAPE = re.compile(r"\\+(?:u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2})|.)", re.S)

# What a strategy is given.


@frozen
class StepView:
    """What a strategy's `rewrite` is given, for each request."""

    prompt: Prompt  # as addenda sends it
    bare: Prompt  # with no block and no sections
    state: Data  # the dict now
    snapshots: tuple[str, ...]  # the whole dict as text at each message; empty at the model's

    @property
    def snapshot(self) -> str:
        """The dict now, as text."""
        return self.snapshots[-1]


class StepReader:
    """Takes a session's prompts apart in order, reading each message once."""

    def __init__(self) -> None:
        self._last: Prompt | None = None
        self._state: Data = {}
        self._bare: list[Message] = []
        self._snapshots: list[str] = []

    def read(self, prompt: Prompt) -> StepView:
        if not prompt.messages:
            raise JournalError("the journal is damaged: a request has no message")
        dialect = dialect_of(prompt.system)
        if not (self._last and prompt.extends(self._last)):
            self._state = dialect.read_block(prompt.system.block)
            self._bare, self._snapshots = [], []
        for message in prompt.messages[len(self._bare) :]:
            dialect.advance(self._state, message)
            hosts = message.role != "assistant"
            text = body_of(message) or "(no output)" if hosts else message.text
            self._bare.append(evolve(message, text=text))
            self._snapshots.append(_snapshot(self._state) if hosts else "")
        self._last = prompt
        bare = evolve(prompt, system=_bare_system(prompt.system), messages=tuple(self._bare))
        return StepView(prompt, bare, copy_plain(self._state), tuple(self._snapshots))


def _snapshot(state: Data) -> str:
    return sendable(f"{SNAPSHOT}session = {literal(_uncounted(state))}\n</state>")


def _uncounted(state: Data) -> Data:
    # The token counter moves at every step, and no rival would choose to break its cache for it.
    return {key: value for key, value in state.items() if key != "utilization"}


def _bare_system(system: System) -> System:
    # The wires mark a prompt for caching only if it has a block, so this sentence stands there.
    return evolve(
        system, anchor=system.anchor.replace(system.about_sections, ""), block=_ON_SNAPSHOTS
    )


# The strategies.


class Strategy(Protocol):
    """A way of carrying state. It turns each of our requests into its own."""

    def rewrite(self, step: StepView) -> Prompt:
        """What to send in place of `step.prompt`."""


class Addenda:
    """A frozen block, then deltas."""

    def rewrite(self, step: StepView) -> Prompt:
        return step.prompt


class Rerender:
    """The state re-rendered at the end of the system prompt."""

    def rewrite(self, step: StepView) -> Prompt:
        system = step.bare.system
        return evolve(step.bare, system=evolve(system, block=f"{system.block}\n\n{step.snapshot}"))


class Snapshots:
    """A full snapshot appended at each step."""

    def rewrite(self, step: StepView) -> Prompt:
        return evolve(
            step.bare, messages=tuple(map(_followed_by, step.bare.messages, step.snapshots))
        )


class LastMessage:
    """A snapshot after the last message only."""

    def rewrite(self, step: StepView) -> Prompt:
        *earlier, last = step.bare.messages
        if step.bare.system.actions == "fenced":  # where roles must take turns
            ending = [_followed_by(last, step.snapshot)]
        else:
            ending = [last, Message("user", last.place, step.snapshot)]
        messages = (*earlier, *ending)
        return evolve(step.bare, messages=messages, cached_messages=len(messages) - 1)


class Pruned:
    """Deltas, with all but the last three results pruned."""

    def rewrite(self, step: StepView) -> Prompt:
        messages = list(step.prompt.messages)
        old = [i for i, message in enumerate(messages) if message.kind == "result"][:-_RESULTS_KEPT]
        for index in old:
            messages[index] = _pruned(messages[index])
        stable = old[-1] + 1 if old else step.prompt.cached_messages
        return evolve(step.prompt, messages=tuple(messages), cached_messages=stable)


STRATEGIES: dict[str, type[Strategy]] = {
    OURS: Addenda,
    "rerender": Rerender,
    "snapshots": Snapshots,
    "last-message": LastMessage,
    "pruned": Pruned,
}


def without_reasoning(prompt: Prompt, keep: int = 0) -> Prompt:
    """Drop the reasoning from all but the last `keep` messages."""
    cut = len(prompt.messages) - keep
    messages = (
        evolve(message, opaque=None) if message.opaque and index < cut else message
        for index, message in enumerate(prompt.messages)
    )
    return evolve(prompt, messages=tuple(messages))


@functools.lru_cache(maxsize=4096)
def _followed_by(message: Message, snapshot: str) -> Message:
    return evolve(message, text=f"{message.text}\n{snapshot}") if snapshot else message


@functools.lru_cache(maxsize=4096)
def _pruned(message: Message) -> Message:
    body = body_of(message)
    return evolve(message, text=message.text.removesuffix(body) + min(body, "[pruned]", key=len))


# A user's own strategy.

Choice = str | Strategy | type[Strategy]  # a name, `FILE.py:NAME`, `MODULE:NAME`, or the thing


def named(choices: Iterable[Choice]) -> dict[str, Choice]:
    """Give each chosen strategy the name by which reports call it, and check that it loads."""
    found: dict[str, Choice] = {}
    for choice in choices:
        name = plain = _name_of(choice)
        number = 1
        while not isinstance(choice, str) and (name in found or name in STRATEGIES):
            name = f"{plain} {(number := number + 1)}"
        found[name] = choice
        make_strategy(name, choice)
    if not found:
        raise ConfigError("choose at least one strategy")
    return found


def _name_of(choice: Choice) -> str:
    name = choice if isinstance(choice, str) else getattr(choice, "name", None)
    return name if isinstance(name, str) else getattr(choice, "__name__", type(choice).__name__)


def make_strategy(name: str, choice: Choice, *, priced: bool = True) -> Strategy:
    """Make a strategy that has seen no request yet.

    If it is to be `priced`, a user's must convey the state. It then runs many times over, so an
    object is copied, lest one run remember another.
    """
    if isinstance(choice, str) and choice in STRATEGIES:
        return STRATEGIES[choice]()
    found = users_own(choice, "strategy", STRATEGIES) if isinstance(choice, str) else choice
    try:
        made = found() if isinstance(found, type) else copy.deepcopy(found) if priced else found
    except Exception as error:
        verb = "made" if isinstance(found, type) else "copied; give its class instead"
        raise ConfigError(f"the strategy {name} cannot be {verb}: {error!r:.200}") from error
    if not callable(rewrite := getattr(made, "rewrite", None)):
        raise ConfigError(f"the strategy {name} has no method rewrite(step)")
    return _Checked(name, rewrite, priced)


def users_own(address: str, what: str, built_in: Iterable[str]) -> object:
    """Load what `FILE.py:NAME` or `MODULE:NAME` names. The other arguments word the errors."""
    source, _, attribute = address.rpartition(":")
    if not source:
        choices = f"{', '.join(built_in)} or FILE.py:NAME"
        raise ConfigError(f"there is no {what} {address!r:.60}; choose {choices}")
    try:
        if not source.lower().endswith(".py"):
            return pkgutil.resolve_name(address)
        module, path = types.ModuleType(__name__), Path(source).expanduser()
        module.__file__ = str(path)
        exec(compile(python_source(read_bytes(path, what)), source, "exec"), vars(module))
    except ConfigError:
        raise
    except (Exception, SystemExit) as error:
        raise ConfigError(f"the {what} {address} cannot be loaded: {error!r:.200}") from error
    if not hasattr(module, attribute):
        raise ConfigError(f"{source} defines no {attribute!r:.60}")
    return getattr(module, attribute)


@frozen
class _Checked:
    """A user's strategy, each of whose faults becomes a `ConfigError`."""

    name: str
    unchecked: Callable[[StepView], object]
    must_convey: bool

    def rewrite(self, step: StepView) -> Prompt:
        try:
            prompt = self.unchecked(evolve(step, state=copy_plain(step.state)))
        except Exception as error:
            raise ConfigError(f"the strategy {self.name} failed: {error!r:.200}") from error
        if not isinstance(prompt, Prompt) or not _is_well_formed(prompt):
            raise ConfigError(
                f"the strategy {self.name} must return a Prompt, "
                "with a System of text and at least one Message"
            )
        prompt = evolve(prompt, messages=tuple(prompt.messages))
        if self.must_convey and (lack := _lacking(step, prompt)):
            raise ConfigError(
                f"the strategy {self.name} does not convey the state: at "
                f"{step.prompt.messages[-1].place}, its prompt lacks {lack}. "
                "step.snapshot has the whole state as text"
            )
        return prompt


def _is_well_formed(prompt: Prompt) -> bool:
    match prompt:
        case Prompt(System(str() | None, str(), str(), str()), [_, *_] as messages):
            return all(isinstance(m, Message) and isinstance(m.text, str) for m in messages)
    return False


def _lacking(step: StepView, prompt: Prompt) -> str | None:
    """Name a value of the state that `prompt` does not convey, if there is one.

    Deltas convey the state if running them gives it. Any other format must hold the words of every
    value. The conversation does not count, since it holds old values too.
    """
    if _deltas(prompt) == _deltas(step.prompt):
        return None
    values = dict(_values(_uncounted(step.state), ()))
    missing = Counter(word for text in values.values() for word in _words(text).elements())
    for text in _added(step.bare, prompt):
        if not (missing := missing - _words(text)):
            return None
    with contextlib.suppress(StateError):
        if _uncounted(state_of(prompt)) == _uncounted(step.state):
            return None
    absent = (item for item in values.items() if _words(item[1]) & missing)
    return next((f"{render_path(path):.200}, which is {text!r:.60}" for path, text in absent), None)


def _deltas(prompt: Prompt) -> list[str]:
    return [prompt.system.block, *filter(None, map(_section, prompt.messages))]


@functools.lru_cache(maxsize=4096)
def _section(message: Message) -> str:
    try:
        return section_of(message)
    except StateError:  # the strategy took it off, or wrote this message itself
        return ""


def _values(value: object, path: KeyPath) -> Iterator[tuple[KeyPath, str]]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _values(item, (*path, key))
    elif value is not None:  # which each format spells in its own way
        yield path, value if isinstance(value, str) else literal(value)


def _added(bare: Prompt, prompt: Prompt) -> Iterator[str]:
    """Yield the texts that `prompt` has and `bare` lacks, the likeliest to hold the state first."""
    system = f"{prompt.system.tool_description or ''}\n{prompt.system.text}"
    for part in (bare.system.tool_description or "", *bare.system.parts):
        system = system.replace(part, "", 1)
    yield system
    said = {(m.role, m.place, m.kind, m.call_id): m.text for m in bare.messages}
    known = {message.text for message in bare.messages}
    for m in reversed(prompt.messages):
        if m.text not in known:
            own = said.get((m.role, m.place, m.kind, m.call_id), "")
            yield m.text.removeprefix(own) if m.text.startswith(own) else m.text.removesuffix(own)


@functools.lru_cache(maxsize=4096)
def _words(text: str) -> Counter[str]:
    """Count a text's words, in a way that quoting it as JSON, YAML or Python does not change."""
    plain = _ESCAPE.sub(lambda m: chr(int(m[1] or m[2] or "20", 16)), text)
    return Counter(re.findall(r"\w+", plain.casefold()))


def forgets(ours: Prompt, prompt: Prompt) -> bool:
    """Whether `prompt` leaves out any of the conversation that `ours` has."""
    sent = "\n".join([prompt.system.text, *(message.text for message in prompt.messages)])
    calls = {call for message in prompt.messages for call in message.calls}
    said = ((body_of(message), message.calls) for message in ours.messages)
    return not all(text in sent and calls.issuperset(its) for text, its in said)


# A real session under a strategy.


def with_strategy(model: Model, strategy: Choice) -> Model:
    """Wrap `model` so that `strategy` rewrites each prompt before it is sent.

    The promises then no longer hold. The journal still holds addenda's own prompts, and its route
    names the strategy.
    """
    return model if strategy == OURS else _Rewriting(model, strategy)


class _Rewriting:
    def __init__(self, model: Model, choice: Choice) -> None:
        self._model, self._name, self._reader = model, _name_of(choice), StepReader()
        self._strategy = make_strategy(self._name, choice, priced=False)

    async def describe(self) -> Route:
        return evolve(await self._model.describe(), strategy=self._name, wire=None)

    async def stream(self, prompt: Prompt) -> AsyncGenerator[Fragment | Reply, None]:
        async with contextlib.AsyncExitStack() as stack:
            parts = self._model.stream(self._rewritten(prompt))
            if isinstance(parts, AsyncGenerator):
                stack.push_async_callback(parts.aclose)
            async for part in parts:
                yield part

    def close(self) -> None:
        close_if_possible(self._model)

    def _rewritten(self, prompt: Prompt) -> Prompt:
        if not prompt.system.block:  # a call beside the session has no state
            return prompt
        sent = self._strategy.rewrite(self._reader.read(prompt))
        # Providers refuse signed reasoning once what came before it has changed.
        return sent if self._name == "snapshots" else without_reasoning(sent)
