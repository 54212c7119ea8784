import pytest
from attrs import evolve

from addenda.models._presets import PRESETS


@pytest.fixture(autouse=True)
def rehome(monkeypatch):
    """No preset keeps its real address, so no test can reach it. A test may give it another."""

    def move(kind, url):
        monkeypatch.setitem(PRESETS, kind, evolve(PRESETS[kind], base_url=url))

    for kind in PRESETS:
        move(kind, None)
    return move


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    monkeypatch.setattr("addenda.models._protocol._FIRST_WAIT", 0)


@pytest.fixture
def agent_at(make_agent):
    def make(server, spec=None, **options):
        return make_agent(spec or server.spec, base_url=server.url, **options)

    return make
