"""The face of `models`: what the other packages may use of it. It is not for users."""

from addenda.models._asking import fault_of_images, read_stream, refuses_tools, with_retries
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
from addenda.models._overflow import may_be_overflow, says_overflow
from addenda.models._presets import PRESETS, is_claude, is_self_hosted
from addenda.models._prices import LONG_WRITE, listed_prices, priced
from addenda.models._protocol import Fragment, Model, ModelSettings, Prices, Resumable
from addenda.models._registry import create_model, default_model, encode_request

__all__ = [
    "CACHES",
    "LONG_WRITE",
    "PRESETS",
    "SECONDS_IN",
    "Fragment",
    "Model",
    "ModelSettings",
    "Prices",
    "Resumable",
    "Rules",
    "billed",
    "check_extra_body",
    "configured_headers",
    "create_model",
    "default_model",
    "encode_request",
    "fault_of_images",
    "is_claude",
    "is_self_hosted",
    "lasting",
    "lifetime_name",
    "lifetimes",
    "listed_prices",
    "may_be_overflow",
    "parse_headers",
    "priced",
    "read_stream",
    "refuses_tools",
    "rules_for",
    "rules_named",
    "says_overflow",
    "with_retries",
]
