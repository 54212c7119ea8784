"""Keeps promise 1: the prompt, the baseline and the worker's dict move by the same changes."""

import hashlib
from collections.abc import Mapping

from attrs import evolve

from addenda._util.aio import in_thread
from addenda.context._api import (
    Bounds,
    Data,
    Kind,
    Message,
    Place,
    Route,
    applied,
    current_map,
    sendable,
    stated,
    without_turn_keys,
)
from addenda.events import MessageAdded, PromptFrozen, TurnStarted, Warned
from addenda.loop._application import read_context
from addenda.loop._facts import env_facts, workspace_facts
from addenda.loop._git_watch import GitWatch
from addenda.loop._log import Log
from addenda.loop._options import AgentOptions
from addenda.loop._reminder import Reminder, needs_reminder
from addenda.loop._toolbox import Toolbox
from addenda.renderers._api import (
    boundary_changes,
    diff,
    digest,
    render_instructions,
    render_projected_block,
    render_section,
    render_system,
)
from addenda.sandbox._api import Repl
from addenda.tools._api import signatures

_MOST_WARNINGS = 10


class Session:
    def __init__(self, log: Log, repl: Repl, options: AgentOptions) -> None:
        self.log = log
        self.repl = repl
        self.baseline: Data = {}
        self.warnings = repl.access.warnings
        self.news: str | None = None  # a line for the start of the next turn
        self.options = options
        self._git = GitWatch(repl.access.workspace)
        self._access: Data | None = None
        self._host: Data = {}  # as last read; it moves only between steps

    @property
    def id(self) -> str:
        return self.log.journal.path.parent.name

    @property
    def route(self) -> Route:
        assert self.log.transcript.route
        return self.log.transcript.route

    def warn(self, text: str) -> None:
        """Tell the user now, and the model with the next delta."""
        text = " ".join(text.split())[:500]
        self.warnings = [*(old for old in self.warnings if old != text), text][-_MOST_WARNINGS:]
        self.log.record(Warned(text))

    def watch_git(self) -> None:
        if changed := self._git.changed():
            self.warn(
                f"{', '.join(changed)} changed; git may run what is there outside the sandbox"
            )

    async def refresh(self, toolbox: Toolbox, instructions: Mapping[str, str]) -> None:
        """Read what the host and the application have to say now. If that fails, nothing moves."""
        route, repl = self.route, self.repl
        repl.bounds = Bounds.for_limit(route.context_limit)
        self._access = self._access or await in_thread(repl.describe)
        here = await in_thread(repl.surroundings)
        budget = self.options.context_tokens or repl.bounds.context_tokens
        application = await read_context(self.options.context, budget)
        routing = {"provider": route.provider, "model": route.model, "effort": route.effort}
        self._host = {
            "workspace": workspace_facts(repl.access.workspace, here.folder, repl.bounds.files),
            "access": self._access,
            "env": env_facts(repl.access, repl.python_version, here.packages),
            "routing": {key: value for key, value in routing.items() if value},
            "warnings": self.warnings,
            "notes": dict(self.log.transcript.notes),
            "goal": stated(goal) if (goal := self.log.transcript.goal) else None,
            "utilization": self.baseline.get("utilization"),
            **application,
        }
        texts = {name: sendable(text) for name, text in instructions.items() if text}
        frozen = self.log.transcript.frozen or self._freeze(toolbox, texts)
        self.restate_actions()
        # What was frozen stays as it is. The dict says how today's tools and instructions differ.
        self._host["tools"] = toolbox.announcements(frozen.tools)
        self._host["instructions"] = {
            name: texts.get(name)
            for name in {**frozen.instructions, **texts}
            if frozen.instructions.get(name) != _fingerprint(texts.get(name, ""))
        }

    def restate_actions(self) -> None:
        """Have the system text say how to act on the present route. That break is declared."""
        frozen, actions = self.log.transcript.frozen, self.route.actions
        if frozen and frozen.system.actions != actions:
            system = render_system(actions, frozen.system.instructions, frozen.system.block)
            self.log.record(evolve(frozen, system=system))

    def reminder(self, toolbox: Toolbox) -> Reminder | None:
        """None if the model is taken to need none."""
        if not needs_reminder(self.route):
            return None
        transcript = self.log.transcript
        return Reminder(self._host, toolbox, transcript.messages, transcript.request)

    def open_turn(self, text: str, toolbox: Toolbox) -> int:
        turn, reminder = self.log.transcript.turn + 1, self.reminder(toolbox)
        self.log.record(TurnStarted(turn, text))
        parts = [self.news, text, reminder.after_message(text) if reminder else None]
        self.tell("turn", Place(turn), "\n".join(filter(None, parts)))
        self.news = None
        return turn

    def adopt(self, state: Data) -> None:
        """After a fold: the same dict, though a rebase may have put its keys in another order."""
        self.baseline = state
        self.repl.reset(state)

    def tell(
        self, kind: Kind, place: Place, body: str, *, call_id: str | None = None,
        is_error: bool = False, ends_step: bool = True,
    ) -> None:  # fmt: skip
        """Append a message of the host's, opening with all that has moved since the last one."""
        if ends_step:
            self._host["utilization"] = self.log.meter.utilization(
                self.route.context_limit, self.options.fold_above
            )
        changes = (boundary_changes if kind == "turn" else diff)(self.baseline, self._current())
        text = sendable(render_section(place, changes, body))
        message = Message(
            "tool" if call_id else "user", place, text, (), call_id, is_error, kind=kind
        )
        self.log.record(MessageAdded(message))
        self.baseline = applied(self.baseline, changes)
        self.repl.update(changes, self.baseline)

    async def workers_digest(self) -> dict[str, str]:
        """What the worker says that its dict is. One that a cell has forced open is set right."""

        def ask() -> dict[str, str]:
            said = self.repl.digest()
            self.repl.checkpoint()
            return said

        said = await in_thread(ask)
        if list(said.items()) != list(digest(self.baseline).items()):
            self.repl.reset(self.baseline)
        return said

    def _freeze(self, toolbox: Toolbox, instructions: dict[str, str]) -> PromptFrozen:
        self.baseline = without_turn_keys(self._current())
        text = sendable(render_instructions(toolbox.render(), instructions))
        system = render_system(self.route.actions, text, render_projected_block(self.baseline))
        fingerprints = {name: _fingerprint(part) for name, part in instructions.items()}
        self.log.record(frozen := PromptFrozen(system, signatures(toolbox.table), fingerprints))
        self.repl.reset(self.baseline)
        return frozen

    def _current(self) -> Data:
        cells = {"id": self.id, "symbols": self.repl.symbols, "memory": self.repl.memory}
        return current_map({**self._host, **cells, "turn": self.log.transcript.turn})


def _fingerprint(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
