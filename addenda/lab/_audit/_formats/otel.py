"""OpenTelemetry spans of requests to models: as OTLP JSON, or as a console exporter prints them."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from addenda._util.figures import field_at
from addenda._util.log import ignoring
from addenda.lab._audit._formats.entry import Entry, details_in, framework_in, seconds_of, usage_in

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
    "reasoning_output_tokens": (
        *("reasoning.output_tokens", "details.reasoning_tokens"),
        "llm.token_count.completion_details.reasoning",
    ),
}
_REQUESTS = (None, "chat", "text_completion", "generate_content")  # other spans hold their sums


class Spans:
    """Turns each span of a request to a model into an entry. Spans come in any order."""

    def __init__(self) -> None:
        self._entries: list[Entry] = []

    def owns(self, value: dict[str, Any]) -> bool:
        return "resourceSpans" in value or ("attributes" in value and "name" in value)

    def read(self, value: dict[str, Any], place: str) -> Iterable[Entry]:
        if "resourceSpans" not in value:
            self._entries += _entry(value, place, value.get("instrumentation_scope"))
        scopes = (s for each in _at(value, "resourceSpans") for s in _at(each, "scopeSpans"))
        spans = ((span, scope.get("scope")) for scope in scopes for span in _at(scope, "spans"))
        for number, (span, source) in enumerate(spans, start=1):
            self._entries += _entry(span, f"{place}, span {number}", source)
        return ()

    def finish(self) -> Iterable[Entry]:
        return sorted(self._entries, key=lambda entry: entry.time or 0)


def _entry(span: dict[str, Any], place: str, source: object) -> Iterator[Entry]:
    facts = _attributes(span)
    counts = {
        field: number
        for field, names in _COUNTS.items()
        for name in names
        if (number := facts.get(f"gen_ai.usage.{name}", facts.get(name))) is not None
    }
    is_request = facts.get("gen_ai.operation.name") in _REQUESTS
    is_request &= facts.get("openinference.span.kind") in (None, "LLM")
    model = str(facts.get("gen_ai.request.model") or facts.get("llm.model_name") or "")
    body = (_body(facts, model) or _openinference_body(facts, model)) if is_request else None
    if (usage := usage_in(counts) if is_request else None) or body:
        trace = span.get("traceId") or field_at(span, "context", "trace_id")
        own_id = span.get("spanId") or field_at(span, "context", "span_id")
        session = str(facts.get("gen_ai.conversation.id") or facts.get("session.id") or trace or "")
        yield Entry(
            place,
            body,
            model=model,
            usage=usage,
            time=seconds_of(span.get("startTimeUnixNano") or span.get("start_time")),
            session=session,
            conversation=None if body else f"span {session} {facts.get('gen_ai.agent.name')}",
            identity=f"{trace} {own_id}" if own_id else None,
            setting=str(facts.get("gen_ai.request.reasoning.level") or ""),
            framework=framework_in((source, facts.get("metadata"))),
            **details_in(counts),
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


def _openinference_body(facts: dict[str, Any], model: str) -> dict[str, Any] | None:
    """Rebuild a request's body from attributes such as `llm.input_messages.0.message.role`."""
    messages: dict[int, dict[str, Any]] = {}
    tools: dict[int, Any] = {}
    for name, value in sorted(facts.items()):
        if found := re.fullmatch(r"llm\.input_messages\.(\d{1,9})\.message\.(.+)", name):
            is_text = found[2] == "contents.0.message_content.text"
            if not found[2].endswith(".type"):
                messages.setdefault(int(found[1]), {})["content" if is_text else found[2]] = value
        elif found := re.fullmatch(r"llm\.tools\.(\d{1,9})\.tool\.json_schema", name):
            with ignoring(TypeError, ValueError):
                tools[int(found[1])] = json.loads(value)
    if not messages or "__REDACTED__" in (message.get("content") for message in messages.values()):
        return None
    tools_in_order, said = ([each[n] for n in sorted(each)] for each in (tools, messages))
    return {"model": model, "tools": tools_in_order, "messages": said}


def _at(value: object, key: str) -> list[dict[str, Any]]:
    found = field_at(value, key)
    return [item for item in found if isinstance(item, dict)] if isinstance(found, list) else []
