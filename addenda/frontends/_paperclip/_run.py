"""One run: from the arguments to an exit status, with the stream ended whatever happens."""

import itertools
import signal
import traceback
from pathlib import Path
from typing import Any

from addenda.errors import AddendaError, ConfigError, JournalError
from addenda.events import Event, RequestSent
from addenda.frontends._config.agent import make_agent
from addenda.frontends._paperclip import _stream, _task_api
from addenda.frontends._paperclip._flags import Launch, allow_only, parse
from addenda.frontends._paperclip._stream import EventStream, warn
from addenda.frontends._terminal.output import own_stdout
from addenda.journal._sessions import StoredSession
from addenda.loop import Agent, Turn


class _StaleSession(Exception):
    pass


def run(arguments: list[str]) -> int:
    if arguments[-1] in ("-h", "--help"):
        parse(arguments)  # prints the help while stdout is still stdout, and exits
    # Found before anything can fail, since a run that does not name its session loses it.
    resumed = dict(itertools.pairwise(arguments)).get("--resume")
    stream = EventStream(own_stdout(), resumed)
    _stream.disguise_stderr()
    answer, error, termination = "", None, _Termination()
    try:
        launch = parse(arguments)
        with termination:
            turn = _take_turn(launch, stream)
        answer = turn.answer
        if turn.error:
            raise AddendaError(turn.error)
    except _StaleSession as stale:
        stream.session_id, error = None, f"unknown session: {stale}"
        _stream.report_stale(str(stale))
        return 1
    except KeyboardInterrupt:
        error = f"stopped by {termination.cause.name}"
        return 128 + termination.cause
    except AddendaError as failure:
        error = str(failure)
        raise
    except BrokenPipeError:
        raise
    except Exception as failure:  # such as an extension's
        error = f"{type(failure).__name__}: {failure}"
        traceback.print_exc()
        return 1
    finally:
        stream.end(answer, error)
    return 0


def _take_turn(launch: Launch, stream: EventStream) -> Turn:
    if launch.ignored:
        warn(f"these flags mean nothing here, and are ignored: {', '.join(launch.ignored)}")
    stream.show_thinking = launch.show_thinking
    with _make_agent(launch) as agent:
        stream.start(agent.session_id, launch.prompt)
        for warning in agent.warnings:
            warn(warning)

        def show(event: Event) -> None:
            stream(event)
            if isinstance(event, RequestSent) and (route := agent.route):
                stream.route = {"provider": route.provider, "model": route.model}

        return agent.run(launch.prompt, on_event=show)


def _make_agent(launch: Launch) -> Agent:
    settings, workspace, tools = launch.settings, Path.cwd(), launch.tools
    if tools is not None and not tools & {"write", "edit"}:
        settings = settings.changed(approve_writes=True)  # or a cell could write with `open`
    no_tools = tools == frozenset()
    skills: dict[str, Any] = {} if launch.use_skills else {"skills": None}
    agent = make_agent(
        settings.changed(builtins=False) if no_tools else settings,
        workspace,
        session_id=launch.resume and _stored(launch.resume, launch.home),
        home=launch.home,
        approve=None,
        use_extensions=launch.use_extensions,
        extensions=[] if no_tools else [_task_api.setup],
        **skills,
    )
    if tools is not None:
        agent.extend(allow_only(tools))
    if not launch.use_rules:
        agent.unadvise("system_prompt", "project_instructions")
    return agent


def _stored(session_id: str, home: Path | None) -> str:
    try:
        return StoredSession.existing(session_id, home).latest().id
    except (ConfigError, JournalError):  # another agent's id may not even have the form of ours
        raise _StaleSession(session_id) from None


class _Termination:
    """A context in which SIGTERM acts as Ctrl-C, which an agent tidies up after.

    After it SIGTERM is ignored, so that it cannot cut the end of the stream short.
    """

    cause = signal.SIGINT

    def __enter__(self) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, self._interrupt)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

    def __exit__(self, *_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)

    def _interrupt(self, *_: object) -> None:
        if self.cause != signal.SIGTERM:
            self.cause = signal.SIGTERM
            signal.raise_signal(signal.SIGINT)
