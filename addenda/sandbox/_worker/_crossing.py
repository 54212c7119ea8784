"""The worker's end of `variables=` and `get`."""

import io
from typing import Any

from addenda.context._parcels import Parcel
from addenda.errors import StateError
from addenda.sandbox._launch import VALUE_CALL
from addenda.sandbox._worker._calls import call_host
from addenda.sandbox._worker._saving._pickling import Unpickler


def opened(variables: dict[str, Any]) -> dict[str, Any]:
    """Each comes as a pickle, or as a parcel's fields."""
    values = {}
    for name, (form, content, buffers) in variables.items():
        try:
            if form == "pickle":
                values[name] = Unpickler(io.BytesIO(content), buffers=buffers).load()
            else:
                values[name] = Parcel(content, buffers).open(trusted=True)
        except Exception as error:
            raise StateError(
                f"the variable {name} cannot be made in the sandbox: {error}"
            ) from None
    return values


def give(namespace: dict[str, Any], name: str) -> None:
    if name not in namespace:
        raise StateError(f"the sandbox has no variable named {name}")
    try:
        call_host(VALUE_CALL, (namespace[name],), {})
    except TypeError as error:
        why = str(error).replace(f"{VALUE_CALL}(): argument[0]", name)
        raise StateError(why.replace(f"{VALUE_CALL}()", name)) from None
