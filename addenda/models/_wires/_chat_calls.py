"""Tool calls, put together from the many ways in which chat servers stream their pieces."""

import json

from attrs import Factory, define

from addenda.errors import ModelError
from addenda.models._wires._wire import Json

MAX_CALLS = 1000


@define
class _Arguments:
    """JSON text that grows. Whether it is whole is known without parsing it for every piece."""

    pieces: list[str] = Factory(list)
    size: int = 0
    whole: bool = False
    _depth: int = 0
    _quoted: bool = False
    _escaped: bool = False

    def __str__(self) -> str:
        return "".join(self.pieces)

    def add(self, piece: str) -> None:
        self.pieces += [piece] if piece else []
        self.size += len(piece)
        for char in piece:
            if self._escaped:
                self._escaped = False
            elif char in '"\\':
                self._quoted ^= char == '"'
                self._escaped = char == "\\"
            elif char in "{}" and not self._quoted:
                self._depth += 1 if char == "{" else -1
                self.whole = not self._depth


@define
class PartialCall:
    """As much of one tool call as has arrived."""

    index: object
    id: str = ""
    name: str = ""
    arguments: _Arguments = Factory(_Arguments)
    extra: Json = Factory(dict)


class PartialCalls:
    """The tool calls of one reply. It works out which call each new piece belongs to."""

    def __init__(self) -> None:
        self.all: list[PartialCall] = []

    def add(self, piece: Json) -> str:
        """Gives the text that `piece` adds to its call's arguments."""
        function = piece.get("function") or {}
        name, text = "" + (function.get("name") or ""), function.get("arguments")
        text = json.dumps(text) if isinstance(text, dict) else "" + (text or "")
        call = self._call_for(piece.get("index"), str(piece.get("id") or ""), name, text)
        if text.startswith("{"):
            so_far = call.arguments
            if so_far.size == 2 and so_far.whole:  # {} was a placeholder
                call.arguments = _Arguments()
            elif so_far.size <= len(text) and text.startswith(str(so_far)):
                text = text[so_far.size :]  # each piece restates all so far
            elif so_far.whole:  # nothing else tells the next call from this one
                call = self._new(PartialCall(call.index, name=name or call.name))
        # A name may be repeated, or come in parts.
        call.name = (name if name.startswith(call.name) else call.name + name)[:200]
        call.arguments.add(text)
        call.extra |= {
            k: v for k, v in piece.items() if v and k not in ("index", "id", "type", "function")
        }
        return text

    def _call_for(self, index: object, call_id: str, name: str, text: str) -> PartialCall:
        """Servers number calls, or give them all 0, or give no number, or no id, or neither."""
        same_index = [c for c in self.all if index is None or c.index in (index, None)]
        call = next((c for c in reversed(same_index) if call_id and c.id == call_id), None)
        if call is None and same_index:
            call, whole = same_index[-1], same_index[-1].arguments.whole
            other_id = call_id and call.id and (name or whole)
            call = None if other_id or (name and text.strip() and whole) else call
        if call is None and self.all and not name:
            last = self.all[-1]  # the number may have gone up with every piece
            call = last if call_id in ("", last.id) and not last.arguments.whole else None
        call = call or self._new(PartialCall(index))
        call.id = call.id or call_id
        return call

    def _new(self, call: PartialCall) -> PartialCall:
        if len(self.all) == MAX_CALLS:
            raise ModelError(f"sent more than {MAX_CALLS:,} tool calls in one reply")
        self.all.append(call)
        return call
