"""The known providers, as data, and the headers and body fields that a user adds to requests.

To add a provider whose service speaks a known wire format, add a `Preset` to `PRESETS`. Its key
there becomes the KIND of `--model KIND:NAME`.

A new format also needs a file in `_wires` that defines a `WIRE`. List that in `_WIRES` in
`_wires/_model.py`, and add the format's name to the choices of `Preset.wire`.
"""

import json
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from attrs import Factory, evolve, frozen

from addenda._util.options import HEADER_NAME
from addenda._util.secrets import Secrets
from addenda.errors import ConfigError

# The body fields that addenda writes, and those that may hold a key. A user may add neither.
_OURS = ("model", "messages", "input", "system", "tools", "stream")
_FOR_KEYS = re.compile(r'"(?:api_?key|authorization|(?:extra_)?headers|\w*secret\w*)":', re.I)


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
    eager_input: bool = False  # stream a call as it is written, and not only once it is whole
    reply_after_results: bool = False  # a user's message may not follow a tool's result
    short_ids: bool = False  # a call's id has nine letters and digits
    unique_ids: bool = False  # no two calls of a prompt may have the same id
    text_only_errors: bool = False  # a result with an image may not be flagged as an error
    encrypted_reasoning: bool = False  # ask for it, though the model is not known to reason
    escape_tokens: bool = False  # text such as <|im_end|> would be read as a control token
    # How to have the model go on from the first words of its reply. llama.cpp takes a grammar.
    prefill: Literal["last message", "vllm"] | None = None
    without: list[str] = Factory(list)  # fields that were refused, such as "reasoning.summary"
    extra_body: dict[str, Any] | None = None  # further fields of each request


@frozen(kw_only=True)
class Preset:
    """A service: where it is, how it is spoken to, and the variables that its own SDK reads."""

    wire: Literal["chat", "messages", "responses"]
    base_url: str | None = None  # `$NAME` in it is that variable
    base_url_variable: str | None = None
    base_path: str = ""  # which its SDK adds to an address that the user gives
    key_variables: tuple[str, ...] = ()
    token_variable: str | None = None  # of a key that goes only in `Authorization`
    key_header: str | None = None  # where a key goes besides `Authorization`
    key_command: str | None = None  # which prints a key, if none is set
    header_variables: dict[str, str] = Factory(dict)  # by the header that each fills
    headers_variable: str | None = None  # of lines such as `Name: value`
    cache_key_header: str | None = None  # which keeps a session's requests on one server
    lists_models: bool = True  # with their limits
    hosted: bool = False  # its own address needs a key
    default_model: str | None = None
    price_provider: str | None = None  # its name in genai-prices
    free: bool = False
    vision: bool = False  # its models can see, unless the server says otherwise
    cache_ttls: dict[str, int] = Factory(dict)  # the choices, in seconds; the first is the default
    cache_minimums: tuple[tuple[str, int], ...] = ()  # by a pattern of the model's name
    options: Options = Options()


_LOCAL = Options(alternate=True, escape_tokens=True)
_CLAUDE = Options(markers=True, eager_input=True, text_only_errors=True)
_OPEN_WEIGHTS = Options(escape_tokens=True)
_KEYED = evolve(_OPEN_WEIGHTS, cache_key_field="prompt_cache_key")
_CLAUDE_MINIMUMS = (
    (r"opus-4-[56]|haiku-4", 4096),
    (r"opus-4-7", 2048),
    (r"opus-5|sonnet-5-\d\b|haiku-5|fable", 512),
    (r"", 1024),
)
_BEDROCK = "https://bedrock-mantle.$AWS_REGION.api.aws"
_AT_BEDROCKS_OPENAI_PATH = re.compile(r"openai\.(?!gpt-oss)|google\.gemma-4|xai\.")
_IN_BEDROCKS_RESPONSES = re.compile(rf"{_AT_BEDROCKS_OPENAI_PATH.pattern}|openai\.gpt-oss-\d")


def _hosted_chat(base_url: str, key: str, prices: str, options: Options = _OPEN_WEIGHTS) -> Preset:
    return Preset(
        wire="chat",
        base_url=base_url,
        key_variables=(key,),
        hosted=True,
        price_provider=prices,
        options=options,
    )


# With no model given, the first that has a default model and whose key is set is used.
PRESETS = {
    "anthropic": Preset(
        wire="messages",
        base_url="https://api.anthropic.com/v1",
        base_url_variable="ANTHROPIC_BASE_URL",
        base_path="/v1",
        key_variables=("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
        token_variable="ANTHROPIC_AUTH_TOKEN",
        key_header="x-api-key",
        headers_variable="ANTHROPIC_CUSTOM_HEADERS",
        hosted=True,
        default_model="claude-sonnet-5-6",
        price_provider="anthropic",
        vision=True,
        cache_ttls={"5m": 300, "1h": 3600},
        cache_minimums=_CLAUDE_MINIMUMS,
        options=_CLAUDE,
    ),
    "openai": Preset(
        wire="responses",
        base_url="https://api.openai.com/v1",
        base_url_variable="OPENAI_BASE_URL",
        key_variables=("OPENAI_API_KEY",),
        header_variables={
            "openai-organization": "OPENAI_ORG_ID",
            "openai-project": "OPENAI_PROJECT_ID",
        },
        headers_variable="OPENAI_CUSTOM_HEADERS",
        lists_models=False,
        hosted=True,
        default_model="gpt-6.2-sol",
        price_provider="openai",
        vision=True,
        cache_ttls={"30m": 1800, "12h": 43_200},
        cache_minimums=((r"", 1024),),
        options=Options(escape_tokens=True),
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
        options=Options(cache_key_field="session_id", effort_style="nested", escape_tokens=True),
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
        key_variables=("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        lists_models=False,
        hosted=True,
        default_model="gemini-3.8-flash",
        price_provider="google",
        vision=True,
        cache_minimums=((r"gemini-2", 2048), (r"", 4096)),
        options=Options(signature_required=True),
    ),
    "azure": Preset(
        wire="responses",
        base_url="$AZURE_OPENAI_ENDPOINT",
        base_path="/openai/v1",
        key_variables=("AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN"),
        token_variable="AZURE_OPENAI_AD_TOKEN",
        key_header="api-key",
        lists_models=False,
        hosted=True,
        price_provider="azure",
        vision=True,
        cache_minimums=((r"", 1024),),
        # The user names a deployment, so its name need not tell whether the model reasons.
        options=evolve(_KEYED, encrypted_reasoning=True),
    ),
    "bedrock": Preset(
        wire="responses",
        base_url=f"{_BEDROCK}/openai/v1",
        base_url_variable="AWS_BEDROCK_BASE_URL",
        key_variables=("AWS_BEARER_TOKEN_BEDROCK",),
        lists_models=False,
        hosted=True,
        price_provider="aws",
        options=_OPEN_WEIGHTS,
    ),
    "bedrock-claude": Preset(
        wire="messages",
        base_url=f"{_BEDROCK}/anthropic/v1",
        base_url_variable="ANTHROPIC_BEDROCK_MANTLE_BASE_URL",
        base_path="/v1",
        key_variables=("AWS_BEARER_TOKEN_BEDROCK",),
        lists_models=False,
        hosted=True,
        price_provider="aws",
        vision=True,
        cache_ttls={"5m": 300, "1h": 3600},
        cache_minimums=_CLAUDE_MINIMUMS,
        options=_CLAUDE,
    ),
    "vertex": Preset(
        wire="chat",
        base_url="https://$GOOGLE_CLOUD_LOCATION-aiplatform.googleapis.com/v1/projects"
        "/$GOOGLE_CLOUD_PROJECT/locations/$GOOGLE_CLOUD_LOCATION/endpoints/openapi",
        key_command="gcloud auth print-access-token",
        lists_models=False,
        hosted=True,
        price_provider="google",
        vision=True,
        cache_minimums=((r"gemini-2", 2048), (r"", 4096)),
        options=Options(signature_required=True),
    ),
    "groq": _hosted_chat("https://api.groq.com/openai/v1", "GROQ_API_KEY", "groq"),
    "mistral": _hosted_chat(
        "https://api.mistral.ai/v1",
        "MISTRAL_API_KEY",
        "mistral",
        evolve(_KEYED, reply_after_results=True, short_ids=True, without=["stream_options"]),
    ),
    "xai": evolve(
        _hosted_chat("https://api.x.ai/v1", "XAI_API_KEY", "x-ai", Options()),
        cache_key_header="x-grok-conv-id",
    ),
    "together": _hosted_chat(
        "https://api.together.ai/v1",
        "TOGETHER_API_KEY",
        "together",
        # Its default cap is 2,048 tokens. With "truncate", it lowers ours to fit the window.
        evolve(
            _OPEN_WEIGHTS,
            max_tokens=16_384,
            extra_body={"context_length_exceeded_behavior": "truncate"},
        ),
    ),
    "fireworks": _hosted_chat(
        "https://api.fireworks.ai/inference/v1", "FIREWORKS_API_KEY", "fireworks", _KEYED
    ),
    "cerebras": _hosted_chat("https://api.cerebras.ai/v1", "CEREBRAS_API_KEY", "cerebras", _KEYED),
    "litellm": Preset(
        wire="chat",
        base_url="http://localhost:4000/v1",
        base_url_variable="LITELLM_PROXY_API_BASE",
        key_variables=("LITELLM_PROXY_API_KEY",),
        cache_ttls={"5m": 300, "1h": 3600},
        options=_LOCAL,
    ),
    "lmstudio": Preset(wire="chat", base_url="http://localhost:1234/v1", free=True, options=_LOCAL),
    "ollama": Preset(
        wire="chat",
        base_url="http://localhost:11434/v1",
        free=True,
        options=evolve(_LOCAL, prefill="last message"),
    ),
    "vllm": Preset(
        wire="chat",
        base_url="http://localhost:8000/v1",
        free=True,
        options=evolve(_LOCAL, prefill="vllm"),
    ),
    "llamacpp": Preset(wire="chat", base_url="http://localhost:9931/v1", free=True, options=_LOCAL),
    "chat": Preset(
        wire="chat",
        base_url_variable="OPENAI_BASE_URL",
        key_variables=("ADDENDA_API_KEY",),
        options=_LOCAL,
    ),
}


def preset_for(kind: str, model: str) -> Preset:
    """The preset for a model of this kind.

    It depends on the model only at Bedrock, which serves most models of other makers only through
    Chat Completions.
    """
    preset = PRESETS[kind]
    if kind == "bedrock" and "." in model and not _IN_BEDROCKS_RESPONSES.search(model):
        return evolve(preset, wire="chat")
    return preset


def base_path_for(kind: str, model: str, given: str) -> str:
    """The path under which a server has this model. Bedrock has two, side by side."""
    is_beside = kind == "bedrock" and "." in model and not _AT_BEDROCKS_OPENAI_PATH.search(model)
    return re.sub(r"/openai/v1$", "/v1", given) if is_beside else given


def full_name(kind: str, model: str) -> str:
    """A model's name as its provider wants it. Vertex needs the publisher in it."""
    return f"google/{model}" if kind == "vertex" and "/" not in model else model


def is_self_hosted(kind: str) -> bool:
    """Whether anyone may run this kind's server, so that its abilities are unknown."""
    return kind == "local" or (kind in PRESETS and not PRESETS[kind].hosted)


def is_claude(model: str) -> bool:
    """Whether a gateway's name for a model means Claude, which is cached only with markers."""
    return model.lstrip("~").startswith("anthropic/") or "claude" in model.lower()


# The user's headers and body fields


def parse_headers(headers: Mapping[str, str] | Iterable[str] | None) -> dict[str, str]:
    """Read headers from a mapping, or from `Name: value` lines. No error quotes a value."""
    if isinstance(headers, Mapping):
        return dict(headers)
    parsed = {}
    for line in headers.splitlines() if isinstance(headers, str) else headers or ():
        name, colon, value = str(line).partition(":")
        if colon and HEADER_NAME.fullmatch(name.strip()):
            parsed[name.strip()] = value.strip()
        elif str(line).strip():
            raise ConfigError("a header is written as 'Name: value'")
    return parsed


def configured_headers(kind: str) -> dict[str, str]:
    """The headers set in the environment variables that the vendor's own SDK reads."""
    preset = PRESETS[kind]
    single = {header: os.environ.get(name, "") for header, name in preset.header_variables.items()}
    try:
        listed = parse_headers(os.environ.get(preset.headers_variable or ""))
    except ConfigError as error:
        raise ConfigError(f"{preset.headers_variable}: {error}") from None
    return {header: value.strip() for header, value in single.items() if value} | listed


def check_extra_body(extra_body: Mapping[str, Any] | str | None) -> dict[str, Any]:
    """Check and return the user's extra body fields, given as a mapping or as JSON.

    They are stored in the journal, so they may hold no key.
    """
    try:
        given = json.loads(extra_body) if isinstance(extra_body, str) else dict(extra_body or {})
        text = json.dumps(given, allow_nan=False)
    except (ValueError, TypeError, RecursionError) as error:
        raise ConfigError(f"extra_body must be a JSON object: {error}") from None
    if not isinstance(fields := json.loads(text), dict):
        raise ConfigError("extra_body must be a JSON object")
    if taken := [name for name in _OURS if name in fields]:
        raise ConfigError(f"extra_body may not set {taken[0]}, which addenda writes")
    if _FOR_KEYS.search(text) or Secrets.around({}).hide(text) != text:
        raise ConfigError("extra_body is kept in the journal, so send a key in a header instead")
    return fields
