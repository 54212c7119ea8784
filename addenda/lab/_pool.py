"""Running one function over many items, on local processes or on a Dask cluster."""

import contextlib
import functools
import importlib
import itertools
import os
import signal
import threading
import time
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, CancelledError, Future, wait
from typing import Any, TypeVar

from addenda._util.extras import require
from addenda.errors import AddendaError, ConfigError

Item = TypeVar("Item")
Result = TypeVar("Result")

_CONNECT_SECONDS = 10
_MAX_DEATHS = 3


def run_all(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    *,
    scheduler: str | None = None,
    workers: int | None = None,
) -> Generator[tuple[int, Result], None, None]:
    """Yield each item's index and result as it finishes, with at most `workers` under way.

    An item whose process dies is run again. What `function` raises is raised here, and stops the
    other items.
    """
    if workers is not None and workers < 1:
        raise ConfigError(f"workers must be a whole number from 1, not {workers}")
    # Inside a partial, Dask cannot mistake an item for a task or a key of its own.
    calls = {index: functools.partial(function, item) for index, item in enumerate(items)}
    if calls and scheduler is None:
        yield from _locally(calls, workers)
    elif calls and scheduler is not None:
        yield from _on_cluster(calls, scheduler, workers)


def _locally(calls: dict[int, Any], workers: int | None) -> Generator[tuple[int, Any], None, None]:
    # Unlike the standard pool, loky takes lambdas and never runs the caller's script again.
    loky = importlib.import_module("loky")
    deaths = 0
    while calls:
        size = min(workers or loky.cpu_count(), len(calls))
        pool = loky.ProcessPoolExecutor(size, initializer=_serve, initargs=(os.getpid(),))
        waiting = iter(list(calls))
        running: dict[Future[Any], int] = {}
        try:
            while calls:
                for index in itertools.islice(waiting, size - len(running)):
                    running[pool.submit(calls[index])] = index
                done = wait(running, return_when=FIRST_COMPLETED).done
                for future in sorted(done, key=lambda each: each.exception() is not None):
                    result, deaths = future.result(), 0
                    del calls[index := running.pop(future)]
                    yield index, result
        except BrokenExecutor as error:
            if (deaths := deaths + 1) == _MAX_DEATHS:
                why = str(error).partition("\n")[0]
                raise AddendaError(f"a worker died {deaths} times in a row: {why}") from error
        finally:
            pool.shutdown(kill_workers=bool(calls))


def _serve(parent: int) -> None:
    """Set a worker process up to ignore Ctrl-C, and to exit when its parent does.

    The parent handles Ctrl-C. An orphaned worker would go on spending money.
    """

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os._exit(1)

    signal.signal(signal.SIGINT, lambda *_: None)  # SIG_IGN would pass on to its children
    threading.Thread(target=watch, daemon=True).start()


def _on_cluster(
    calls: dict[int, Any], scheduler: str, workers: int | None
) -> Generator[tuple[int, Any], None, None]:
    require("dask", "--scheduler")
    dask = importlib.import_module("distributed")
    try:
        # A client that was given a malformed address cannot be closed.
        _, port = dask.comm.get_address_host_port(scheduler)
        if not 0 < port < 65536:
            raise ValueError("write it as tcp://HOST:PORT")
        client = dask.Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise ConfigError(f"cannot reach the Dask scheduler {scheduler}: {error}") from None
    with contextlib.closing(client):
        waiting, running = iter(calls), {}
        finished = dask.as_completed(loop=client.loop)

        def start(count: int) -> None:
            for index in itertools.islice(waiting, count):
                running[future := client.submit(calls[index], pure=False)] = index
                finished.add(future)

        start(workers or len(calls))
        for future in finished:
            try:
                result = future.result()
            except (dask.KilledWorker, CancelledError) as error:
                raise AddendaError(f"the cluster gave up: {error}".partition("\n")[0]) from error
            index = running.pop(future)
            future.release()  # or its worker's death would have it run again
            start(1)
            yield index, result
