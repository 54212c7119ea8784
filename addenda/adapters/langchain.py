"""A live, cached state for an agent of LangChain and LangGraph, as middleware."""

import contextlib
import contextvars
import uuid
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from typing import Any

from attrs import frozen

from addenda._util.extras import require
from addenda.adapters._source import TOOL_DESCRIPTION, TOOL_NAME, Given, Source
from addenda.context._data._plain import Data
from addenda.errors import ConfigError
from addenda.sandbox import Sandbox

require("langchain", "addenda.adapters.langchain")

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain.tools import ToolRuntime
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage
from langchain_core.tools import StructuredTool
from langchain_core.tracers.context import register_configure_hook
from langgraph.graph.message import push_message

__all__ = ["LiveState"]


@frozen
class _Run:
    """What a function is given: the graph's state, and the run's context."""

    state: Any
    context: Any


class LiveState(AgentMiddleware[Any, Any, Any]):
    """Keeps the model up to date on `state`: `create_agent(..., middleware=[LiveState(state)])`.

    `state` is a mapping, or a function that gives one. Its argument has the graph's `state` and the
    run's `context`. With `sandbox`, given in the same way, the model gets a tool that runs Python
    there, and the state is its `session`.
    """

    def __init__(
        self,
        state: Given[Mapping[str, object], _Run] | None = None,
        *,
        sandbox: Given[Sandbox, _Run] | None = None,
    ) -> None:
        source = self._source = Source(state, sandbox)

        def run(code: str, runtime: ToolRuntime[Any, Any]) -> str:
            return source.run(_Run(runtime.state, runtime.context), code)

        async def arun(code: str, runtime: ToolRuntime[Any, Any]) -> str:
            return await source.arun(_Run(runtime.state, runtime.context), code)

        tool = StructuredTool.from_function(run, arun, TOOL_NAME, TOOL_DESCRIPTION)
        self.tools = [tool] if source.has_sandbox else []

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        state = self._source.read(_Run(request.state, request.runtime.context))
        with self._updated(request, state) as updated:
            return handler(updated)

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ModelResponse[Any]:
        state = await self._source.aread(_Run(request.state, request.runtime.context))
        with self._updated(request, state) as updated:
            return await handler(updated)

    @contextlib.contextmanager
    def _updated(self, request: ModelRequest[Any], state: Data) -> Iterator[ModelRequest[Any]]:
        """Give the request with its update. Once it is answered, store that ahead of the reply.

        Middleware cannot ask to be last, so this also checks what the model was really given.
        """
        added = []
        if update := self._source.update(state, _contents(request.messages)):
            mark = {"lc_source": "addenda"}
            added.append(HumanMessage(update, id=str(uuid.uuid4()), additional_kwargs=mark))
        system = _extended(request.system_message or SystemMessage(""), self._source.system)
        token = _WATCHER.set(watcher := _Watcher())
        try:
            yield request.override(system_message=system, messages=[*request.messages, *added])
        finally:
            _WATCHER.reset(token)
        if watcher.prompts and not any(self._is_true(each, state) for each in watcher.prompts):
            raise ConfigError(
                "middleware after LiveState dropped or changed its system text or its updates, so "
                "the model was not told the state. Put LiveState last in the list of middleware"
            )
        for message in added:
            push_message(message)

    def _is_true(self, prompt: list[BaseMessage], state: Data) -> bool:
        has_system = any(self._source.system in message.text for message in prompt)
        return has_system and not self._source.update(state, _contents(prompt))


class _Watcher(BaseCallbackHandler):
    """Keeps the messages that chat models are really given."""

    run_inline = True

    def __init__(self) -> None:
        self.prompts: list[list[BaseMessage]] = []

    def on_chat_model_start(
        self, serialized: dict[str, Any], messages: list[list[BaseMessage]], **_: Any
    ) -> None:
        self.prompts += messages


_WATCHER: contextvars.ContextVar[_Watcher | None] = contextvars.ContextVar("watcher", default=None)
register_configure_hook(_WATCHER, inheritable=True)


def _contents(messages: Iterable[BaseMessage]) -> list[object]:
    return [message.content for message in messages if not isinstance(message, AIMessage)]


def _extended(system: SystemMessage, text: str) -> SystemMessage:
    if isinstance(system.content, str):
        return system.model_copy(update={"content": f"{system.content}\n\n{text}".lstrip()})
    return system.model_copy(update={"content": [*system.content, {"type": "text", "text": text}]})
