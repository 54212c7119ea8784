"""One request as a strategy sees it: our prompt, and the same taken apart into talk and state."""

from attrs import evolve, frozen

from addenda.context._api import Data, Message, Prompt, System, copy_plain, sendable
from addenda.errors import JournalError
from addenda.renderers._api import body_of, dialect_of, literal

SNAPSHOT = "<state>\n"

_ON_SNAPSHOTS = "The latest <state> shows its value now, so don't print it."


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
    # The token counter moves at every step, and no rival would choose to break its cache for it.
    shown = {key: value for key, value in state.items() if key != "utilization"}
    return sendable(f"{SNAPSHOT}session = {literal(shown)}\n</state>")


def _bare_system(system: System) -> System:
    # The wires mark a prompt for caching only if it has a block, so this sentence stands there.
    return evolve(
        system, anchor=system.anchor.replace(system.about_sections, ""), block=_ON_SNAPSHOTS
    )
