"""A strict server for each preset: its wire's rules, and those that the provider adds."""

import re

from attrs import evolve

from tests.models.formats import Chat, Messages, Responses
from tests.models.strict import digest, need, without
from tests.servers import chunk


def replies(body):
    return [message for message in body["messages"] if message["role"] == "assistant"]


class Azure(Responses):
    """It gives encrypted reasoning only if asked, and then only in its last event."""

    spec, path = "azure:house-model", "/v1/responses"

    def check(self, body, units, headers):
        super().check(body, units, headers)
        need("reasoning.encrypted_content" in body.get("include", ()), "it would not be given")

    def stream(self, *arguments):
        for event in super().stream(*arguments):
            is_last = event["type"] == "response.completed"
            yield event if is_last else without(event, ["encrypted_content"])


class BedrockGpt(Responses):
    spec, path = "bedrock:openai.gpt-6.2-sol", "/openai/v1/responses"

    def __init__(self):
        super().__init__()
        self.url = self.url.replace("/v1", "/openai/v1")


class BedrockGptOss(BedrockGpt):
    spec, path = "bedrock:openai.gpt-oss-120b", "/v1/responses"

    def check(self, body, units, headers):
        super().check(body, units, headers)
        need(body.get("tool_choice", "auto") == "auto", 'tool_choice: Supported options: ["auto"]')


class BedrockOthers(Chat):
    spec = "bedrock:qwen.qwen3-coder-480b"

    def __init__(self):
        super().__init__()
        self.url = self.url.replace("/v1", "/openai/v1")


class BedrockClaude(Messages):
    spec = "bedrock-claude:anthropic.claude-sonnet-5-6"

    def check(self, body, units, headers):
        super().check(body, units, headers)
        need(body["thinking"]["type"] == "adaptive", "it would think unseen")
        need(body["max_tokens"] in (16, 32_000), "its thinking would use up the cap")


class Gemini(Chat):
    spec, extensions = "gemini:gemini-3.8-flash", ("reasoning_content", "extra_content")

    def check(self, body, units, headers):
        super().check(body, units, headers)
        first_calls = [m["tool_calls"][0] for m in replies(body) if "tool_calls" in m]
        need(all("extra_content" in call for call in first_calls), "missing a thought_signature")


class Vertex(Gemini):
    spec = "vertex:gemini-3.8-flash"

    def check(self, body, units, headers):
        super().check(body, units, headers)
        need(body["model"].startswith("google/"), "Malformed publisher model")


class DeepSeek(Chat):
    spec = "deepseek:deepseek-v4-pro"

    def check(self, body, units, headers):
        super().check(body, units, headers)
        rule = "The reasoning_content in the thinking mode must be passed back to the API."
        need(all("reasoning_content" in message for message in replies(body)), rule)


class OpenRouter(Chat):
    spec = "openrouter:anthropic/claude-sonnet-5.5"
    extensions = ("reasoning_content", "session_id", "cache_control")


class LiteLlm(Chat):
    """Claude is behind it, and its signatures travel in `thinking_blocks`."""

    spec = "litellm:claude-haiku-4-5"
    extensions = ("reasoning_content", "thinking_blocks", "cache_control")

    def check(self, body, units, headers):
        super().check(body, units, headers)
        for message in replies(body):
            if thought := message.get("reasoning_content"):
                block = {"type": "thinking", "thinking": thought, "signature": digest(thought)}
                sent = without(message.get("thinking_blocks"), ["index"])
                need(sent == [block], "a message must start with a thinking block")

    def stream(self, say, *arguments):
        block = {"type": "thinking", "index": 0}
        for event in super().stream(say, *arguments):
            match event:
                case {"choices": [{"delta": {"reasoning_content": piece}}]}:
                    event = chunk(
                        reasoning_content=piece, thinking_blocks=[block | {"thinking": piece}]
                    )
                case {"choices": [{"finish_reason": str()}]} if say.thinking:
                    signed = block | {"thinking": "", "signature": digest(say.thinking)}
                    yield chunk(thinking_blocks=[signed])
            yield event


class Mistral(Chat):
    """Its thinking is a part of `content`, and goes back as one part."""

    spec, extensions = "mistral:magistral", ()

    def __init__(self):
        super().__init__()
        card = {"id": "magistral", "capabilities": {"vision": True}, "max_images": 8}
        self.pages["/v1/models"] = {"data": [card]}

    def standard(self, body):
        def plain(message):
            has_parts = message["role"] == "assistant" and isinstance(message["content"], list)
            return message | {"content": "text"} if has_parts else message

        return body | {"messages": [*map(plain, body["messages"])]}

    def check(self, body, units, headers):
        super().check(body, units, headers)
        need("stream_options" not in body, "stream_options: Extra inputs are not permitted")
        need("prompt_cache_key" in body, "it would not be cached")
        roles = " ".join(message["role"] for message in body["messages"])
        need("tool user" not in roles, "Unexpected role 'user' after role 'tool'")
        ids = [message.get("tool_call_id", "123456789") for message in body["messages"]]
        need(all(re.fullmatch(r"[^\W_]{9}", i) for i in ids), "call id must have a length of 9")
        for parts in (m["content"] for m in replies(body) if isinstance(m["content"], list)):
            (piece,) = parts[0]["thinking"]
            need(parts[0]["signature"] == digest(piece["text"]), "Invalid thinking signature")

    def stream(self, say, *arguments):
        for letter in say.thinking or "":
            yield chunk(
                content=[{"type": "thinking", "thinking": [{"type": "text", "text": letter}]}]
            )
        if say.thinking:
            yield chunk(
                content=[{"type": "thinking", "thinking": [], "signature": digest(say.thinking)}]
            )
        yield from super().stream(evolve(say, thinking=None), *arguments)


class Xai(Chat):
    spec = "xai:grok-5"

    def check(self, body, units, headers):
        super().check(body, units, headers)
        need("x-grok-conv-id" in headers, "it would reach another server's cache")


class Cerebras(Chat):
    spec = "cerebras:gpt-oss-120b"

    def check(self, body, units, headers):
        super().check(body, units, headers)
        need("prompt_cache_key" in body, "it would not be cached")


class Fireworks(Cerebras):
    spec = "fireworks:m"


class Together(Chat):
    spec, extensions = "together:m", ("reasoning_content", "context_length_exceeded_behavior")

    def check(self, body, units, headers):
        super().check(body, units, headers)
        need("max_tokens" in body, "the reply would stop at 2,048 tokens")


class Templated(Chat):
    """A server that renders a model's own chat template, and reads control tokens in any text."""

    def check(self, body, units, headers):
        super().check(body, units, headers)
        need("<|im_start|>" not in str(body), "a message would be forged")
        roles = " ".join(message["role"] for message in body["messages"])
        need("user user" not in roles, "Conversation roles must alternate")


def _named(base, spec):
    return type(spec, (base,), {"spec": spec})


_OWN = ("llamacpp", "ollama", "vllm", "lmstudio", "chat")
PROVIDERS = [
    *(Messages, Responses, Azure, BedrockGpt, BedrockGptOss, BedrockOthers, BedrockClaude),
    *(Gemini, Vertex, DeepSeek, OpenRouter, LiteLlm, Mistral, Xai, Cerebras, Fireworks, Together),
    _named(Chat, "groq:m"),
    *(_named(Templated, f"{kind}:m") for kind in _OWN),
]
