import asyncio

import pytest

from tests.adapters.server import OpenAIServer


@pytest.fixture
def server(closing, monkeypatch):
    return closing(OpenAIServer()).use(monkeypatch)


@pytest.fixture
def frameworks(server):
    from tests.adapters import frameworks  # only now, since they take seconds to import

    return frameworks


@pytest.fixture(scope="session")
def run():
    """Runs a coroutine. All share one loop, as the frameworks' HTTP clients are shared."""
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        yield runner.run
