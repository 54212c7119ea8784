"""The known services, as data."""

from typing import Any, Literal

from attrs import Factory, frozen


@frozen(kw_only=True)
class Options:
    """All that an encoder needs besides the prompt. The journal keeps these, to encode it again."""

    max_tokens: int | None = None
    max_tokens_field: str = "max_tokens"
    markers: bool = False  # explicit cache markers
    cache_ttl: str | None = None
    cache_key_field: str | None = None
    thinking: bool = False  # ask for reasoning, with a summary to show
    effort_style: Literal["flat", "nested"] = "flat"
    alternate: bool = False  # its chat templates may insist that roles take turns
    reasoning_required: bool = False  # every assistant message needs `reasoning_content`
    signature_required: bool = False  # every call needs a thought signature
    llama_cpp: bool = False  # ask for progress on the prompt, and for counts with each token
    extra_body: dict[str, Any] | None = None  # further fields of each request, as they are


@frozen(kw_only=True)
class Preset:
    wire: Literal["chat", "messages", "responses"]
    base_url: str | None = None
    base_url_variable: str | None = None
    key_variables: tuple[str, ...] = ()
    hosted: bool = False  # its own address needs a key
    default_model: str | None = None
    price_provider: str | None = None  # its name in genai-prices
    free: bool = False
    vision: bool = False  # its models can see, unless the server says otherwise
    cache_ttls: dict[str, int] = Factory(dict)  # the choices, in seconds; the first is the default
    cache_minimums: tuple[tuple[str, int], ...] = ()  # by a pattern of the model's name
    options: Options = Options()


_LOCAL = Options(alternate=True)

# With no model given, the first whose key is set is used.
PRESETS = {
    "anthropic": Preset(
        wire="messages",
        base_url="https://api.anthropic.com/v1",
        base_url_variable="ANTHROPIC_BASE_URL",
        key_variables=("ANTHROPIC_API_KEY",),
        hosted=True,
        default_model="claude-sonnet-5-6",
        price_provider="anthropic",
        vision=True,
        cache_ttls={"5m": 300, "1h": 3600},
        cache_minimums=(
            (r"opus-4-[56]|haiku-4", 4096),
            (r"opus-4-7", 2048),
            (r"opus-5|sonnet-5-\d\b|haiku-5|fable", 512),
            (r"", 1024),
        ),
        options=Options(markers=True),
    ),
    "openai": Preset(
        wire="responses",
        base_url="https://api.openai.com/v1",
        base_url_variable="OPENAI_BASE_URL",
        key_variables=("OPENAI_API_KEY",),
        hosted=True,
        default_model="gpt-6.2-sol",
        price_provider="openai",
        vision=True,
        cache_ttls={"30m": 1800, "12h": 43_200},
        cache_minimums=((r"", 1024),),
    ),
    "openrouter": Preset(
        wire="chat",
        base_url="https://openrouter.ai/api/v1",
        key_variables=("OPENROUTER_API_KEY",),
        hosted=True,
        default_model="anthropic/claude-sonnet-5.5",
        price_provider="openrouter",
        cache_ttls={"5m": 300, "1h": 3600},
        cache_minimums=((r"", 1024),),
        options=Options(cache_key_field="session_id", effort_style="nested"),
    ),
    "deepseek": Preset(
        wire="chat",
        base_url="https://api.deepseek.com",
        key_variables=("DEEPSEEK_API_KEY",),
        hosted=True,
        default_model="deepseek-v4-pro",
        price_provider="deepseek",
        options=Options(reasoning_required=True),
    ),
    "gemini": Preset(
        wire="chat",
        base_url="https://generativelanguage.googleapis.com/v1beta/openai",
        key_variables=("GEMINI_API_KEY",),
        hosted=True,
        default_model="gemini-3.8-flash",
        price_provider="google",
        vision=True,
        cache_minimums=((r"gemini-2", 2048), (r"", 4096)),
        options=Options(signature_required=True),
    ),
    "ollama": Preset(wire="chat", base_url="http://localhost:11434/v1", free=True, options=_LOCAL),
    "vllm": Preset(wire="chat", base_url="http://localhost:8000/v1", free=True, options=_LOCAL),
    "llamacpp": Preset(wire="chat", base_url="http://localhost:9931/v1", free=True, options=_LOCAL),
    "chat": Preset(
        wire="chat",
        base_url_variable="OPENAI_BASE_URL",
        key_variables=("ADDENDA_API_KEY",),
        options=_LOCAL,
    ),
}


def is_self_hosted(kind: str) -> bool:
    """Whether a kind's server is anyone's, so that nothing is known of what it can do."""
    return kind == "local" or (kind in PRESETS and not PRESETS[kind].hosted)
