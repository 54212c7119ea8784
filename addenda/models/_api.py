"""The face of `models`: what the other packages may use of it. It is not for users."""

from addenda.models._asking import read_stream, refuses_tools, with_retries
from addenda.models._overflow import OVERFLOW
from addenda.models._presets import PRESETS, is_self_hosted
from addenda.models._prices import LONG_WRITE, listed_prices, priced
from addenda.models._protocol import Fragment, Model, ModelSettings, Prices, Resumable
from addenda.models._registry import create_model, default_model, encode_request

__all__ = [
    "LONG_WRITE",
    "OVERFLOW",
    "PRESETS",
    "Fragment",
    "Model",
    "ModelSettings",
    "Prices",
    "Resumable",
    "create_model",
    "default_model",
    "encode_request",
    "is_self_hosted",
    "listed_prices",
    "priced",
    "read_stream",
    "refuses_tools",
    "with_retries",
]
