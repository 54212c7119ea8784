"""What an application gives one run, or starts a session from, and what it gets back."""

import asyncio
import datetime
from typing import TypedDict

import pytest

from addenda import events, lab
from addenda.context._window import estimate_tokens
from addenda.errors import ConfigError, StateError
from addenda.frontends._config import agent as config
from addenda.frontends._config.settings import Settings
from addenda.models import ScriptedModel
from addenda.tools import Op
from tests.support import DONE, body, results, run_prompt, section


class Triage(TypedDict):
    urgent: bool


def breaks(agent):
    return [e for e in lab.load(agent.journal_path).events if isinstance(e, events.BreakDeclared)]


@pytest.mark.slow
def test_a_frame_is_told_by_its_shape_and_survives_a_resume_and_a_replay(scripted):
    import pandas as pd

    table = pd.DataFrame({"city": ["Tromsø", "Oslo"] * 5000, "sold": range(10_000)})
    agent, model = scripted(DONE, "top = df.nlargest(2, 'sold'); len(df)", DONE, session_id="s")
    agent.run("hello")
    agent.run("the best two?", variables={"df": table})
    told = section(model.prompts[1].messages[-1])
    assert "city" in told
    assert "Tromsø" not in told
    assert estimate_tokens(told) < 200
    agent.close()
    assert [(cell.replayed, cell.same) for cell in lab.replay(lab.load("s"))] == [("10000", True)]
    later, _ = scripted(session_id="s")
    pd.testing.assert_frame_equal(later.get("top"), table.nlargest(2, "sold"))


def test_a_variable_that_cannot_cross_starts_no_turn(scripted):
    agent, _ = scripted(DONE)
    with pytest.raises(StateError, match="the variable rows cannot be pickled"):
        agent.run("go", variables={"fine": 1, "rows": (n for n in [1])})
    assert agent.run("go").number == 1
    assert agent.session["symbols"] == {}


@pytest.mark.slow
def test_finish_gives_a_frame_or_a_date(scripted):
    import pandas as pd

    make = "import datetime, pandas as pd; "
    agent, _ = scripted(
        f"{make}finish([1])",
        "finish(pd.DataFrame({'n': [1]}))",
        "finish(datetime.date(2026, 1, 2))",
    )
    assert agent.run("a table", output_type=pd.DataFrame).value.n.tolist() == [1]
    assert agent.run("a day").value == datetime.date(2026, 1, 2)


def test_the_terms_of_one_run_come_and_go_by_deltas(scripted):
    def weather(city: str) -> str:
        """Today's."""
        return "rain"

    agent, model = scripted("finish({'urgent': weather('Oslo') == 'rain'})", "weather('x')", DONE)
    turn = agent.run("triage", output_type=Triage, tools=[weather], instructions="Be brief.")
    assert turn.value == {"urgent": True}
    during = run_prompt(model.prompts[0])
    assert "urgent" in during["tools"]["finish"]
    assert "Today's" in during["tools"]["weather"]
    assert list(during["instructions"].values()) == ["Be brief."]
    assert "Be brief" not in model.prompts[0].system.text

    assert agent.run("again").answer == "done"
    after = run_prompt(model.prompts[-1])
    assert not after.get("tools")
    assert not after.get("instructions")
    assert "weather" in results(model)[-1]
    assert "Error" in results(model)[-1]
    assert not breaks(agent)


def test_prose_is_the_value_where_the_type_takes_text(scripted):
    agent, _ = scripted({"text": "Which ticket?"}, output_type=Triage | str)
    turn = agent.run("triage")
    assert (turn.stop_reason, turn.value) == ("answered", "Which ticket?")


def test_a_resume_says_that_a_tool_or_the_output_type_has_changed(scripted):
    def lookup() -> int:
        """In cents."""

    first, _ = scripted(DONE, session_id="s", tools=[lookup])
    first.run("hi")
    first.close()
    lookup.__doc__ = "In dollars."
    later, model = scripted(
        "finish({'urgent': True})", session_id="s", tools=[lookup], output_type=Triage
    )
    later.run("hi")
    tools = run_prompt(model.prompts[0])["tools"]
    assert "In dollars" in tools["lookup"]
    assert "urgent" in tools["finish"]


def test_a_huge_cell_of_the_users_does_not_enter_the_prompt(scripted):
    agent, _ = scripted()
    assert asyncio.run(agent.run_cell("x = 1\n" * 1_000_000)).status == "refused"
    assert agent.tokens < 20_000


@pytest.mark.slow
def test_a_long_result_replays_the_same(scripted):
    agent, _ = scripted("len(rows())", DONE, tools={"rows": lambda: [{"n": 1}] * 50_000})
    agent.run("count")
    assert [cell.replayed for cell in lab.replay(lab.load(agent.journal_path))] == ["50000"]


def test_a_conversation_goes_in_and_comes_out(scripted):
    call = {"id": "1", "type": "function", "function": {"name": "stock", "arguments": "{}"}}
    history = [
        {"role": "system", "content": "Answer in Norwegian."},
        {"role": "user", "content": [{"type": "text", "text": "How many pens?"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "41"},
        {"role": "assistant", "content": "41 penner."},
    ]
    agent, model = scripted("1 + 1", DONE, history=history, session_id="s")
    before = agent.messages
    agent.run("And now?")
    said = "\n".join(message.text for message in model.prompts[0].messages)
    assert all(text in said for text in ("Norwegian", "How many pens?", "stock", "41 penner."))
    assert before[0] == {"role": "user", "content": "How many pens?"}
    newest = [{"role": "user", "content": "And now?"}, {"role": "assistant", "content": "done"}]
    assert agent.messages == [*before, *newest]

    other, _ = scripted(DONE, history=newest)
    other.run("more")
    assert other.messages[:-2] == newest
    agent.close()
    with pytest.raises(ConfigError, match="has begun"):
        scripted(history=history, session_id="s")


def test_a_conversation_may_hold_the_sdks_own_objects(scripted):
    from anthropic.types import TextBlock, ToolUseBlock

    call = ToolUseBlock(type="tool_use", id="1", name="stock", input={})
    history = [
        {"role": "user", "content": "Pens?"},
        {"role": "assistant", "content": [TextBlock(type="text", text="Looking."), call]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "41"}]},
        {"type": "function_call", "name": "price", "arguments": "{}", "call_id": "2"},
        {"type": "function_call_output", "call_id": "2", "output": "250"},
    ]
    agent, model = scripted(DONE, history=history)
    agent.run("So?")
    assert [m["content"] for m in agent.messages if m["role"] == "user"] == ["Pens?", "So?"]
    said = "".join(message.text for message in model.prompts[0].messages)
    assert all(text in said for text in ("Looking.", "stock", "41", "price", "250"))


def test_a_variable_that_is_replaced_by_one_like_it_is_named(scripted):
    agent, model = scripted(DONE, DONE)
    for rows in ([1], [2]):
        agent.run("sum", variables={"rows": rows})
    assert [("new values: rows" in p.messages[-1].text) for p in model.prompts] == [False, True]


@pytest.mark.parametrize(
    ("history", "why"),
    [
        ("hello", "must be a list"),
        ([{"content": "x"}], r"history\[0\]: it needs a role"),
        ([{"role": "user", "content": [{"type": "audio"}]}], "no text, inline image or call"),
    ],
)
def test_a_bad_conversation_is_refused(scripted, history, why):
    with pytest.raises(ConfigError, match=why):
        scripted(history=history)


def write_skill(folder, name, description):
    (folder / name).mkdir(parents=True)
    text = f"---\nname: {name}\ndescription: {description}\n---\nStep one of {name}.\n"
    (folder / name / "SKILL.md").write_text("\ufeff" + text, newline="\r\n")


def test_the_command_line_finds_skills_where_people_keep_them(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(user := tmp_path / "user"))
    (repository := tmp_path / "repo").joinpath(".git").mkdir(parents=True)
    write_skill(repository / ".agents/skills", "shared", "Use when: the user asks.")
    write_skill(repository / "web/.claude/skills", "both", "The project's.")
    write_skill(repository / "web/.claude/skills", "manual", "a\ndisable-model-invocation: true")
    write_skill(user / ".agents/skills", "both", "The user's.")
    write_skill(tmp_path / "dotfiles", "linked", "Kept elsewhere.")
    (user / ".agents/skills/linked").symlink_to(tmp_path / "dotfiles/linked")
    (repository / ".claude").symlink_to(tmp_path)  # a stranger's link opens nothing
    write_skill(tmp_path / "skills", "outside", "Not the repository's.")
    model = ScriptedModel([DONE])
    with config.make_agent(Settings(), repository / "web", model=model) as agent:
        agent.run("go")
    assert {n: s["description"] for n, s in agent.session["env"]["skills"].items()} == {
        "both": "The project's.",
        "shared": "Use when: the user asks.",
        "linked": "Kept elsewhere.",
    }
    assert ["user/.agents/skills/both" in warning for warning in agent.warnings] == [True]


def test_skills_are_listed_read_on_demand_and_added_by_a_delta(scripted, workspace, tmp_path):
    write_skill(tmp_path / "own", "invoices", ">\n  Check an\n  invoice.")
    write_skill(tmp_path / "outside", "linked", "Not the workspace's.")
    code = "print(open(session['env']['skills']['invoices']['file']).read())"
    agent, model = scripted(code, DONE, DONE, skills=[tmp_path / "own"])
    agent.run("check it")
    assert agent.session["env"]["skills"]["invoices"]["description"] == "Check an invoice."
    assert "Step one" not in model.prompts[0].system.text
    assert "Step one of invoices" in body(model.prompts[1].messages[-1])

    write_skill(folder := workspace / ".agents/skills", "charts", "Draw a chart.")
    write_skill(folder, "broken", "[a")
    (folder / "linked").symlink_to(tmp_path / "outside/linked")
    agent.run("again")
    assert "Draw a chart." in section(model.prompts[-1].messages[-1])
    assert list(agent.session["env"]["skills"]) == ["invoices", "charts"]
    assert any("broken" in warning and "YAML" in warning for warning in agent.warnings)
    assert not breaks(agent)

    without, _ = scripted(DONE, skills=None)
    without.run("hi")
    assert "skills" not in without.session["env"]


@pytest.mark.parametrize("name", ["start", "spawn", "adopt", "read"])
def test_no_tool_takes_the_place_of_a_built_in_one(scripted, name):
    own = [Op.of(abs, name=name)]
    with pytest.raises(ConfigError, match=f"{name} is a built-in tool"):
        scripted(tools=own)
    agent, _ = scripted()
    built_in = agent.tools[name]
    with pytest.raises(ConfigError, match=f"{name} is a built-in tool"):
        agent.run("go", tools=own)
    assert agent.tools[name] is built_in


def test_a_tool_that_a_read_only_agent_leaves_out_removes_no_other(scripted):
    agent, _ = scripted(DONE, tools=[Op.of(abs, name="size")], read_only=True)
    agent.run("go", tools=[Op.of(abs, name="size", tag="write")])
    assert agent.tools["size"].tag == "read"
