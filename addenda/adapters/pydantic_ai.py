"""A live, cached state for a pydantic-ai agent, as a capability."""

import contextlib
import copy
import dataclasses
from collections.abc import AsyncGenerator, Callable, Mapping
from typing import Any, Self

from addenda._util.extras import require
from addenda.adapters._source import TOOL_DESCRIPTION, TOOL_NAME, Given, Source
from addenda.context._data._plain import Data
from addenda.errors import ConfigError
from addenda.sandbox import Sandbox

require("pydantic-ai", "addenda.adapters.pydantic_ai")

from pydantic_ai import FunctionToolset, RunContext, Tool
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.messages import (
    DataCapabilityPart,
    ModelMessage,
    ModelRequest,
    ModelResponse,
    OperatorSource,
    UserPromptPart,
    post_compaction_window,
)
from pydantic_ai.models import Model, ModelRequestContext, StreamedResponse
from pydantic_ai.models.wrapper import WrapperModel

__all__ = ["LiveState"]


@dataclasses.dataclass(kw_only=True)
class _Update(DataCapabilityPart[str], namespace="addenda", name="update", tag="update"):
    """An update as the history stores it. As a user's words, it would be shown in their browser."""


class LiveState(AbstractCapability[Any]):
    """Keeps the model up to date on `state`: `Agent(..., capabilities=[LiveState(state)])`.

    `state` is a mapping, or a function from the `RunContext` to one. With `sandbox`, given in the
    same way, the model gets a tool that runs Python there, and the state is its `session`.
    """

    def __init__(
        self,
        state: Given[Mapping[str, object], RunContext[Any]] | None = None,
        *,
        sandbox: Given[Sandbox, RunContext[Any]] | None = None,
    ) -> None:
        self._source = Source(state, sandbox)
        self._step: tuple[Data, list[ModelMessage]] | None = None  # its state and stored history

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="innermost")

    def get_instructions(self) -> str:
        return self._source.system

    def get_toolset(self) -> FunctionToolset[Any] | None:
        if not self._source.has_sandbox:
            return None

        async def run(ctx: RunContext[Any], code: str) -> str:
            return await self._source.arun(ctx, code)

        tool = Tool(run, name=TOOL_NAME, description=TOOL_DESCRIPTION, sequential=True)
        return FunctionToolset([tool])

    async def for_run(self, ctx: RunContext[Any]) -> Self:
        return copy.copy(self)

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        self._step = await self._source.aread(ctx), ctx.messages
        return request_context

    def get_wrapper_model(self, model: Model) -> Model:
        inner: object = model
        while isinstance(inner, WrapperModel):
            if isinstance(inner, _UpdatedModel):
                raise ConfigError("a run takes only one LiveState; give it all of the state")
            inner = inner.wrapped
        # Only the model sees the messages after every history processor, hook and compaction.
        return _UpdatedModel(model, self._with_update)

    def _with_update(self, messages: list[ModelMessage]) -> list[ModelMessage]:
        if self._step is None:
            raise ConfigError("LiveState cannot update a request that is sent from outside its run")
        (state, stored), messages = self._step, [*map(_as_sent, messages)]
        if not isinstance(last := messages[-1], ModelRequest):  # a paused reply goes on
            return messages
        if not (update := self._source.update(state, _contents(messages))):
            return messages
        sent = dataclasses.replace(last, parts=[*last.parts, UserPromptPart(update)])
        # An earlier attempt at this request may have stored the same update.
        if isinstance(request := stored[-1], ModelRequest) and not any(
            isinstance(part, _Update) and part.content == update for part in request.parts
        ):
            request.parts = [*request.parts, _Update(content=update, source=OperatorSource())]
        return [*messages[:-1], sent]


class _UpdatedModel(WrapperModel):
    """Adds the update before the messages are prepared, as they will be when they come again.

    It looks again as they are sent only if they have changed since, as by another wrapper.
    """

    def __init__(
        self, model: Model, with_update: Callable[[list[ModelMessage]], list[ModelMessage]]
    ) -> None:
        super().__init__(model)
        self._with_update = with_update
        self._prepared: list[object] | None = None

    def prepare_messages(
        self, messages: list[ModelMessage], *args: Any, **kwargs: Any
    ) -> list[ModelMessage]:
        prepared = super().prepare_messages(self._with_update(messages), *args, **kwargs)
        self._prepared = _contents(prepared)
        return prepared

    async def request(
        self, messages: list[ModelMessage], *args: Any, **kwargs: Any
    ) -> ModelResponse:
        return await super().request(self._to_send(messages), *args, **kwargs)

    @contextlib.asynccontextmanager
    async def request_stream(
        self, messages: list[ModelMessage], *args: Any, **kwargs: Any
    ) -> AsyncGenerator[StreamedResponse]:
        async with super().request_stream(self._to_send(messages), *args, **kwargs) as stream:
            yield stream

    def _to_send(self, messages: list[ModelMessage]) -> list[ModelMessage]:
        return messages if _contents(messages) == self._prepared else self._with_update(messages)


def _as_sent(message: ModelMessage) -> ModelMessage:
    """A message with its updates as plain text, without the frame that pydantic-ai would add."""
    if isinstance(message, ModelRequest) and any(isinstance(p, _Update) for p in message.parts):
        parts = [UserPromptPart(p.content) if isinstance(p, _Update) else p for p in message.parts]
        return dataclasses.replace(message, parts=parts)
    return message


def _contents(messages: list[ModelMessage]) -> list[object]:
    requests = (m for m in post_compaction_window(messages) if isinstance(m, ModelRequest))
    return [getattr(part, "content", None) for request in requests for part in request.parts]
