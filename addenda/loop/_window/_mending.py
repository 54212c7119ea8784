"""Mending a prompt that the provider refuses, so that no message can block a session for good.

Where the refusal says what is wrong, that is put right. Otherwise the cause is searched for with
probes: copies of the prompt that lack its newest messages' words, sent for a reply of a few tokens.
A probe that is refused costs nothing. The search changes the prompt only once a probe has shown
what the provider objects to, so one that fails loses nothing. Each change is a declared break.
"""

import json
from collections.abc import Sequence

from attrs import evolve

from addenda.context._data._plain import Data
from addenda.context._messages import TOOL_NAME, Message, Prompt
from addenda.context._transcript import rewritten
from addenda.errors import ModelError
from addenda.events import BreakDeclared, Mended, Said
from addenda.loop._limits import TurnState
from addenda.loop._session._session import Session
from addenda.loop._window._folding import Folds
from addenda.loop._window._window import ContextFull, Window
from addenda.models._refusals import asks_for_another_try, objection_of
from addenda.renderers._dialects._dialects import dialect_of, section_of
from addenda.renderers._dialects._folds import drop_dead_deltas
from addenda.renderers._instructions import MEMORY_WITHHELD, WITHHELD, WITHHELD_CODE

MAX_MENDS_IN_A_ROW = 8


class _Inconclusive(Exception):
    """A probe failed for another reason, so it says nothing about the prompt."""


class Mender:
    """Answers a refused request: it finds what the provider objects to, and corrects that."""

    def __init__(self, session: Session, folds: Folds, window: Window) -> None:
        self._log, self._state = session.log, session.state
        self._routing, self._requester = session.routing, session.requester
        self._folds, self._window, self._images = folds, window, window.images

    async def recover(self, error: ContextFull | ModelError, turn: TurnState) -> None:
        """Correct the route or the prompt, so that the next step can try again. Or raise."""
        if isinstance(error, ModelError) and await self._is_too_long(error):
            return self._window.take_overflow(error, turn)
        if guess := turn.guess:  # a shorter prompt did not get through either
            self._routing.restore_window(guess.route)
            error, turn.guess, turn.overflows = guess.refusal, None, 0
        turn.mends += 1
        if isinstance(error, ContextFull) or turn.mends > MAX_MENDS_IN_A_ROW:
            raise error
        if self._routing.calls_untried and objection_of(error) == "tools":
            return self.use_fences(turn)
        if not await self._mend(error):
            raise error
        return None

    def use_fences(self, turn: TurnState) -> None:
        """Give up on native calls, and have the prompt ask for fenced code."""
        self._routing.use_fences()
        self._state.restate_actions()
        turn.rejected = min(turn.rejected, 1)  # the earlier tries had no chance

    async def _is_too_long(self, error: ModelError) -> bool:
        if error.fault == "overflow":
            return True
        may_be = self._window.looks_like_overflow(error, self._log.meter.tokens)
        return may_be and await self._takes_the_newest_messages()

    async def _mend(self, error: ModelError) -> bool:
        """Answer a refusal. Returns whether the prompt is worth sending again."""
        if not (objection := objection_of(error)):
            return False
        try:
            match objection:
                case "tool name":
                    return self._rename_tool(error)
                case "reasoning" if self._drop_reasoning(error):
                    return True
                case "image in an error" if self._unflag_error(error):
                    return True
                case "one image" if not self._images.unseen or asks_for_another_try(error):
                    if await self._passes(self._log.transcript.prompt):
                        return True
            return self._images.mend(objection, error) or await self._search(error)
        except _Inconclusive:
            return False

    async def _takes_the_newest_messages(self) -> bool:
        """Whether the provider takes a short prompt that has all that is new in this one.

        If it does, a refusal that gave no cause may be of the prompt's length.
        """
        prompt = self._log.transcript.prompt
        try:
            return await self._passes(self._withholding(prompt, range(prompt.cached_messages)))
        except _Inconclusive:
            return False

    def _rename_tool(self, error: ModelError) -> bool:
        """Give the tool today's name. Sessions of 0.2 call it `python`, which OpenAI reserves."""
        if self._log.transcript.prompt.system.tool_name == TOOL_NAME:
            return False
        self._declare(-1, error, f"the tool's name, so it is now {TOOL_NAME}")
        self._state.restate_anchor()
        return True

    def _drop_reasoning(self, error: ModelError) -> bool:
        messages = self._log.transcript.messages
        first = next((index for index, message in enumerate(messages) if message.opaque), None)
        if first is not None:
            self._declare(first, error, "the model's earlier reasoning, so that is left out")
            self._log.record(Mended(first))
        return first is not None

    def _unflag_error(self, error: ModelError) -> bool:
        for index, message in enumerate(self._log.transcript.messages):
            if message.is_error and message.images:
                what = f"an image in the error of {message.place}, which is now a plain result"
                self._declare(index, error, what)
                self._log.record(Mended(index, evolve(message, is_error=False)))
                return True
        return False

    async def _search(self, error: ModelError) -> bool:
        transcript, prompt = self._log.transcript, self._log.transcript.prompt
        if (refused := self._requester.last_refused) and refused.system == prompt.system:
            prompt = refused  # such as a request for a gist, when the whole prompt would not fit
        # The user's words of this turn are never withheld: the model would have no task.
        suspects = [
            index
            for index, message in enumerate(prompt.messages)
            if message in transcript.messages[index : index + 1]
            if message.kind not in ("turn", "aside") or message.place.turn < transcript.turn
        ]
        if not suspects:
            return False
        if await self._passes(prompt):  # so the refusal was a passing fault
            return True
        plain = tuple(evolve(message, opaque=None) for message in prompt.messages)
        if plain != prompt.messages and await self._passes(evolve(prompt, messages=plain)):
            return await self._passes(prompt) or self._drop_reasoning(error)
        if (index := await self._first_refused(prompt, suspects)) is None:
            return await self._mend_dict(error, suspects)
        if not await self._passes(prompt):  # or a passing fault has outlasted the first probe
            message = prompt.messages[index]
            self._declare(index, error, f"a message of {message.place}, so that is withheld")
            self._log.record(Mended(index, self._withheld(message, index)))
        return True

    async def _mend_dict(self, error: ModelError, suspects: list[int]) -> bool:
        """Look for the cause in the dict's old values, then in `memory`, as no message has it."""
        prompt, state = self._log.transcript.prompt, self._state.baseline
        rebase = drop_dead_deltas(prompt, 0, new_block=True)
        bare = self._withholding(rewritten(prompt, rebase), suspects)

        async def passes_with(memory: Data) -> bool:
            block = dialect_of(prompt.system).render_block(state | {"memory": memory})
            return await self._passes(evolve(bare, system=evolve(bare.system, block=block)))

        if await self._passes(bare):
            self._folds.commit(rebase, str(error))
            self._log.warn("the provider refused an old value of the dict, so those are dropped")
            return True
        if state["memory"] and await passes_with({}):
            kept: Data = {}
            for key, value in state["memory"].items():
                kept |= {key: value} if await passes_with(kept | {key: value}) else {}
            self._log.warn("the provider refused a part of `memory`, so that is removed")
            self._state.replace_memory(kept, MEMORY_WITHHELD)  # which makes it an old value
            return True
        if objection_of(error) == "content":
            self._log.record(Said("it objects to your message, the instructions or the dict"))
        return False

    async def _first_refused(self, prompt: Prompt, suspects: list[int]) -> int | None:
        """The oldest suspect that the provider refuses, or None if it refuses the prompt anyway.

        It is most likely the newest, so the search goes back from there in doubling strides.
        """
        refused, stride = len(suspects), 1  # with this many of them kept, it is refused
        while True:
            taken = max(refused - stride, 0)
            if await self._passes(self._withholding(prompt, suspects[taken:])):
                break
            if not taken:
                return None
            refused, stride = taken, stride * 2
        while refused - taken > 1:
            middle = (taken + refused) // 2
            if await self._passes(self._withholding(prompt, suspects[middle:])):
                taken = middle
            else:
                refused = middle
        return suspects[taken]

    async def _passes(self, prompt: Prompt) -> bool:
        try:
            await self._requester.probe(prompt)
        except ModelError as error:
            if objection_of(error) is None:
                raise _Inconclusive from None
            return False
        return True

    def _withholding(self, prompt: Prompt, indexes: Sequence[int]) -> Prompt:
        """A copy of the prompt without those messages' words, or any reasoning after the first."""
        first, chosen = min(indexes, default=len(prompt.messages)), set(indexes)
        later = (
            self._withheld(message, index) if index in chosen else evolve(message, opaque=None)
            for index, message in enumerate(prompt.messages[first:], first)
        )
        cached = min(prompt.cached_messages, first)
        return evolve(prompt, messages=(*prompt.messages[:first], *later), cached_messages=cached)

    def _withheld(self, message: Message, index: int) -> Message:
        """The message with a notice for its words. It keeps its section, so the prompt is true."""
        if message.role == "assistant":
            arguments = json.dumps({"code": WITHHELD_CODE})
            calls = tuple(evolve(call, arguments=arguments) for call in message.calls)
            return evolve(message, text="" if calls else WITHHELD, calls=calls, opaque=None)
        is_gist = message.kind == "gist"
        body = self._folds.with_request(WITHHELD, index, index + 1) if is_gist else WITHHELD
        return evolve(message, text=f"{section_of(message)}\n{body}", images=())

    def _declare(self, start: int, error: ModelError, what: str) -> None:
        """Declare a break from the message `start` on, or with -1 from the system text on.

        The warning leaves out the provider's words, which may quote what it refuses: the model is
        told each warning.
        """
        lost = sum(self._log.meter.sizes()[start + 1 :])
        self._log.record(BreakDeclared("refusal", lost, str(error)))
        self._log.warn(f"the provider refused {what}")
