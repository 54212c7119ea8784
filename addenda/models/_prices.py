"""What a model costs: the price of its tokens, and the rules of its prompt cache.

Prices and window sizes come from the data that is bundled with genai-prices. The cache rules are
what the loop expects of a route, and what the lab simulates. Those of hosted caches are taken from
their makers' documentation.
"""

import datetime
import re
from typing import Any

from attrs import evolve, frozen

from addenda._util.log import ignoring
from addenda.context._messages import Route, Usage
from addenda.models._presets import PRESETS, is_claude
from addenda.models._protocol import Prices

# The prices and window of each model that is newer than genai-prices' data. Bedrock's prices are
# Anthropic's plus a tenth, which in that data it adds to every other Claude within one region.
BUILT_IN = {
    ("anthropic", "claude-opus-5-6"): (Prices(4, 20, 0.2, 5), 1_000_000),
    ("anthropic", "claude-sonnet-5-6"): (Prices(2, 10, 0.1, 2.5), 1_000_000),
    ("aws", "anthropic.claude-opus-5-6"): (Prices(4.4, 22, 0.22, 5.5), 1_000_000),
    ("aws", "anthropic.claude-sonnet-5-6"): (Prices(2.2, 11, 0.11, 2.75), 1_000_000),
}
# The parts of the data's names for Bedrock's models that its Mantle endpoints leave out.
_NOT_IN_MANTLES_NAMES = re.compile(r"^regional\.|(?:-\d{8})?-v?\d:\d$")
_LARGE_GEMINI = re.compile(r"gemini-(?:[\d.]+-)?(?:pro|flash)(?!.*(?:tts|image|live|audio))")
# What a write for the longer lifetime costs, as a multiple of fresh input.
LONG_WRITE = {"1h": 2.0, "12h": 2.5}
SECONDS_IN = {"s": 1, "m": 60, "h": 3600}


# Prices and windows


def priced(
    usage: Usage, provider: str | None, model: str, ttl: str | None, override: Prices | None
) -> Usage:
    """Return `usage` with its cost and what the cache saved, where these can be known.

    Tokens that are not reported as cached are priced as fresh.
    """
    if usage.input is None or usage.output is None:
        return evolve(usage, cost=usage.cost or 0.0) if override == Prices(0, 0) else usage
    prices = override or listed_prices(provider, model, usage.input)
    if prices is None:
        return usage
    if ttl in LONG_WRITE and not override and prices.cache_write is not None:
        prices = evolve(prices, cache_write=prices.input * LONG_WRITE[ttl])
    read, written = usage.cache_read or 0, usage.cache_write or 0
    discounts = ((read, prices.cache_read), (written, prices.cache_write))
    saved = sum(n * (prices.input - rate) for n, rate in discounts if rate is not None) / 1e6
    uncached = (usage.input * prices.input + usage.output * prices.output) / 1e6
    cost = uncached - saved if usage.cost is None else usage.cost  # a billed figure beats ours
    return evolve(usage, cost=cost, saved=None if usage.cache_read is None else saved)


def listed_prices(provider: str | None, model: str, prompt_tokens: int = 0) -> Prices | None:
    """A model's listed prices today, for a prompt of this size."""
    if not (entry := _entry(provider, model)):
        return BUILT_IN.get((provider or "", model), (None, 0))[0]
    today = entry.get_prices(datetime.datetime.now(datetime.UTC))
    names = ("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok")
    fresh, output, read, write = (_rate(getattr(today, n, None), prompt_tokens) for n in names)
    return None if fresh is None or output is None else Prices(fresh, output, read, write)


def listed_window(provider: str | None, model: str) -> int | None:
    entry = _entry(provider, model)
    return input_limit(
        model,
        entry.context_window if entry else BUILT_IN.get((provider or "", model), (0, None))[1],
    )


def input_limit(model: str, window: int | None) -> int | None:
    """How much of a model's stated window a prompt may take."""
    if window == 400_000 and "gpt-5" in model:  # the rest is kept for the reply
        return 272_000
    return window or (1_048_576 if _LARGE_GEMINI.search(model) else None)


def listed_models(provider: str | None) -> list[str]:
    """The models that have a price, by the names that the provider takes."""
    built_in = (model for owner, model in BUILT_IN if owner == provider)
    return sorted({*_entries_by_name(provider), *built_in})


def _entries_by_name(provider: str | None) -> dict[str, Any]:
    from genai_prices.data_snapshot import get_snapshot

    entries = {m.id: m for p in get_snapshot().providers if p.id == provider for m in p.models}
    if provider != "aws":
        return entries
    regional = {name: entry for name, entry in entries.items() if not name.startswith("global.")}
    return {_NOT_IN_MANTLES_NAMES.sub("", name): entry for name, entry in regional.items()}


def _entry(provider: str | None, model: str) -> Any:
    if provider:
        from genai_prices.data_snapshot import get_snapshot

        name = model.removeprefix("google/") if provider == "google" else model  # as on Vertex
        with ignoring(LookupError):
            return get_snapshot().find_provider_model(name, None, provider, None)[1]
    return _entries_by_name(provider).get(model) if provider == "aws" else None


def _rate(price: Any, prompt_tokens: int) -> float | None:
    if not hasattr(price, "tiers"):
        return None if price is None else float(price)
    reached = [tier for tier in price.tiers if prompt_tokens > tier.start]
    return float(max(reached, key=lambda tier: tier.start).price if reached else price.base)


# Prompt caches


@frozen(kw_only=True)
class Rules:
    """How a cache behaves, and what it charges."""

    name: str
    like: str = "your own"
    markers: bool = False  # entries end only at markers, which stand between content blocks
    block: int = 1  # a hit is a whole number of blocks of this many tokens
    minimum: int = 0  # tokens; a shorter prefix is not cached
    ttl: float | None = None  # seconds from an entry's last use
    one_slot: bool = False  # only the last request is kept
    # What a token costs, as a multiple of a fresh one.
    read: float = 0.0
    write: float = 1.0
    output: float = 1.0
    dollars: float | None = None  # for a million fresh tokens
    # Longer lifetimes, each with what a write then costs.
    longer: tuple[tuple[float, float], ...] = ()

    def __str__(self) -> str:
        facts = [
            "entries end at markers" if self.markers else "any shared prefix is a hit",
            self.block > 1 and f"in blocks of {self.block} tokens",
            self.minimum and f"at least {self.minimum:,} tokens",
            "keeps the last request only" if self.one_slot else "never full",
            self.ttl is not None and f"entries last {lifetime_name(self.ttl)}",
            f"reads cost {self.read:g}x and writes {self.write:g}x",
            *(f"writes cost {write:g}x for {lifetime_name(ttl)}" for ttl, write in self.longer),
            self.dollars is not None and f"${self.dollars:g} a million fresh tokens",
        ]
        return f"{self.name} ({self.like}): " + "; ".join(
            fact for fact in facts if isinstance(fact, str)
        )


CACHES = {
    rules.name: rules
    for rules in (
        Rules(
            name="anthropic",
            like="Claude Sonnet 5.6",
            markers=True,
            minimum=512,
            ttl=300,
            read=0.05,
            write=1.25,
            output=5,
            dollars=2,
            longer=((3600, LONG_WRITE["1h"]),),
        ),
        Rules(
            name="openai",
            like="GPT-6.2 Sol",
            markers=True,
            minimum=1024,
            ttl=1800,
            read=0.05,
            write=1.25,
            output=5,
            dollars=2,
            longer=((43_200, LONG_WRITE["12h"]),),
        ),
        Rules(name="vllm", like="block-based", block=16),
        Rules(name="llama.cpp", like="llama-server with one slot", one_slot=True),
    )
}


def rules_for(route: Route, prices: Prices | None = None) -> Rules:
    """The cache that is likely to serve `route`, at that model's own prices if they are known."""
    is_marked = is_claude(route.model) and route.cache_seconds is not None
    name = "anthropic" if is_marked else route.provider
    is_llama = name in ("local", "ollama", "llamacpp", "lmstudio")
    rules = CACHES["llama.cpp"] if is_llama else CACHES.get(name, CACHES["vllm"])
    preset = PRESETS.get(route.provider)
    prices = prices or listed_prices(preset.price_provider if preset else None, route.model)
    if prices and prices.input and prices.cache_read is not None:
        rules = evolve(
            rules,
            markers=rules.markers and prices.cache_write is not None,
            read=prices.cache_read / prices.input,
            write=(prices.cache_write or prices.input) / prices.input,
            output=prices.output / prices.input,
            dollars=prices.input,
        )
    rules = lasting(rules, route.cache_seconds) if rules.markers else rules
    return evolve(rules, ttl=route.cache_seconds, minimum=route.cache_minimum or rules.minimum)


def billed(rules: Rules, tokens: int, cached: int, written: int) -> float:
    """What a prompt costs under these rules, counted in fresh tokens."""
    return tokens - cached - written + cached * rules.read + written * rules.write


def lifetimes(rules: Rules) -> dict[float, float]:
    """The lifetimes that a cache offers, each with what a write then costs."""
    return {} if rules.ttl is None else {rules.ttl: rules.write, **dict(rules.longer)}


def lasting(rules: Rules, ttl: float | None) -> Rules:
    """Return the rules with the lifetime `ttl`, or unchanged if the cache does not offer it."""
    offers = lifetimes(rules)
    return evolve(rules, ttl=ttl, write=offers[ttl]) if ttl in offers else rules


def lifetime_name(seconds: float) -> str:
    """Write a lifetime in the form that `--cache-ttl` takes, such as "5m"."""
    unit = next((unit for unit in "hm" if seconds and seconds % SECONDS_IN[unit] == 0), "s")
    return f"{seconds / SECONDS_IN[unit]:g}{unit}"
