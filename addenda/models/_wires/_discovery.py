"""What a server says of its models."""

from typing import Any
from urllib.parse import quote

from attrs import evolve, frozen

from addenda._util.figures import count, field_at
from addenda.models._wires._http import Endpoint

_WINDOW_FIELDS = ("max_input_tokens", "context_length", "context_window", "max_model_len")


@frozen
class Facts:
    window: int | None = None
    max_output: int | None = None
    native_tools: bool = True
    adaptive_thinking: bool = False
    llama_cpp: bool = False


async def discover(kind: str, model: str, endpoint: Endpoint, *, hosted: bool) -> Facts:
    if not hosted and kind != "ollama":
        props = await endpoint.get("/props")  # llama.cpp, whichever wire it is spoken to in
        if window := count(props, "default_generation_settings", "n_ctx"):
            # A template may show the model its tools, and yet have no way to write a call.
            needed = ("supports_tools", "supports_tool_calls")
            native = all(field_at(props, "chat_template_caps", n) is not False for n in needed)
            return Facts(window, native_tools=native, llama_cpp="build_info" in props)
    if kind == "anthropic":
        return facts_in(await endpoint.get(f"models/{quote(model, safe='')}", offered=True))
    if kind == "ollama":
        return await _ask_ollama(model, endpoint)
    if kind in ("openai", "gemini"):  # their lists have no limits
        return Facts()
    return facts_in((await list_models(kind, endpoint)).get(model))


async def list_models(kind: str, endpoint: Endpoint) -> dict[str, Any]:
    listing = await (
        endpoint.get("models", limit="1000")
        if kind == "anthropic"
        else endpoint.get("models", offered=kind != "chat")
    )
    named = (entry for entry in _list_at(listing, "data") if isinstance(field_at(entry, "id"), str))
    return {entry["id"].removeprefix("models/"): entry for entry in named}


def facts_in(entry: Any) -> Facts:
    parameters = field_at(entry, "supported_parameters")
    adaptive = field_at(entry, "capabilities", "thinking", "types", "adaptive", "supported")
    return Facts(
        window=next(filter(None, (count(entry, field) for field in _WINDOW_FIELDS)), None),
        max_output=count(entry, "max_tokens"),
        native_tools=not isinstance(parameters, list) or "tools" in parameters,
        adaptive_thinking=adaptive is True,
    )


async def _ask_ollama(model: str, endpoint: Endpoint) -> Facts:
    """Only a loaded model has a window; the model's own maximum is seldom what is in force."""
    abilities = field_at(
        await endpoint.get("/api/show", body={"model": model}, offered=True), "capabilities"
    )
    loaded = _list_at(await endpoint.get("/api/ps", offered=True), "models")
    entry = next((m for m in loaded if field_at(m, "name") in (model, f"{model}:latest")), None)
    native = not isinstance(abilities, list) or "tools" in abilities
    return evolve(facts_in(entry), native_tools=native)


def _list_at(value: Any, key: str) -> list[Any]:
    return found if isinstance(found := field_at(value, key), list) else []
