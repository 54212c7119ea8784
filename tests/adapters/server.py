"""A loopback server for the frameworks' OpenAI clients, which do not always ask for a stream."""

import json

from tests.models.strict import check_pairing
from tests.servers import END, Response, Server, call_piece, chunk, failure

NO_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "PYDANTIC_AI_NO_BANNER": "1",
}


class OpenAIServer(Server):
    """`responses` holds texts, lists of (tool, arguments), and raw `Response`s. Then it says ok."""

    def use(self, monkeypatch):
        settings = {"OPENAI_BASE_URL": self.url, "OPENAI_API_KEY": "test"}
        for name, value in (NO_TELEMETRY | settings).items():
            monkeypatch.setenv(name, value)
        return self

    @property
    def bodies(self):
        return [request.body for request in self.requests]

    def respond(self, request):
        check_pairing(steps(request.body))
        planned = self.responses.pop(0) if self.responses else "ok"
        if isinstance(planned, Response):
            return planned
        text, calls = (planned, []) if isinstance(planned, str) else ("", planned)
        number = len(self.requests)
        calls = [(f"c{number}_{n}", tool, json.dumps(args)) for n, (tool, args) in enumerate(calls)]
        wire = _responses if request.path.endswith("/responses") else _chat
        whole, events = wire(text, calls, number)
        return Response(events) if request.body.get("stream") else failure(200, whole)


def messages(body):
    return body.get("messages") or body["input"]


def steps(body):
    for message in messages(body):
        if call_id := message.get("call_id") or message.get("tool_call_id"):
            yield "call" if "arguments" in message else "result", call_id
        else:
            yield "other", None
            yield from (("call", call["id"]) for call in message.get("tool_calls") or [])


def _chat(text, calls, number):
    head, finish = {"id": f"chat{number}"}, "tool_calls" if calls else "stop"
    message = {"role": "assistant", "content": text or None}
    if calls:
        message["tool_calls"] = [
            {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for id, name, arguments in calls
        ]
    choices = [{"index": 0, "message": message, "finish_reason": finish}]
    usage = {"prompt_tokens": 10, "completion_tokens": 1, "total_tokens": 11}
    whole = chunk() | head | {"object": "chat.completion", "choices": choices, "usage": usage}
    whole["timings"] = {"prompt_n": 7}  # as llama.cpp adds
    pieces = [call_piece(args, n, id, name) for n, (id, name, args) in enumerate(calls)]
    events = [chunk(role="assistant", content=text or None), *pieces, chunk(finish)]
    return whole, [*(event | head for event in events), END]


def _responses(text, calls, number):
    output = [
        {"type": "function_call", "id": f"f{id}", "call_id": id, "name": name, "arguments": args}
        for id, name, args in calls
    ]
    if text:
        content = [{"type": "output_text", "text": text, "annotations": []}]
        output = [{"type": "message", "id": f"m{number}", "role": "assistant", "content": content}]
    whole = {"id": f"r{number}", "object": "response", "created_at": 1, "model": "m"}
    whole |= {"status": "completed", "output": [item | {"status": "completed"} for item in output]}
    return whole, [{"type": "response.completed", "sequence_number": 0, "response": whole}]
