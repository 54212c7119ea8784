"""The pytest plugin. pytest loads it wherever addenda is installed, so it imports little."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from addenda import Agent


@pytest.fixture
def scripted_agent(
    tmp_path_factory: pytest.TempPathFactory, monkeypatch: pytest.MonkeyPatch
) -> Iterator[Callable[..., "Agent"]]:
    """A factory of agents with a scripted model, the real sandbox, and an empty workspace.

    Call it as `scripted_agent(*replies, **keywords)`, where a reply that is a string is a cell.
    `agent.model.prompts` holds what the model was sent. `ADDENDA_HOME` is an empty folder for the
    test, so a `session_id` can be resumed within it.
    """
    from addenda import Agent
    from addenda.models import ScriptedModel

    monkeypatch.setenv("ADDENDA_VOCABULARY", "off")  # counts must not depend on the machine
    monkeypatch.setenv("ADDENDA_HOME", str(tmp_path_factory.mktemp("home")))
    monkeypatch.setenv("ADDENDA_STORE", "folders")
    with contextlib.ExitStack() as agents:

        def make(*replies: Any, **keywords: Any) -> Agent:
            model = ScriptedModel({"code": r} if isinstance(r, str) else r for r in replies)
            defaults: Any = {"workspace": tmp_path_factory.mktemp("workspace")}
            return agents.enter_context(Agent(model, **defaults | keywords))

        yield make


@pytest.fixture
def growing_requests(tmp_path_factory: pytest.TempPathFactory) -> Callable[..., Any]:
    """A recording proxy that fails the test unless the requests sent through it only grow.

    Write `with growing_requests(upstream) as url:`, and give any agent that base URL. Its requests
    go on to `upstream`, and are audited at the end.
    """

    @contextlib.contextmanager
    def watching(upstream: str) -> Iterator[str]:
        from addenda.lab import Recorder, audit

        log = tmp_path_factory.mktemp("requests") / "requests.jsonl"
        with Recorder(upstream, log) as recorder:
            yield recorder.url
        report = audit(log) if recorder.count else None
        if report and (breaks := [f for f in report.findings if f.broken.path]):
            first = breaks[0]
            pytest.fail(f"{first.later} of {log} does not extend {first.earlier}: {first.broken}")
        if not report or not report.compared:
            pytest.fail(f"none of {recorder.count} requests continues another, so none was checked")

    return watching


@pytest.fixture
def prompt_snapshot(request: pytest.FixtureRequest) -> Any:
    """syrupy's `snapshot`, storing a prompt, a delta or a dict as a text file that diffs well."""
    try:
        from addenda.testing._snapshots import PromptExtension
    except ImportError:
        pytest.fail("prompt_snapshot needs syrupy: pip install syrupy", pytrace=False)
    return request.getfixturevalue("snapshot").use_extension(PromptExtension)
