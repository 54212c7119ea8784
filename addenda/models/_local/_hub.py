"""Files from a Hugging Face repository: listed, sized, and downloaded so that they can resume.

The hub's own client starts an interrupted download again from nothing, so this speaks HTTP.
"""

import contextlib
import hashlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from urllib.parse import quote

import httpx
from attrs import frozen

from addenda._util.log import ignoring
from addenda._util.network import client_options, proxy_for
from addenda.errors import ModelError

_PLAIN_PATH = re.compile(r"\w[\w.-]*(?:/\w[\w.-]*)*")
_SHA256 = re.compile(r"[0-9a-f]{64}")
_PATIENCE_SECONDS = 30  # also the longest that Ctrl-C waits for a silent connection
_TRIES_WITHOUT_PROGRESS = 3


class NotServed(ModelError):
    """The hub answers, but not with this repository."""


@frozen
class HubFile:
    """One file of a repository on the hub."""

    repository: str
    name: str
    size: int
    sha256: str | None  # the hub states one only for large files


class Hub:
    """A client of the Hugging Face hub.

    `HF_ENDPOINT` and `HF_TOKEN` mean what they do to the hub's own client.
    """

    def __init__(self) -> None:
        self._address = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
        headers = {"accept-encoding": "identity"}  # so that sizes and ranges are the file's own
        if token := os.environ.get("HF_TOKEN", "").strip():
            headers["authorization"] = f"Bearer {token}"
        with self._explaining("the model"):
            timeout = httpx.Timeout(_PATIENCE_SECONDS, connect=10)
            self._client = httpx.Client(
                headers=headers,
                timeout=timeout,
                follow_redirects=True,
                **client_options(proxy_for(self._address)),
            )

    def close(self) -> None:
        self._client.close()

    def names_in(self, repository: str) -> list[str]:
        """List a repository's files.

        Only plain relative paths are kept, since each becomes a path on this disk.
        """
        with self._explaining(repository):
            listing = self._client.get(f"{self._address}/api/models/{repository}")
            names = [entry["rfilename"] for entry in listing.raise_for_status().json()["siblings"]]
            return sorted(name for name in names if _PLAIN_PATH.fullmatch(name))

    def describe(self, repository: str, name: str) -> HubFile:
        with self._explaining(repository):
            response = self._client.head(self._url(repository, name)).raise_for_status()
            # For a large file the hub redirects to a store, and states the hash only itself.
            stated = [each.headers.get("x-linked-etag") for each in (*response.history, response)]
            own = None if response.history else response.headers.get("etag")
            sha256 = _SHA256.search(next(filter(None, [*stated, own]), ""))
            size = int(response.headers["content-length"])
        return HubFile(repository, name, size, sha256[0] if sha256 else None)

    def download(self, file: HubFile, target: Path, on_bytes: Callable[[int], object]) -> None:
        """Download a file to `target`, resuming an earlier try if there was one.

        `target` exists only once it is whole. `on_bytes` gets the size so far.
        """
        part = partial_path(file, target)
        target.parent.mkdir(parents=True, exist_ok=True)
        part.touch()
        failures, furthest = 0, part.stat().st_size
        while part.stat().st_size < file.size:
            on_bytes(part.stat().st_size)  # which raises if the download is no longer wanted
            with self._explaining(file.repository), ignoring(httpx.TransportError):
                self._append(file, part, on_bytes)
            failures = 0 if part.stat().st_size > furthest else failures + 1
            furthest = max(furthest, part.stat().st_size)
            if failures == _TRIES_WITHOUT_PROGRESS:
                raise ModelError(
                    f"the download of {file.name} broke off; run the command again to resume it"
                )
        if not _is_intact(file, part):
            part.unlink()
            raise ModelError(f"{file.name} arrived damaged, and was removed; run the command again")
        part.replace(target)

    def _append(self, file: HubFile, part: Path, on_bytes: Callable[[int], object]) -> None:
        had = part.stat().st_size
        headers = {"range": f"bytes={had}-"} if had else {}
        url = self._url(file.repository, file.name)
        with self._client.stream("GET", url, headers=headers) as response:
            resumed = response.raise_for_status().status_code == httpx.codes.PARTIAL_CONTENT
            with part.open("ab" if resumed else "wb") as output:
                for piece in response.iter_bytes():
                    output.write(piece)
                    on_bytes(min(output.tell(), file.size))
                    if output.tell() > file.size:
                        break
                os.fsync(output.fileno())

    def _url(self, repository: str, name: str) -> str:
        return f"{self._address}/{repository}/resolve/main/{quote(name)}"

    @contextlib.contextmanager
    def _explaining(self, repository: str) -> Iterator[None]:
        way_out = "or name a file that you have, as in local:FILE.gguf"
        try:
            yield
        except httpx.HTTPStatusError as error:
            status = error.response.status_code
            if status in (401, 403, 404):
                raise NotServed(
                    f"the hub does not serve {repository} ({status}); check the name, set HF_TOKEN "
                    f"for a gated one, {way_out}"
                ) from None
            raise ModelError(f"the hub answered {status}; try again later, {way_out}") from None
        except (httpx.HTTPError, httpx.InvalidURL, ImportError) as error:
            raise ModelError(
                f"the model hub cannot be reached ({type(error).__name__}); check the network, "
                f"set HF_ENDPOINT to a mirror, {way_out}"
            ) from None
        except (ValueError, LookupError, TypeError):
            raise ModelError(
                f"the hub's answer about {repository} cannot be read; check HF_ENDPOINT, {way_out}"
            ) from None


def partial_path(file: HubFile, target: Path) -> Path:
    """The path of a file while it is being downloaded.

    It is named after the content, so that a newer file is never joined to an older one's start.
    """
    return target.with_name(f"{target.name}.{(file.sha256 or str(file.size))[:12]}.part")


def _is_intact(file: HubFile, part: Path) -> bool:
    if part.stat().st_size != file.size:
        return False
    with part.open("rb") as stored:
        if file.name.endswith(".gguf") and os.pread(stored.fileno(), 4, 0) != b"GGUF":
            return False  # such as a proxy's page
        return not file.sha256 or hashlib.file_digest(stored, "sha256").hexdigest() == file.sha256
