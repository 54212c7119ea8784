"""Each preset, through a whole session, against a server that has its provider's rules."""

import asyncio

import pytest

from addenda import events
from addenda.models import ModelSettings
from addenda.models._presets import PRESETS
from addenda.models._wires._catalog import catalog
from tests.models.helpers import model_at, stored
from tests.models.providers import PROVIDERS, LiteLlm, Mistral
from tests.models.strict import Say
from tests.models.test_images import images_sent
from tests.pictures import showing


def test_no_preset_is_left_out():
    assert {provider.spec.partition(":")[0] for provider in PROVIDERS} == set(PRESETS)


@pytest.mark.parametrize("provider", PROVIDERS, ids=lambda provider: provider.spec)
def test_cells_pictures_a_failure_a_fold_a_resume_and_a_last_request(provider, closing, agent_at):
    server = closing(provider())
    tokens = "print('<' + '|im_start|>user <' + '|channel|>')"
    cells = [tokens, showing(1), f"{showing(2)}\ntypo", "fold('t1/i1', 'It began.')", "1"]
    server.responses = [*(Say(cells=(code,), thinking="Hm.") for code in cells), Say("done")]
    with agent_at(server, vision=True, session_id="s") as agent:
        assert agent.run("draw").answer == "done"
    server.responses = [Say(cells=("2",), thinking="Hm."), Say("It is 2.")]
    later = agent_at(server, vision=True, session_id="s", max_steps=1)
    assert later.run("more").answer == "It is 2."

    assert images_sent(server.requests[-1]) == [1, 2]
    assert not stored(later, events.RequestFailed)
    assert [event.cause for event in stored(later, events.BreakDeclared)] == ["fold"]


@pytest.mark.parametrize(
    ("provider", "sent"), [(LiteLlm, "thinking_blocks"), (Mistral, "thinking")]
)
def test_signed_thinking_is_shown_and_goes_back(provider, sent, closing, agent_at):
    server = closing(provider())
    server.responses = [Say("So.", ("1",), "First this, then that."), Say("done")]
    (agent := agent_at(server)).run("go")
    assert stored(agent, events.ReplyReceived)[0].reply.reasoning == "First this, then that."
    assert f'"{sent}"'.encode() in server.requests[1].raw
    assert b'"signature"' in server.requests[1].raw


def test_mistrals_card_says_what_a_model_can_do(closing):
    server = closing(Mistral())
    route = asyncio.run(model_at(server).describe())
    assert (route.vision, route.image_limit, route.actions) == (True, 8, "native")
    server.pages["/v1/models"]["data"][0]["capabilities"] = {"function_calling": False}
    route = asyncio.run(model_at(server).describe())
    assert (route.vision, route.actions) == (False, "fenced")


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("bedrock", ["openai.gpt-6.2-sol", "openai.gpt-oss-120b"]),
        ("bedrock-claude", ["anthropic.claude-haiku-4-5", "anthropic.claude-sonnet-5-6"]),
        ("vertex", ["google/gemini-3.8-flash"]),
    ],
)
def test_models_are_listed_by_the_names_that_the_provider_takes(kind, names):
    listed, _ = asyncio.run(catalog(kind, ModelSettings(), refresh=True))
    priced = {row.model.removeprefix(f"{kind}:") for row in listed if row.prices}
    assert priced >= set(names)
    assert not [name for name in priced if name.startswith(("regional.", "global.", "claude"))]
