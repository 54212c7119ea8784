"""A syrupy extension for prompts, deltas and dicts."""

import re
from typing import Any

from attrs import evolve
from syrupy.extensions.single_file import SingleFileSnapshotExtension, WriteMode

from addenda.context._data._plain import to_plain
from addenda.context._messages import Prompt
from addenda.renderers._dialects._dialects import body_of, dialect_of
from addenda.renderers._for_people import render_prompt
from addenda.renderers._literals import laid_out, literal


class PromptExtension(SingleFileSnapshotExtension):
    """Stores a snapshot as readable text, and masks what differs from run to run in a prompt."""

    _write_mode = WriteMode.TEXT
    file_extension = "txt"

    def serialize(self, data: Any, *, exclude: Any = None, include: Any = None, **_: Any) -> str:
        """Write `data` as text. syrupy's filters choose keys of a dict, or of a prompt's dict."""
        if isinstance(data, Prompt):
            return _masked(_filtered_prompt(data, exclude, include)) + "\n"
        if isinstance(data, str):
            return data + "\n"
        return laid_out(_filtered(to_plain(data), exclude, include)) + "\n"


def _filtered(value: Any, exclude: Any, include: Any, path: tuple[Any, ...] = ()) -> Any:
    def inner(key: Any, item: Any) -> Any:
        return _filtered(item, exclude, include, (*path, (key, type(item))))

    if isinstance(value, dict):
        kept = (key for key in value if _is_kept(key, path, exclude, include))
        return {key: inner(key, value[key]) for key in kept}
    if isinstance(value, list):
        return [
            inner(n, item) for n, item in enumerate(value) if _is_kept(n, path, exclude, include)
        ]
    return value


def _is_kept(key: Any, path: tuple[Any, ...], exclude: Any, include: Any) -> bool:
    is_excluded = exclude and exclude(prop=key, path=path)
    return not is_excluded and (not include or include(prop=key, path=path))


def _filtered_prompt(prompt: Prompt, exclude: Any, include: Any) -> Prompt:
    """Write a prompt's block and sections again, as if its dict never had the filtered keys."""
    if not exclude and not include:
        return prompt
    dialect = dialect_of(prompt.system)
    state = dialect.read_block(prompt.system.block)
    known = _filtered(state, exclude, include)
    system, messages = evolve(prompt.system, block=dialect.render_block(known)), []
    for message in prompt.messages:
        if dialect.advance(state, message):
            now, opens_turn = _filtered(state, exclude, include), message.kind == "turn"
            told = dialect.tell(message.place, known, now, body_of(message), opens_turn=opens_turn)
            known, message = told.state, evolve(message, text=told.text)
        messages.append(message)
    return evolve(prompt, system=system, messages=tuple(messages))


def _masked(prompt: Prompt) -> str:
    text, block = render_prompt(prompt), dialect_of(prompt.system).read_block(prompt.system.block)
    for key in ("id", "access", "env"):
        text = text.replace(f'"{key}": {literal(block.get(key))}', f'"{key}": ...', 1)
    if root := (block.get("workspace") or {}).get("root"):
        text = text.replace(root, "/workspace")
    # Token counts are masked too, since they depend on the length of the masked values.
    return re.sub(
        r'(?m)^(session\["utilization"\](?:\["tokens"\] =| = \{"tokens":)) \d+', r"\1 ...", text
    )
