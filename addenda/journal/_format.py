"""The format of a session's journal, and how its events refer to blobs.

Images, and the long arguments and results of tool calls, are kept in blobs and not in the journal.
"""

import functools
from collections.abc import Callable

from attrs import evolve

from addenda import events as ev
from addenda.context._data._images import Image
from addenda.context._events import Stored
from addenda.context._messages import Message
from addenda.context._transcript import images_of
from addenda.journal._lines import LineFormat
from addenda.journal._store import Store
from addenda.journal._upgrade import Upgrader
from addenda.renderers._literals import literal

JOURNAL = LineFormat[Stored]("journal", 3, Stored, lambda: Upgrader().upgrade)

INLINE_CHARS = 2000
LOADED_BYTES = 1_000_000  # a larger blob is read only by whoever needs it whole
_PREVIEW_CHARS = 200


def with_images_linked(event: Stored, store: Store) -> Stored:
    """The event as it was read, with images that find their bytes in `store`."""

    def linked(images: tuple[Image, ...]) -> tuple[Image, ...]:
        return tuple(linked_image(image, store) for image in images)

    match event if images_of(event) else None:
        case (
            ev.MessageAdded(message=message)
            | ev.Folded(message=message)
            | ev.Mended(message=Message() as message)
        ) as with_message:
            return evolve(with_message, message=evolve(message, images=linked(message.images)))
        case ev.Undone(messages=messages) as undone:
            return evolve(
                undone, messages=tuple(evolve(m, images=linked(m.images)) for m in messages)
            )
        case (ev.TurnStarted() | ev.CellEnded()) as with_images:
            return evolve(with_images, images=linked(with_images.images))
    return event


def linked_image(image: Image, store: Store) -> Image:
    """An image that finds its bytes in `store`. It keeps them, to have them when it is sent."""
    return evolve(image, source=functools.cache(functools.partial(store.get, image.blob)))


def _payload_blob(event: Stored) -> str | None:
    return event.blob if isinstance(event, ev.ToolStarted | ev.ToolEnded) else None


def preview(payload: str) -> str:
    """The short literal that stands in the journal for a payload that is too long."""
    return literal(f"{payload[:_PREVIEW_CHARS]}... ({len(payload):,} characters)")


def with_blob_loaded(event: Stored, store: Store) -> Stored:
    """The event with its payload in place of the preview, if it is small and still kept."""
    if isinstance(event, ev.ToolEnded) and event.is_parcel:
        return event
    if (name := _payload_blob(event)) and (data := store.get(name, LOADED_BYTES)) is not None:
        return _with_payload(event, lambda _: data.decode(errors="replace"))
    return with_images_linked(event, store)


def with_preview_only(event: Stored) -> Stored:
    """The event with a preview in place of a long payload, which undoes `with_blob_loaded`."""
    if not _payload_blob(event):
        return event
    return _with_payload(event, lambda text: preview(text) if len(text) > INLINE_CHARS else text)


def _with_payload(event: Stored, change: Callable[[str], str]) -> Stored:
    match event:
        case ev.ToolStarted(arguments=arguments):
            return evolve(event, arguments=change(arguments))
        case ev.ToolEnded(result=str(result)):
            return evolve(event, result=change(result))
    return event
