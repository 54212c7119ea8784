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
    """Makes agents with a scripted model, the real sandbox, and an empty workspace.

    `scripted_agent(*replies, **keywords)`: a string is a cell. See `agent.model.prompts`.
    `ADDENDA_HOME` is an empty folder for the test, so a `session_id` can be resumed within it.
    """
    from addenda import Agent
    from addenda.models import ScriptedModel

    monkeypatch.setenv("ADDENDA_VOCABULARY", "off")  # counts must not depend on the machine
    monkeypatch.setenv("ADDENDA_HOME", str(tmp_path_factory.mktemp("home")))
    with contextlib.ExitStack() as agents:

        def make(*replies: Any, **keywords: Any) -> Agent:
            model = ScriptedModel({"code": r} if isinstance(r, str) else r for r in replies)
            defaults: Any = {"isolation": "auto", "workspace": tmp_path_factory.mktemp("workspace")}
            return agents.enter_context(Agent(model, **defaults | keywords))

        yield make


@pytest.fixture
def prompt_snapshot(request: pytest.FixtureRequest) -> Any:
    """syrupy's `snapshot`, storing a prompt, a delta or a dict as a text file that diffs well."""
    try:
        from addenda.testing._snapshots import PromptExtension
    except ImportError:
        pytest.fail("prompt_snapshot needs syrupy: pip install syrupy", pytrace=False)
    return request.getfixturevalue("snapshot").use_extension(PromptExtension)
