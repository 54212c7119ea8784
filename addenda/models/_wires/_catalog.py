"""The models that a server has, with their limits and prices.

`discover` asks a server about one model. `catalog` lists all of a provider's models: from its
endpoint if that answers, else from the price data.
"""

import hashlib
import json
import re
import time
from typing import Any, Literal
from urllib.parse import quote

import cattrs
from attrs import evolve, frozen

from addenda._util.figures import count, field_at
from addenda._util.home import state_folder
from addenda._util.log import ignoring
from addenda.errors import ConfigError, ModelError
from addenda.models._presets import PRESETS, full_name
from addenda.models._prices import (
    BUILT_IN,
    input_limit,
    listed_models,
    listed_prices,
    listed_window,
)
from addenda.models._protocol import ModelSettings, Prices
from addenda.models._wires._access import endpoint_of
from addenda.models._wires._http import Endpoint

_WINDOW_FIELDS = (
    "max_input_tokens",
    "context_length",
    "context_window",
    "max_model_len",
    "max_context_length",
)
_OLLAMAS_SAMPLING = {"temperature": 0.8, "top_p": 0.9}  # for a model that states none
_SAMPLING_LINE = re.compile(r"^(temperature|top_p)\s+(\d{1,3}(?:\.\d+)?)\s*$", re.MULTILINE)
# The Claudes that allow 128,000 tokens of output and think adaptively. Bedrock does not say which.
_ADAPTIVE_CLAUDE = re.compile(r"claude-(?:[a-z]+-(?:[5-9]|\d\d\b)|(?:opus|sonnet)-4-[6-9]\b)")
# As in "3B" or "135m". A name's "1M" is its window, so millions need three digits.
_SIZE_IN_NAME = re.compile(r"(?<![a-z\d.])(\d+(?:\.\d+)?b|\d{3}m)(?![a-z\d])")

CACHE_SECONDS = 300  # for which an endpoint's list is kept
_CACHE_FORMAT = 1
# The price data also has models that these kinds do not serve.
_SERVED = {
    "bedrock": r"openai\.",
    "bedrock-claude": r"anthropic\.claude-[a-z]",
    "gemini": r"gemini-",
    "vertex": r"gemini-|.*/",
}


# What a server says of one model


@frozen
class Facts:
    """What a server says of one model. The defaults stand for what it does not say."""

    window: int | None = None
    max_output: int | None = None
    native_tools: bool = True
    adaptive_thinking: bool = False
    llama_cpp: bool = False
    vision: bool | None = None
    sampling: dict[str, float] | None = None  # the model's own, where a request must repeat it
    max_images: int | None = None  # of one request
    parameters: int | None = None


def size_in_name(model: str) -> int | None:
    """The number of parameters that a name such as "qwen3:4b" states."""
    sizes = _SIZE_IN_NAME.findall(model.lower()[:200])
    return max((int(float(s[:-1]) * (1e9 if s[-1] == "b" else 1e6)) for s in sizes), default=None)


async def discover(kind: str, model: str, endpoint: Endpoint, *, hosted: bool) -> Facts:
    if not hosted and kind != "ollama":
        props = await endpoint.get("/props")  # llama.cpp, whichever wire it is spoken to in
        if window := count(props, "default_generation_settings", "n_ctx"):
            # A template may show the model its tools, and yet have no way to write a call.
            needed = ("supports_tools", "supports_tool_calls")
            native = all(field_at(props, "chat_template_caps", n) is not False for n in needed)
            vision = field_at(props, "modalities", "vision") is True
            served = _list_at(await endpoint.get("models"), "data")
            return Facts(
                window,
                native_tools=native,
                llama_cpp="build_info" in props,
                vision=vision,
                parameters=count(served[0], "meta", "n_params") if len(served) == 1 else None,
            )
    if kind == "bedrock-claude":
        is_adaptive = bool(_ADAPTIVE_CLAUDE.search(model))
        most = 128_000 if is_adaptive else 64_000 if "-4-5" in model else None
        return Facts(max_output=most, adaptive_thinking=is_adaptive)
    if kind == "anthropic":
        return facts_in(await endpoint.get(f"models/{quote(model, safe='')}", offered=True))
    if kind == "ollama":
        return await _ask_ollama(model, endpoint)
    if kind == "lmstudio":  # its list has the model's maximum, which is seldom what is in force
        shown = await endpoint.get(f"/api/v0/models/{model}")
        return Facts(count(shown, "loaded_context_length"), vision=field_at(shown, "type") == "vlm")
    if not PRESETS[kind].lists_models:
        return Facts()
    return facts_in((await list_models(kind, endpoint)).get(model))


async def list_models(kind: str, endpoint: Endpoint) -> dict[str, Any]:
    listing = await (
        endpoint.get("models", limit="1000")
        if kind == "anthropic"
        else endpoint.get("models", offered=kind != "chat")
    )
    entries = listing if isinstance(listing, list) else _list_at(listing, "data")  # as at Together
    named = (entry for entry in entries if isinstance(field_at(entry, "id"), str))
    return {entry["id"].removeprefix("models/"): entry for entry in named}


def facts_in(entry: Any) -> Facts:
    parameters = field_at(entry, "supported_parameters")
    adaptive = field_at(entry, "capabilities", "thinking", "types", "adaptive", "supported")
    sees = field_at(entry, "capabilities", "image_input", "supported")
    sees = field_at(entry, "capabilities", "vision") if sees is None else sees  # Mistral's
    calls = field_at(entry, "capabilities", "function_calling") is not False
    inputs = field_at(entry, "architecture", "input_modalities")
    if isinstance(inputs, list):
        sees = "image" in inputs
    return Facts(
        vision=sees if isinstance(sees, bool) else None,
        window=next(filter(None, (count(entry, field) for field in _WINDOW_FIELDS)), None),
        max_output=count(entry, "max_tokens"),
        native_tools="tools" in parameters if isinstance(parameters, list) else calls,
        max_images=count(entry, "max_images") or None,
        adaptive_thinking=adaptive is True,
    )


async def _ask_ollama(model: str, endpoint: Endpoint) -> Facts:
    """Ask Ollama's own API about the model.

    Only a loaded model has a window; the model's own maximum is seldom what is in force. Ollama's
    Chat Completions sets `temperature` and `top_p` to 1 if a request leaves them out, whatever the
    model's file says, so they are read here to be sent.
    """
    shown = await endpoint.get("/api/show", body={"model": model}, offered=True)
    abilities = field_at(shown, "capabilities")
    stated = _SAMPLING_LINE.findall(str(field_at(shown, "parameters")))
    loaded = _list_at(await endpoint.get("/api/ps", offered=True), "models")
    entry = next((m for m in loaded if field_at(m, "name") in (model, f"{model}:latest")), None)
    return evolve(
        facts_in(entry),
        native_tools=not isinstance(abilities, list) or "tools" in abilities,
        vision=isinstance(abilities, list) and "vision" in abilities,
        parameters=count(shown, "model_info", "general.parameter_count"),
        sampling=_OLLAMAS_SAMPLING | {name: float(value) for name, value in stated},
    )


def _list_at(value: Any, key: str) -> list[Any]:
    return found if isinstance(found := field_at(value, key), list) else []


# Lists of models


@frozen
class Listed:
    """One row of `addenda models`."""

    model: str  # as --model takes it
    context_limit: int | None
    prices: Prices | None
    source: Literal["endpoint", "price data", "built-in"]


async def catalog(
    kind: str, settings: ModelSettings, *, refresh: bool
) -> tuple[list[Listed], str | None]:
    """List a kind's models, with the reason if its endpoint was asked and gave no list."""
    if kind not in PRESETS:
        raise ConfigError(f"{kind!r:.40} has no list of models; these do: {', '.join(PRESETS)}")
    provider, problem = PRESETS[kind].price_provider, None
    try:
        endpoint, hosted = endpoint_of(kind, settings)
        if listed := await _from_endpoint(kind, endpoint, hosted, refresh):
            return listed, None
        problem = f"{endpoint.name} gave no list of models"
    except ModelError as error:
        problem = str(error)
    except ConfigError:
        if not provider or settings.base_url:  # else there is no key, so nobody was asked
            raise
    if not provider:
        raise ModelError(problem or "there is no list")
    return [
        _listed(kind, name, None, "built-in" if (provider, name) in BUILT_IN else "price data")
        for name in listed_models(provider)
        if re.match(_SERVED.get(kind, ""), name)
    ], problem


async def _from_endpoint(
    kind: str, endpoint: Endpoint, hosted: bool, refresh: bool
) -> list[Listed]:
    identity = json.dumps([_CACHE_FORMAT, kind, endpoint.base_url, endpoint.secrets])
    digest = hashlib.sha256(identity.encode()).hexdigest()[:16]
    path = state_folder().model_lists / f"models-{digest}.json"
    with ignoring(Exception):  # a cache that cannot be used is no cache
        if not refresh and 0 <= time.time() - path.stat().st_mtime < CACHE_SECONDS:
            return cattrs.structure(json.loads(path.read_bytes()), list[Listed])
    entries = await list_models(kind, endpoint)
    windows = {name: facts_in(entry).window for name, entry in sorted(entries.items())}
    if list(windows.values()) == [None]:  # a server of one model may say it elsewhere
        windows = {n: (await discover(kind, n, endpoint, hosted=hosted)).window for n in windows}
    listed = [_listed(kind, name, window, "endpoint") for name, window in windows.items()]
    with ignoring(OSError):
        if listed:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            path.write_text(json.dumps(cattrs.unstructure(listed)))
    return listed


def _listed(
    kind: str, name: str, window: int | None, source: Literal["endpoint", "price data", "built-in"]
) -> Listed:
    preset = PRESETS[kind]
    prices = Prices(0, 0) if preset.free else listed_prices(preset.price_provider, name)
    return Listed(
        f"{kind}:{full_name(kind, name)}",
        input_limit(name, window) or listed_window(preset.price_provider, name),
        prices,
        source,
    )
