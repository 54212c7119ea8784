"""The arguments and results of tool calls, as a journal holds them: inline, or in a blob."""

from collections.abc import Callable

from attrs import evolve

from addenda import events as ev
from addenda.context._api import Stored
from addenda.journal._blobs import BlobStore
from addenda.renderers._api import literal

INLINE_CHARS = 2000
LOADED_BYTES = 1_000_000  # a larger blob is read only by whoever needs it whole
_PREVIEW_CHARS = 200


def blob_of(event: Stored) -> str | None:
    return event.blob if isinstance(event, ev.ToolStarted | ev.ToolEnded) else None


def preview(payload: str) -> str:
    """What stands in the journal for a payload that is too long. It is a literal too."""
    return literal(f"{payload[:_PREVIEW_CHARS]}... ({len(payload):,} characters)")


def with_blob_loaded(event: Stored, store: BlobStore) -> Stored:
    """The event with its payload in place of the preview, if it is small and still kept."""
    if (name := blob_of(event)) and (data := store.get(name, LOADED_BYTES)) is not None:
        return _with_payload(event, lambda _: data.decode(errors="replace"))
    return event


def with_preview_only(event: Stored) -> Stored:
    """The inverse of `with_blob_loaded`."""
    if not blob_of(event):
        return event
    return _with_payload(event, lambda text: preview(text) if len(text) > INLINE_CHARS else text)


def _with_payload(event: Stored, change: Callable[[str], str]) -> Stored:
    match event:
        case ev.ToolStarted(arguments=arguments):
            return evolve(event, arguments=change(arguments))
        case ev.ToolEnded(result=str(result)):
            return evolve(event, result=change(result))
    return event
