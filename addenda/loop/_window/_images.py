"""Images in a session: taking in the user's, and keeping the prompt to what its provider takes."""

import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from addenda._util.files import PathLike
from addenda.context._data._images import (
    MAX_SOURCE_BYTES,
    Image,
    fitted,
    image_of,
    image_tokens,
    is_kept,
)
from addenda.context._messages import Message, Route, Span
from addenda.context._transcript import Transcript
from addenda.errors import ConfigError, ModelError, StateError
from addenda.events import BreakDeclared, ImagesDropped
from addenda.journal._log import Log
from addenda.loop._requests import Routing
from addenda.models._refusals import Objection

Picture = PathLike | bytes | Image

MOST_GIVEN = 20  # images with one message
# One request's limits at the strictest provider that states any. Base64 adds a third to the bytes.
_MOST_IMAGES, _MOST_BYTES = 100, 20_000_000
_CARRIED_SHARE = 0.35  # of the window, for the images that stay with a gist


def read_images(given: Iterable[Picture]) -> tuple[Image, ...]:
    """Read the user's images, and make each fit to send."""
    pictures = [given] if isinstance(given, str | bytes | os.PathLike | Image) else list(given)
    if len(pictures) > MOST_GIVEN:
        raise ConfigError(f"a message takes at most {MOST_GIVEN} images, not {len(pictures)}")
    return tuple(_read(picture, number) for number, picture in enumerate(pictures, start=1))


def _read(picture: object, number: int) -> Image:
    if isinstance(picture, Image):
        return image_of(picture.data)
    if not isinstance(picture, str | os.PathLike | bytes):
        raise ConfigError(f"an image must be a path or bytes, not {type(picture).__name__}")
    name = f"image {number}" if isinstance(picture, bytes) else f"{picture!s:.200}"
    try:
        if not isinstance(picture, bytes):
            with Path(picture).expanduser().open("rb") as file:
                picture = file.read(MAX_SOURCE_BYTES + 1)
        return image_of(fitted(picture))
    except OSError as error:
        raise ConfigError(f"cannot read the image {name}: {error.strerror}") from None
    except (StateError, ValueError) as error:
        raise ConfigError(f"{name}: {error}") from None


def images_fit(messages: Sequence[Message], route: Route, share: float = 1) -> bool:
    """Whether these messages take no more than `share` of the images that one request may have."""
    return _fit([image for message in messages for image in message.images], route, share)


def _fit(images: list[Image], route: Route, share: float) -> bool:
    most = max((route.image_limit or _MOST_IMAGES) * share, 1)
    return len(images) <= most and sum(image.size for image in images) <= _MOST_BYTES * share


def still_needed(transcript: Transcript, start: int, stop: int) -> tuple[list[Image], int]:
    """The images that a gist of these messages must carry, and how many more do not fit.

    Those are the open request's, and those that the model has yet to see. The newest fit first.
    """
    messages, route = transcript.messages, transcript.route
    assert route
    seen = max((n for n, message in enumerate(messages) if message.role == "assistant"), default=0)
    wanted = [
        image
        for index, message in enumerate(messages[start:stop], start)
        for image in message.images
        if index >= seen
        or (message.kind in ("turn", "gist") and _is_of_request(message, transcript))
    ]
    kept, room = list(wanted), (route.context_limit or math.inf) * _CARRIED_SHARE
    while kept and not (sum(map(image_tokens, kept)) <= room and _fit(kept, route, 0.5)):
        del kept[0]
    return kept, len(wanted) - len(kept)


def _is_of_request(message: Message, transcript: Transcript) -> bool:
    return bool(transcript.request) and Span.of(message).last.turn >= transcript.request_turn


class PromptImages:
    """Takes images out of the prompt when they would make every later request fail."""

    def __init__(self, log: Log, routing: Routing) -> None:
        self._log, self._routing = log, routing

    def check(self) -> None:
        """Before a request: drop those that this model cannot see, and those that are lost."""
        images = self._log.transcript.images
        if self._routing.route.vision:
            lost = [image for image in images if not is_kept(image)]
            self._drop(lost, "they are no longer in the blob store")
        else:
            self._drop(images, "this model cannot see them")

    def mend(self, objection: Objection, error: ModelError) -> bool:
        """Answer a refusal that is about images. Returns whether it was one."""
        if not (images := self._log.transcript.images):
            return False
        unseen = self.unseen
        if objection == "too many images":
            self._routing.limit_images(len(images) - 1)
        elif objection == "any image" and len(unseen) in (0, len(images)):
            self._routing.limit_images(0)
        elif objection in ("any image", "one image"):  # it has taken others, so it can see
            self._drop(unseen or images, f"the provider refused them: {error}")
        else:
            return False
        return True

    @property
    def unseen(self) -> list[Image]:
        """The images that have come since the model's last reply."""
        messages = self._log.transcript.messages
        replies = (index for index, message in enumerate(messages) if message.role == "assistant")
        return [image for m in messages[max(replies, default=0) :] for image in m.images]

    def _drop(self, images: list[Image], why: str) -> None:
        if images:
            log = self._log
            first = next(
                i for i, m in enumerate(log.transcript.messages) if set(m.images) & {*images}
            )
            log.record(BreakDeclared("images", sum(log.meter.sizes()[first + 1 :])))
            log.record(ImagesDropped(tuple(dict.fromkeys(image.blob for image in images))))
            log.warn(f"{len(images)} of the prompt's images were taken out, since {why}")
