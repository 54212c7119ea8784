"""llama.cpp's server from the `local` extra, as a program that takes `llama-server`'s main flags.

It is run by its path, in a process of its own, so that a crash of the engine is not the host's.
"""

import argparse
import importlib
import os
import signal


def main() -> None:
    parser = argparse.ArgumentParser(prog="the embedded engine", allow_abbrev=False, add_help=False)
    parser.add_argument("--model", required=True)
    parser.add_argument("--host", required=True)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--parallel", type=int, default=1)
    parser.add_argument("--ctx-size", "-c", type=int, required=True)
    parser.add_argument("--threads", "-t", type=int, default=_usable_cores())
    parser.add_argument("--n-predict", "-n", type=int, default=4096)
    parser.add_argument("--n-gpu-layers", "-ngl", type=int, default=-1)
    parser.add_argument("--temp", type=float, default=0)
    parser.add_argument("--reasoning", choices=("on", "off"), default="off")
    given = parser.parse_args()

    engine = importlib.import_module("xllamacpp")
    params = engine.CommonParams()
    params.model.path = given.model
    params.hostnames, params.port = [given.host], given.port
    params.api_keys = [os.environ["LLAMA_API_KEY"]]
    params.n_parallel, params.n_ctx = given.parallel, given.ctx_size
    params.n_predict, params.n_gpu_layers = given.n_predict, given.n_gpu_layers
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = given.threads
    params.sampling.temp = given.temp
    # On a processor, thinking costs minutes a step.
    params.default_template_kwargs = {"enable_thinking": str(given.reasoning == "on").lower()}
    params.n_batch = params.n_ubatch = 128  # progress is reported once a batch
    params.cache_ram_mib = 0  # it serves one session, so it need keep no other's prompt
    server = engine.Server(params)
    print(f"listening on {server.listening_address}", flush=True)
    signal.pause()


def _usable_cores() -> int:
    """The number of threads to run the model with.

    More threads than real cores, or than a container's share, make it far slower.
    """
    cores: int = importlib.import_module("loky").cpu_count(only_physical_cores=True)
    return cores if cores > 1 else importlib.import_module("loky").cpu_count()


if __name__ == "__main__":
    main()
