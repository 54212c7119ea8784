"""An agent served to any AG-UI front end, as one endpoint of a Starlette or FastAPI application.

The session is the truth. Of what the browser sends, only the newest message, the answers to
interrupts and the shared part of the state are taken, so it cannot write the history.
"""

import asyncio
import base64
import binascii
import contextlib
import hashlib
import inspect
import io
import json
import re
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from typing import Any

from attrs import Factory, field, frozen

from addenda import events as ev
from addenda._util.aio import Stop, in_thread, to_the_end
from addenda._util.extras import require
from addenda._util.log import logger
from addenda._util.secrets import with_text_changed
from addenda.context._data._plain import Data, copy_plain, to_plain
from addenda.context._messages import TOOL_NAME, sendable
from addenda.context._state import RESERVED_KEYS, Assign, apply, lookup
from addenda.errors import AddendaError, ConfigError, SessionBusyError, StateError
from addenda.loop import Agent, Reject, Turn
from addenda.loop._insides import check_decision, progress_of, serve_remotely, stored_of
from addenda.loop._window._images import read_images
from addenda.renderers._dialects._assignments import diff
from addenda.renderers._narrator import Narrator

require("ag-ui", "addenda.adapters.ag_ui")

import pydantic
from ag_ui import core
from ag_ui.encoder import EventEncoder
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse

__all__ = ["Run", "endpoint"]

MOST_BYTES = 20_000_000  # of a request
_MOST_CONTEXT_CHARS = 2000
_APPROVAL = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["approved"],
}


@frozen
class Run:
    """One request of a front end, for the function that opens its agent.

    `state` has the keys that the browser may change. A tool may change them too, and both the model
    and the browser are told. Whatever is put in `variables` is given to the turn's cells.
    """

    request: Request = field(repr=False)
    session_id: str
    state: Data = Factory(dict)
    variables: dict[str, object] = Factory(dict)


class _Refused(Exception):
    """A run that cannot be taken as it was asked for. The browser may read why."""


def endpoint(
    open_agent: Callable[[Run], Agent | Awaitable[Agent]],
    *,
    shared: Mapping[str, object] | None = None,
) -> Callable[[Request], Awaitable[Response]]:
    """Make the endpoint: `app.add_route("/agent", endpoint(open_agent), methods=["POST"])`.

    `open_agent` gives an `Agent` with the run's `session_id`, and with its user as `owner`. It is
    closed after the run. `shared` has the keys that the browser may change, with their first
    values. Without it, the browser may set any key, unless the agent has a `context` of its own.
    """

    async def answer(request: Request) -> Response:
        # A page of another site can send a form with the user's cookies, but no JSON.
        if not request.headers.get("content-type", "").startswith("application/json"):
            return PlainTextResponse("a run is sent as application/json", 415)
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > MOST_BYTES:
                return PlainTextResponse(f"a run has at most {MOST_BYTES:,} bytes", 413)
        try:
            given = core.RunAgentInput.model_validate_json(body)
        except pydantic.ValidationError as error:
            return PlainTextResponse(f"that is no run: {error.errors()[0]['msg']}", 422)
        run = Run(request, _session_id(given.thread_id))
        try:
            opened: Agent | AddendaError = await _opened(open_agent, run)
        except AddendaError as error:  # any other, such as a refusal to log in, is the response
            opened = error
        return _Stream(_Exchange(given, run, shared), opened)

    return answer


async def _opened(open_agent: Callable[[Run], Agent | Awaitable[Agent]], run: Run) -> Agent:
    if inspect.iscoroutinefunction(open_agent):
        return await open_agent(run)  # type: ignore[no-any-return]
    agent = await to_the_end(lambda: open_agent(run), stop := Stop())
    if inspect.isawaitable(agent):
        return await agent
    if stop.is_set():
        agent.close()
        stop.raise_if_set()
    return agent


def _session_id(thread: str) -> str:
    """The session of a thread. The browser chose the name, so it can name no other kind."""
    is_plain = re.fullmatch(r"[A-Za-z0-9_-]{1,64}", thread)
    return (
        f"thread-{thread}"
        if is_plain
        else f"thread.{hashlib.sha256(ascii(thread).encode()).hexdigest()}"
    )


class _Stream(StreamingResponse):
    """The events of a run. If the browser leaves, the turn stops. The agent is always closed."""

    def __init__(self, exchange: "_Exchange", opened: Agent | AddendaError) -> None:
        self._exchange, self._opened, encoder = exchange, opened, EventEncoder()

        async def encoded() -> AsyncIterator[str]:
            while event := await exchange.events.get():
                yield encoder.encode(event)

        headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}
        super().__init__(encoded(), media_type=encoder.get_content_type(), headers=headers)

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        work = asyncio.ensure_future(self._exchange.take(self._opened))
        await asyncio.sleep(0)  # so that it has begun, and will close the agent
        try:
            await super().__call__(scope, receive, send)
        finally:
            work.cancel()
            await asyncio.wait([work])


class _Exchange:
    """Takes one run, and puts what happens in `events`, with None at the end."""

    def __init__(
        self, given: core.RunAgentInput, run: Run, shared: Mapping[str, object] | None
    ) -> None:
        self.events: asyncio.Queue[core.BaseEvent | None] = asyncio.Queue()
        self._given, self._run, self._shared = given, run, shared
        self._send = self.events.put_nowait
        self._shown: Data | None = None  # the state as the browser has it
        self._message = self._call = ""  # the ids of those that are open

    async def take(self, opened: Agent | AddendaError) -> None:
        ids: dict[str, Any] = {"thread_id": self._given.thread_id, "run_id": self._given.run_id}
        self._send(core.RunStartedEvent(**ids))
        try:
            if not isinstance(opened, Agent):
                raise opened
            async with (
                opened
            ):  # closed before the browser is told, so that its next run can open it
                turn = await self._take_turn(opened)
                interrupts = [
                    core.Interrupt(
                        id=r.id,
                        reason="confirmation",
                        message=sendable(r.action),
                        response_schema=_APPROVAL,
                    )
                    for r in opened.pending
                ]
            if turn and turn.error and not turn.answer:
                return self._send(core.RunErrorEvent(message=sendable(turn.error), code="stopped"))
            outcome = (
                core.RunFinishedInterruptOutcome(interrupts=interrupts) if interrupts else None
            )
            self._send(
                core.RunFinishedEvent(**ids, outcome=outcome or core.RunFinishedSuccessOutcome())
            )
        except _Refused as error:
            self._send(core.RunErrorEvent(message=sendable(str(error)), code="refused"))
        except SessionBusyError:
            self._send(core.RunErrorEvent(message="an earlier run has not ended", code="busy"))
        except Exception:
            logger.exception("a run failed")  # its words may name the server's paths and addresses
            self._send(core.RunErrorEvent(message="the agent failed", code="failed"))
        finally:
            self._send(None)

    async def _take_turn(self, agent: Agent) -> Turn | None:
        given = self._given
        self._share_state(agent)
        narrator = Narrator(lambda: bool(agent.route and agent.route.actions == "fenced"))
        keywords: dict[str, Any] = {
            "variables": self._run.variables or None,
            "on_event": lambda event: self._show(event, narrator, agent),
        }
        new = await in_thread(lambda: self._new_message(agent))
        if given.resume and new:
            raise _Refused("send the new message once the interrupts are answered")
        if given.resume:
            return await agent.adecide(await in_thread(lambda: self._answers(agent)), **keywords)
        if not new:  # it only asks how things stand
            said = enumerate(await in_thread(lambda: agent.messages))
            messages = [{"id": f"{self._run.session_id}-{n}", **message} for n, message in said]
            self._send(core.MessagesSnapshotEvent.model_validate({"messages": messages}))
            self._show_state(agent)
            return None
        if agent.pending:
            raise _Refused("answer the open interrupts first")
        text, images = await in_thread(lambda: _content_of(new))
        await in_thread(lambda: self._note_as_taken(agent, new))
        return await agent.arun(text, images=images, **keywords)

    def _new_message(self, agent: Agent) -> core.UserMessage | None:
        """The message to answer. One that has led to a reply is never taken twice."""
        message = self._given.messages[-1] if self._given.messages else None
        snapshots = f"{self._run.session_id}-"  # how the ids that we gave out start
        if not isinstance(message, core.UserMessage) or message.id.startswith(snapshots):
            return None
        stored = stored_of(agent)
        with (
            stored.store.attachment(self._run.session_id, "last-message.1") or io.BytesIO() as file
        ):
            taken, _, progress = file.read().decode().partition(" ")
        is_new = taken != _hash_of(message) or progress == progress_of(agent)
        return message if is_new else None

    def _note_as_taken(self, agent: Agent, message: core.UserMessage) -> None:
        note = io.BytesIO(f"{_hash_of(message)} {progress_of(agent)}".encode())
        stored_of(agent).store.attach(self._run.session_id, "last-message.1", note)

    def _answers(self, agent: Agent) -> dict[str, bool | Reject]:
        answers: dict[str, bool | Reject] = {}
        for entry in self._given.resume or ():
            match entry.status, entry.payload:
                case "resolved", True | {"approved": True}:
                    answers[entry.interrupt_id] = True
                case _, {"reason": str(reason)} if reason.strip():
                    answers[entry.interrupt_id] = Reject(reason[:1000])
                case ("cancelled", _) | (_, False | {"approved": False}):
                    answers[entry.interrupt_id] = False
                case _:
                    raise _Refused('answer an interrupt with {"approved": true} or false')
        waiting = {request.id for request in agent.pending}
        if len(answers) < len(self._given.resume or ()) or (waiting and waiting != {*answers}):
            raise _Refused("a run must answer each open interrupt once, and no other")
        with _refusing():  # with none open, the run must repeat what was decided
            for interrupt_id, answer in {} if waiting else answers.items():
                check_decision(agent, interrupt_id, answer)
        return answers

    def _share_state(self, agent: Agent) -> None:
        """Fill the run's state from the browser's, and have the agent's dict show it."""
        has_context, known = serve_remotely(agent, self._run.state), agent.session
        with _refusing():
            sent = to_plain(self._given.state if isinstance(self._given.state, dict) else {})
        is_open = self._shared is None and not has_context
        newest = {**copy_plain(dict(self._shared or {})), **known, **sent}
        if is_open and sent:  # then the browser can also remove a key
            newest = sent
        for key, value in newest.items():
            if key not in RESERVED_KEYS and (is_open or key in (self._shared or ())):
                # JavaScript turns 1.0 into 1, which is no change.
                self._run.state[key] = known[key] if _is_echo(value, known, key) else value
        lines = (f"{each.description}: {each.value}" for each in self._given.context or ())
        note, old = "\n".join(lines)[:_MOST_CONTEXT_CHARS].strip(), known.get("notes", {})
        if note != old.get("page", "") and (note or self._given.messages):  # not at a mere reload
            agent.set_note("page", note)

    def _show(self, event: ev.Event, narrator: Narrator, agent: Agent) -> None:
        for words in narrator.words(event):
            if words.anew or words.kind == "answer":
                self._end_message()
            if words.kind in ("prose", "answer") and words.text:
                if not self._message:
                    self._message = str(uuid.uuid4())
                    self._send(
                        core.TextMessageStartEvent(message_id=self._message, role="assistant")
                    )
                self._send(
                    core.TextMessageContentEvent(
                        message_id=self._message, delta=sendable(words.text)
                    )
                )
        if isinstance(event, ev.CellStarted | ev.RequestSent | ev.RequestRetried | ev.TurnEnded):
            self._end_message()
        match event:
            case ev.MessageAdded(message) if message.role != "assistant":
                self._show_state(agent)
            case ev.CellStarted(code=code):
                call = self._call = str(uuid.uuid4())
                self._send(core.ToolCallStartEvent(tool_call_id=call, tool_call_name=TOOL_NAME))
                self._send(
                    core.ToolCallArgsEvent(tool_call_id=call, delta=json.dumps({"code": code}))
                )
                self._send(core.ToolCallEndEvent(tool_call_id=call))
            case ev.CellEnded(result=result, images=images) if self._call:
                ids: dict[str, Any] = {"message_id": str(uuid.uuid4()), "tool_call_id": self._call}
                self._send(core.ToolCallResultEvent(**ids, content=sendable(result), role="tool"))
                for image in images:
                    self._send(core.CustomEvent(name="image", value=image.url))

    def _end_message(self) -> None:
        if self._message:
            self._send(core.TextMessageEndEvent(message_id=self._message))
        self._message = ""

    def _show_state(self, agent: Agent) -> None:
        """Send the application's keys and `memory`: whole the first time, and then as a patch."""
        visible = {
            k: v for k, v in agent.session.items() if k == "memory" or k not in RESERVED_KEYS
        }
        before, self._shown = self._shown, _as_json(visible)
        if before is None:
            self._send(core.StateSnapshotEvent(snapshot=self._shown))
        elif patch := list(_patch_between(before, self._shown)):
            self._send(core.StateDeltaEvent.model_validate({"delta": patch}))


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    """Have an error in the browser's own input become a refusal, which tells it the cause."""
    try:
        yield
    except (ConfigError, StateError, binascii.Error) as error:
        raise _Refused(error) from None


def _hash_of(message: core.UserMessage) -> str:
    return hashlib.sha256(ascii((message.id, message.content)).encode()).hexdigest()


def _content_of(message: core.UserMessage) -> tuple[str, list[bytes]]:
    parts = (
        [core.TextPart(text=message.content)]
        if isinstance(message.content, str)
        else message.content
    )
    texts, images = [], []
    for part in parts:
        match part:
            case core.TextPart(text=text):
                texts.append(text)
            case core.ImagePart(source=core.DataSource(value=data)):
                with _refusing():
                    images += [image.data for image in read_images([base64.b64decode(data)])]
            case _:  # an address is never fetched, since the browser could name one of the server's
                raise _Refused("a message can have text, and images as data")
    if not images and not "".join(texts).strip():
        raise _Refused("the message is empty")
    return "\n".join(texts), images


def _as_json(data: Data) -> Data:
    """Data as a browser can hold it: keys are texts, and what JSON lacks is null."""
    text = json.dumps(with_text_changed(data, sendable))
    return dict(json.loads(text, parse_constant=lambda _: None))


def _is_echo(sent: object, known: Data, key: str) -> bool:
    """Whether the browser has only sent back what it was given."""

    def as_browser_has_it(value: object) -> str:
        return json.dumps(
            json.loads(json.dumps(value), parse_int=float, parse_constant=lambda _: None),
            sort_keys=True,
        )

    return key in known and as_browser_has_it(sent) == as_browser_has_it(known[key])


def _patch_between(before: Data, after: Data) -> Iterator[Data]:
    """Our own changes between two states, as the operations of a JSON Patch."""
    state = copy_plain(before)
    for change in diff(before, after):
        *above, last = change.path
        parent = lookup(state, tuple(above))
        pointer = "".join(f"/{str(key).replace('~', '~0').replace('/', '~1')}" for key in above)
        if isinstance(last, slice):
            start, stop, _ = last.indices(len(parent))
            yield from ({"op": "remove", "path": f"{pointer}/{start}"} for _ in range(start, stop))
            for index, item in enumerate(change.value if isinstance(change, Assign) else (), start):
                yield {"op": "add", "path": f"{pointer}/{index}", "value": item}
        else:
            name = (
                last % len(parent)
                if isinstance(last, int)
                else last.replace("~", "~0").replace("/", "~1")
            )
            if isinstance(change, Assign):
                op = "add" if isinstance(parent, dict) and last not in parent else "replace"
                yield {"op": op, "path": f"{pointer}/{name}", "value": change.value}
            else:
                yield {"op": "remove", "path": f"{pointer}/{name}"}
        apply(state, [change])
