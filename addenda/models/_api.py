"""The face of `models`: what the other packages may use of it. It is not for users."""

from addenda.models._asking import read_stream, with_retries
from addenda.models._caches import (
    CACHES,
    SECONDS_IN,
    Rules,
    billed,
    lasting,
    lifetime_name,
    lifetimes,
    rules_for,
    rules_named,
)
from addenda.models._extras import check_extra_body, configured_headers, parse_headers
from addenda.models._presets import PRESETS, is_claude, is_self_hosted
from addenda.models._prices import LONG_WRITE, listed_prices, priced
from addenda.models._protocol import Fragment, Model, ModelSettings, Prices, Resumable
from addenda.models._refusals import Objection, asks_for_another_try, objection_of, says_overflow
from addenda.models._registry import create_model, default_model, encode_request

__all__ = [
    "CACHES",
    "LONG_WRITE",
    "PRESETS",
    "SECONDS_IN",
    "Fragment",
    "Model",
    "ModelSettings",
    "Objection",
    "Prices",
    "Resumable",
    "Rules",
    "asks_for_another_try",
    "billed",
    "check_extra_body",
    "configured_headers",
    "create_model",
    "default_model",
    "encode_request",
    "is_claude",
    "is_self_hosted",
    "lasting",
    "lifetime_name",
    "lifetimes",
    "listed_prices",
    "objection_of",
    "parse_headers",
    "priced",
    "read_stream",
    "rules_for",
    "rules_named",
    "says_overflow",
    "with_retries",
]
