"""OpenTelemetry spans of requests to models: as OTLP JSON, or as a console exporter prints them."""

import json
from collections.abc import Iterator
from typing import Any

from addenda._util.figures import field_at
from addenda._util.log import ignoring
from addenda.lab._audit._formats.entry import Entry, seconds_of, usage_in

# By the field of a `usage` object: GenAI's attribute, its earlier spellings, and OpenInference's.
_COUNTS = {
    "prompt_tokens": ("input_tokens", "prompt_tokens", "llm.token_count.prompt"),
    "completion_tokens": ("output_tokens", "completion_tokens", "llm.token_count.completion"),
    "cached_input_tokens": (
        *("cache_read.input_tokens", "cache_read_input_tokens", "details.cache_read_tokens"),
        "llm.token_count.prompt_details.cache_read",
    ),
    "cache_write_input_tokens": (
        *("cache_write.input_tokens", "cache_creation.input_tokens"),
        *("cache_creation_input_tokens", "details.cache_write_tokens"),
        "llm.token_count.prompt_details.cache_write",
    ),
}
_REQUESTS = (None, "chat", "text_completion", "generate_content")  # other spans hold their sums


class Spans:
    """Turns each span of a request to a model into an entry."""

    def owns(self, value: dict[str, Any]) -> bool:
        return "resourceSpans" in value or ("attributes" in value and "name" in value)

    def read(self, value: dict[str, Any], place: str) -> Iterator[Entry]:
        if "resourceSpans" not in value:
            yield from _entry(value, place)
            return
        scopes = (s for each in _at(value, "resourceSpans") for s in _at(each, "scopeSpans"))
        spans = [span for scope in scopes for span in _at(scope, "spans")]
        numbered = enumerate(spans, start=1)
        entries = (e for n, span in numbered for e in _entry(span, f"{place}, span {n}"))
        yield from sorted(entries, key=lambda entry: entry.time or 0)


def _entry(span: dict[str, Any], place: str) -> Iterator[Entry]:
    facts = _attributes(span)
    counts = {
        field: number
        for field, names in _COUNTS.items()
        for name in names
        if (number := facts.get(f"gen_ai.usage.{name}", facts.get(name))) is not None
    }
    is_request = facts.get("gen_ai.operation.name") in _REQUESTS
    is_request &= facts.get("openinference.span.kind") in (None, "LLM")
    if is_request and (usage := usage_in(counts)):
        model = str(facts.get("gen_ai.request.model") or facts.get("llm.model_name") or "")
        trace = span.get("traceId") or field_at(span, "context", "trace_id")
        named = facts.get("gen_ai.conversation.id") or facts.get("session.id")
        body = _body(facts, model)
        yield Entry(
            place,
            body,
            model=model,
            usage=usage,
            time=seconds_of(span.get("startTimeUnixNano") or span.get("start_time")),
            conversation=f"span {named or trace}" if named or not body else None,
            setting=str(facts.get("gen_ai.request.reasoning.level") or ""),
        )


def _attributes(span: dict[str, Any]) -> dict[str, Any]:
    if isinstance(span.get("attributes"), dict):
        return dict(span["attributes"])
    facts = {}
    for attribute in _at(span, "attributes"):
        match attribute:
            case {"key": str(key), "value": {"intValue": int() | str() as number}}:
                with ignoring(ValueError):
                    facts[key] = int(number)
            case {"key": str(key), "value": {"stringValue": text}}:
                facts[key] = text
    return facts


def _body(facts: dict[str, Any], model: str) -> dict[str, Any] | None:
    """Rebuild a request's body from a span that records its content.

    Gives None without the system text, since the span may then hold only the last message.
    """
    with ignoring(KeyError, TypeError, ValueError):
        said = json.loads(facts["gen_ai.input.messages"])
        messages = [{"role": m["role"], "content": m.get("parts") or m["content"]} for m in said]
        system = json.loads(facts.get("gen_ai.system_instructions", "null"))
        tools = json.loads(facts.get("gen_ai.tool.definitions", "null"))
        if system or any(message["role"] == "system" for message in messages):
            return {"model": model, "tools": tools, "system": system, "messages": messages}
    return None


def _at(value: object, key: str) -> list[dict[str, Any]]:
    found = field_at(value, key)
    return [item for item in found if isinstance(item, dict)] if isinstance(found, list) else []
