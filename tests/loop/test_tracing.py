"""Spans, as the official OpenTelemetry SDK receives them."""

import functools

import pytest
from opentelemetry import trace

from addenda import Defer
from tests.models.strict import Say
from tests.support import DONE


@functools.cache  # a process can set its provider only once
def exporter():
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    trace.set_tracer_provider(provider := TracerProvider())
    provider.add_span_processor(SimpleSpanProcessor(in_memory := InMemorySpanExporter()))
    return in_memory


@pytest.fixture
def spans():
    exporter().clear()
    return exporter().get_finished_spans


def tree(spans, parent=None):
    under = [span for span in spans if (span.parent and span.parent.span_id) == parent]
    under.sort(key=lambda span: span.start_time)
    return [(s.name, *tree(spans, s.context.span_id)) for s in under]


def stock(item):
    with trace.get_tracer("shop").start_as_current_span("query"):
        return 41


def test_the_tree_and_its_tokens(strict, make_agent, spans):
    cell = "stock('pens'), ask('Is 41 many?'), 1 / 0"
    strict.responses = [Say(cells=(cell,)), Say("yes"), Say("41 pens")]
    agent = make_agent(strict.spec, base_url=strict.url, tools=[stock], tracing="spans")
    with trace.get_tracer("shop").start_as_current_span("request"):
        turn = agent.run("How many pens?")

    chat = (f"chat {strict.spec.partition(':')[2]}",)
    python = "execute_tool python", ("execute_tool stock", ("query",)), ("execute_tool ask",), chat
    assert tree(spans()) == [("request", ("invoke_agent addenda", chat, python, chat))]
    named = {span.name: span for span in spans()}
    assert named["execute_tool python"].attributes["error.type"] == "error"
    assert named[chat[0]].kind == trace.SpanKind.CLIENT
    for field in ("input", "output", "cache_read", "cache_write"):
        key = f"gen_ai.usage.{field}{'.input' if 'cache' in field else ''}_tokens"
        total = sum(span.attributes[key] for span in spans() if span.name == chat[0])
        assert total == named["invoke_agent addenda"].attributes[key] == getattr(turn.usage, field)
    assert "pens" not in str([dict(span.attributes) for span in spans()])


def test_an_approved_call_has_a_parent_and_an_earlier_conversation_no_spans(scripted, spans):
    history = [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Hello."}]
    options = {"history": history, "approve": lambda _: Defer(), "tracing": "spans"}
    agent, _ = scripted("shell('true')", DONE, **options)
    agent.decide(agent.run("go").pending[0].id, True)
    first, decision, second = tree(spans())
    assert decision == ("addenda.decision", ("execute_tool shell",))
    assert first[0] == second[0] == "invoke_agent addenda"


def test_content_is_asked_for_and_holds_no_key(scripted, spans, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", key := "sk-shop-0123456789abcdef")
    agent, _ = scripted("leak()", DONE, tools={"leak": lambda: key}, tracing="content")
    agent.run("How many pens?")
    said = str([dict(span.attributes) for span in spans()])
    assert "How many pens?" in said
    assert "leak()" in said
    assert key not in said


def test_a_break_has_its_cause_and_tracing_is_off_unless_asked_for(scripted, spans):
    scripted(DONE)[0].run("hi")
    assert not spans()
    agent, _ = scripted("1", "fold('t1/i1', 'one')", DONE, tracing="spans")
    agent.run("hi")
    causes = [s.attributes.get("addenda.break.causes") for s in spans() if s.name[:4] == "chat"]
    assert causes == [None, None, ("fold",)]
