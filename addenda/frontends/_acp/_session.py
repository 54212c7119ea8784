"""One session that an editor has open: prompts come in, and updates and questions go out.

The folder, the prompts and the MCP servers that the client gives are converted here to what an
agent takes.
"""

import asyncio
import base64
import inspect
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import acp
from acp import schema

from addenda import events as ev
from addenda._util.aio import Stop, in_thread, to_the_end
from addenda._util.extras import require
from addenda._util.log import ignoring
from addenda.context._events import StopReason
from addenda.context._messages import NO_USAGE, Usage
from addenda.errors import AddendaError, ConfigError, SessionBusyError
from addenda.frontends._acp._updates import Updates, escaped, one_line, verbatim
from addenda.frontends._config.agent import make_agent
from addenda.frontends._config.settings import Settings
from addenda.frontends._terminal.approval import labels_for
from addenda.journal._lines import Record
from addenda.journal._sessions import StoredSession
from addenda.journal._snapshots import standing
from addenda.lab._sessions import history_of
from addenda.loop import Agent, PermissionRequest
from addenda.loop._insides import stored_of
from addenda.loop._recipes.commands import is_command
from addenda.renderers._dialects._statements import fenced
from addenda.tools._mcp._config import ServerConfig
from addenda.tools._permissions import Answer, Approval, Choice, is_yes

Block = (
    schema.TextContentBlock
    | schema.ImageContentBlock
    | schema.AudioContentBlock
    | schema.ResourceContentBlock
    | schema.EmbeddedResourceContentBlock
)
McpServer = schema.McpServerStdio | schema.HttpMcpServer | schema.SseMcpServer | schema.AcpMcpServer

_PACE_SECONDS = 0.1
_STOP_REASONS: dict[StopReason, schema.StopReason] = {  # any other is an error
    "answered": "end_turn",
    "waiting": "end_turn",
    "refused": "refusal",
    "context_full": "max_tokens",
    "max_steps": "max_turn_requests",
    "max_cost": "max_turn_requests",
    "max_time": "max_turn_requests",
    "out_of_budget": "max_turn_requests",
}
_KINDS: dict[Choice, Approval] = {
    "allow_once": "allow_once",
    "allow_always": "allow_always",
    "allow_in_project": "allow_always",
    "reject_once": "reject_once",
    "reject_always": "reject_always",
}


class EditorSession:
    """A session that an editor has open."""

    _agent: Agent
    _updates: Updates
    _sender: asyncio.Task[None]

    def __init__(self, client: acp.Client, session_id: str) -> None:
        self.id = session_id  # fixed, though the agent's own id changes at each handoff
        self._client = client
        self._outbox: asyncio.Queue[Any] = asyncio.Queue()
        self._muted = False
        self._work: asyncio.Task[schema.StopReason] | None = None
        self._one_prompt = asyncio.Lock()
        self._spent = NO_USAGE  # on the prompt under way
        self._refresh: asyncio.TimerHandle | None = None
        self._commands: list[schema.AvailableCommand] = []
        self._unsaid: list[str] = []

    @property
    def stored(self) -> StoredSession:
        return stored_of(self._agent)

    async def open(self, settings: Settings, workspace: Path, given: Sequence[McpServer]) -> None:
        servers, warnings = mcp_servers(given)

        def make() -> Agent:
            return make_agent(
                settings, workspace, session_id=self.id, user=self._approve, mcp_servers=servers
            )

        self._agent = await to_the_end(make, stop := Stop())
        if stop.is_set():
            self._agent.close()
            stop.raise_if_set()
        self._unsaid = [*self._agent.warnings, *warnings]
        self._updates = Updates(self._agent, self._post)
        self._sender = asyncio.create_task(self._send_all())

    async def recall(self, *, replay: bool) -> None:
        """Read the history, from before any handoffs too. With `replay`, send it to the client."""
        async with self._one_prompt:
            records = await in_thread(self._stored_records)
            told = {r.event.text for r in records if isinstance(r.event, ev.Warned)}
            self._unsaid = [text for text in self._unsaid if not (replay and text in told)]
            self._muted = not replay
            self._updates.replay(record.event for record in records)
            self._muted = False
            await self._outbox.join()

    def _stored_records(self) -> Sequence[Record]:
        return standing(history_of(self.stored).records)

    def greet_soon(self) -> None:
        """Send the commands and the warnings after a short pause.

        A client drops the updates of a session that it has yet to hear of.
        """
        asyncio.get_running_loop().call_later(_PACE_SECONDS, self._greet)

    async def prompt(self, text: str, images: Sequence[bytes]) -> schema.PromptResponse:
        # A client may send the next prompt right behind its cancel.
        if self._work and not self._work.done() and not self._work.cancelling():
            raise SessionBusyError(f"the session {self.id} is in the middle of a turn")
        work = self._work = asyncio.create_task(self._answer(text, images))
        try:
            reason = await work
        except asyncio.CancelledError:
            if (request := asyncio.current_task()) and request.cancelling():
                raise
            reason = "cancelled"
        finally:
            spent, self._spent = self._spent, NO_USAGE
            await self._outbox.join()  # no update of a turn may follow its response
        return schema.PromptResponse(stop_reason=reason, usage=_as_usage(spent))

    def cancel(self) -> None:
        if self._work and not self._work.cancelling():
            self._work.cancel()

    async def close(self) -> None:
        self.cancel()
        async with self._one_prompt:
            self._muted = True
            await in_thread(self._agent.close)
        await self._outbox.join()
        self._sender.cancel()

    async def _answer(self, text: str, images: Sequence[bytes]) -> schema.StopReason:
        async with self._one_prompt:
            self._greet()
            why_unfinished = "not finished"
            try:
                if is_command(text, self._agent.commands):
                    return await self._run_command(text)
                return await self._take_turn(text, images)
            except asyncio.CancelledError:
                why_unfinished = "cancelled"
                raise
            finally:
                self._updates.end_turn(why_unfinished)
                self._greet()

    async def _run_command(self, line: str) -> schema.StopReason:
        if said := await self._agent.acommand(line, on_event=self._on_event):
            said = str(said)
            self._updates.say(verbatim(said) if "\n" in said else escaped(said))
        return "end_turn"

    async def _take_turn(self, text: str, images: Sequence[bytes]) -> schema.StopReason:
        turn = await self._agent.arun(text, images=images, on_event=self._on_event)
        self._updates.cards.show_files(turn.files)
        if turn.stop_reason not in _STOP_REASONS:
            raise AddendaError(turn.error or turn.stop_reason)
        if turn.error:
            self._updates.notify(turn.error)
        return _STOP_REASONS[turn.stop_reason]

    def _on_event(self, event: ev.Event) -> None:
        self._updates.add(event)
        match event:
            case ev.ReplyReceived(reply=reply) | ev.Completed(reply=reply):
                self._spent += reply.usage
            case ev.ChildEnded(usage=usage):
                self._spent += usage
            case ev.OutputStreamed() | ev.ChildEvent() | ev.TextStreamed(kind="code") if (
                not self._refresh
            ):
                loop = asyncio.get_running_loop()
                self._refresh = loop.call_later(_PACE_SECONDS, self._refresh_cell)

    def _refresh_cell(self) -> None:
        self._refresh = None
        self._updates.cards.refresh_cell()

    def _greet(self) -> None:
        """Send the commands if they have changed, and the warnings from before the first prompt."""
        commands = [
            schema.AvailableCommand(
                name=name,
                description=one_line(inspect.getdoc(command) or name, 200),
                input=schema.AvailableCommandInput(schema.UnstructuredCommandInput(hint="")),
            )
            for name, command in self._agent.commands.items()
        ]
        if commands != self._commands:
            self._commands = commands
            self._post(schema.AvailableCommandsUpdate(available_commands=commands))
        while self._unsaid:
            self._updates.notify(f"warning: {self._unsaid.pop(0)}")

    async def _approve(self, request: PermissionRequest) -> Answer:
        cards = self._updates.cards
        card = await cards.ask(request)
        options = [
            schema.PermissionOption(
                option_id=answer, kind=_KINDS[answer], name=one_line(label[0].upper() + label[1:])
            )
            for answer, label in labels_for(request).items()
        ]
        await self._outbox.join()
        chosen = None
        # A client that fails, or answers nonsense, has allowed nothing.
        with ignoring(acp.RequestError, ConnectionError, ValueError):
            response = await self._client.request_permission(
                session_id=self.id, tool_call=card, options=options
            )
            if isinstance(response.outcome, schema.AllowedOutcome):
                chosen = next((k for k in _KINDS if k == response.outcome.option_id), None)
        cards.answered(card.tool_call_id, allowed=is_yes(chosen))
        return chosen or "reject_once"

    def _post(self, update: object) -> None:
        if not self._muted:
            self._outbox.put_nowait(update)

    async def _send_all(self) -> None:
        while True:
            update = await self._outbox.get()
            with ignoring(ConnectionError):
                await self._client.session_update(session_id=self.id, update=update)
            self._outbox.task_done()


def _as_usage(usage: Usage) -> schema.Usage | None:
    """Convert usage to the protocol's form, if it is known.

    There the total is the sum of the kinds, so `input_tokens` leaves out the cached tokens.
    """
    if usage.input is None or usage.output is None:
        return None
    cached = (usage.cache_read or 0) + (usage.cache_write or 0)
    return schema.Usage(
        total_tokens=usage.input + usage.output,
        input_tokens=max(usage.input - cached, 0),
        output_tokens=usage.output,
        cached_read_tokens=usage.cache_read,
        cached_write_tokens=usage.cache_write,
    )


# Converting what the client gives


def workspace_at(cwd: str) -> Path:
    if not os.path.isabs(cwd) or not os.path.isdir(cwd):
        raise ConfigError(f"cwd must be the absolute path of a folder, not {cwd!r:.200}")
    return Path(cwd)


def prompt_text(blocks: Sequence[Block]) -> str:
    """Join a prompt's blocks into one text.

    A mention of a file stays where it stands in the sentence. Embedded files follow the words.
    """
    words, embedded, after_text = "", [], False
    for block in blocks:
        match block:
            case schema.TextContentBlock(text=part):
                pass
            case schema.ResourceContentBlock(uri=uri):
                part = _mention(uri)
            case schema.EmbeddedResourceContentBlock(resource=resource):
                part = _mention(resource.uri)
                if isinstance(resource, schema.TextResourceContents):
                    text = resource.text.removeprefix("\ufeff").replace("\r\n", "\n")
                    embedded.append(f"{part}:\n" + fenced(text.removesuffix("\n"), ""))
            case schema.ImageContentBlock():
                continue
            case _:
                raise ConfigError(f"addenda reads text, files and images, but no {block.type}")
        is_text = isinstance(block, schema.TextContentBlock)
        if words[-1:].strip() and part[:1].strip():
            words += "\n" if is_text and after_text else " "
        words, after_text = words + part, is_text
    return "\n\n".join([words, *embedded])


def prompt_images(blocks: Sequence[Block]) -> list[bytes]:
    images = (block for block in blocks if isinstance(block, schema.ImageContentBlock))
    try:
        return [base64.b64decode(image.data) for image in images]
    except ValueError:
        raise ConfigError("an image's data is not base64") from None


def _mention(uri: str) -> str:
    """The text that mentions a resource. A local file goes by its path, which cells can open."""
    if not uri.startswith(("file:///", "file://localhost/")):
        return uri
    parts = urlsplit(uri)
    path = unquote(parts.path, errors="surrogateescape")
    return f"`{path}`" + (f" ({parts.fragment})" if parts.fragment else "")


def mcp_servers(given: Sequence[McpServer]) -> tuple[dict[str, ServerConfig], list[str]]:
    """Convert the editor's MCP servers. Return the usable ones, and warnings about the others.

    Values are taken literally, since the editor has expanded them.
    """
    try:
        if given:
            require("mcp", "an editor's MCP server")
    except ConfigError as missing:
        return {}, [str(missing)]
    servers, warnings = {}, []
    for server in given:
        match server:
            case schema.McpServerStdio(command=command, args=args):
                env = {variable.name: variable.value for variable in server.env}
                servers[server.name] = ServerConfig(command=command, args=tuple(args), env=env)
            case schema.HttpMcpServer(url=url):
                headers = {header.name: header.value for header in server.headers}
                servers[server.name] = ServerConfig(url=url, headers=headers)
            case _:
                why = f"type {server.type!r} is not supported"
                warnings.append(f"MCP server {server.name!r:.80} was left out: {why}")
    return servers, warnings
