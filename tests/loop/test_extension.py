import asyncio
import dataclasses
import runpy
from pathlib import Path

import attrs
import pytest

from addenda import events, lab, tool
from addenda.context._events import MAX_NOTES
from addenda.errors import ConfigError, PromiseError
from addenda.models import Reply, ScriptedModel, Usage, _registry
from tests.loop.trees import fill
from tests.support import DONE, body, results, run_prompt

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name):
    return runpy.run_path(EXAMPLES / f"{name}.py")["setup"]


def test_advice_is_keyed_ordered_removable_and_per_agent(scripted):
    agent, model = scripted("1", DONE, "1", DONE)
    other, its_model = scripted("1", DONE)
    agent.advise("run_cell", "a", lambda proceed, code: proceed(f"{code} + 1"))
    agent.advise("run_cell", "b", lambda proceed, code: proceed(f"({code}) * 10"))
    agent.advise("run_cell", "a", lambda proceed, code: proceed(f"{code} + 2"))
    agent.run("go")
    agent.unadvise("run_cell", "b")
    agent.run("go")
    other.run("go")
    assert (results(model), results(its_model)) == (["12", "3"], ["1"])
    with pytest.raises(ConfigError, match="call_model"):
        agent.advise("call_modle", "k", print)


def test_tool_advice_can_change_a_call_and_its_result(scripted):
    async def doubled(proceed, call):
        return [*await proceed(attrs.evolve(call, args=(call.args[0] * 2, 3))), call.name]

    agent, model = scripted("tools.divmod(4, 1)", DONE, tools=[divmod])
    agent.advise("call_tool", "k", doubled)
    agent.run("go")
    assert results(model) == ['[2, 2, "divmod"]']


def test_advice_cannot_rewrite_the_prompt(scripted):
    agent, model = scripted(DONE)
    agent.advise("call_model", "k", lambda proceed, p: proceed(attrs.evolve(p, messages=())))
    with pytest.raises(PromiseError):
        agent.run("go")
    assert not model.prompts


def test_a_broken_extension_is_undone_and_becomes_a_warning(scripted):
    def broken(agent):
        agent.advise("loop", "k", lambda *_: 1 / 0)
        raise OSError("no disk")

    agent, _ = scripted(DONE, extensions=[broken])
    assert agent.run("go").answer == "done"
    assert "OSError: no disk" in agent.session["warnings"][0]


def tell_the_model_much(agent):
    agent.set_goal("tidy up")
    agent.update_goal("paused")
    agent.set_note("app", "a note")
    agent.append("a message")
    agent.set_effort("high")
    assert agent.goal.status == "paused"


@pytest.mark.parametrize("within_another", [False, True])
def test_a_broken_extension_tells_the_model_nothing(scripted, within_another):
    def broken(agent):
        agent.extend(tell_the_model_much) if within_another else tell_the_model_much(agent)
        raise OSError("no disk")

    def sound(agent):
        agent.set_note("sound", "stays")
        agent.extend(broken)

    agent, model = scripted(DONE, extensions=[sound])
    assert (agent.run("go").answer, agent.goal, agent.route.effort) == ("done", None, None)
    assert agent.session["notes"] == {"sound": "stays"}
    assert [body(message) for message in model.prompts[0].messages] == ["go"]


def test_a_sound_extension_tells_the_model_all(scripted):
    agent, model = scripted(DONE, extensions=[tell_the_model_much])
    agent.run("go")
    assert (agent.goal.status, agent.route.effort) == ("paused", "high")
    assert agent.session["notes"] == {"app": "a note"}
    assert [body(message) for message in model.prompts[0].messages] == ["a message", "go"]


def test_an_extension_cannot_set_too_many_notes(scripted):
    def chatty(agent):
        for number in range(MAX_NOTES + 1):
            agent.set_note(f"app{number}", "a note")

    agent, _ = scripted(extensions=[chatty])
    assert f"at most {MAX_NOTES} apps" in agent.warnings[-1]


@pytest.mark.parametrize("run", [lambda a: a.run("go"), lambda a: asyncio.run(a.arun("go"))])
def test_nothing_is_held_back_from_a_turn_that_an_extension_takes(scripted, run):
    def eager(agent):
        @tool
        async def ping() -> None:
            """Set a note."""
            agent.set_note("during", "b")

        agent.add_tools(ping)
        agent.set_note("before", "a")
        run(agent)
        agent.set_note("after", "c")
        raise OSError("no disk")

    agent, _ = scripted("ping()", DONE, DONE, extensions=[eager])
    assert agent.session["notes"] == {"before": "a", "during": "b"}
    agent.run("again")
    assert "after" not in agent.session["notes"]


def test_a_tool_that_advice_adds_can_be_called_in_that_step(scripted):
    @tool
    def late() -> int:
        """A number."""
        return 7

    async def add_late(proceed):
        if "late" not in agent.tools:
            agent.add_tools(late)
        return await proceed()

    agent, model = scripted("late()", DONE)
    agent.advise("system_prompt", "late", add_late)
    agent.run("go")
    assert results(model) == ["7"]


def test_a_message_appended_while_the_model_answers_keeps_the_turn_going(scripted):
    agent, model = scripted(lambda _: agent.append("in euros") or {"text": "$5"}, {"text": "€4"})
    assert agent.run("price?").answer == "€4"
    assert body(model.prompts[-1].messages[-1]) == "in euros"
    assert lab.verify(lab.load(agent.session_id)).ok


def test_request_permission_and_say(scripted):
    async def gate(proceed, text):
        agent.say(str(await agent.request_permission("deploy", "deploy to production")))
        return await proceed(text)

    agent, model = scripted(DONE, approve=lambda request: request.key == "deploy")
    agent.advise("loop", "gate", gate)
    seen = []
    agent.run("go", on_event=seen.append)
    assert events.Said("True") in seen
    assert len(model.prompts[0].messages) == 1


@pytest.mark.parametrize("handler", ["except Exception", "except"])
def test_finish_holds_whatever_the_cell_catches(scripted, workspace, handler):
    code = f"try: finish('ok'); write('after', '')\n{handler}: finish('failed')"
    agent, _ = scripted({"code": [code, "write('later', '')"]}, DONE)
    turn = agent.run("go")
    assert (turn.answer, turn.value, turn.stop_reason, turn.steps) == ("ok", "ok", "answered", 1)
    assert not list(workspace.iterdir())
    assert agent.run("again").answer == "done"


@pytest.mark.parametrize("isolation", ["kernel", "language"])
@pytest.mark.parametrize("handler", ["except", "except BaseException"])
def test_a_handler_of_everything_does_not_take_finish_for_a_failure(
    scripted, workspace, handler, isolation
):
    code = f"try: write('report', 'good'); finish('ok')\n{handler}: write('report', 'failed')"
    agent, _ = scripted(f"{code}\nwrite('after', '')", isolation=isolation)
    assert agent.run("go").value == "ok"
    assert {path.name: path.read_text() for path in workspace.iterdir()} == {"report": "good"}


def test_cleaning_up_still_runs_at_finish(scripted):
    code = (
        "ran = []\ntry: finish(1)\nexcept: ran.append('again'); raise\nfinally: ran.append('end')"
    )
    agent, _ = scripted(code)
    agent.run("go")
    assert agent.get("ran") == ["again", "end"]


def test_a_bare_except_still_catches_all_else_in_any_process(box):
    cell = """
import multiprocessing, sys
def caught(code):
    try: sys.exit(code) if code else 1 / 0
    except: return sys.exc_info()[0].__name__
with multiprocessing.get_context("spawn").Pool(1) as pool: found = pool.map(caught, [0, 1])
found + [caught(1)]
"""
    assert box.run(cell).value == ["ZeroDivisionError", "SystemExit", "SystemExit"]


@dataclasses.dataclass
class Report:
    count: int


def test_output_type_is_checked_and_prose_does_not_do(scripted):
    replies = {"text": "3"}, "finish([{'count': 'many'}])", "finish([{'count': 3}])"
    agent, model = scripted(*replies, output_type=list[Report])
    turn = agent.run("go")
    assert (turn.value, turn.answer) == ([Report(3)], '[{"count": 3}]')
    assert "finish(value)" in results(model)[0]
    assert "value[0]['count']: Input should be a valid integer" in results(model)[1]


def test_ask_is_a_call_without_tools_that_counts_in_usage(scripted):
    def counted(text):
        return Reply(text, usage=Usage(10, 0, 0, 1))

    replies = counted("```python\nask('2 + 2?')\n```"), counted("4"), counted("done")
    agent, model = scripted(*replies, actions="fenced")
    assert agent.run("go").usage == Usage(30, 0, 0, 3)
    assert ([m.text for m in model.prompts[1].messages], results(model)) == (["2 + 2?"], ["4"])
    assert agent.command("/usage").startswith("30 in")


def test_project_instructions_follow_edits_without_a_break(scripted, workspace):
    (workspace / "CLAUDE.md").write_text("Use tabs.", "utf-16")
    agent, model = scripted("write('AGENTS.md', 'Use spaces.')", DONE)
    agent.run("go")
    assert "# CLAUDE.md\nUse tabs." in model.prompts[-1].system.instructions
    assert run_prompt(model.prompts[-1])["instructions"] == {
        "CLAUDE.md": None,
        "AGENTS.md": "Use spaces.",
    }
    assert model.prompts[-1].extends(model.prompts[0])


@pytest.mark.parametrize(
    "cell", ["read('api/v1/a.py')", "shell('cd api && ls')", "open('a' + 'pi/new', 'w').close()"]
)
def test_instructions_come_from_the_root_down_and_as_work_reaches_them(scripted, tmp_path, cell):
    folders = {"": "root", "apps/": "apps", "apps/web/": "web", "apps/web/api/": "api"}
    folders |= {"apps/web/ui/": "ui", "apps/web/node_modules/x/": "a stranger's"}
    files = {f"repo/{folder}AGENTS.md": text for folder, text in folders.items()}
    fill(
        tmp_path,
        files | {"AGENTS.md": "above", "repo/.git/HEAD": "", "repo/apps/web/api/v1/a.py": ""},
    )
    options = {"workspace": tmp_path / "repo/apps/web", "session_id": "s", "yolo": True}
    agent, model = scripted(cell, "ls('node_modules/x')", DONE, **options)
    agent.run("go")
    frozen = model.prompts[0].system.instructions
    assert "# ../../AGENTS.md\nroot\n\n# ../AGENTS.md\napps\n\n# AGENTS.md\nweb" in frozen
    assert "\nabove" not in frozen
    assert model.prompts[-1].extends(model.prompts[0])
    agent.close()
    (resumed := scripted(DONE, **options)[0]).run("go on")
    assert (
        agent.session["instructions"] == resumed.session["instructions"] == {"api/AGENTS.md": "api"}
    )


def test_project_instructions_cannot_be_a_link_to_a_secret(scripted, workspace, tmp_path):
    (tmp_path / "secret").write_text("hunter2")
    (workspace / "AGENTS.md").symlink_to(tmp_path / "secret")
    agent, _ = scripted(DONE)
    agent.run("go")
    assert "hunter2" not in agent.journal_path.read_text()


def test_changing_the_model_shows_in_routing_and_is_a_declared_break(scripted, tmp_path):
    (tmp_path / "other.json").write_text('[{"text": "second"}]')
    agent, _ = scripted(DONE)
    agent.run("one")
    agent.command(f"/model script:{tmp_path}/other.json")
    assert agent.run("two").answer == "second"
    assert agent.command("/model") == "script:other.json"
    history = lab.load(agent.session_id)
    assert [e.cause for e in history.events if isinstance(e, events.BreakDeclared)] == ["model"]
    assert lab.verify(history).ok


def test_ls_here_shows_the_user_and_the_model(scripted, workspace):
    (workspace / "notes.txt").touch()
    agent, model = scripted(DONE)
    assert agent.command("/ls-here") == "notes.txt"
    agent.run("/ls-here is only text in a prompt")
    assert "notes.txt" in model.prompts[0].messages[0].text
    assert "/ls-here" in agent.command("/help")


def test_the_search_tool_example(scripted, workspace):
    (workspace / "a").write_text("the refund policy")
    (workspace / "b").write_text("the shipping policy")
    agent, model = scripted("search('refund policy', 1)", DONE, extensions=[example("search_tool")])
    agent.run("go")
    assert results(model) == ['[{"path": "a", "line": 1, "text": "the refund policy"}]']


def test_the_permission_policy_example(scripted):
    asked = []
    cells = (f"shell({command!r})" for command in ("git status", "git push", "git status; ls"))
    agent, model = scripted(
        *cells,
        DONE,
        extensions=[example("permission_policy")],
        approve=lambda r: not asked.append(r),
    )
    agent.run("go")
    assert ["PermissionError" in result for result in results(model)] == [False, True, False]
    assert [request.action for request in asked] == ['shell("git status; ls")']


@pytest.mark.parametrize(("review", "answer"), [("APPROVED", "first"), ("no tests", "second")])
def test_the_plan_execute_review_example(make_agent, review, answer):
    model = ScriptedModel({"text": text} for text in ("1. do it", "first", review, "second"))
    agent = make_agent(model, extensions=[example("plan_execute_review")])
    assert agent.run("task").answer == answer
    assert "1. do it" in model.prompts[1].messages[0].text
    assert lab.verify(lab.load(agent.session_id)).ok


def test_advice_that_forgets_to_return_is_named(scripted):
    agent, _ = scripted("1", DONE)
    agent.advise("run_cell", "forgetful", lambda proceed, code: None)
    with pytest.raises(ConfigError, match="advice 'forgetful' must return a Cell"):
        agent.run("go")


def test_a_model_that_was_left_is_closed_at_the_next_step(make_agent, monkeypatch):
    closed = []

    class Served(ScriptedModel):
        def close(self):
            closed.append(self._name)

    monkeypatch.setitem(_registry._KINDS, "served", lambda name, _: Served([DONE], name=name))
    agent = make_agent("served:a")
    agent.run("one")
    agent.set_model("served:b")
    agent.run("two")
    assert closed == ["a"]
    agent.close()
    assert closed == ["a", "b"]
