"""What the kinds share."""

from collections.abc import Callable, Collection

from addenda.context._api import Usage, sendable
from addenda.errors import ConfigError
from addenda.models._api import says_overflow
from addenda.supervision._protocol import Activity, AgentSettings


class PromptedAgent:
    """An agent with sessions and live events, whose only way in is its next prompt."""

    def __init__(self, settings: AgentSettings) -> None:
        self.session_id: str | None = None
        self._settings = settings
        self._context: list[str] = []
        self._tell: Callable[[Activity], None] = lambda _: None

    async def inject(self, context: str) -> None:
        self._context.append(context)

    async def reset(self, seed: str) -> None:
        self.session_id, self._context = None, [seed]

    async def resume(self, session_id: str, spent: Usage) -> None:
        self.session_id = session_id

    def watch(self, listener: Callable[[Activity], None]) -> None:
        self._tell = listener

    def _with_context(self, prompt: str) -> str:
        parts, self._context = [*self._context, prompt], []
        return sendable("\n\n".join(parts)).replace("\0", r"\x00")


def check_options(settings: AgentSettings, known: Collection[str]) -> None:
    if unknown := sorted(settings.options.keys() - set(known)):
        raise ConfigError(f"this agent has no option {unknown[0]!r:.60} ({', '.join(known)})")


def is_overflow(error: str | None) -> bool:
    return bool(error and says_overflow(error))
