"""The second face of `models`, for code that talks to a model's server itself.

It stands apart from `_api` because it loads the HTTP client, which takes a while.
"""

from addenda.models._catalog import catalog
from addenda.models._wires._access import endpoint_of

__all__ = ["catalog", "endpoint_of"]
