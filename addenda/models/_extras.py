"""The headers and body fields that a user adds to each request."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from addenda._util.checks import HEADER_NAME
from addenda._util.secrets import Secrets
from addenda.errors import ConfigError
from addenda.models._presets import PRESETS

_OURS = ("model", "messages", "input", "system", "tools", "stream")
_FOR_KEYS = re.compile(r'"(?:api_?key|authorization|(?:extra_)?headers|\w*secret\w*)":', re.I)


def parse_headers(headers: Mapping[str, str] | Iterable[str] | None) -> dict[str, str]:
    """From a mapping, or from lines such as `Name: value`. No error quotes a value."""
    if isinstance(headers, Mapping):
        return dict(headers)
    parsed = {}
    for line in headers.splitlines() if isinstance(headers, str) else headers or ():
        name, colon, value = str(line).partition(":")
        if colon and HEADER_NAME.fullmatch(name.strip()):
            parsed[name.strip()] = value.strip()
        elif str(line).strip():
            raise ConfigError("a header is written as 'Name: value'")
    return parsed


def configured_headers(kind: str) -> dict[str, str]:
    """Those in the variables that the vendor's own SDK reads."""
    preset = PRESETS[kind]
    single = {header: os.environ.get(name, "") for header, name in preset.header_variables.items()}
    try:
        listed = parse_headers(os.environ.get(preset.headers_variable or ""))
    except ConfigError as error:
        raise ConfigError(f"{preset.headers_variable}: {error}") from None
    return {header: value.strip() for header, value in single.items() if value} | listed


def check_extra_body(extra_body: Mapping[str, Any] | str | None) -> dict[str, Any]:
    """The fields, from a mapping or from JSON. They are stored, so they may hold no key."""
    try:
        given = json.loads(extra_body) if isinstance(extra_body, str) else dict(extra_body or {})
        text = json.dumps(given, allow_nan=False)
    except (ValueError, TypeError, RecursionError) as error:
        raise ConfigError(f"extra_body must be a JSON object: {error}") from None
    if not isinstance(fields := json.loads(text), dict):
        raise ConfigError("extra_body must be a JSON object")
    if taken := [name for name in _OURS if name in fields]:
        raise ConfigError(f"extra_body may not set {taken[0]}, which addenda writes")
    if _FOR_KEYS.search(text) or Secrets.around({}).hide(text) != text:
        raise ConfigError("extra_body is kept in the journal, so send a key in a header instead")
    return fields
