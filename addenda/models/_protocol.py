"""What the loop needs of a model."""

from collections.abc import AsyncIterator
from typing import Literal, Protocol, runtime_checkable

from attrs import field, frozen

from addenda.context._messages import Prompt, Reply, Route


@frozen
class Fragment:
    """Part of a reply, for showing it as it arrives."""

    kind: Literal["text", "reasoning", "code"]
    text: str


@runtime_checkable
class Model(Protocol):
    async def describe(self) -> Route:
        """Which model this is, and what it can take. Asked once, before the first request."""

    def stream(self, prompt: Prompt) -> AsyncIterator[Fragment | Reply]:
        """Any fragments, then the whole reply. Raises `ModelError`; the loop does the retrying."""


@frozen(kw_only=True)
class ModelSettings:
    base_url: str | None = None
    api_key: str | None = field(default=None, repr=False)
    max_output_tokens: int | None = None
    idle_timeout: float = 300
