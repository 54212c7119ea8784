"""A scripted agent: it plays prepared replies, for tests and demonstrations."""

import os
from pathlib import Path

from attrs import fields_dict

from addenda._util.text import read_json
from addenda.errors import AddendaError, ConfigError
from addenda.journal._lines import structured
from addenda.supervision._kinds._base import check_options
from addenda.supervision._protocol import AgentSettings, StepResult


class ScriptedAgent:
    """An agent that plays the replies in a JSON file.

    It has only the bare protocol: it keeps no session, and reports no activity.
    """

    def __init__(self, settings: AgentSettings) -> None:
        check_options(settings, ["file"])
        if not (name := settings.options.get("file")):
            raise ConfigError("a scripted agent needs its replies: --agent-option file=FILE")
        self._path = Path(os.path.expanduser(name))
        self._results = iter(_read(self._path))

    async def step(self, prompt: str) -> StepResult:
        if result := next(self._results, None):
            return result
        raise AddendaError(f"the script {self._path} has run out")

    async def inject(self, context: str) -> None:
        """Do nothing, since a script says the same whatever it is told."""

    async def reset(self, seed: str) -> None:
        """Do nothing: the script goes on with its next reply."""


def _read(path: Path) -> list[StepResult]:
    replies = read_json(path, "script")
    if not isinstance(replies, list) or not all(isinstance(r, str | dict) for r in replies):
        raise ConfigError(f'the script {path} must be a list of strings or {{"text": ...}}')
    results = [{"text": reply} if isinstance(reply, str) else reply for reply in replies]
    if unknown := sorted(
        {key for result in results for key in result} - {*fields_dict(StepResult)}
    ):
        raise ConfigError(f"the script {path} has {unknown[0]!r:.40}, which no StepResult has")
    try:
        return structured(results, list[StepResult], "replies")
    except ValueError as error:
        raise ConfigError(f"the script {path}: {error}") from None
