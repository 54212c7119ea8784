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
    """Makes agents with a scripted model, the real sandbox, and an empty workspace and home.

    `scripted_agent(*replies, **keywords)`: a string is a cell. See `agent.model.prompts`.
    """
    from addenda import Agent
    from addenda.models import ScriptedModel

    monkeypatch.setenv("ADDENDA_VOCABULARY", "off")  # counts must not depend on the machine
    with contextlib.ExitStack() as agents:

        def make(*replies: Any, **keywords: Any) -> Agent:
            model = ScriptedModel({"code": r} if isinstance(r, str) else r for r in replies)
            folders: Any = {name: tmp_path_factory.mktemp(name) for name in ("workspace", "home")}
            return agents.enter_context(
                Agent(model, **{"isolation": "auto", **folders, **keywords})
            )

        yield make


@pytest.fixture
def prompt_snapshot(request: pytest.FixtureRequest) -> Any:
    """syrupy's `snapshot`, storing a prompt, a delta or a dict as a text file that diffs well."""
    try:
        from addenda.testing.snapshots import PromptExtension
    except ImportError:
        pytest.fail("prompt_snapshot needs syrupy: pip install syrupy", pytrace=False)
    return request.getfixturevalue("snapshot").use_extension(PromptExtension)
