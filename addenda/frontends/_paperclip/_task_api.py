"""Paperclip's task API as host tools. An extension that its environment variables switch on."""

import asyncio
import json
import os
import re
from collections.abc import Awaitable, Callable
from typing import Any, Literal
from urllib.parse import quote

import httpx

from addenda._util.network import tls
from addenda._util.secrets import Secrets
from addenda.errors import ConfigError
from addenda.loop import Agent, PermissionRequest
from addenda.tools._op import tool

Method = Literal["GET", "POST", "PATCH", "PUT", "DELETE"]
Status = Literal["backlog", "todo", "in_progress", "in_review", "done", "blocked", "cancelled"]

_SECONDS = 30
_MOST_BYTES = 8 << 20
# No dot segment and no escape before the query: a path must be what it looks like.
_PATH = re.compile(r"/api(?:/[\w:@~-][\w:@~.-]*)+/?(?:\?[^#\x00-\x1f\x7f]*)?", re.ASCII)
# Working on tasks is what the agent was started for. Hiring or configuring agents is not.
_TASK_WORK = re.compile(
    r"/api/(issues/[^/]+(/(checkout|release|comments|interactions|documents/[^/]+))?"
    r"|companies/[^/]+/(issues|approvals)|approvals/[^/]+/comments)"
)
_WAKE_FACTS = (
    "agent_id",
    "company_id",
    "task_id",
    "wake_reason",
    "wake_comment_id",
    "approval_id",
    "approval_status",
    "linked_issue_ids",
)


def setup(agent: Agent) -> None:
    url, key = _variable("api_url"), _variable("api_key")
    if not (url and key):
        if _variable("task_id"):
            agent.warn("the task cannot be fetched without PAPERCLIP_API_URL and PAPERCLIP_API_KEY")
        if "paperclip" in agent.session.get("notes", ()):  # of an earlier run
            agent.set_note("paperclip", "")
        return
    agent.add_tools(TaskApi(url, key, _variable("run_id"), _variable("task_id")))
    agent.advise("approve", "paperclip", _approve_task_work)
    # A note, since each run of one session may be woken for another task.
    facts = [f"{name}={value:.400}" for name in _WAKE_FACTS if (value := _variable(name))]
    agent.set_note("paperclip", " ".join(["Start with paperclip_task().", *facts]))


class TaskApi:
    """Tools that call Paperclip from the host, so that its key never enters the sandbox."""

    def __init__(self, url: str, key: str, run_id: str, task_id: str) -> None:
        if not re.fullmatch(r"https?://[^/?#@\s]+(/[^?#\s]*)?", url):
            raise ConfigError("PAPERCLIP_API_URL must look like http://localhost:3100")
        if not ((key + run_id).isascii() and (key + run_id).isprintable()):
            raise ConfigError("PAPERCLIP_API_KEY or PAPERCLIP_RUN_ID cannot be sent in a header")
        self._url = url.rstrip("/").removesuffix("/api")
        self._secrets = Secrets([key])  # an error page or an agent's settings may repeat it
        self._task_id = task_id
        self._headers = {"authorization": f"Bearer {key}", "accept": "application/json"}
        if run_id:
            self._headers["x-paperclip-run-id"] = run_id

    @tool
    async def paperclip_task(self, id: str | None = None) -> dict[str, Any]:
        """A Paperclip issue, by default this run's: {"task", "comments"}. If none: {"inbox"}."""
        if not (id or self._task_id):
            return {"inbox": await self.paperclip_api("GET", "/api/agents/me/inbox-lite")}
        path = self._path_of(id)
        return {
            "task": await self.paperclip_api("GET", path),
            "comments": await self.paperclip_api("GET", f"{path}/comments"),
        }

    @tool(tag="write")
    async def paperclip_update(
        self, comment: str, status: Status | None = None, id: str | None = None
    ) -> Any:
        """Comment on an issue in Markdown, and set its status. Do both before you answer."""
        path = self._path_of(id)
        if status is None:
            return await self.paperclip_api("POST", f"{path}/comments", {"body": comment})
        return await self.paperclip_api("PATCH", path, {"status": status, "comment": comment})

    @tool(tag="write")
    async def paperclip_api(
        self, method: Method, path: str, body: dict[str, Any] | None = None
    ) -> Any:
        """Any other request to Paperclip, with your key added. An error status raises.

        Claim an issue before you work on it: POST /api/issues/ID/checkout with {"agentId",
        "expectedStatuses": ["todo", "backlog", "blocked", "in_review"]}; after a 409, leave it.
        Delegate: POST /api/companies/ID/issues with {"title", "description", "parentId",
        "assigneeAgentId"}. Your ids are in session["notes"].
        """
        if not _PATH.fullmatch(path):
            raise ValueError(f"{path!r:.80} is not a path like /api/issues/ID")
        try:
            async with asyncio.timeout(_SECONDS):
                status, text = await self._send(method, path, body)
        except TimeoutError:
            raise TimeoutError(f"Paperclip did not answer within {_SECONDS} s") from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            reason = self._secrets.hide(str(error)) or type(error).__name__
            raise ConnectionError(f"Paperclip cannot be reached: {reason}") from None
        if not httpx.codes.is_success(status):
            raise RuntimeError(f"Paperclip answered {method} {path} with {status}: {text:.1000}")
        try:
            return json.loads(text) if text.strip() else None
        except ValueError:
            raise RuntimeError(f"Paperclip's answer is not JSON: {text:.200}") from None

    async def _send(self, method: str, path: str, body: object) -> tuple[int, str]:
        data = bytearray()
        # No proxy and no redirect, so the key goes to this one address.
        async with (
            httpx.AsyncClient(verify=tls(), trust_env=False, timeout=None) as client,
            client.stream(method, self._url + path, json=body, headers=self._headers) as response,
        ):
            async for part in response.aiter_bytes():
                data += part
                if len(data) > _MOST_BYTES:
                    raise RuntimeError(f"Paperclip's answer is over {_MOST_BYTES >> 20} MB")
        return response.status_code, self._secrets.hide(data.decode(errors="replace"))

    def _path_of(self, task_id: str | None) -> str:
        if not (task_id := task_id or self._task_id):
            raise ValueError("this run has no task of its own; give the id of one")
        return f"/api/issues/{quote(task_id, safe='')}"


async def _approve_task_work(
    proceed: Callable[[PermissionRequest], Awaitable[bool]], request: PermissionRequest
) -> bool:
    match request.call and (request.call.name, request.call.arguments):
        case ("paperclip_update", _) | ("paperclip_api", {"method": "GET"}):
            return True
        case ("paperclip_api", {"method": "POST" | "PATCH" | "PUT", "path": str(path)}):
            if _TASK_WORK.fullmatch(path.partition("?")[0].rstrip("/")):
                return True
    return await proceed(request)


def _variable(name: str) -> str:
    return os.environ.get(f"PAPERCLIP_{name.upper()}", "").strip()
