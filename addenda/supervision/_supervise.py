"""`supervise`: checking what was asked, opening the run, and putting its parts together."""

import contextlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path

from attrs import evolve

from addenda._util.home import Home
from addenda._util.options import check_amounts, check_counts
from addenda._util.secrets import REDACTED, Secrets
from addenda.context._goal import Goal
from addenda.context._window import Policy, default_policy
from addenda.errors import ConfigError
from addenda.journal._sessions import new_session_id
from addenda.supervision._protocol import AgentFactory, AgentSettings, create_agent
from addenda.supervision._run_log import (
    RUN,
    Event,
    Opened,
    Outcome,
    RunLog,
    RunState,
    existing_run,
    load_state,
    run_path,
)
from addenda.supervision._supervisor import Stepper, Supervisor

MAX_TEXT_CHARS = 40_000


async def supervise(
    agent: str | None = None,
    goal: str | None = None,
    *,
    resume: str | None = None,
    message: str | None = None,
    cwd: str | os.PathLike[str] = ".",
    model: str | None = None,
    rules: str | None = None,
    max_turns_per_step: int | None = None,
    yolo: bool = False,
    options: Mapping[str, str] | None = None,
    goal_budget: int | None = None,
    context_limit: int | None = None,
    step_timeout: float = 1800,
    grace: float = 15,
    max_cost: float | None = None,
    policy: Policy = default_policy,
    kinds: Mapping[str, AgentFactory] | None = None,
    home: Home = None,
    on_event: Callable[[Event], None] | None = None,
) -> Outcome:
    """Keep an agent of the kind `agent` at work on `goal`. See docs/guides/supervise.md."""
    check_amounts(step_timeout=step_timeout, grace=grace, max_cost=max_cost)
    check_counts(max_turns_per_step=max_turns_per_step, context_limit=context_limit)
    if max(len(rules or ""), len(message or "")) > MAX_TEXT_CHARS:
        raise ConfigError(f"rules and a message can each have up to {MAX_TEXT_CHARS:,} characters")
    if not os.path.isdir(folder := os.path.realpath(cwd)):
        raise ConfigError(f"{cwd} is not a folder")

    async with contextlib.AsyncExitStack() as parts:
        file = state = None
        if resume is not None:
            parts.callback((file := RUN.lock(existing_run(resume, home))).close)
            before = _resumable(state := load_state(file), agent, goal, folder)
        elif agent is None or goal is None:
            raise ConfigError("give an agent and a goal, or a run to resume")
        else:
            before = Opened(RUN.version, new_session_id(), folder, agent, Goal(goal.strip()))
        opened = evolve(
            before,
            goal=Goal(
                before.goal.objective if goal is None else goal.strip(),
                budget=before.goal.budget if goal_budget is None else goal_budget,
            ),
            rules=before.rules if rules is None else rules.strip(),
            model=model or before.model,
            max_turns_per_step=max_turns_per_step or before.max_turns_per_step,
            context_limit=context_limit or before.context_limit,
            options=before.options | dict(options or {}),
            message=message,
        )
        supervised = create_agent(opened.agent, _settings(opened, yolo, home), kinds or {})
        if close := getattr(supervised, "close", None):
            parts.push_async_callback(close)
        if not file:
            parts.callback((file := RUN.lock(run_path(opened.id, home))).close)
        state = state or RunState(opened, opened.goal)
        log = RunLog(file, state, Secrets.around(opened.options), on_event)
        log.record(opened)
        stepper = Stepper(supervised, log, step_timeout, grace)
        return await Supervisor(supervised, log, stepper, policy, max_cost).run()


def _resumable(state: RunState, agent: str | None, goal: str | None, folder: str) -> Opened:
    last = state.opened
    if last.cwd != folder:
        raise ConfigError(f"the run {last.id} can be resumed only in its own folder, {last.cwd}")
    if agent not in (None, last.agent):
        raise ConfigError(f"the run {last.id} has an agent of the kind {last.agent}, not {agent}")
    if state.goal.status == "complete" and goal is None:
        raise ConfigError(f"the run {last.id} has completed its goal; give it a new one to go on")
    return last


def _settings(opened: Opened, yolo: bool, home: Home) -> AgentSettings:
    for name, value in opened.options.items():
        if REDACTED in value:
            raise ConfigError(f"the option {name} held a secret, so was not stored; give it again")
    return AgentSettings(
        cwd=Path(opened.cwd),
        model=opened.model,
        max_turns_per_step=opened.max_turns_per_step,
        yolo=yolo,
        options=opened.options,
        home=home,
    )
