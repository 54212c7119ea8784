"""The session dict. This keeps promise 1: running the prompt gives the dict that cells see.

The dict exists three times:

- in the **prompt**, as a block and the sections that follow it;
- here, as the **baseline**: the dict as the model was last told it;
- in the **worker**, as the live `session`.

The first request freezes all three from one dict. After that `tell` moves all three by one list of
changes. Between one request and the next, the order is this:

1. `refresh` reads all that the host and the application have to say, and keeps it aside. Nothing
   has moved yet, so a `context` function that raises leaves the three as they were. The host's
   facts are read at no other time, so they cannot change under a running cell.
2. `tell` compares the baseline with those facts and with what the last cell left (`memory` and
   `symbols`). It appends the changes to the prompt, applies them to the baseline, and queues them
   for the worker, which gets them with its next order. The journal comes first: if it cannot be
   written, nothing else has moved.
3. `workers_digest` has the worker hash its own dict just before the request. The hash is
   journaled as a witness, with which `verify` checks the prompt without trusting this module.

The prompt is the truth. After a fold, a handoff or a resume, `adopt` reads the baseline back from
it, since a new block may have put the keys in another order.
"""

import datetime
import hashlib
import sys
import time
from collections.abc import Mapping
from typing import Literal

from attrs import evolve

from addenda._util.aio import awaited, in_thread
from addenda.context._data._images import Image
from addenda.context._data._plain import Data
from addenda.context._goal import stated
from addenda.context._messages import Kind, Message, Place, sendable
from addenda.context._state import (
    RESERVED_KEYS,
    current_map,
    plain_context,
    reading_context,
    without_turn_keys,
)
from addenda.context._window import has_moved_noticeably
from addenda.errors import JournalError, StateError
from addenda.events import CellEnded, MessageAdded, PromptFrozen
from addenda.journal._log import Log
from addenda.loop._calls._toolbox import Toolbox
from addenda.loop._coaching import Coach
from addenda.loop._options import AgentKeywords, Context
from addenda.loop._requests import Routing
from addenda.loop._skills import Skills
from addenda.renderers._dialects._dialects import (
    check_weight,
    dialect_numbered,
    dialect_of,
)
from addenda.renderers._dialects._patches import Patches
from addenda.renderers._dialects._statements import read_literal
from addenda.renderers._instructions import (
    CANNOT_SEE,
    GIVEN_IMAGE,
    describe_permissions,
    describe_sandbox,
    render_instructions,
    render_system,
)
from addenda.renderers._literals import digest
from addenda.sandbox._repl import Repl
from addenda.sandbox._reports import Surroundings
from addenda.tools._table import signatures
from addenda.workspace._record import FileRecord
from addenda.workspace._workspace import Workspace


class SessionDict:
    """The baseline, and the only code that changes the worker's dict or adds a host's message."""

    def __init__(
        self,
        log: Log,
        repl: Repl,
        workspace: Workspace | None,
        toolbox: Toolbox,
        routing: Routing,
        options: AgentKeywords,
        skills: Skills,
        files: FileRecord,
        coach: Coach,
    ) -> None:
        self.baseline: Data = {}
        self.news: str | None = None  # what a resume lost, for the start of the next turn
        self.shared: Mapping[str, object] = {}  # more keys of the application's, from a front end
        self._patches = Patches()  # those in the prompt
        self._log = log
        self._repl = repl
        self._workspace = workspace
        self._toolbox = toolbox
        self._routing = routing
        self._options = options
        self._skills = skills
        self._files = files
        self._coach = coach
        self._host: Data = {}  # the host's part of the dict, as last read
        self._described: tuple[object, dict[str, str]] = None, {}

    async def refresh(self, instructions: Mapping[str, str]) -> None:
        """Read what the host and the application have to say now. If that fails, nothing moves."""
        route = self._routing.route
        self._repl.fit_window(route.context_limit, self._options["result_chars"])
        self._host = await self._read_host()
        parts = {
            **self._describe_agent(),
            **instructions,
            "coaching": self._coach.instructions(self._host),
        }
        texts = {
            name: sendable(self._repl.secrets.hide(text)) for name, text in parts.items() if text
        }
        frozen = self._log.transcript.frozen or self._freeze(texts)
        self.restate_actions()
        # What was frozen stays as it is. The dict says how today's tools and instructions differ.
        self._host["tools"] = self._toolbox.announcements(frozen)
        self._host["instructions"] = {
            name: texts.get(name)
            for name in {**frozen.instructions, **texts}
            if frozen.instructions.get(name) != _fingerprint(texts.get(name, ""))
        }

    def tell(
        self,
        kind: Kind,
        place: Place,
        body: str,
        *,
        call_id: str | None = None,
        is_error: bool = False,
        ends_step: bool = True,
        images: tuple[Image, ...] = (),
    ) -> None:
        """Append a message of the host's, opening with all that has moved since the last one."""
        log, opens_turn = self._log, kind == "turn"
        dialect = dialect_of(log.transcript.prompt.system)
        if ends_step:
            limit, threshold = self._routing.route.context_limit, self._options["fold_above"]
            now = log.meter.utilization(limit, threshold)
            is_exact = opens_turn or dialect.states_every_token
            if is_exact or has_moved_noticeably(self.baseline.get("utilization"), now):
                self._host["utilization"] = now
        told = dialect.tell(
            place,
            self.baseline,
            self._current(),
            body,
            opens_turn=opens_turn,
            patches=self._patches,
        )
        role: Literal["tool", "user"] = "tool" if call_id else "user"
        seen = images if self._routing.route.vision else ()
        message = Message(role, place, told.text, (), call_id, is_error, kind=kind, images=seen)
        log.record(MessageAdded(message))
        self.baseline = told.state
        self._patches.note(told.changes)
        self._repl.mirror.update(told.changes, told.state)

    def replace_memory(self, memory: Data, why: str) -> None:
        """Between steps: give the dict another `memory`, and tell the model why."""
        self._repl.mirror.restore_memory(memory)
        self.tell("notice", self._log.transcript.last_place, why)

    def tell_queued(self, place: Place) -> None:
        """Append the messages that wait, oldest first."""
        while queued := self._log.transcript.queued:
            self.tell("aside", place, self._repl.secrets.hide(queued[0].text))

    def tell_request(self, place: Place, text: str, images: tuple[Image, ...] = ()) -> None:
        """Append the user's message, which opens the turn at `place`."""
        parts = [self.news, self.with_images_named(text, images)]
        parts.append(self._coach.after_message(text, self._host))
        self.tell("turn", place, "\n".join(filter(None, parts)), images=images)
        self.news = None

    def with_images_named(self, text: str, images: tuple[Image, ...]) -> str:
        """Add to `text` a line for each image, which is all that a model without vision gets."""
        lines = [text, *(GIVEN_IMAGE.format(image=image) for image in images)]
        return "\n".join(
            [*lines, CANNOT_SEE] if images and not self._routing.route.vision else lines
        )

    async def workers_digest(self) -> dict[str, str]:
        """Ask the worker for its dict's hash. A dict that a cell has forced open is then set right.

        The worker also takes its checkpoint now, which costs no time while the model thinks.
        """

        def ask() -> dict[str, str]:
            said = self._repl.digest()
            self._log.flush()  # the last step is finished only now, and its variables follow it
            self._repl.variables.checkpoint()
            if self._log.store.is_remote:  # where hosts come and go as a matter of course
                self._repl.variables.wait()
            return said

        said = await in_thread(ask)
        if list(said.items()) != list(digest(self.baseline).items()):
            self._repl.mirror.reset(self.baseline)
        return said

    def adopt(self) -> None:
        """Take the baseline from the prompt, which has been rewritten."""
        self.baseline, self._patches = self._log.state()
        self._repl.mirror.reset(self.baseline)

    def leave_bookmark(self) -> None:
        self._log.leave_bookmark(self.baseline, self._patches)

    def follow_journal(self) -> None:
        """Take the baseline from a journal that was opened or moved, and its last `memory`."""
        try:
            self.adopt()
            cell = self._log.transcript.last_cell
            if isinstance(cell, CellEnded) and cell.memory:  # the host may have died before telling
                self._repl.mirror.restore_memory(read_literal(cell.memory))
        except StateError as error:
            raise JournalError(f"{self._log.stored.journal_path} is damaged: {error}") from None

    def of_workspace(self, key: str) -> Data:
        """What the model was last told under `session["workspace"][key]`."""
        return dict((self.baseline.get("workspace") or {}).get(key, {}))

    def restate_actions(self) -> None:
        """Have the system text say how to act on the present route, whose break is declared."""
        frozen = self._log.transcript.frozen
        if frozen and frozen.system.actions != self._routing.route.actions:
            self.restate_anchor()

    def restate_anchor(self) -> None:
        """After a declared break: give the prompt today's anchor and tool, for this route."""
        frozen = self._log.transcript.frozen
        assert frozen
        old, actions = frozen.system, self._routing.route.actions
        system = render_system(actions, old.instructions, old.block, old.dialect)
        self._log.record(evolve(frozen, system=system))

    def _describe_agent(self) -> dict[str, str]:
        """The instructions that follow from what this agent has. Kept until that changes."""
        toolbox, options, workspace = self._toolbox, self._options, self._host["workspace"]
        facts = {key: self._host[key] for key in ("access", "env")}
        facts["workspace"] = workspace and {"root": workspace["root"]}
        can_see, chars = self._routing.route.vision, self._repl.bounds.result_chars
        if (has := (facts, toolbox.table, can_see, chars)) != self._described[0]:
            parts = describe_sandbox(facts, toolbox.built_in, can_see=can_see, result_chars=chars)
            if not options["yolo"]:
                parts |= describe_permissions(toolbox.guarded, can_ask=toolbox.can_ask)
            self._described = has, parts
        return self._described[1]

    async def _read_host(self) -> Data:
        repl, route, transcript = self._repl, self._routing.route, self._log.transcript

        def look() -> tuple[Data, Surroundings, Data]:
            repl.secrets.refresh()
            return repl.describe(), repl.surroundings(), self._skills.listed()

        access, here, skills = await in_thread(look)
        budget = self._options["context_tokens"] or repl.bounds.context_tokens
        application = await _read_context(self._options["context"], self.shared, budget)
        routing = {"provider": route.provider, "model": route.model, "effort": route.effort}
        workspace = self._workspace and self._workspace.facts(here.folder, repl.bounds.files)
        if workspace and self._files.user_edits:
            workspace["user_edits"] = dict(self._files.user_edits)
        if self._toolbox.asks_at_walls:
            access["asks_for_more"] = True
        if models := list(self._routing.allowed):
            access["models"] = models
        if result_chars := self._options["result_chars"]:
            access["result_chars"] = result_chars
        return {
            "workspace": repl.secrets.hide_in(workspace),
            "access": access,
            "env": {
                "platform": sys.platform,
                "python": repl.process.python_version,
                "interpreter": repl.interpreter,
                "packages": [] if repl.backend.guarded else list(here.packages),
                "date": datetime.date.fromtimestamp(time.time()),
                **({"skills": skills} if skills else {}),
            },
            "routing": {key: value for key, value in routing.items() if value},
            "warnings": self._log.warnings,
            "notes": dict(transcript.notes),
            "goal": stated(transcript.goal) if transcript.goal else None,
            "utilization": self.baseline.get("utilization"),
            **application,
        }

    def _current(self) -> Data:
        cells = {"symbols": self._repl.mirror.symbols, "memory": self._repl.mirror.memory}
        own = {"id": self._log.id, "turn": self._log.transcript.turn}
        return current_map({**self._host, **cells, **own})

    def _freeze(self, instructions: dict[str, str]) -> PromptFrozen:
        dialect, actions = dialect_numbered(self._options["dialect"]), self._routing.route.actions
        state = without_turn_keys(self._current())
        text = sendable(render_instructions(self._toolbox.render(), instructions))
        system = render_system(actions, text, dialect.render_block(state), dialect.number)
        fingerprints = {name: _fingerprint(part) for name, part in instructions.items()}
        frozen = PromptFrozen(system, signatures(self._toolbox.table), fingerprints)
        self._log.record(frozen)
        self.baseline, self._patches = state, Patches()
        self._repl.mirror.reset(state)
        return frozen


async def _read_context(context: Context | None, shared: Mapping[str, object], budget: int) -> Data:
    """Read and check the embedding program's part of the dict."""
    if context is None and not shared:
        return {}
    with reading_context():
        given = await awaited(context()) if callable(context) else context
    state = plain_context(shared, RESERVED_KEYS) | plain_context(
        {} if context is None else given, RESERVED_KEYS
    )
    check_weight(state, budget)
    return state


def _fingerprint(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
