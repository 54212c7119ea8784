"""Where a kind's requests go, and the key and headers that go with them."""

import os
import string
import subprocess

import httpx
from attrs import evolve

from addenda._util.secrets import Secrets
from addenda.errors import ConfigError, ModelError
from addenda.models._presets import PRESETS, configured_headers
from addenda.models._protocol import ModelSettings
from addenda.models._wires._http import Endpoint

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_COMMAND_SECONDS = 60


def endpoint_of(kind: str, settings: ModelSettings) -> tuple[Endpoint, bool]:
    """A kind's endpoint, and whether that is the hosted service itself. No key command is run."""
    preset = PRESETS[kind]
    base_url, hosted = _address(kind, settings)
    key = _key(kind, settings, base_url)
    extra = configured_headers(kind) | dict(settings.headers)
    if hosted and not (key or key_command_of(kind, settings) or _has_key(extra)):
        raise ConfigError(f"{kind} needs a key; set {preset.key_variables[0]}")
    headers = {"authorization": f"Bearer {key}"} if key else {}
    is_anthropic = kind == "anthropic" and hosted
    if preset.wire == "messages":  # gateways may know only the earlier version
        headers["anthropic-version"] = "2026-10-21" if is_anthropic else "2023-06-01"
    is_token = key == os.environ.get(preset.token_variable or "", "").strip()
    is_entra = kind == "azure" and settings.key_command
    if key and preset.key_header and not (is_anthropic or is_token or is_entra):
        headers[preset.key_header] = key
    headers |= {name.lower(): value for name, value in extra.items()}
    secrets = tuple(filter(None, [key, *(v for n, v in headers.items() if "version" not in n)]))
    where = preset.key_variables[0] if preset.key_variables else "ADDENDA_API_KEY and use chat:"
    advice = None if key or _has_key(extra) else f"set {where}, or give api_key="
    return Endpoint(base_url, headers, secrets, settings.idle_timeout, advice), hosted


def key_command_of(kind: str, settings: ModelSettings) -> str | None:
    """The command that prints a key: the user's, else the preset's, if there is one.

    The preset's is used only at the preset's own address, and only if the user has given no key.
    """
    key = (settings.api_key or "").strip()
    is_own = not (key or settings.base_url or _has_key(dict(settings.headers)))
    return settings.key_command or (PRESETS[kind].key_command if is_own else None)


def endpoint_with_new_key(kind: str, settings: ModelSettings, command: str) -> Endpoint:
    """Run the user's command on the host, and take what it prints as the key."""
    try:
        ran = subprocess.run(
            command,
            shell=True,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_COMMAND_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise ModelError(f"the key command did not end in {_COMMAND_SECONDS} s", "auth") from None
    if ran.returncode or len(ran.stdout.split()) != 1:
        secrets = Secrets.around({"command": command})
        secrets.add(ran.stdout.splitlines())
        last = secrets.hide(ran.stderr).strip().splitlines()[-1:]
        why = f"failed with status {ran.returncode}" if ran.returncode else "must print one word"
        raise ModelError(": ".join([f"the key command {why}", *last])[:300], "auth")
    return endpoint_of(kind, evolve(settings, api_key=ran.stdout))[0]


def _address(kind: str, settings: ModelSettings) -> tuple[str, bool]:
    preset = PRESETS[kind]
    given = settings.base_url or os.environ.get(preset.base_url_variable or "")
    if not (base_url := (given or _own_address(kind)).rstrip("/")):
        raise ConfigError(
            f"a {kind}: model needs its server, as in --base-url http://localhost:8080/v1"
        )
    if not base_url.endswith("/v1") and "?" not in base_url:
        base_url += "/v1" if preset.base_path and base_url.endswith("/openai") else preset.base_path
    return base_url, preset.hosted and (not given or base_url == preset.base_url)


def _own_address(kind: str) -> str:
    variables = {"GOOGLE_CLOUD_LOCATION": "global"} | {n: v for n, v in os.environ.items() if v}
    if region := variables.get("AWS_DEFAULT_REGION"):
        variables.setdefault("AWS_REGION", region)
    try:
        address = string.Template(PRESETS[kind].base_url or "").substitute(variables)
    except KeyError as missing:
        raise ConfigError(f"{kind} needs {missing.args[0]} to be set, or --base-url") from None
    return address.replace("//global-aiplatform.", "//aiplatform.")


def _key(kind: str, settings: ModelSettings, base_url: str) -> str | None:
    keys = [settings.api_key, *map(os.environ.get, PRESETS[kind].key_variables)]
    if kind == "chat" and _may_have_openais_key(base_url):
        keys.append(os.environ.get("OPENAI_API_KEY"))
    return next((key.strip() for key in keys if key and key.strip()), None)


def _has_key(headers: dict[str, str]) -> bool:
    return any(name.lower().endswith(("authorization", "key")) for name in headers)


def _may_have_openais_key(base_url: str) -> bool:
    """Whether OPENAI_API_KEY may be sent here: to OpenAI, OPENAI_BASE_URL or this machine.

    `chat:` speaks to anyone's server, and that key is often set for some other program.
    """
    origin = _origin(base_url)
    trusted = ("https://api.openai.com", os.environ.get("OPENAI_BASE_URL", ""))
    return origin is not None and (origin[1] in _LOOPBACK or origin in map(_origin, trusted))


def _origin(address: str) -> tuple[str, str, int | None] | None:
    try:
        url = httpx.URL(address)
        return url.scheme, url.host, url.port
    except (httpx.InvalidURL, ValueError):
        return None
