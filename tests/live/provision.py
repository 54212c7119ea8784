"""Finds llama-server and the models. Run as a module, it first fetches those that are missing."""

import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

from addenda.errors import AddendaError
from addenda.models._local._weights import Fetcher, Source

CACHE = Path(__file__).resolve().parents[2] / ".live"
SMALL, LARGE = "SmolLM2-135M-Instruct", "SmolLM2-1.7B-Instruct"
VARIABLES = {SMALL: "ADDENDA_GGUF_135M", LARGE: "ADDENDA_GGUF_1_7B"}

_PREFIX = CACHE / "llama.cpp"
_GET_SERVER = (
    "Install llama.cpp (https://github.com/ggml-org/llama.cpp) and put llama-server on PATH "
    "or its path in LLAMA_SERVER."
)


class SetupError(Exception):
    pass


def find_server() -> str | None:
    if chosen := os.environ.get("LLAMA_SERVER"):
        if not (found := shutil.which(chosen)):
            raise SetupError(f"LLAMA_SERVER is not a program: {chosen}")
        return found
    return shutil.which("llama-server") or shutil.which(_PREFIX / "bin" / "llama-server")


def find_model(name: str) -> Path | None:
    if chosen := os.environ.get(VARIABLES[name]):
        if not os.path.isfile(chosen):
            raise SetupError(f"{VARIABLES[name]} is not a file: {chosen}")
        return Path(chosen)
    return path if (path := _source(name).path).exists() else None


def install_server() -> None:
    conda = next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)
    if not conda:
        raise SetupError(
            f"llama-server is missing, and there is no micromamba, mamba or conda to fetch it. "
            f"{_GET_SERVER}"
        )
    print(f"Installing llama.cpp with {conda} in {_PREFIX}", flush=True)
    shutil.rmtree(_PREFIX, ignore_errors=True)  # what an interrupted install left
    CACHE.mkdir(exist_ok=True)
    create = [conda, "create", "--yes", "--quiet", "--prefix", _PREFIX, "--override-channels"]
    if subprocess.run([*create, "-c", "conda-forge", "llama.cpp=*=cpu*"]).returncode:
        raise SetupError(f"{conda} could not install llama.cpp. {_GET_SERVER}")


def build_model(name: str) -> None:
    Fetcher(print, lambda progress: None, threading.Event()).first_of([_source(name)])


def _source(name: str) -> Source:
    return Source(f"HuggingFaceTB/{name}", "Q8_0")


def main() -> None:
    try:
        missing = [name for name in VARIABLES if not find_model(name)]
        if not find_server():
            install_server()
        for name in missing:
            build_model(name)
    except (SetupError, AddendaError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
