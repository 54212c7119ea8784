"""Prompts as tokens, in the pieces between which a cache marker can stand."""

import functools
import json
import operator
from collections.abc import Iterator
from typing import Protocol

from attrs import frozen

from addenda._util.sequences import common_length
from addenda.context._api import FRAMING_TOKENS, Message, Prompt, choose_vocabulary, image_tokens
from addenda.errors import ModelError
from addenda.lab._cache._sending import Sender
from addenda.lab._cache._steps import SNAPSHOT
from addenda.models._api import ModelSettings, encode_request


@frozen(eq=False)
class Piece:
    """Equal content is the same object, so that comparing long prompts is quick."""

    content: str | tuple[int, ...]
    tokens: int


class Tokenizer(Protocol):
    """Cuts a prompt into pieces, and counts their tokens."""

    name: str

    def pieces(self, prompt: Prompt) -> list[Piece]: ...

    def shared(self, one: Piece, other: Piece) -> int:
        """How many tokens two pieces start with alike."""


class TextTokenizer:
    """Counts with the project's vocabulary, or else with its estimate."""

    def __init__(self) -> None:
        self._vocabulary = choose_vocabulary()
        self._vocabulary.load(download=False)
        exact = self._vocabulary.wait(60)
        self.name = "tiktoken's o200k_base" if exact else "an estimate of 3.5 bytes a token"
        self._piece = functools.cache(self._make)
        self._of_message: dict[int, tuple[Message, list[Piece]]] = {}
        self._last: tuple[tuple[Message, ...], list[Piece]] = (), []

    def pieces(self, prompt: Prompt) -> list[Piece]:
        system = (prompt.system.tool_description, *prompt.system.parts)
        pieces = [self._piece(text, 0) for text in system if text]
        known, of_known = self._last
        if prompt.messages[: len(known)] != known:  # else only what is new need be looked up
            known, of_known = (), []
        start, pieces = len(pieces), pieces + of_known
        for message in prompt.messages[len(known) :]:
            if id(message) not in self._of_message:  # kept alive there, so that its id is its own
                self._of_message[id(message)] = message, list(self._split(message))
            pieces += self._of_message[id(message)][1]
        self._last = prompt.messages, pieces[start:]
        return pieces

    def shared(self, one: Piece, other: Piece) -> int:
        text = str(one.content)[: common_length(one.content, other.content)]
        return min(self._vocabulary.count(text), one.tokens, other.tokens)

    def count(self, text: str) -> int:
        return self._vocabulary.count(text)

    def size(self, prompt: Prompt) -> int:
        return sum(map(operator.attrgetter("tokens"), self.pieces(prompt)))

    def _split(self, message: Message) -> Iterator[Piece]:
        reasoning = message.opaque.data if message.opaque else ""
        text = reasoning + message.text + "".join(call.arguments for call in message.calls)
        talk, opening, state = text.rpartition(f"\n{SNAPSHOT}")
        yield self._piece(talk if opening else text, FRAMING_TOKENS)
        yield from (self._piece(image.blob, image_tokens(image)) for image in message.images)
        if opening:  # a rival would give its snapshot a content block of its own
            yield self._piece(opening + state, 0)

    def _make(self, text: str, framing: int) -> Piece:
        return Piece(text, self._vocabulary.count(text) + framing)


class ServerTokenizer:
    """Has llama-server apply its own chat template and vocabulary. This touches no cache."""

    name = "the server's own template and vocabulary"

    def __init__(self, sender: Sender, settings: ModelSettings) -> None:
        from addenda.models._servers import endpoint_of

        self._sender, self._endpoint = sender, endpoint_of(sender.route.provider, settings)[0]

    def pieces(self, prompt: Prompt) -> list[Piece]:
        body = json.loads(encode_request(self._sender.route, prompt) or "{}")
        match self._ask("/apply-template", body):
            case {"prompt": str(text)}:
                match self._ask("/tokenize", {"content": text, "add_special": True}):
                    case {"tokens": list(tokens)}:
                        return [Piece(tuple(tokens), len(tokens))]
        raise ModelError("the server did not tokenize a prompt")

    def shared(self, one: Piece, other: Piece) -> int:
        return common_length(one.content, other.content)

    def is_offered(self) -> bool:
        match self._ask("/props", None):
            case {"default_generation_settings": dict(), "chat_template": str()}:
                return True
        return False

    def _ask(self, path: str, body: object) -> object:
        return self._sender.blocking.run(lambda: self._endpoint.get(path, body=body))


def server_tokenizer(sender: Sender, settings: ModelSettings) -> ServerTokenizer | None:
    if sender.route.provider not in ("chat", "llamacpp"):
        return None
    server = ServerTokenizer(sender, settings)
    return server if server.is_offered() else None
