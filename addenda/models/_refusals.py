"""Reading a provider's error: whether to try again, and what it objects to.

Servers agree on little but the status, so most of this goes by their words. All such matching is
here. Only a request that was `refused` has an objection, so a passing fault can never change
what is sent.
"""

import email.utils
import json
import math
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from attrs import evolve

from addenda._util.figures import field_at
from addenda._util.log import ignoring
from addenda.errors import ModelError, ModelFault
from addenda.models._presets import Options

Objection = Literal[
    "tool name",
    "tools",
    "reasoning",
    "image in an error",
    "too many images",
    "any image",
    "one image",
    "content",  # of some message, as with a content filter
    "unstated",
]


class Refusal(ModelError):
    """An error that a server sent.

    `said` is its whole text, which is never shown because it may quote a key.
    """

    status: int | None = None  # there is none inside a stream
    said: str = ""


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE)


# The kind of fault

_SPENT = _words(
    r"insufficient_quota|credit_balance_exhausted|_(spend|usage)_limit_(exceeded|reached)"
    r"|billing_error|credit balance is too low|specified (?:\w+ ){0,2}usage limits"
    r"|quotaId\W+\w*PerDay"
)
_RATE_LIMIT = _words(r"rate.?limit|throttl|per (?:min|hour|day)|\b[TR]P[MD]\b|too many requests")
_MODERATED = _words(r"moderat|flagged|violates usage|been blocked")  # with a 403
_BAD_KEY = _words(r"API key not valid|incorrect API key")  # Gemini and xAI say so with a 400
# llama.cpp and Ollama answer 500 for these, although another try cannot help.
_LASTING_500 = _words(r"requires --|input is not supported|does not support|roles? must alternate")
_BUSY = (402, 408, 429, 503, 504, 529)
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


def fault_in(body: str, status: int | None, headers: Mapping[str, str]) -> Refusal:
    """The error that a response, or an event of a stream, stands for."""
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


def _classify(said: str, status: int, advice: str | None) -> ModelFault:
    if status == 403 and _MODERATED.search(said):
        return "refused"
    if status in (401, 403) or _BAD_KEY.search(said):
        return "auth"
    is_busy = status in _BUSY or (status in (400, 413) and bool(_RATE_LIMIT.search(said)))
    if not is_busy and (status == 413 or says_overflow(said)):
        return "overflow"
    is_lasting = status == 501 or (
        status == 500 and any(words.search(said) for words in (_LASTING_500, *_OF_TEMPLATES))
    )
    transient = is_busy or status == 409 or (status >= 500 and not is_lasting)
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


def _message_of(error: dict[str, Any]) -> str:
    """The error's message, joined to any from a provider behind OpenRouter (in `metadata`)."""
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


def _retry_after(headers: Mapping[str, str], body: str) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with ignoring(KeyError, ValueError):
            if math.isfinite(seconds := float(headers[name]) * unit):
                return max(seconds, 0)
    with ignoring(KeyError, ValueError, OverflowError):
        moment = email.utils.parsedate_to_datetime(headers["retry-after"])
        return max(moment.timestamp() - time.time(), 0)
    return float(stated[1]) if (stated := _WAIT_IN_BODY.search(body[:100_000])) else None


# A prompt that is too long

_PROMPT = r"(?:context|prompt|inputs?|messages|conversation|request|payload|sequence|tokens?)\b"
_WINDOW = r"(?:context|window|tokens?|prompt|input|sequence|model|max\w* length)\b"
# Most of these match a word for the prompt or the window, near a word for "too much".
_TOO_LONG = re.compile(
    rf"""
    \b{_PROMPT} .{{0,40}} \b (?: too\ (?:long|large|big) | overflow | \w+(?:\ not|n't|not)\ fit )
    | \b (?:exceed\w* | (?:greater|longer|larger|more)\ than | beyond) .{{0,60}} \b{_WINDOW}
    | \b (?:context|prompt|input|token) .{{0,60}} \b exceed
    | \b max\w*\ (?:context|prompt|input|sequence|model)\ (?:length|size|window|limit|tokens)
    | \b (?:reduce|shorten)\ (?:the|your)\ (?:length|number\ of\ tokens|prompt|input|messages)
    | \b too\ many\ (?:\w+\ )?tokens
    | \b (?:context|token)\ (?:length\ |window\ |limit\ )?(?:is\ |was\ )?(?:reached|full)
    | \b inputs\W+tokens\ \+
    | \b input.{{0,30}} (?:must\ have\ less\ than\ \d+\ tokens) | \b range\ of\ input\ length
    | \b current\ length\ is\ \d+\ while
    """,
    re.IGNORECASE | re.VERBOSE,
)
# These have the same words, and mean something else.
_OTHER_LIMIT = _words(
    rf"{_RATE_LIMIT.pattern}|quota|credit|budget|deadline|timed? ?out|please wait"
    r"|string above max length|string too long|array (?:above|too long)|image dimensions|pixels"
)
_OF_THE_REPLY = _words(r"max (?:\w+ )?tokens|(?:output|completion) tokens")
_OF_THE_PROMPT = _words(r"context|prompt|input|messages")


def says_overflow(text: str) -> bool:
    """Whether an error's text means that the prompt does not fit the window."""
    words = " ".join(text[:10_000].replace("_", " ").split())
    if _OTHER_LIMIT.search(words):
        return False
    if _OF_THE_REPLY.search(words) and not _OF_THE_PROMPT.search(words):
        return False
    return bool(_TOO_LONG.search(words))


# What in the prompt is refused

_IMAGE = r"\b(?:image|vision\b|multi-?modal)"
_OBJECTIONS: dict[Objection, re.Pattern[str]] = {  # the first that matches holds
    "tool name": _words(r"\bpython\b.{0,60}\breserved\b|\breserved\b.{0,60}\b(?:python|name)\b"),
    "reasoning": _words(
        r"(?:thinking|thought).{0,40}signature|signature.{0,40}(?:thinking|thought)|\brs_\w"
        r"|invalid_encrypted_content|encrypted.content.{0,120}(?:verif|decrypt)"
        r"|thinking\W{1,3}blocks?\b|reasoning\W{1,3}item"
    ),
    "image in an error": _words(r"\bis_error\b"),
    "too many images": _words(
        rf"^(?=.*{_IMAGE}).*(?:too (?:many|much)|at most \d+ image"
        r"|max\w* (?:number )?of (?:\d+ )?image|number of images exceeds)"
    ),
    "any image": _words(
        rf"^(?=.*{_IMAGE}).*(?:not (?:a multi|support|enabled)|only supported|unknown variant"
        r"|no endpoints)"
    ),
    "one image": _words(_IMAGE),
    # As in "does not support tools" (Ollama) and '"auto" tool choice requires ...' (vLLM).
    "tools": _words(
        r"(?:not support|unsupported|no endpoints found that support)\b.{0,30}\b(?:tool|function)"
        r"|\b(?:tool|function).{0,30}\b(?:requires --|(?:not |un)(?:supported|enabled))"
    ),
    "content": _words(
        r"polic|filter|safety|moderat|flagged|prohibited|violat|\brisk\b|blocked|invalid.prompt"
        r"|\b(?:messages?|input|contents)\W{1,4}\d|special token|surrogate|character|unicode"
        r"|arguments|content block|tool.(?:use|calls?|result)\b|function.call|thinking|reasoning\b"
    ),
}
_OF_THE_REQUEST = _words(
    r"tool|function|schema|\brole|temperature|max.tokens|effort|param|unsupported|not support"
    r"|unknown|unrecogni|not (?:found|exist)|\bkey\b|region|required|json|\bstore\b"
)


def objection_of(error: ModelError) -> Objection | None:
    """What in the prompt the server refuses. None if the fault lies elsewhere, or will pass."""
    if error.fault != "refused":
        return None
    # A user's own model raises a plain error, whose words are all that there is.
    said = " ".join((error.said if isinstance(error, Refusal) else str(error)).split())
    named = next((kind for kind, words in _OBJECTIONS.items() if words.search(said)), None)
    if not isinstance(error, Refusal):
        return None if named == "content" else named
    is_bare = not _OF_THE_REQUEST.search(said) and not _OTHER_LIMIT.search(said)
    return named or ("unstated" if is_bare and error.status in (400, 422) else None)


def asks_for_another_try(error: ModelError) -> bool:
    """Whether a refusal's own words say that it may pass."""
    return bool(re.search(r"retry|try again", str(error), re.IGNORECASE))


def is_unusable_call(error: ModelError) -> bool:
    """Whether the server's error is that the model wrote a call which it could not read."""
    words = r"tool_use_failed|(?:failed to parse|error parsing) tool call"
    return isinstance(error, Refusal) and bool(re.search(words, error.said, re.IGNORECASE))


# What in the request's form is refused

# The fields that a request can do without, each with the words by which a refusal names it. An
# inner one comes first. `store` is not among them: without it, the provider keeps the prompt.
_OPTIONAL = {
    "reasoning.summary": r"summar(?:y|ies)",
    "stream_options": r"stream.?options|include_usage",
    "include": r"encrypted.content|\binclude\b",
    "prompt_cache_key": r"prompt_cache_key",
    "prompt_cache_options": r"prompt_cache_options",
    "prompt_cache_retention": r"prompt_cache_retention",
    "session_id": r"session_id",
    "thinking.display": r"\bdisplay\b",
    "thinking": r"adaptive|thinking\W{0,4}(?:extra|is not|not supp|unsupp)"
    r"|(?:param|field|support)\w*\W+thinking",
    "tools.eager_input_streaming": r"eager_input_streaming",
    "tools.strict": r"\bstrict\b",
    "tool_choice": r"tool.choice",
    "grammar": r"grammar",
    "return_progress": r"return_progress",
    "timings_per_token": r"timings_per_token",
    "reasoning_format": r"reasoning_format",
    "messages.reasoning_content": r"reasoning_content",
    "messages.reasoning_details": r"reasoning_details",
    "messages.thinking_blocks": r"thinking_blocks",
    "messages.reasoning": r"(?:assistant|messages)\b.{0,80}\breasoning\b",
    "messages.tool_calls.extra_content": r"extra_content",
}
_MARKERS = re.compile(r"cache_control|prompt_cache_breakpoint")
_ROLE_ORDER = re.compile(r"role\W+user\W+after\W+role\W+tool|roles? must alternate|message_order")
_SHORT_IDS = _words(r"call.id.{0,100}length (?:of )?9")
_REPEATED_IDS = _words(r"duplicate.{0,30}call.id|call.{0,10}ids must be unique")
_OF_TEMPLATES = (_ROLE_ORDER, _SHORT_IDS)


def adaptations(options: Options, error: ModelError) -> Iterator[Options]:
    """Each change to the request's form that the refusal asks for."""
    if not isinstance(error, Refusal) or error.fault != "refused":
        return
    if objection_of(error) in ("reasoning", "tool name"):  # these mention fields incidentally
        return
    said = error.said
    if "reasoning_content" in said and "passed back" in said:
        yield evolve(options, reasoning_required=True)
        return
    if _REPEATED_IDS.search(said):
        yield evolve(options, unique_ids=True)
    if _ROLE_ORDER.search(said):
        yield evolve(options, reply_after_results=True)
        yield evolve(options, alternate=True)
    if _SHORT_IDS.search(said):
        yield evolve(options, short_ids=True)
    if "max_completion_tokens" in said and options.max_tokens_field == "max_tokens":
        yield evolve(options, max_tokens_field="max_completion_tokens")
    if _MARKERS.search(said):
        yield evolve(options, markers=False)
    for path, words in _OPTIONAL.items():
        if path not in options.without and re.search(words, said, re.IGNORECASE):
            yield evolve(options, without=[*options.without, path])
