"""A strict server for each wire format, with that format's documented rules."""

import itertools
import json
import re

from anthropic.types import message_create_params
from openai.types.chat import completion_create_params
from openai.types.responses import response_create_params

from tests.models.strict import (
    OUTPUT_TOKENS,
    Strict,
    as_blocks,
    check_ids,
    check_markers,
    check_pairing,
    digest,
    need,
    pieces,
    without,
)
from tests.servers import END, call_piece, chunk

RESERVED = "The function name 'python' is reserved for use by this model."


def tool_name(body):
    (tool,) = body.get("tools") or [{"name": "run_python"}]
    return tool.get("function", tool)["name"]


class Messages(Strict):
    spec, path, seconds = "anthropic:claude-sonnet-5-6", "/v1/messages", 300
    request_type = message_create_params.MessageCreateParamsStreaming
    minimum = 512

    def __init__(self):
        super().__init__()
        thinking = {"supported": True, "types": {"adaptive": {"supported": True}}}
        self.pages["/v1/models/claude-sonnet-5-6"] = {
            "max_input_tokens": 1_000_000,
            "max_tokens": 128_000,
            "capabilities": {"thinking": thinking},
        }

    def blocks(self, body):
        yield from (("tools", tool) for tool in body.get("tools", []))
        yield from (("system", block) for block in as_blocks(body.get("system")))
        for message in body["messages"]:
            yield from ((message["role"], block) for block in as_blocks(message["content"]))

    def check(self, body, units, headers):
        need(headers.get("anthropic-version") in ("2023-06-01", "2026-10-21"), "no version")
        need(all(message["content"] for message in body["messages"]), "an empty message")
        need(body["messages"][0]["role"] == body["messages"][-1]["role"] == "user", "no prefill")
        check_markers(units)
        steps = []
        for unit in units:
            match unit.block:
                case {"type": "tool_use", "id": call_id}:
                    need(body.get("tools"), "calls need tools")
                    steps.append(("call", call_id))
                case {"type": "tool_result", "tool_use_id": call_id}:
                    kinds = {block["type"] for block in as_blocks(unit.block["content"])}
                    rule = "tool_result: all content must be type `text` if `is_error` is true"
                    need(kinds == {"text"} or not unit.block.get("is_error"), rule)
                    steps.append(("result", call_id))
                case {"type": "thinking", "thinking": text, "signature": signature}:
                    signed = digest(unit.before, text)
                    need(signature == signed, "thinking is bound to a different conversation")
                case {"type": "text", "text": text}:
                    need(text.strip(), "an empty text block")
                    steps.append(("reply" if unit.role == "assistant" else "other", None))
        check_ids([call_id for what, call_id in steps if what == "call"])
        check_pairing(steps)

    def write_points(self, units):
        return super().write_points(units)[:-1]

    def within_reach(self, units):
        def position(unit):  # a run of calls, or of results, counts once
            kind = unit.block.get("type")
            return kind if kind in ("tool_use", "tool_result") else unit.upto

        for _, run in itertools.islice(itertools.groupby(reversed(units), position), 20):
            yield from run

    def stream(self, say, body, prefix, total, read, written):
        usage = {
            "input_tokens": total - read - written,
            "cache_read_input_tokens": read,
            "cache_creation_input_tokens": written,
            "output_tokens": 1,
        }
        message = {"id": "msg_1", "type": "message", "role": "assistant", "model": body["model"]}
        yield {"type": "message_start", "message": message | {"content": [], "usage": usage}}
        yield {"type": "ping"}
        blocks = []
        if say.thinking is not None:
            deltas = [{"type": "thinking_delta", "thinking": p} for p in pieces(say.thinking)]
            deltas += [{"type": "signature_delta", "signature": digest(prefix, say.thinking)}]
            blocks.append(({"type": "thinking", "thinking": "", "signature": ""}, deltas))
            blocks.append(({"type": "redacted_thinking", "data": digest(prefix)}, []))
        for text in filter(None, say.text.split("|")):  # a bar starts another block
            deltas = [{"type": "text_delta", "text": piece} for piece in pieces(text)]
            blocks.append(({"type": "text", "text": "", "citations": None}, deltas))
        for number, code in enumerate(say.cells):
            call = {"type": "tool_use", "id": f"toolu_{prefix}{number}", "name": tool_name(body)}
            parts = ["", *pieces(json.dumps({"code": code}))]
            deltas = [{"type": "input_json_delta", "partial_json": part} for part in parts]
            blocks.append((call | {"input": {}, "caller": {"type": "direct"}}, deltas))
        for index, (block, deltas) in enumerate(blocks):
            yield {"type": "content_block_start", "index": index, "content_block": block}
            yield from ({"type": "content_block_delta", "index": index, "delta": d} for d in deltas)
            yield {"type": "content_block_stop", "index": index}
        stop = "max_tokens" if say.cut_off else "tool_use" if say.cells else "end_turn"
        usage = {"output_tokens": OUTPUT_TOKENS, "cache_read_input_tokens": None}
        yield {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage}
        yield {"type": "message_stop"}


class Responses(Strict):
    spec, path, seconds = "openai:gpt-6.2-sol", "/v1/responses", 1800
    request_type = response_create_params.ResponseCreateParamsStreaming
    minimum = 1024

    def __init__(self):
        super().__init__()
        self._issued = {}  # by id: the item, and the id of the one that it followed

    def blocks(self, body):
        yield from (("tools", tool) for tool in body.get("tools", []))
        for item in body["input"]:
            role = {"developer": "system", "user": "user"}.get(item.get("role"))
            if role:
                yield from ((role, part) for part in as_blocks(item["content"]))
            elif item.get("type") == "function_call_output":
                yield from (("tool", part) for part in as_blocks(item["output"]))
            else:
                yield "assistant", item

    def check(self, body, units, headers):
        need(body.get("store") is False, "it must be stateless")
        need(tool_name(body) != "python", RESERVED)
        need(not re.search(r"<\|(channel|start|end)\|>", json.dumps(body)), "Request blocked.")
        markers = sum(bool(unit.marker) for unit in units)
        need(markers <= 3, "at most 4 markers, the implicit one included")
        if re.match(r"gpt-(4|5\.[0-5])", body["model"]):
            need(not markers and "prompt_cache_options" not in body, "too old for markers")
        need(not {"prompt_cache_options", "prompt_cache_retention"} <= body.keys(), "two TTLs")
        for unit in units:
            need(unit.block.get("text", "-") and unit.block.get("content", "-"), "an empty text")
            if unit.block.get("type") == "reasoning":
                need("encrypted_content" in unit.block, "Item with id 'rs_1' not found.")
                sealed = unit.block.get("encrypted_content") == digest(unit.before)
                need(sealed, "reasoning is bound to a different conversation")
        steps, last_id = [], None
        for item in body["input"]:
            if "id" in item:
                issued, follows = self._issued.get(item["id"], ({}, None))
                if item["type"] == "message":  # whose text a client may shorten
                    item, issued = without([item, issued], ["content"])
                need(item == issued, "an item was changed")
                need(follows in (None, last_id), "an item came without its reasoning")
            last_id = item.get("id")
            what = {"function_call": "call", "function_call_output": "result", "reasoning": "reply"}
            other = "reply" if item.get("role") == "assistant" else "other"
            steps.append((what.get(item.get("type"), other), item.get("call_id")))
        check_ids([call_id for what, call_id in steps if what == "call"])
        check_pairing(steps)

    def stream(self, say, body, prefix, total, read, written):
        events = self._events(say, body, prefix, total, read, written)
        for number, (name, fields) in enumerate(events):
            yield {"type": f"response.{name}", "sequence_number": number, **fields}

    def _events(self, say, body, prefix, total, read, written):
        response = {"id": "resp_1", "object": "response", "model": body["model"], "error": None}
        yield "created", {"response": response | {"status": "in_progress", "output": []}}
        items = []  # each whole, as first announced, and what comes between
        if say.thinking is not None:
            summary = [{"type": "summary_text", "text": say.thinking}] if say.thinking else []
            item = {"type": "reasoning", "summary": summary, "encrypted_content": digest(prefix)}
            deltas = [("reasoning_summary_text.delta", {"delta": p}) for p in pieces(say.thinking)]
            items.append((item, {"summary": [], "encrypted_content": "partial"}, deltas))
        for text in filter(None, say.text.split("|")):
            part = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
            item = {"type": "message", "role": "assistant", "status": "completed"}
            item |= {"content": [part], "phase": "commentary" if say.cells else "final_answer"}
            deltas = [("content_part.added", {"part": part | {"text": ""}})]
            deltas += [("output_text.delta", {"delta": p, "logprobs": []}) for p in pieces(text)]
            items.append((item, {"content": [], "status": "in_progress"}, deltas))
        for number, code in enumerate(say.cells):
            item = {
                "type": "function_call",
                "call_id": f"call_{prefix}{number}",
                "name": tool_name(body),
            }
            item |= {"arguments": (arguments := json.dumps({"code": code})), "status": "completed"}
            deltas = [("function_call_arguments.delta", {"delta": p}) for p in pieces(arguments)]
            items.append((item, {"arguments": "", "status": "in_progress"}, deltas))
        for index, (item, partial, deltas) in enumerate(items):
            item["id"] = f"item_{prefix}{index}"
            follows = f"item_{prefix}0" if index == 1 and say.thinking is not None else None
            self._issued[item["id"]] = item, follows
            at = {"output_index": index, "item_id": item["id"], "content_index": 0}
            yield "output_item.added", {"output_index": index, "item": item | partial}
            yield from ((name, at | fields | {"obfuscation": "xx"}) for name, fields in deltas)
            yield "output_item.done", {"output_index": index, "item": item}
        usage = {
            "input_tokens": total,
            "input_tokens_details": {"cached_tokens": read, "cache_write_tokens": written},
            "output_tokens": OUTPUT_TOKENS,
            "output_tokens_details": {"reasoning_tokens": 20},
            "total_tokens": total + OUTPUT_TOKENS,
        }
        status = "incomplete" if say.cut_off else "completed"
        response |= {"status": status, "output": [item for item, *_ in items], "usage": usage}
        response["incomplete_details"] = {"reason": "max_output_tokens"} if say.cut_off else None
        yield status, {"response": response}


class Chat(Strict):
    """`extensions` are the fields, at any depth, that this server knows beyond OpenAI's."""

    spec, path, seconds = "chat:m", "/v1/chat/completions", 300
    request_type = completion_create_params.CompletionCreateParamsStreaming
    extensions = ("reasoning_content",)

    def __init__(self):
        super().__init__()
        self._thoughts = {}

    def standard(self, body):
        return without(body, self.extensions)

    def blocks(self, body):
        yield from (("tools", tool) for tool in body.get("tools", []))
        for message in body["messages"]:
            if message["role"] == "assistant":
                yield "assistant", message
            else:
                yield from ((message["role"], part) for part in as_blocks(message["content"]))

    def check(self, body, units, headers):
        check_markers(units)
        need(tool_name(body) != "python", RESERVED)
        steps = []
        for number, message in enumerate(body["messages"]):
            calls, role = message.get("tool_calls", []), message["role"]
            need(role != "system" or not number, "the system message must be first")
            need(message.get("content") or calls, "an empty message")
            need(calls or "tool_calls" not in message, "an empty list of calls")
            need(not calls or body.get("tools"), "calls need tools")
            need(all(0 < len(call["id"]) <= 40 for call in calls), "a call id is malformed")
            what = "result" if role == "tool" else "other"
            steps += [(what, message.get("tool_call_id")), *(("call", c["id"]) for c in calls)]
        check_pairing(steps)
        for unit in units:
            if thought := unit.block.get("reasoning_content"):
                same = self._thoughts.get(unit.before) == thought
                need(same, "reasoning is bound to a different conversation")

    def stream(self, say, body, prefix, total, read, written):
        self._thoughts[prefix] = say.thinking
        yield chunk(role="assistant", content="")
        yield from (chunk(reasoning_content=piece) for piece in pieces(say.thinking or ""))
        yield from (chunk(content=piece) for piece in pieces(say.text.replace("|", "")))
        for index, code in enumerate(say.cells):
            yield call_piece("", index, f"call_{prefix}{index}", tool_name(body))
            yield from (call_piece(piece, index) for piece in pieces(json.dumps({"code": code})))
        yield chunk("length" if say.cut_off else "tool_calls" if say.cells else "stop")
        if body.get("stream_options", {}).get("include_usage"):
            usage = {
                "prompt_tokens": total,
                "prompt_tokens_details": {"cached_tokens": read, "cache_write_tokens": written},
                "completion_tokens": OUTPUT_TOKENS,
                "total_tokens": total + OUTPUT_TOKENS,
            }
            yield chunk() | {"choices": [], "usage": usage}
        yield END


FORMATS = (Messages, Responses, Chat)
