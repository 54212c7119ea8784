"""An agent that speaks ACP: its process, its sessions, and our side of the connection.

A step is one ACP prompt.
"""

import asyncio
import contextlib
import signal
from collections.abc import Callable, Iterator
from typing import Any, cast

import acp
import pydantic
from acp import schema
from acp.client.connection import ClientSideConnection

from addenda import __version__
from addenda._util.log import ignoring
from addenda.context._messages import Usage
from addenda.errors import AddendaError, ConfigError
from addenda.supervision._kinds._base import Child, PromptedAgent, is_overflow
from addenda.supervision._protocol import Activity, AgentSettings, SessionForgotten, StepResult

_NEEDS_LOGIN = -32000
_SECONDS_TO_EXIT = 3


class AcpAgent(PromptedAgent):
    """An agent that runs as a child process, and is spoken to in ACP."""

    _child: Child
    _connection: ClientSideConnection
    _can: schema.AgentCapabilities

    def __init__(self, settings: AgentSettings, command: list[str]) -> None:
        super().__init__(settings)
        self._command = command
        self._client = Client(settings, lambda activity: self._tell(activity))
        self._parts = contextlib.AsyncExitStack()
        self._started = False
        self._open_session: str | None = None
        self._cost = 0.0  # of the session so far, since that is what the agent states

    async def resume(self, session_id: str, spent: Usage) -> None:
        self.session_id, self._cost = session_id, spent.cost or 0.0

    async def step(self, prompt: str) -> StepResult:
        self._client.session_id = self._client.context = None
        try:
            if not self._started:
                await self._start()
            if not self.session_id or self.session_id != self._open_session:
                await self._enter_session()
            return await self._prompt(self._with_context(prompt))
        except acp.RequestError as error:
            why = _explained(error)
            usage = usage_of(None, self._new_cost())
            return StepResult(usage=usage, error=why, overflowed=is_overflow(why))
        except pydantic.ValidationError as error:
            raise AddendaError(f"{self._child.name} sent a {error.title} that is not ACP") from None
        except ConnectionError:
            await self._child.wait(_SECONDS_TO_EXIT)
            raise AddendaError(self._child.obituary()) from None

    async def close(self) -> None:
        async with self._parts:
            if self._started:
                self._child.stdin.close()
                if await self._child.wait(_SECONDS_TO_EXIT) is None:
                    self._child.send(signal.SIGTERM)
                    await self._child.wait(_SECONDS_TO_EXIT)

    async def _start(self) -> None:
        child = await self._parts.enter_async_context(Child(self._command, self._settings.cwd))
        self._child, self._started = child, True
        client = cast(acp.Client, self._client)  # it has only the methods that it advertises
        self._connection = acp.connect_to_agent(client, child.stdin, child.stdout)
        self._parts.push_async_callback(self._hang_up)
        hello = await self._connection.initialize(
            protocol_version=acp.PROTOCOL_VERSION,
            client_info=schema.Implementation(name="addenda", version=__version__),
        )
        if hello.protocol_version != acp.PROTOCOL_VERSION:
            raise AddendaError(f"{child.name} speaks version {hello.protocol_version} of ACP")
        self._can = hello.agent_capabilities or schema.AgentCapabilities()

    async def _hang_up(self) -> None:
        with ignoring(ConnectionError):
            await self._connection.close()

    async def _enter_session(self) -> None:
        connection, cwd = self._connection, str(self._settings.cwd)
        can = self._can.session_capabilities or schema.SessionCapabilities()
        if self._open_session and can.close:
            with ignoring(acp.RequestError):
                await connection.close_session(session_id=self._open_session)
        if not (session_id := self.session_id):
            new = await connection.new_session(cwd=cwd, mcp_servers=[])
            session_id, options, self._cost = new.session_id, new.config_options, 0.0
        elif can.resume or self._can.load_session:
            reopen = connection.resume_session if can.resume else connection.load_session
            with _as_forgotten(session_id):
                reopened = await reopen(cwd=cwd, session_id=session_id, mcp_servers=[])
            options = reopened.config_options
        else:
            raise SessionForgotten("the agent cannot load its sessions")
        self.session_id = self._open_session = session_id
        if model := self._settings.model:
            if not (choice := next((o for o in options or () if o.category == "model"), None)):
                raise ConfigError("this agent offers no choice of model; name it in its command")
            await connection.set_config_option(
                config_id=choice.id, session_id=session_id, value=model
            )

    async def _prompt(self, text: str) -> StepResult:
        client, session_id = self._client, cast(str, self.session_id)
        client.start_prompt(session_id)
        block = schema.TextContentBlock(type="text", text=text)
        answer = asyncio.create_task(self._connection.prompt(session_id=session_id, prompt=[block]))
        answer.add_done_callback(lambda _: client.stopping.set())
        try:
            with ignoring(asyncio.CancelledError):
                await client.stopping.wait()
            if not answer.done():
                client.stopping.set()
                await self._connection.cancel(session_id=session_id)
            response = await answer
        except asyncio.CancelledError:  # the grace period is over
            answer.cancel()
            self._child.send(signal.SIGKILL)
            return StepResult(client.text, usage_of(None, self._new_cost()))
        return StepResult(
            client.text,
            usage_of(response.usage, self._new_cost()),
            client.context.used if client.context else None,
            (client.context.size or None) if client.context else None,
            response.stop_reason != "end_turn",
            "the agent declined to go on" if response.stop_reason == "refusal" else None,
        )

    def _new_cost(self) -> float | None:
        cost = self._client.context.cost if self._client.context else None
        if not cost or cost.currency != "USD":
            return None
        before, self._cost = self._cost, cost.amount
        # Some agents count from nothing again in a new process.
        return cost.amount - before if cost.amount >= before - 1e-9 else cost.amount


@contextlib.contextmanager
def _as_forgotten(session_id: str) -> Iterator[None]:
    """Raise `SessionForgotten` for any error in loading a session, unless a login is needed.

    The protocol has no error of its own for a forgotten session, and agents use several.
    """
    try:
        yield
    except acp.RequestError as error:
        if error.code == _NEEDS_LOGIN:
            raise
        why = f"the agent cannot load the session {session_id}: {_explained(error)}"
        raise SessionForgotten(why) from None


def _explained(error: acp.RequestError) -> str:
    if error.code == _NEEDS_LOGIN:
        return f"{error}; log in with the agent's own command first"
    details = error.data.get("details", error.data) if isinstance(error.data, dict) else error.data
    return f"{error}: {details}" if details else str(error)


# Our side of the connection


class Client:
    """Our side of an ACP connection: it hears updates, and answers requests for permission.

    It offers no files and no terminal, so an agent uses its own.
    """

    def __init__(self, settings: AgentSettings, tell: Callable[[Activity], None]) -> None:
        self._settings = settings
        self._tell = tell
        self.session_id: str | None = None  # updates of any other, and a replay, are passed over
        self.stopping = asyncio.Event()
        self.text = ""  # the agent's last message
        self._text_is_whole = False  # a tool call has followed it, so more text is another message
        self.context: schema.UsageUpdate | None = None
        self._finished: set[str] = set()

    def start_prompt(self, session_id: str) -> None:
        self.session_id, self.text, self.context, self._finished = session_id, "", None, set()
        self.stopping.clear()

    async def session_update(self, session_id: str, update: object, **_: Any) -> None:
        if session_id != self.session_id:
            return
        match update:
            case schema.AgentMessageChunk(content=schema.TextContentBlock(text=text)):
                self.text = text if self._text_is_whole else self.text + text
                self._text_is_whole = False
            case schema.UsageUpdate():
                self.context = update
            case schema.ToolCallStart():
                # A call that is reported once it is over, such as a turn's diff, may follow the
                # answer. Any other shows that the text was not the answer.
                if update.status != "completed":
                    if self.text.strip():
                        self._tell(Activity("text", self.text.strip()))
                    self.text = ""
                self._text_is_whole = True
                self._tell(Activity("tool", update.title))
                self._count(update.tool_call_id, update.status)
            case schema.ToolCallProgress():
                self._count(update.tool_call_id, update.status)

    async def request_permission(
        self, options: list[schema.PermissionOption], tool_call: schema.ToolCallUpdate, **_: Any
    ) -> schema.RequestPermissionResponse:
        # An "always" might be kept by the agent, and outlive this run.
        kinds = ("allow_once", "allow_always") if self._settings.yolo else ("reject_once",)
        offered = (option for kind in kinds for option in options if option.kind == kind)
        if not self._settings.yolo:
            self._tell(
                Activity("warning", f"refused without --yolo: {tool_call.title or 'a tool'}")
            )
        if self.stopping.is_set() or not (chosen := next(offered, None)):
            return schema.RequestPermissionResponse(
                outcome=schema.DeniedOutcome(outcome="cancelled")
            )
        return schema.RequestPermissionResponse(
            outcome=schema.AllowedOutcome(outcome="selected", option_id=chosen.option_id)
        )

    def _count(self, call: str, status: str | None) -> None:
        """Count a finished tool call, and stop the step when it reaches its limit of turns.

        The protocol does not show a model's turns, so tool calls stand for them.
        """
        if status in ("completed", "failed"):
            self._finished.add(call)
            if len(self._finished) == self._settings.max_turns_per_step:
                self.stopping.set()


def usage_of(stated: schema.Usage | None, cost: float | None) -> Usage:
    if not stated:
        return Usage(cost=cost)
    read, written = stated.cached_read_tokens, stated.cached_write_tokens or 0
    cached = (read or 0) + written
    # Agents differ on whether the input has the cached tokens in it. The total tells.
    apart = stated.total_tokens >= stated.input_tokens + cached + stated.output_tokens
    return Usage(stated.input_tokens + cached * apart, read, written, stated.output_tokens, cost)
