"""Signed reasoning in a Chat Completions stream, which each gateway sends in a form of its own.

A signature holds only for the whole text, so the fragments are joined before they go back.
"""

from addenda.models._wires._wire import Json

_JOINED = ("text", "summary", "thinking")  # the fields that come in fragments


class PartialReasoning:
    """Gathers OpenRouter's `reasoning_details`, LiteLLM's `thinking_blocks` and Mistral's parts."""

    def __init__(self) -> None:
        self._blocks: dict[str, list[Json]] = {}  # by the field that they came in
        self._pieces: list[str] = []  # of Mistral's thought
        self._signature: str | None = None

    def add(self, delta: Json) -> str:
        """Take one chunk's delta. Gives the text of Mistral's thought, which no other field has."""
        for field in ("reasoning_details", "thinking_blocks"):
            for fragment in delta.get(field) or []:
                _add_fragment(self._blocks.setdefault(field, []), fragment)
        content, known = delta.get("content"), len(self._pieces)
        for part in content if isinstance(content, list) else []:
            if part.get("type") == "thinking":
                self._pieces += ["" + piece.get("text", "") for piece in part["thinking"]]
                self._signature = part.get("signature") or self._signature
        return "".join(self._pieces[known:])

    @property
    def fields(self) -> Json:
        """The fields of the message that goes back."""
        return {field: [*map(_joined, blocks)] for field, blocks in self._blocks.items()}

    @property
    def text(self) -> str:
        """Mistral's thought, to be shown."""
        return "".join(self._pieces)

    @property
    def thought(self) -> Json | None:
        """Mistral's thought as the one part of `content` in which it must go back."""
        if not self.text:
            return None
        signed = {"signature": self._signature} if self._signature else {}
        return {"type": "thinking", "thinking": [{"type": "text", "text": self.text}], **signed}


def _add_fragment(blocks: list[Json], fragment: Json) -> None:
    if not blocks or _starts_another(blocks[-1], fragment):
        blocks.append({})
    last = blocks[-1]
    for key, value in fragment.items():
        if key in _JOINED and value is not None:
            last[key] = last.get(key) or []
            last[key].append("" + value)
        elif value or key not in last:
            last[key] = value


def _starts_another(last: Json, fragment: Json) -> bool:
    """Encrypted data comes whole, and a signature ends a block of thinking."""
    if any(last.get(key) != fragment.get(key) for key in ("type", "index")):
        return True
    is_closed = last.get("data") or (last.get("signature") and "thinking" in last)
    has_more = any(fragment.get(key) for key in ("data", "thinking"))
    ids = {block["id"] for block in (last, fragment) if "id" in block}
    return len(ids) > 1 or bool(is_closed and has_more)


def _joined(block: Json) -> Json:
    return block | {key: "".join(block[key]) for key in _JOINED if block.get(key)}
