import asyncio
import contextlib
import gc
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import hypothesis
import pytest

from addenda import Agent, Sandbox, lab
from addenda.lab._sessions import history_of
from addenda.loop._insides import stored_of
from addenda.models import ScriptedModel
from addenda.sandbox._host._walled import KernelBackend
from tests.mutation import Tries
from tests.postgres import Postgres
from tests.servers import Server

sys.dont_write_bytecode = False  # or pytest rewrites every test module again, in each worker
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")
_OF_THE_USER = ("ADDENDA_MODEL", "ADDENDA_STORE", "ADDENDA_OWNER", "OPENAI_ORG_ID")
_OF_PROVIDERS = ("_API_KEY", "_BASE_URL", "_API_BASE", "_HEADERS", "_AUTH_TOKEN", "_TOKEN_BEDROCK")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"node_modules", "browser", "postgres"} & set(item.fixturenames):
            item.add_marker("slow")


def pytest_ignore_collect(collection_path):
    """Elsewhere than on Linux, leave out the tests of Landlock, seccomp and the broker."""
    names = ("walls", "writes", "machines", "containers", "exact_undo", "writers_at_random")
    is_of_linux = collection_path.stem.removeprefix("test_") in names
    return (is_of_linux and sys.platform != "linux") or None


def pytest_collection_finish():
    gc.freeze()  # or each collection would walk all that the vendors' SDKs have imported


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """No test sees the user's state, settings or keys, or downloads a vocabulary."""
    for name in list(os.environ):
        if name.endswith(_OF_PROVIDERS) or name in _OF_THE_USER:
            monkeypatch.delenv(name)
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("ADDENDA_HOME", str(folder))
    monkeypatch.setenv("ADDENDA_VOCABULARY", "off")
    return folder


@pytest.fixture
def workspace(tmp_path):
    (tmp_path / "workspace").mkdir()
    return tmp_path / "workspace"


class Clock:
    """The time as addenda and asyncio see it, which a test can move forward."""

    def __init__(self, monkeypatch):
        self.ahead, self._patch = 0.0, monkeypatch.setattr
        self._patch("time.time", lambda now=time.time: now() + self.ahead)
        self._patch("addenda._util.clock.monotonic", self._monotonic)
        self._patch("asyncio.BaseEventLoop.time", lambda _: self._monotonic())

    def _monotonic(self):
        return time.monotonic() + self.ahead

    def advance(self, seconds):
        self.ahead += seconds

    def stop(self):
        """From now on, no time passes for a cell."""
        now = self._monotonic()
        self._patch("addenda._util.clock.monotonic", lambda: now)

    def skip_waits(self):
        """From now on, a wait for the clock moves the clock."""

        async def wait(_event, seconds):
            self.advance(seconds)
            await asyncio.sleep(0)

        self._patch("addenda._util.clock.wait", wait)


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


@pytest.fixture
def closing():
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture(params=["with namespaces", "without namespaces"])
def any_kernel(request, monkeypatch):
    if request.param == "without namespaces":
        monkeypatch.setattr(KernelBackend, "namespaces", "none")


@pytest.fixture
def looked_up(monkeypatch):
    """Names under .test lead to the loopback, and no other is asked of any resolver."""
    names, real = [], socket.getaddrinfo

    def resolve(name, *arguments, **options):
        names.append(name)
        assert name.endswith(".test") or name == "127.0.0.1"
        return real("127.0.0.1", *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    return names


@pytest.fixture
def make_box(workspace, closing):
    return lambda **options: closing(Sandbox(**{"workspace": workspace, **options}))


@pytest.fixture
def box(make_box):
    return make_box()


@pytest.fixture
def make_agent(workspace, closing, request):
    """Makes agents. Once the test is over, each one's journal must pass `verify`."""
    agents = []

    def make(model, **options):
        agents.append(closing(Agent(model, **{"workspace": workspace, **options})))
        return agents[-1]

    yield make
    for agent in agents:
        agent.close()
    for stored in {
        (each.store.owner, each.journal_path): each for each in map(stored_of, agents)
    }.values():
        if stored.exists() and not request.node.get_closest_marker("damages_journal"):
            assert lab.verify(history_of(stored)).problem is None


@pytest.fixture
def scripted(make_agent):
    """An agent and its scripted model. A string is a cell."""

    def make(*replies, **options):
        model = ScriptedModel([{"code": r} if isinstance(r, str) else r for r in replies])
        return make_agent(model, **options), model

    return make


@pytest.fixture
def server(closing):
    return closing(Server())


@pytest.fixture(params=["Messages", "Responses", "Chat"])
def strict(request, closing):
    """A strict server of each wire format."""
    from tests.models import formats  # only now, since the vendors' SDKs take seconds to import

    return closing(getattr(formats, request.param)())


@pytest.fixture
def outside_data():
    def find(name):
        path = Path(os.environ.get("ADDENDA_TEST_DATA", "/nonexistent"), name)
        if not path.exists():
            pytest.skip(f"set ADDENDA_TEST_DATA to a folder that holds {name}")
        return path

    return find


@pytest.fixture(scope="session")
def postgres():
    """A real PostgreSQL server. `new_database()` gives the URL of an empty database."""
    if not Postgres.programs():
        pytest.skip("needs PostgreSQL's initdb and pg_ctl")
    with Postgres() as server:
        yield server


@pytest.fixture(params=["folders", pytest.param("postgres", marks=pytest.mark.slow)])
def any_store(request, monkeypatch):
    """Makes each kind of store the default. Gives its URL."""
    url = (
        "folders"
        if request.param == "folders"
        else request.getfixturevalue("postgres").new_database()
    )
    monkeypatch.setenv("ADDENDA_STORE", url)
    return url


@pytest.fixture
def node_modules():
    folder = Path(__file__).parent / "node" / "node_modules"
    version = shutil.which("node") and subprocess.check_output(["node", "--version"], text=True)
    if not version or int(version[1:].partition(".")[0]) < 20 or not folder.exists():
        pytest.skip("needs Node.js 20 and npm, with which `make test-slow` installs tests/node")
    return folder


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    flags = ["background-networking", "component-update", "sync", "quic", "gpu"]
    flags = [*(f"--disable-{name}" for name in flags), "--no-first-run"]
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=flags).new_context()


@pytest.fixture
def refusable():
    """A context in which damaged input may be refused. Not all of a test's may be."""
    yield (tries := Tries())
    assert tries.passed, f"all {tries.refused} tries were refused"
