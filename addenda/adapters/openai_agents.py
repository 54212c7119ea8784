"""A live, cached state for an agent of OpenAI's Agents SDK, as the options of a run."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any, TypedDict

from addenda._util.aio import awaited
from addenda._util.extras import require
from addenda.adapters._source import TOOL_DESCRIPTION, TOOL_NAME, Given, Source
from addenda.sandbox import Sandbox

require("openai-agents", "addenda.adapters.openai_agents")

from agents import RunConfig, RunContextWrapper, RunHooks, Session, Tool, function_tool
from agents.lifecycle import RunHooksBase
from agents.run_config import CallModelData, CallModelInputFilter, ModelInputData

__all__ = ["LiveState"]


class _Options(TypedDict):
    session: Session | None
    run_config: RunConfig
    hooks: RunHooks[Any]


class LiveState:
    """Keeps the model up to date on `state`: `Runner.run(agent, text, **live.options(session))`.

    `state` is a mapping, or a function from the run's context to one. With `sandbox`, given in the
    same way, the state is its `session`, and `tools` has a tool that runs Python there.
    """

    def __init__(
        self,
        state: Given[Mapping[str, object], Any] | None = None,
        *,
        sandbox: Given[Sandbox, Any] | None = None,
    ) -> None:
        source = self._source = Source(state, sandbox)

        @function_tool(name_override=TOOL_NAME, description_override=TOOL_DESCRIPTION)
        async def run(wrapper: RunContextWrapper[Any], code: str) -> str:
            return await source.arun(wrapper.context, code)

        self.tools: list[Tool] = [run] if source.has_sandbox else []

    def options(
        self,
        session: Session | None = None,
        *,
        run_config: RunConfig | None = None,
        hooks: RunHooks[Any] | None = None,
    ) -> _Options:
        """The keywords for one run. Your own `run_config` and `hooks` go here, and still apply."""
        config = run_config or RunConfig()
        run = _Run(self._source, session, config.call_model_input_filter, hooks or RunHooks())
        config = dataclasses.replace(config, call_model_input_filter=run.filter)
        return {"session": session, "run_config": config, "hooks": run}


class _Run(RunHooks[Any]):
    """One run's input filter and hooks.

    The runner forgets what a filter adds. So the filter puts the run's earlier updates back, and a
    hook stores each in the session, just before the runner stores the reply to it.
    """

    def __init__(
        self,
        source: Source,
        session: Session | None,
        own_filter: CallModelInputFilter | None,
        own_hooks: RunHooks[Any],
    ) -> None:
        self._source, self._session = source, session
        self._own_filter, self._own_hooks = own_filter, own_hooks
        # The runner's input, and the same with our updates: as last answered, and as last asked.
        self._answered: tuple[list[Any], list[Any]] = ([], [])
        self._asked = self._answered
        self._added: list[Any] = []
        for name in dir(RunHooksBase):
            if name.startswith("on_") and name != "on_llm_end":
                setattr(self, name, getattr(own_hooks, name))

    async def filter(self, data: CallModelData[Any]) -> ModelInputData:
        given, (earlier, updated) = data.model_data.input, self._answered
        items = given
        if given[: len(earlier)] == earlier and given[: len(updated)] != updated:
            items = [*updated, *given[len(earlier) :]]
        sent = ModelInputData(list(items), data.model_data.instructions)
        if self._own_filter:
            sent = await awaited(self._own_filter(dataclasses.replace(data, model_data=sent)))
        update = self._source.update(await self._source.aread(data.context), _read(sent.input))
        self._added = [{"role": "user", "content": update}] if update else []
        self._asked = given, [*items, *self._added]
        instructions = "\n\n".join(filter(None, [sent.instructions, self._source.system]))
        return ModelInputData([*sent.input, *self._added], instructions)

    async def on_llm_end(self, context: RunContextWrapper[Any], agent: Any, response: Any) -> None:
        self._answered, added, self._added = self._asked, self._added, []
        if added and self._session is not None:
            add_items: Any = self._session.add_items
            wants_context = "wrapper" in inspect.signature(add_items).parameters
            await add_items(added, **({"wrapper": context} if wants_context else {}))
        await self._own_hooks.on_llm_end(context, agent, response)


def _read(items: list[Any]) -> list[Any]:
    """The items that the model reads: a compaction stands in for all before it."""
    starts = (at for at, item in enumerate(items) if item.get("type") == "compaction")
    return items[max(starts, default=0) :]
