"""Prompt caches, as data: what the loop expects of a route, and what the lab simulates.

The hosted ones are read from their makers' documentation.
"""

from attrs import evolve, frozen

from addenda.context._api import Route
from addenda.errors import ConfigError
from addenda.models._presets import PRESETS, is_claude
from addenda.models._prices import LONG_WRITE, listed_prices
from addenda.models._protocol import Prices

SECONDS_IN = {"s": 1, "m": 60, "h": 3600}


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
    """In fresh tokens."""
    return tokens - cached - written + cached * rules.read + written * rules.write


def lifetimes(rules: Rules) -> dict[float, float]:
    """Those on offer, each with what a write then costs."""
    return {} if rules.ttl is None else {rules.ttl: rules.write, **dict(rules.longer)}


def lasting(rules: Rules, ttl: float | None) -> Rules:
    """With that lifetime, if it is on offer."""
    offers = lifetimes(rules)
    return evolve(rules, ttl=ttl, write=offers[ttl]) if ttl in offers else rules


def lifetime_name(seconds: float) -> str:
    """As `--cache-ttl` takes it."""
    unit = next((unit for unit in "hm" if seconds and seconds % SECONDS_IN[unit] == 0), "s")
    return f"{seconds / SECONDS_IN[unit]:g}{unit}"


def rules_named(cache: str | Rules) -> Rules:
    if isinstance(cache, Rules):
        return cache
    if cache not in CACHES:
        raise ConfigError(f"there is no cache {cache!r:.60}; choose {', '.join(CACHES)}")
    return CACHES[cache]
