"""What a provider's error means: whether to try again, and when."""

import email.utils
import json
import math
import re
import time
from collections.abc import Mapping
from typing import Any

from addenda._util.figures import field_at
from addenda._util.log import ignoring
from addenda.errors import ModelError, ModelFault
from addenda.models._overflow import Refusal, says_overflow

_SPENT = re.compile(
    r"insufficient_quota|credit_balance_exhausted|_(spend|usage)_limit_(exceeded|reached)"
    r"|billing_error|credit balance is too low"
)
# For errors inside a stream, which have no status of their own.
_STATUS_OF_TYPE = {
    "invalid_request_error": 400,
    "invalid_prompt": 400,
    "data_residency_mismatch": 400,
    "authentication_error": 401,
    "permission_error": 403,
    "not_found_error": 404,
}
_FOR_GOOD = re.compile(r"polic|content_filter|^invalid_|image|validation")  # in a type or a code
_WAIT_IN_BODY = re.compile(r"""retryDelay\W{1,8}(\d{1,9}(?:\.\d+)?)s""")  # Google's


def fault_in(body: str, status: int | None, headers: Mapping[str, str]) -> ModelError:
    error = _error_object(body)
    message = _message_of(error) or body.strip()[:2000]
    names = [str(error[n]) for n in ("type", "error_type", "code", "param") if error.get(n)]
    wait = _retry_after(headers, body)
    how = f"answered {status}" if status else "reported an error"
    refusal = Refusal(f"{how}: {message or 'no reason given'}", retry_after=wait)
    refusal.status, refusal.said = status, " | ".join([message, *names])
    status = status or _status_meant(error.get("code"), names)
    if _SPENT.search(body[:10_000]) or (status == 402 and wait is None):
        refusal.fault = "quota"
    else:
        refusal.fault = _classify(refusal.said, status, headers.get("x-should-retry"))
    return refusal


def _message_of(error: dict[str, Any]) -> str:
    """With the words of the provider behind a gateway, which OpenRouter puts in `metadata`."""
    own = error.get("message") or error.get("detail") or error.get("error_message") or ""
    raw = field_at(error, "metadata", "raw")
    raw = raw if isinstance(raw, str | None) else json.dumps(raw)
    behind = raw and (_error_object(raw).get("message") or raw)
    return ": ".join(str(part).strip() for part in (own, behind) if part)[:2000]


def _status_meant(code: object, names: list[str]) -> int:
    if isinstance(code, int) and code >= 400:
        return code
    named = (_STATUS_OF_TYPE.get(name) or (_FOR_GOOD.search(name) and 400) for name in names)
    return next(filter(None, named), 500)


def _classify(said: str, status: int, advice: str | None) -> ModelFault:
    if status in (401, 403) or "API key not valid" in said:  # Gemini says so with a 400
        return "auth"
    if status not in (402, 429) and (status == 413 or says_overflow(said)):
        return "overflow"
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


def _retry_after(headers: Mapping[str, str], body: str) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with ignoring(KeyError, ValueError):
            if math.isfinite(seconds := float(headers[name]) * unit):
                return max(seconds, 0)
    with ignoring(KeyError, ValueError, OverflowError):
        moment = email.utils.parsedate_to_datetime(headers["retry-after"])
        return max(moment.timestamp() - time.time(), 0)
    return float(stated[1]) if (stated := _WAIT_IN_BODY.search(body[:100_000])) else None
