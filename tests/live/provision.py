"""Finds llama-server and the models. Run as a module, it first fetches those that are missing."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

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
    return path if (path := CACHE / f"{name}.gguf").exists() else None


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
    # Late: with ready-made models, the tests run without the `live` extra.
    from huggingface_hub import snapshot_download

    from tests.live.convert import convert

    print(f"Downloading and converting {name}", flush=True)
    checkpoint = CACHE / name
    try:
        files = ["config.json", "tokenizer*.json", "model.safetensors"]
        snapshot_download(f"HuggingFaceTB/{name}", allow_patterns=files, local_dir=checkpoint)
    except Exception as error:  # the hub's errors have no common base
        reason = " ".join(str(error).split())
        raise SetupError(
            f"Cannot download {name}; set {VARIABLES[name]} to a GGUF file of it. ({reason})"
        ) from None
    # Named last, so that an interrupted conversion cannot pass for a model.
    convert(checkpoint, partial := checkpoint / "partial.gguf")
    partial.replace(CACHE / f"{name}.gguf")
    shutil.rmtree(checkpoint)


def main() -> None:
    try:
        missing = [name for name in VARIABLES if not find_model(name)]
        if not find_server():
            install_server()
        for name in missing:
            build_model(name)
    except SetupError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
