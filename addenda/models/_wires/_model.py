"""A model behind HTTP: a preset, a wire and an endpoint, put together."""

import asyncio
import contextlib
import hashlib
import json
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator

import attrs
import httpx
from attrs import evolve

from addenda._util.figures import count
from addenda._util.log import ignoring, note_ignored
from addenda.context._messages import NO_USAGE, Prompt, Reply, Route, Usage
from addenda.errors import ConfigError, JournalError, ModelError
from addenda.events import Waiting
from addenda.models._presets import (
    PRESETS,
    Options,
    base_path_for,
    full_name,
    is_claude,
    preset_for,
)
from addenda.models._prices import input_limit, listed_window, priced
from addenda.models._protocol import Fragment, ModelSettings, Prices
from addenda.models._refusals import adaptations, is_unusable_call
from addenda.models._wires import _chat, _messages, _responses
from addenda.models._wires._access import endpoint_of, endpoint_with_new_key, key_command_of
from addenda.models._wires._catalog import Facts, discover, size_in_name
from addenda.models._wires._wire import Decoder, Json, cache_key, finished, with_tokens_escaped
from addenda.renderers._replies._code import FenceWatch

# Every encoder that was ever released, oldest first. None is changed or removed, since a stored
# session names the one that its requests were made with.
_WIRES = {wire.name: wire for wire in (_chat.WIRE, _messages.WIRE, _responses.WIRE)}
_OPENAI_WITH_MARKERS = re.compile(r"gpt-(5\.[6-9]|[6-9]|\d\d\b)")
_OPENAI_REASONING = re.compile(r"(gpt-([5-9]|\d\d\b)|o\d)(?!.*chat)")
_KEY_SECONDS = 300  # for which a key from a command is used
_CLAUDE_TTLS = PRESETS["anthropic"].cache_ttls
_DEFAULT_OUTPUT, _MOST_OUTPUT = 8192, 32_000  # for the wire on which a cap is mandatory
_BYTES_PER_WAIT = 4000  # about 1,000 tokens, which a slow processor reads in a few minutes


class HttpModel:
    """Asks a server what its model can take, sends it prompts, and streams the replies."""

    def __init__(self, kind: str, name: str, settings: ModelSettings) -> None:
        self._kind, self._name, self._settings = kind, full_name(kind, name), settings
        self._preset = preset_for(kind, name)
        self._wire = [w for w in _WIRES.values() if _family(w.name) == self._preset.wire][-1]
        self._endpoint, self._hosted = endpoint_of(kind, settings)
        self._key_command, self._key_good_until = key_command_of(kind, settings), 0.0
        self._route: Route | None = None
        self._gives_reasons = self._hosted  # for ending a reply
        self._gave_no_reason = False
        self._ttls = self._preset.cache_ttls or (_CLAUDE_TTLS if settings.cache_markers else {})
        if (ttl := settings.cache_ttl) and ttl not in self._ttls:
            choices = " or ".join(self._ttls) or "nothing"
            raise ConfigError(f"{kind} offers {choices} as a cache's lifetime, not {ttl!r:.20}")

    async def describe(self) -> Route:
        if self._route is None:
            preset, name = self._preset, self._name
            facts = await self._discover()
            # This also loads the price data, which takes a while, off the event loop.
            listed = await asyncio.to_thread(listed_window, preset.price_provider, name)
            options = self._options(facts)
            self._route = Route(
                self._kind,
                name,
                context_limit=input_limit(name, facts.window) or listed,
                actions="native" if facts.native_tools else "fenced",
                vision=preset.vision if facts.vision is None else facts.vision,
                wire=self._wire.name,
                wire_options=_stated(options),
                cache_seconds=self._cache_seconds(options),
                cache_minimum=next((n for p, n in preset.cache_minimums if re.search(p, name)), 0),
                image_limit=facts.max_images,
                parameters=facts.parameters or size_in_name(name),
            )
        return self._route

    async def resume(self, stored: Route) -> Route:
        """The route for a stored session. Its wire and options hold, whatever the server says."""
        route = await self.describe()
        wire = _WIRES.get(stored.wire or "")
        if not wire or _family(wire.name) != self._preset.wire:
            return route
        try:
            kept = Options(**json.loads(stored.wire_options))
        except (ValueError, TypeError) as error:
            note_ignored(error)
            return route
        now, asked = Options(**json.loads(route.wire_options)), self._settings
        options = evolve(
            kept,
            # Only a wire that needs a cap keeps one that is no longer asked for.
            max_tokens=asked.max_output_tokens
            or (now.max_tokens and (kept.max_tokens or now.max_tokens)),
            cache_ttl=asked.cache_ttl,
            llama_cpp=kept.llama_cpp and now.llama_cpp,  # another server would refuse its fields
            extra_body=now.extra_body,
            without=[path for path in kept.without if path != "store"],  # which 0.2 could drop
            markers=kept.markers if asked.cache_markers is None else asked.cache_markers,
        )
        stated = stored.wire_options if options == kept else _stated(options)
        self._wire, self._route = wire, evolve(route, wire=wire.name, wire_options=stated)
        return self._route

    async def stream(self, prompt: Prompt) -> AsyncGenerator[Fragment | Reply, None]:
        """Stream the reply, and adapt the request's form if the server refuses it.

        The form that then works is kept, and `describe` returns it from then on.
        """
        route, may_renew_key = await self.describe(), bool(self._key_command)
        first = route
        while True:
            has_begun = False
            try:
                async with contextlib.aclosing(self._exchange(route, prompt)) as parts:
                    async for part in parts:
                        if not has_begun and route is not first:
                            self._route = route
                        has_begun = True
                        if isinstance(part, Reply):
                            await self._learn_window()
                        yield part
                return
            except ModelError as error:
                if is_unusable_call(error):
                    yield Reply(stop="invalid", usage=NO_USAGE)
                    return
                if has_begun:
                    raise
                if error.fault == "auth" and may_renew_key:
                    self._key_good_until, may_renew_key = 0, False
                elif adapted := _adapted(route, prompt, error):
                    route = adapted
                else:
                    raise

    async def _exchange(
        self, route: Route, prompt: Prompt
    ) -> AsyncGenerator[Fragment | Reply, None]:
        await self._have_key()
        body, decoder = encode(route, prompt), self._wire.decoder()
        assert body
        # Only a reply's first fence runs, so the stream can be left as soon as that closes. Most
        # servers send their token counts last, so this is done only for one that sends them early.
        acts_by_fence = prompt.system.block and prompt.system.actions == "fenced"
        options = Options(**json.loads(route.wire_options))
        cell = FenceWatch() if acts_by_fence and options.llama_cpp else None
        has_cell, first_words = False, _chat.prefilled(options, prompt)
        unshown = [Fragment("text", first_words)] if first_words else []
        async with contextlib.aclosing(self._post(body, prompt)) as events:
            async for event in events:
                with self._decoding():
                    fragments = [fragment for fragment in decoder.feed(event) if fragment.text]
                self._report_reading(event)
                for fragment in (*unshown, *fragments):
                    yield fragment
                unshown = []
                text = "".join(fragment.text for fragment in fragments if fragment.kind == "text")
                if cell and cell.is_closed_by(text) and decoder.reply().usage.input:
                    has_cell = True
                    break
                if decoder.finished:
                    await _read_to_the_end(events)
                    break
        with self._decoding():
            if not has_cell:
                self._check_whole(decoder)
            reply = decoder.reply()
        prices = self._settings.prices or (Prices(0, 0) if self._preset.free else None)
        provider, ttl = self._preset.price_provider, self._settings.cache_ttl
        usage = priced(_plausible(reply.usage), provider, self._name, ttl, prices)
        text = first_words + reply.text.removeprefix(first_words)
        yield evolve(reply, text=text, usage=usage, body_hash=hashlib.sha256(body).hexdigest())

    def _post(self, body: bytes, prompt: Prompt) -> AsyncGenerator[Json, None]:
        base = httpx.URL(self._endpoint.base_url).path.rstrip("/")
        path = f"{base_path_for(self._kind, self._name, base)}/{self._wire.path}"
        header = self._preset.cache_key_header
        headers = {header: cache_key(prompt)} if header else {}
        return self._endpoint.post(path, body, first_wait=self._reading_time(body), headers=headers)

    def _check_whole(self, decoder: Decoder) -> None:
        """Raise unless the server has vouched for its reply.

        A gateway may end a broken stream in good form, but without a reason. A few servers never
        give one. A server is taken for one of those when its first two replies both lack it.
        """
        if not decoder.whole:
            raise ModelError("ended its stream before the reply was whole", "transient")
        if decoder.reason:
            self._gives_reasons = True
        elif self._gives_reasons or not self._gave_no_reason:
            self._gave_no_reason = True
            raise ModelError(
                "ended its stream without saying that the reply was whole", "transient"
            )

    async def _have_key(self) -> None:
        if self._key_command and time.time() >= self._key_good_until:
            self._endpoint = await asyncio.to_thread(
                endpoint_with_new_key, self._kind, self._settings, self._key_command
            )
            self._key_good_until = time.time() + _KEY_SECONDS

    async def _discover(self) -> Facts:
        await self._have_key()
        return await discover(self._kind, self._name, self._endpoint, hosted=self._hosted)

    async def _learn_window(self) -> None:
        """Ask Ollama or LM Studio again for the model's window, if it is still unknown.

        These servers load a model at its first request, and only then know its window.
        """
        route = await self.describe()
        if self._kind in ("ollama", "lmstudio") and route.context_limit is None:
            with ignoring(ModelError):
                self._route = evolve(route, context_limit=(await self._discover()).window)

    def _reading_time(self, body: bytes) -> float | None:
        """The seconds to wait for the first event from a server of the user's own, else None.

        Such a server may be silent for as long as it takes to read the prompt.
        """
        waits = 1 + len(body) // _BYTES_PER_WAIT
        return self._settings.idle_timeout * waits if self._preset.free else None

    def _report_reading(self, event: Json) -> None:
        cached, done, total = (
            count(event, "prompt_progress", name) or 0 for name in ("cache", "processed", "total")
        )
        if total > cached and (report := self._settings.on_waiting):
            report(Waiting("reading the prompt", max(done - cached, 0), total - cached, "tokens"))

    @contextlib.contextmanager
    def _decoding(self) -> Iterator[None]:
        with self._endpoint.as_model_errors():
            try:
                yield
            except (TypeError, AttributeError, LookupError, RecursionError) as error:
                raise ModelError(f"sent a malformed event ({error!r})", "transient") from None

    def _cache_seconds(self, options: Options) -> int | None:
        ttls = self._ttls if self._preset.hosted or options.markers else {}
        if self._kind == "openai" and not _OPENAI_WITH_MARKERS.match(self._name):
            return 1800 if self._settings.cache_ttl == "12h" else 300  # the least that they keep
        return ttls.get(self._settings.cache_ttl or next(iter(ttls), ""))

    def _options(self, facts: Facts) -> Options:
        settings, name, own = self._settings, self._name, self._preset.options
        options = evolve(
            own,
            max_tokens=settings.max_output_tokens or own.max_tokens,
            cache_ttl=settings.cache_ttl,
            llama_cpp=facts.llama_cpp and self._preset.wire == "chat",
            extra_body={**(facts.sampling or own.extra_body or {}), **settings.extra_body} or None,
        )
        reasons = bool(_OPENAI_REASONING.match(name.removeprefix("openai.")))
        match self._preset.wire:
            case "messages":
                cap = options.max_tokens or min(facts.max_output or _DEFAULT_OUTPUT, _MOST_OUTPUT)
                options = evolve(options, max_tokens=cap, thinking=facts.adaptive_thinking)
            case "responses" if self._kind == "openai":
                # On models with markers a key would only keep sessions from sharing the anchor.
                markers = bool(_OPENAI_WITH_MARKERS.match(name))
                key = None if markers else "prompt_cache_key"
                options = evolve(options, markers=markers, cache_key_field=key, thinking=reasons)
            case "responses":
                options = evolve(options, thinking=reasons)
            case "chat" if self._kind in ("openrouter", "litellm"):
                options = evolve(options, markers=is_claude(name))
            case "chat" if self._kind == "chat" and reasons:
                options = evolve(options, max_tokens_field="max_completion_tokens", alternate=False)
        asked = settings.cache_markers
        return options if asked is None else evolve(options, markers=asked)


def _adapted(route: Route, prompt: Prompt, error: ModelError) -> Route | None:
    """A route whose options are changed as the refusal asks, or None if no change helps.

    No change is ever taken back, so the tries come to an end.
    """
    for options in adaptations(Options(**json.loads(route.wire_options)), error):
        changed = evolve(route, wire_options=_stated(options))
        if encode(changed, prompt) != encode(route, prompt):
            return changed
    return None


def encode(route: Route, prompt: Prompt) -> bytes | None:
    """The body of a request, or None for a route whose wire is not one of ours."""
    if not (wire := _WIRES.get(route.wire or "")):
        if route.wire and _family(route.wire) in map(_family, _WIRES):
            raise JournalError(f"the session uses the wire {route.wire}; upgrade addenda")
        return None
    try:
        options = Options(**json.loads(route.wire_options))
        caps = (prompt.max_output or options.max_tokens, prompt.constraint.max_tokens)
        options = evolve(options, max_tokens=min(filter(None, caps), default=None))
        prompt = with_tokens_escaped(prompt) if options.escape_tokens else prompt
        body = finished(wire.encode(route.model, options, prompt), options)
    except (ValueError, TypeError, AttributeError, LookupError, RecursionError) as error:
        raise ModelError(f"the stored prompt cannot be encoded ({error!r:.200})") from error
    return json.dumps(body, ensure_ascii=False).encode("utf-8", "backslashreplace")


def _stated(options: Options) -> str:
    plain = Options()
    return json.dumps(
        attrs.asdict(options, filter=lambda field, value: value != getattr(plain, field.name))
    )


def _family(wire: str) -> str:
    """A wire's name without its version, such as "chat" for "chat/1"."""
    return wire.partition("/")[0]


def _plausible(usage: Usage) -> Usage:
    if usage.input is None:
        return usage
    if (cached := (usage.cache_read or 0) + (usage.cache_write or 0)) > usage.input:
        return evolve(usage, input=usage.input + cached)  # a gateway that counts as Messages does
    # No prompt is empty, so zeros come from a server that does not count.
    return usage if usage.input else Usage(cost=usage.cost)


async def _read_to_the_end(events: AsyncIterator[object]) -> None:
    """Read the rest of a finished stream, so that the connection can be used again.

    A server that lingers is not waited for.
    """
    with ignoring(TimeoutError, ModelError, httpx.HTTPError):
        async with asyncio.timeout(0.1):
            await anext(events, None)
