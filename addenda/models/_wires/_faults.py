"""What a provider's error means: whether to try again, and when."""

import email.utils
import json
import math
import re
import time
from collections.abc import Mapping
from typing import Any

from addenda._util.log import ignoring
from addenda.errors import ModelError, ModelFault
from addenda.models._overflow import OVERFLOW

_SPENT = re.compile(
    r"insufficient_quota|credit_balance_exhausted|_(spend|usage)_limit_(exceeded|reached)"
    r"|billing_error|credit balance is too low"
)
# For errors inside a stream, which have no status of their own.
_STATUS_OF_TYPE = {
    "invalid_request_error": 400,
    "invalid_prompt": 400,
    "misalignment_policy_violation": 400,
    "authentication_error": 401,
    "permission_error": 403,
    "not_found_error": 404,
}


def fault_in(body: str, status: int | None, headers: Mapping[str, str]) -> ModelError:
    error = _error_object(body)
    message = str(error.get("message") or error.get("detail") or body).strip()[:2000]
    said = f"answered {status}" if status else "reported an error"
    if status is None:
        code = error.get("code")
        named = _STATUS_OF_TYPE.get(str(error.get("type"))) or _STATUS_OF_TYPE.get(str(code))
        status = code if isinstance(code, int) and code >= 400 else named or 500
    wait = _retry_after(headers)
    fault = _classify(body[:10_000], status, wait, headers.get("x-should-retry"))
    return ModelError(f"{said}: {message or 'no reason given'}", fault, wait)


def _classify(body: str, status: int, wait: float | None, advice: str | None) -> ModelFault:
    if _SPENT.search(body) or (status == 402 and wait is None):
        return "quota"
    if status != 429 and (status == 413 or OVERFLOW.search(body)):
        return "overflow"
    if status in (401, 403) or "API key not valid" in body:  # Gemini says so with a 400
        return "auth"
    transient = status in (402, 408, 409, 429) or (status >= 500 and status != 501)
    return "transient" if advice == "true" or (transient and advice != "false") else "refused"


def _error_object(body: str) -> dict[str, Any]:
    try:
        parsed = json.loads(body)
    except (ValueError, RecursionError):
        return {}
    parsed = parsed[0] if isinstance(parsed, list) and parsed else parsed
    if not isinstance(parsed, dict):
        return {}
    error = parsed.get("error") or parsed
    return error if isinstance(error, dict) else {"message": error}


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with ignoring(KeyError, ValueError):
            if math.isfinite(seconds := float(headers[name]) * unit):
                return max(seconds, 0)
    with ignoring(KeyError, ValueError, OverflowError):
        moment = email.utils.parsedate_to_datetime(headers["retry-after"])
        return max(moment.timestamp() - time.time(), 0)
    return None
