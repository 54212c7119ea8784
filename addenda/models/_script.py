"""A scripted model: it plays prepared replies, for tests and demonstrations."""

import json
import os
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from attrs import evolve

from addenda._util.text import read_json
from addenda.context._messages import TOOL_NAME, Call, Prompt, Reply, Route
from addenda.errors import ConfigError, ModelError
from addenda.models._protocol import Fragment, ModelSettings
from addenda.renderers._dialects._statements import fenced
from addenda.renderers._replies._code import sound_fence

Line = Mapping[str, Any] | Reply


class ScriptedModel:
    """Plays `replies` in order, and keeps the `prompts` that it was sent.

    Each is `{"text": ...}`, `{"code": ...}` (one cell, or a list of them), both, a `Reply`,
    or a function from the prompt to one of these. When a stopped turn asks for its answer, a reply
    with a cell is not played, and stays the next.
    """

    def __init__(
        self, replies: Iterable[Line | Callable[[Prompt], Line]], *, name: str = "scripted"
    ) -> None:
        self._replies = list(replies)
        self._name = name
        self._played = 0
        self._last: Prompt | None = None
        self._lengths: list[tuple[Prompt | None, int]] = []
        for number, line in enumerate(self._replies, start=1):
            if not callable(line):
                _check(line, f"reply {number} of the script {name}")

    @property
    def prompts(self) -> list[Prompt]:
        """The prompt of each request so far, in order."""
        prompts, whole = [], self._last
        for last_before_break, length in reversed(self._lengths):
            assert whole
            prompts.append(evolve(whole, messages=whole.messages[:length]))
            whole = last_before_break or whole
        return prompts[::-1]

    async def describe(self) -> Route:
        return Route("script", self._name)

    async def stream(self, prompt: Prompt) -> AsyncIterator[Fragment | Reply]:
        # Only lengths are kept while prompts grow, or a long session would take quadratic memory.
        broke = self._last is not None and not prompt.extends(self._last)
        self._lengths.append((self._last if broke else None, len(prompt.messages)))
        self._last = prompt
        if self._played == len(self._replies):
            raise ModelError(f"the script {self._name} has run out after {self._played} replies")
        line = self._replies[self._played]
        self._played += 1
        reply = _as_reply(line(prompt) if callable(line) else line, prompt)
        if prompt.constraint.cells == "ruled out" and (reply.calls or sound_fence(reply.text)):
            self._played -= 1
            raise ModelError(f"the script {self._name} has a cell next, and cells are ruled out")
        if reply.text:
            yield Fragment("text", reply.text)
        yield reply


def create(name: str, settings: ModelSettings) -> ScriptedModel:
    path = Path(os.path.expanduser(name))
    replies = read_json(path, "script")
    if not isinstance(replies, list):
        raise ConfigError(f'the script {path} must be a list of {{"code": ...}} or {{"text": ...}}')
    return ScriptedModel(replies, name=path.name)


def _check(line: object, where: str) -> None:
    if isinstance(line, Reply):
        return
    if not isinstance(line, Mapping) or not line or line.keys() - {"code", "text"}:
        raise ConfigError(f'{where} must have "code", "text" or both, and nothing else')
    if not all(isinstance(part, str) for part in (line.get("text", ""), *_cells(line))):
        raise ConfigError(f'{where} needs a string as "text", and one or a list of them as "code"')


def _cells(line: Mapping[str, Any]) -> list[str]:
    code = line.get("code", [])
    return code if isinstance(code, list) else [code]


def _as_reply(line: Line, prompt: Prompt) -> Reply:
    if isinstance(line, Reply):
        return line
    text, cells = line.get("text", ""), _cells(line)
    if prompt.system.tool_description is None:
        return Reply("\n".join(filter(None, [text, *map(fenced, cells)])))
    calls = (
        Call(f"call_{len(prompt.messages)}_{index}", TOOL_NAME, json.dumps({"code": code}))
        for index, code in enumerate(cells)
    )
    return Reply(text, tuple(calls))
