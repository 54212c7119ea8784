"""What an experiment is about to send, for the user to agree to."""

from collections.abc import Iterable, Sequence

from attrs import frozen

from addenda.context._api import Route, Usage
from addenda.lab._cache._simulator import Use
from addenda.models._api import PRESETS, ModelSettings, Prices, priced


@frozen
class Bill:
    """What is about to be sent. Dollars are None where the model's prices are unknown."""

    model: str
    requests: int
    tokens: int
    predicted_dollars: float | None
    uncached_dollars: float | None


def bill_for(route: Route, settings: ModelSettings, uses: Sequence[Use]) -> Bill:
    preset = PRESETS.get(route.provider)
    free = route.provider == "local" or (preset and preset.free)
    prices = settings.prices or (Prices(0, 0) if free else None)

    def dollars(usages: Iterable[Usage]) -> float | None:
        provider = preset.price_provider if preset else None
        costs = [priced(u, provider, route.model, settings.cache_ttl, prices).cost for u in usages]
        return None if None in costs else sum(cost or 0 for cost in costs)

    output = settings.max_output_tokens
    return Bill(
        f"{route.provider}:{route.model}",
        len(uses),
        sum(use.tokens for use in uses),
        dollars(Usage(use.tokens, use.cached, use.written, output) for use in uses),
        dollars(Usage(use.tokens, 0, use.tokens, output) for use in uses),
    )
