"""Changing a request's form to suit a server that has refused it.

Only what the request can do without is changed, and only if the refusal names it.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from attrs import evolve

from addenda.errors import ModelError
from addenda.models._overflow import Refusal
from addenda.models._presets import Options

# Our optional fields, each with the words by which a refusal names it. An inner one comes first.
_OPTIONAL = {
    "reasoning.summary": r"summar(?:y|ies)",
    "stream_options": r"stream.?options|include_usage",
    "include": r"encrypted.content|\binclude\b",
    "store": r"\bstore\b",
    "prompt_cache_key": r"prompt_cache_key",
    "prompt_cache_options": r"prompt_cache_options",
    "prompt_cache_retention": r"prompt_cache_retention",
    "session_id": r"session_id",
    "thinking.display": r"\bdisplay\b",
    "thinking": r"adaptive|thinking\W{0,4}(?:extra|is not|not supp|unsupp)"
    r"|(?:param|field|support)\w*\W+thinking",
    "tools.eager_input_streaming": r"eager_input_streaming",
    "tools.strict": r"\bstrict\b",
    "return_progress": r"return_progress",
    "timings_per_token": r"timings_per_token",
    "reasoning_format": r"reasoning_format",
    "messages.reasoning_content": r"reasoning_content",
    "messages.reasoning_details": r"reasoning_details",
    "messages.reasoning": r"(?:assistant|messages)\b.{0,80}\breasoning\b",
    "messages.tool_calls.extra_content": r"extra_content",
}
_MARKERS = re.compile(r"cache_control|prompt_cache_breakpoint")
_ROLE_ORDER = re.compile(r"role\W+user\W+after\W+role\W+tool|roles? must alternate|message_order")
_SHORT_IDS = re.compile(r"call.id.{0,100}length (?:of )?9", re.IGNORECASE)
_UNUSABLE_CALL = re.compile(r"tool_use_failed|(?:failed to parse|error parsing) tool call", re.I)


def adaptations(options: Options, error: ModelError) -> Iterator[Options]:
    """Each change that the refusal asks for. The caller takes one that alters the request."""
    if not isinstance(error, Refusal):
        return
    said = error.said
    if _ROLE_ORDER.search(said):  # a chat template's own error may come as a 500
        yield evolve(options, reply_after_results=True)
        yield evolve(options, alternate=True)
    if _SHORT_IDS.search(said):
        yield evolve(options, short_ids=True)
    if error.fault != "refused":
        return
    if "max_completion_tokens" in said and options.max_tokens_field == "max_tokens":
        yield evolve(options, max_tokens_field="max_completion_tokens")
    if _MARKERS.search(said):
        yield evolve(options, markers=False)
    for path, words in _OPTIONAL.items():
        if path not in options.without and re.search(words, said, re.IGNORECASE):
            yield evolve(options, without=[*options.without, path])


def is_unusable_call(error: ModelError) -> bool:
    """Whether the server's error is that the model wrote a call which it could not read."""
    return isinstance(error, Refusal) and bool(_UNUSABLE_CALL.search(error.said))


def finished(body: dict[str, Any], options: Options) -> dict[str, Any]:
    """A wire's body, without the refused fields and with the user's own."""
    for path in options.without:
        body = _without(body, path.split("."))
    return _merged(body, options.extra_body or {})


def _without(value: Any, path: list[str]) -> Any:
    """A path leads through every item of a list. An object that is left empty goes too."""
    if isinstance(value, list):
        return [_without(item, path) for item in value]
    name, *rest = path
    if not isinstance(value, dict) or name not in value:
        return value
    if rest and (inner := _without(value[name], rest)):
        return value | {name: inner}
    return {key: item for key, item in value.items() if key != name}


def _merged(body: dict[str, Any], extra: Mapping[str, Any]) -> dict[str, Any]:
    """As JSON Merge Patch does it: objects are merged, and a null removes a field."""
    merged = dict(body)
    for name, value in extra.items():
        if value is None:
            merged.pop(name, None)
        elif isinstance(value, dict) and isinstance(merged.get(name), dict):
            merged[name] = _merged(merged[name], value)
        else:
            merged[name] = value
    return merged
