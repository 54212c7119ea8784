"""A syrupy extension for prompts, deltas and dicts."""

import re
from typing import Any

from syrupy.extensions.single_file import SingleFileSnapshotExtension, WriteMode

from addenda.context._api import Prompt, to_plain
from addenda.renderers._api import dialect_of, laid_out, literal, render_prompt


class PromptExtension(SingleFileSnapshotExtension):
    """Stores readable text. What differs from run to run in a prompt is masked."""

    _write_mode = WriteMode.TEXT
    file_extension = "txt"

    def serialize(self, data: Any, **_: Any) -> str:
        if isinstance(data, Prompt):
            return _masked(data) + "\n"
        return (data if isinstance(data, str) else laid_out(to_plain(data))) + "\n"


def _masked(prompt: Prompt) -> str:
    text, block = render_prompt(prompt), dialect_of(prompt.system).read_block(prompt.system.block)
    for key in ("id", "access", "env"):
        text = text.replace(f'"{key}": {literal(block.get(key))}', f'"{key}": ...', 1)
    if root := (block.get("workspace") or {}).get("root"):
        text = text.replace(root, "/workspace")
    # Counts depend on the length of those.
    return re.sub(
        r'(?m)^(session\["utilization"\](?:\["tokens"\] =| = \{"tokens":)) \d+', r"\1 ...", text
    )
