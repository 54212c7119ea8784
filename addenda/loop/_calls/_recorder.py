"""The events that record a tool's call.

Listeners get all of a call, and the journal what it needs. A cell can pass on far more than the
model ever sees, so what is stored is less in three ways:

- Keys are taken out of arguments, results and errors.
- Arguments or a result that are long go to the blob store.
- What a built-in tool read from the workspace is only outlined, and past a few such calls in one
  cell they are only counted. Replay runs those tools again, so it needs neither.
"""

import collections
import itertools
import time
from collections.abc import Mapping, Sequence
from typing import Any

from attrs import evolve, frozen

from addenda import events as ev
from addenda._util.log import ignoring
from addenda._util.secrets import Secrets
from addenda.context._data._parcels import pack
from addenda.context._data._plain import to_rich
from addenda.context._messages import Place
from addenda.errors import StateError
from addenda.journal._format import INLINE_CHARS, preview
from addenda.journal._log import Log
from addenda.renderers._literals import literal, render_arguments
from addenda.renderers._values import cut_text, render_data
from addenda.sandbox._secrets._masks import Masks

MOST_STORED_READS = 50  # calls of each reading tool, in one cell
_SHOWN_CHARS = 1_000_000  # the longest result that listeners get whole
_EXCERPT_CHARS = 20_000  # what they get of a longer one


@frozen
class OpenCall:
    """A call that has started. `unstored` is its start, if the journal has not been given that."""

    place: Place
    number: int
    name: str
    reads_workspace: bool
    started: float
    unstored: ev.ToolStarted | None


@frozen
class Failure:
    """An exception, as its message and as the data from which replay can raise its like."""

    message: str
    classes: tuple[str, ...]
    arguments: list[Any]


class CallRecorder:
    """Turns the start and the end of each call into events."""

    def __init__(self, log: Log, secrets: Secrets, masks: Masks) -> None:
        self._log = log
        self._secrets, self._masks = secrets, masks
        self._numbers = itertools.count(1)
        self._reads = collections.Counter[str]()

    def start(
        self,
        place: Place,
        name: str,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        *,
        reads_workspace: bool,
        may_go_unstored: bool,
    ) -> OpenCall:
        whole = render_arguments(args, kwargs)
        event = ev.ToolStarted(place, next(self._numbers), name, self._masks.hide(whole))
        hidden = render_arguments(*self._hide_in([list(args), dict(kwargs)]))
        stored = evolve(event, arguments=hidden, redacted=hidden != whole)
        self._reads[name] += may_go_unstored
        unstored = stored if may_go_unstored and self._reads[name] > MOST_STORED_READS else None
        self._log.record_as(event, *([] if unstored else [self._fitted_start(stored)]))
        return OpenCall(place, event.call, name, reads_workspace, time.monotonic(), unstored)

    def returned(self, call: OpenCall, result: object, *, ran: bool) -> None:
        shown = literal(result)
        if len(shown) > _SHOWN_CHARS:
            shown = render_data(result, _EXCERPT_CHARS)
        self._masks.refresh()  # a command may have made a secret, and printed it
        event = self._ended(call, ran, result=self._masks.hide(shown))
        if call.reads_workspace and ran:
            stored = evolve(event, result=literal(_outline(result)), outlined=True)
        else:
            stored = self._with_result(event, self._hide_in(result))
        self._record_end(call, event, stored)

    def ended_cell(self, call: OpenCall, *, ran: bool) -> None:
        """Record a call that ended the cell which made it, and so returned nothing."""
        event = self._ended(call, ran)
        self._record_end(call, event, event)

    def keep_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        """Store a deferred call's whole arguments. Returns their blob, or raises `StateError`."""
        arguments = to_rich([args, kwargs], "the call")
        if literal(self._hide_in(arguments)) != literal(arguments):
            raise StateError("its arguments hold a key, which is never stored")
        if not (blob := self._log.put_blob(pack(arguments, "the call").as_bytes())):
            raise StateError("the blob store has no room for its arguments")
        return blob

    def failed(self, call: OpenCall, failure: Failure, *, ran: bool) -> None:
        event = evolve(
            self._ended(call, ran),
            error=self._masks.hide(failure.message),
            error_classes=failure.classes,
            error_arguments=literal(self._masks.hide_in(failure.arguments)),
        )
        stored = evolve(
            event,
            error=cut_text(self._hide_in(failure.message), _SHOWN_CHARS),
            error_arguments=render_data(self._hide_in(failure.arguments), _SHOWN_CHARS),
        )
        self._record_end(call, event, stored)

    def end_cell(self) -> int:
        """Start counting afresh. Returns how many of the cell's calls were not stored."""
        reads, self._reads = self._reads, collections.Counter()
        return sum(max(count - MOST_STORED_READS, 0) for count in reads.values())

    def _hide_in(self, data: Any) -> Any:
        return self._secrets.hide_in(self._masks.hide_in(data))

    def _ended(self, call: OpenCall, ran: bool, result: str | None = None) -> ev.ToolEnded:
        seconds = round(time.monotonic() - call.started, 4)
        return ev.ToolEnded(call.place, call.number, call.name, result, None, seconds, ran)

    def _with_result(self, event: ev.ToolEnded, result: object) -> ev.ToolEnded:
        """Add the result as stored: plain data as a literal, rich data as a text and a parcel."""
        whole, blob = literal(result), None
        with ignoring(StateError, ValueError):
            if (parcel := pack(result, "the result")).parts is None:
                text, blob = self._fitted(whole)
                return evolve(event, result=text, blob=blob, outlined=text != whole and not blob)
            blob = self._log.put_blob(parcel.as_bytes())
        text = whole if len(whole) <= INLINE_CHARS else preview(whole)
        return evolve(event, result=text, blob=blob, outlined=not blob, is_parcel=True)

    def _record_end(self, call: OpenCall, event: ev.ToolEnded, stored: ev.ToolEnded) -> None:
        if not call.unstored:
            self._log.record_as(event, stored)
        elif event.ran:
            self._log.record_as(event)
        else:  # replay must learn that it is not to run this one
            self._reads[call.name] -= 1
            self._log.record_as(event, self._fitted_start(call.unstored), stored)

    def _fitted_start(self, event: ev.ToolStarted) -> ev.ToolStarted:
        text, blob = self._fitted(event.arguments)
        whole = blob or text == event.arguments
        return evolve(event, arguments=text, blob=blob, redacted=event.redacted or not whole)

    def _fitted(self, payload: str) -> tuple[str, str | None]:
        """What the journal holds of `payload`, and the name of the blob that holds all of it."""
        if len(payload) <= INLINE_CHARS:
            return payload, None
        return preview(payload), self._log.put_blob(payload.encode(errors="replace"))


def _outline(result: object) -> object:
    """The same keys and numbers, with only the size of each text and list."""
    if isinstance(result, dict):
        return {key: _outline(value) for key, value in result.items()}
    if isinstance(result, str | list) and result:
        return f"... {len(result):,} {'characters' if isinstance(result, str) else 'items'}"
    return result
