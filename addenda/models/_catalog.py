"""Lists of models with their limits and prices: the endpoint's, else the price data's."""

import hashlib
import json
import re
import time
from typing import Literal

import cattrs
from attrs import frozen

from addenda._util.files import state_folder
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
from addenda.models._wires._discovery import discover, facts_in, list_models
from addenda.models._wires._http import Endpoint

CACHE_SECONDS = 300
_CACHE_FORMAT = 1
# The price data also has models that these kinds do not serve.
_SERVED = {
    "bedrock": r"openai\.",
    "bedrock-claude": r"anthropic\.claude-[a-z]",
    "gemini": r"gemini-",
    "vertex": r"gemini-|.*/",
}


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
    """The models, and why they are not the endpoint's own list, if it was asked in vain."""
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
    path = state_folder() / "cache" / f"models-{digest}.json"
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
