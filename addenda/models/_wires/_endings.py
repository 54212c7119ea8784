"""Why a reply ended, in any server's words. Only an ending known to be good makes an answer."""

from addenda.context._api import Stop
from addenda.errors import ModelError

_WORDS: dict[Stop, str] = {
    "done": "stop end end_turn stop_sequence eos eos_token complete completed",
    "calls": "tool_calls tool_call tool_use function_call",
    "length": "length max_tokens max_output_tokens model_length pause_turn",
    "refusal": "refusal content_filter content_filtered guardrail_intervened sensitive safety "
    "recitation blocklist prohibited_content spii image_safety model_armor",
    "invalid": "schema_enforcement_failed malformed_function_call malformed_tool_use "
    "unexpected_tool_call",
}
_STOPS = {word: stop for stop, words in _WORDS.items() for word in words.split()}


def stop_of(reason: object) -> Stop:
    """What a server's reason for ending a reply means. Raises if the reply is not to be used."""
    word = str(reason or "stop").lower()
    if "malformed_function_call" in word:  # Gemini puts other words before it
        return "invalid"
    if word.startswith("content_filter"):  # and a cause after this
        return "refusal"
    if word == "model_context_window_exceeded":
        raise ModelError("the reply ran past the end of the context window", "overflow")
    if word not in _STOPS:
        raise ModelError(f"gave up on its reply ({word:.80})", "transient")
    return _STOPS[word]
