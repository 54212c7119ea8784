"""A session's events as OpenTelemetry spans, under the conventions for generative AI.

A turn is `invoke_agent`. Its requests are `chat`, and its cells `execute_tool python`, each with
the tools that it calls. Names that start with `addenda.` are our own.
"""

import json
from typing import Any

from opentelemetry import context, trace

from addenda import __version__
from addenda import events as ev
from addenda._util.secrets import Secrets
from addenda.context._messages import Place, Reply, Usage, sendable
from addenda.journal._log import Log
from addenda.renderers._values import cut_text

Attributes = dict[str, Any]
_Key = tuple[str, object]

_TURN: _Key = ("turn", None)
_PROVIDERS = {  # where the conventions have another name than ours
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "bedrock-claude": "aws.bedrock",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "vertex": "gcp.vertex_ai",
    "xai": "x_ai",
}
_FINISH_REASONS = {"done": "stop", "calls": "tool_call", "refusal": "content_filter"}
_CONTENT_CHARS = 20_000


class Tracing:
    """Listens to one agent. With `secrets`, spans also hold what was said, without those keys."""

    def __init__(self, log: Log, secrets: Secrets | None) -> None:
        self._log, self._secrets = log, secrets
        self._tracer = trace.get_tracer("addenda", __version__)
        self._open: dict[_Key, trace.Span] = {}
        self._attached: dict[_Key, Any] = {}
        self._breaks: list[str] = []  # since the last request

    def add(self, event: ev.Event) -> None:
        match event:
            case ev.TurnStarted(from_history=True):
                pass
            case ev.CallDecided(allowed=allowed):
                self._start(_TURN, "addenda.decision", {"addenda.allowed": allowed})
            case ev.CallSettled():
                self._end(_TURN, {})
            case ev.TurnStarted(turn, text):
                about = self._about("invoke_agent") | self._said("input", "user", text)
                about |= {"gen_ai.agent.name": "addenda", "addenda.turn": turn}
                self._start(_TURN, "invoke_agent addenda", about)
            case ev.TurnEnded(_, reason, answer, usage):
                for key in [key for key in self._open if key != _TURN]:
                    self._end(key, {}, "abandoned")
                facts = _usage(usage) | self._said("output", "assistant", answer)
                failed = reason not in ("answered", "waiting")
                self._end(
                    _TURN, facts | {"addenda.stop_reason": reason}, reason if failed else None
                )
            case ev.BreakDeclared(cause, tokens, why):
                self._breaks.append(cause)
                if turn_span := self._open.get(_TURN):
                    turn_span.add_event(
                        "addenda.break", {"cause": cause, "tokens": tokens, "reason": why}
                    )
            case _:
                self._add_request(event)
                self._add_tool(event)

    def _add_request(self, event: ev.Event) -> None:
        match event:
            case ev.RequestSent(place):
                breaks, self._breaks = self._breaks, []
                facts = {"addenda.break.causes": breaks} if breaks else {}
                newest = self._log.transcript.messages[-1]
                self._start_request(0, place, facts | self._said("input", newest.role, newest.text))
            case ev.SideRequestSent(place, number, purpose, model):
                other = {"gen_ai.request.model": model} if model else {}
                self._start_request(number, place, {"addenda.purpose": purpose} | other)
            case ev.RequestRetried(_, attempt, _, wait) if span := self._open.get(("request", 0)):
                span.add_event("addenda.retry", {"attempt": attempt, "wait": wait})
            case ev.ReplyReceived(reply=reply, miss=miss):
                lost = (
                    {"addenda.miss.cause": miss.cause, "addenda.miss.tokens": miss.tokens}
                    if miss
                    else {}
                )
                self._end(("request", 0), self._of_reply(reply) | lost)
            case ev.Completed(reply=reply, request=number):
                self._end(("request", number), self._of_reply(reply))
            case ev.RequestFailed(request=number):
                self._end(("request", number), {}, "ModelError")

    def _add_tool(self, event: ev.Event) -> None:
        match event:
            case ev.CellStarted(place, code):
                self._start_tool(("cell", place), "python", place, code)
            case ev.CellEnded(place, result, status):
                facts = self._content("gen_ai.tool.call.result", result)
                self._end(("cell", place), facts, None if status == "ok" else status)
            case ev.ToolStarted(place, number, name, arguments):
                span = self._start_tool(key := ("tool", number), name, place, arguments)
                # So that spans which the tool makes itself, such as for a query, are its children.
                self._attached[key] = context.attach(trace.set_span_in_context(span))
            case ev.ToolEnded(call=number, result=result, error_classes=classes):
                if token := self._attached.pop(("tool", number), None):
                    context.detach(token)
                facts = self._content("gen_ai.tool.call.result", result or "")
                self._end(("tool", number), facts, next(iter(classes), None))

    def _start_request(self, number: int, place: Place, facts: Attributes) -> None:
        about = self._about("chat") | {"addenda.place": str(place)} | facts
        name = f"chat {about['gen_ai.request.model']}"
        self._start(
            ("request", number), name, about, place if number else None, trace.SpanKind.CLIENT
        )

    def _start_tool(self, key: _Key, name: str, place: Place, arguments: str) -> trace.Span:
        about: Attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name}
        about |= {"gen_ai.tool.type": "function", "addenda.place": str(place)}
        about |= self._content("gen_ai.tool.call.arguments", arguments)
        return self._start(key, f"execute_tool {name}", about, place)

    def _start(
        self,
        key: _Key,
        name: str,
        attributes: Attributes,
        cell: Place | None = None,
        kind: trace.SpanKind = trace.SpanKind.INTERNAL,
    ) -> trace.Span:
        """Start a span under the running cell's, else the turn's, else the caller's."""
        parent = self._open.get(("cell", cell)) or self._open.get(_TURN)
        within = trace.set_span_in_context(parent) if parent else None
        span = self._open[key] = self._tracer.start_span(name, within, kind, attributes)
        return span

    def _end(self, key: _Key, attributes: Attributes, error: str | None = None) -> None:
        if span := self._open.pop(key, None):
            span.set_attributes(attributes | ({"error.type": error} if error else {}))
            if error:
                span.set_status(trace.StatusCode.ERROR)
            span.end()

    def _about(self, operation: str) -> Attributes:
        route = self._log.transcript.route
        assert route
        return {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": _PROVIDERS.get(route.provider, route.provider),
            "gen_ai.request.model": route.model,
            "gen_ai.conversation.id": self._log.id,
        }

    def _of_reply(self, reply: Reply) -> Attributes:
        reasons = {"gen_ai.response.finish_reasons": [_FINISH_REASONS.get(reply.stop, reply.stop)]}
        text = "\n".join(filter(None, [reply.text, *(call.arguments for call in reply.calls)]))
        return _usage(reply.usage) | reasons | self._said("output", "assistant", text)

    def _said(self, way: str, role: str, text: str) -> Attributes:
        return {
            name: json.dumps([{"role": role, "parts": [{"type": "text", "content": content}]}])
            for name, content in self._content(f"gen_ai.{way}.messages", text).items()
        }

    def _content(self, name: str, text: str) -> Attributes:
        if not self._secrets or not text:
            return {}
        return {name: sendable(cut_text(self._secrets.hide(text), _CONTENT_CHARS))}


def _usage(usage: Usage) -> Attributes:
    counts = {
        "gen_ai.usage.input_tokens": usage.input,
        "gen_ai.usage.output_tokens": usage.output,
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read,
        "gen_ai.usage.cache_write.input_tokens": usage.cache_write,
        "addenda.cost": usage.cost,
    }
    return {name: count for name, count in counts.items() if count is not None}
