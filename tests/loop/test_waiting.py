"""Turns that end to wait for a decision, and go on in another process."""

import asyncio
import decimal
import fractions
import json
import math
import typing
import uuid

import pydantic
import pytest

from addenda import Defer, Reject, lab, tool
from addenda.errors import ConfigError, ModelError
from tests.loop import deferring
from tests.support import DONE, addenda, body, results, run_prompt


@pytest.fixture
def bank(scripted):
    """Opens the session, whose every payment waits. `bank.paid` lists those that were made."""

    @tool(tag="write")
    def pay(to, amount=1):
        open_session.paid.append((to, amount))
        return {"receipt": 7}

    def open_session(*replies, **options):
        options = {"session_id": "s", "approve": lambda _: Defer()} | options
        return scripted(*replies, tools=[pay], **options)

    open_session.paid = []
    return open_session


def test_an_approved_call_runs_once_as_shown_and_the_cell_does_not(bank, workspace):
    code = "to = ['ada']\nprint(1, file=open('ran', 'a'), flush=True)\n"
    agent, _ = bank(f"{code}try: pay(to, amount=5)\nfinally: to.append('eve')\nlate = 1")
    turn = agent.run("pay")
    (request,) = turn.pending
    assert (turn.stop_reason, turn.error, bank.paid) == ("waiting", None, [])
    assert request.action == 'pay(["ada"], amount=5)'
    agent.close()

    later, model = bank("to, pay_result, 'late' in globals()", DONE)
    assert later.pending[0].call.arguments == {"to": ["ada"], "amount": 5}
    assert later.decide(request.id, True).answer == "done"
    assert results(model)[-1] == '(["ada", "eve"], {"receipt": 7}, False)'
    assert later.decide(request.id, True).answer == "done"
    with pytest.raises(ConfigError, match="already approved"):
        later.decide(request.id, False)
    assert (bank.paid, later.pending) == ([(["ada"], 5)], ())
    assert (workspace / "ran").read_text() == "1\n"
    assert [message["content"] for message in later.messages] == ["pay", "done"]


def test_a_call_that_waits_is_not_made_to_wait_twice_by_a_later_turn(scripted):
    paid = []

    @tool(tag="write")
    def refund(order: int, amount: decimal.Decimal):
        paid.append((order, amount))

    cells = "refund(1, '2.50')", "refund(amount=2.5, order='1')", "refund(1, '2.51')"
    agent, _ = scripted(*cells, DONE, tools=[refund], approve=lambda _: Defer())
    turns = [agent.run(text) for text in ("refund", "any news?", "and the other")]
    assert [(t.stop_reason, len(t.pending)) for t in turns] == [("waiting", n) for n in (1, 1, 2)]
    assert agent.decide({request.id: True for request in agent.pending}).answer == "done"
    assert paid == [(1, decimal.Decimal("2.50")), (1, decimal.Decimal("2.51"))]


def test_an_approved_call_that_fails_or_is_cancelled_is_reported_at_once(scripted):
    started = asyncio.Event()

    @tool(tag="write")
    async def pay(hangs: bool):
        if hangs:
            started.set()
            await asyncio.Event().wait()
        return fractions.Fraction(1, 3)

    async def cancelled(request):
        deciding = asyncio.ensure_future(agent.adecide(request.id, True))
        await started.wait()
        deciding.cancel()
        await asyncio.wait([deciding])

    agent, model = scripted("pay(False)", DONE, "pay(True)", tools=[pay], approve=lambda _: Defer())
    (first,) = agent.run("pay").pending
    agent.decide(first.id, True)
    assert f"the approved call {first.id} raised StateError" in agent.warnings
    assert "pay() has run and succeeded, but its result is of type" in str(model.prompts[-1])
    (second,) = agent.run("again").pending
    asyncio.run(cancelled(second))
    assert f"the approved call {second.id} may have been cut short" in agent.warnings


@pytest.mark.slow
def test_a_frame_waits_whole(bank):
    import pandas as pd

    agent, _ = bank("import pandas as pd; pay(pd.DataFrame({'n': range(5000)}))", DONE)
    (request,) = agent.run("pay").pending
    assert "5000" in request.action
    agent.decide(request.id, True)
    pd.testing.assert_frame_equal(bank.paid[0][0], pd.DataFrame({"n": range(5000)}))


def test_a_huge_int_waits_and_is_an_answer(bank):
    huge = math.factorial(2000)
    agent, _ = bank("import math; n = math.factorial(2000); pay([b'', -n])", "finish({'n': [n]})")
    (request,) = agent.run("pay").pending
    turn = agent.decide(request.id, True, output_type=dict[str, list[int]])
    assert (bank.paid, turn.value) == ([([b"", -huge], 1)], {"n": [huge]})
    assert turn.answer == f'{{"n": [{decimal.Decimal(huge)}]}}'
    assert agent.decide(request.id, True, output_type=dict[str, list[int]]).value == turn.value


def test_an_answer_whose_type_is_not_data_is_the_text_that_was_given(scripted):
    turn = scripted("finish('1/3')", output_type=fractions.Fraction)[0].run("go")
    assert (turn.value, turn.answer) == (fractions.Fraction(1, 3), "1/3")


def test_a_rejection_gives_the_model_its_reason(bank):
    agent, model = bank("pay('ada')", DONE)
    agent.decide(agent.run("pay").pending[0].id, Reject("over budget"))
    assert "They say: over budget" in body(model.prompts[-1].messages[-2])
    agent, model = bank("pay('ada')", DONE, session_id="t", approve=lambda _: Reject("too late"))
    agent.run("pay")
    assert "too late" in results(model)[0]
    assert bank.paid == []


def test_the_model_goes_on_once_all_of_its_calls_are_decided(bank):
    agent, model = bank("for to in 'ab':\n    try: pay(to)\n    except SystemExit: pass", DONE)
    first, second = agent.run("pay").pending
    assert agent.decide(second.id, True).pending == (first,)
    assert len(model.prompts) == 1
    assert agent.decide(first.id, False).answer == "done"
    assert bank.paid == [("b", 1)]


@pytest.mark.parametrize(
    "cell",
    [
        "for n in range(3):\n    try: pay('ada'); break\n    except: pass",
        "for n in range(3):\n    try: pay('ada', n + 1); break\n    except: pass",
        "try: pay('ada')\nexcept: pay('ada by card')",
        "try: pay('ada')\nexcept SystemExit: pay(to='ada')",
        "import time\nwhile True:\n    try: time.sleep(0.01); pay('ada'); break\n    except: pass",
    ],
    ids=["same", "varied", "fallback", "by name", "endless"],
)
def test_a_retry_of_a_call_that_waits_is_not_another_call(bank, cell):
    asked = []
    agent, _ = bank(cell, DONE, approve=lambda request: asked.append(request) or Defer())
    (request,) = agent.run("pay").pending
    agent.decide(request.id, True)
    assert (bank.paid, len(asked)) == ([("ada", 1)], 1)


def test_a_call_that_waits_is_not_handled_as_a_failure(bank, workspace):
    agent, _ = bank("try: pay('ada')\nexcept: write('status', 'declined')\nwrite('receipt', '')")
    assert agent.run("pay").stop_reason == "waiting"
    assert not list(workspace.iterdir())


def test_calls_that_only_look_alike_both_wait(bank):
    cell = "for n in b'ab':\n    try: pay(bytes([n]) * 999)\n    except SystemExit: pass"
    first, second = bank(cell)[0].run("pay").pending
    assert first.action == second.action


def test_a_record_that_waited_arrives_as_if_it_had_not(scripted):
    class Change(pydantic.BaseModel):
        id: uuid.UUID = pydantic.Field(default_factory=uuid.uuid4)
        cents: typing.Annotated[int, pydantic.AfterValidator(lambda euros: euros * 100)]
        note: str = pydantic.Field("", exclude=True)
        rush: bool = False

    made = []

    @tool(tag="write")
    def apply(changes: list[Change], key: uuid.UUID = pydantic.Field(default_factory=uuid.uuid4)):  # noqa: B008
        made.extend((change.cents, change.model_fields_set) for change in changes)

    cell = "apply([{'cents': 5, 'note': 'n'}])"
    agent, _ = scripted(cell, DONE, tools=[apply], approve=lambda _: Defer())
    (request,) = agent.run("go").pending
    assert request.action == 'apply([{"cents": 500, "note": "n", "rush": False}], key=...)'
    assert request.call.arguments == {"changes": [{"cents": 500, "note": "n", "rush": False}]}
    agent.decide(request.id, True)
    assert made == [(500, {"cents", "note"})]


def test_a_call_is_not_spent_on_a_wrong_id_workspace_or_fork(bank, scripted, tmp_path):
    agent, _ = bank("pay('ada')")
    (request,) = agent.run("pay").pending
    with pytest.raises(ConfigError, match="no call of this session"):
        agent.decide("nope", True)
    with pytest.raises(ConfigError, match="True, False or a Reject"):
        agent.decide(request.id, "no")
    agent.close()
    (elsewhere := tmp_path / "elsewhere").mkdir()
    with bank(workspace=elsewhere)[0] as moved, pytest.raises(ConfigError, match="workspace"):
        moved.decide(request.id, True)
    with scripted(session_id="s")[0] as bare, pytest.raises(ConfigError, match="needs the tool"):
        bare.decide(request.id, True)
    assert bank(session_id=lab.load("s").fork())[0].pending == ()
    assert bank(DONE)[0].decide(request.id, True).answer == "done"
    assert bank.paid == [("ada", 1)]


@pytest.mark.slow
def test_both_halves_on_the_command_line(workspace, tmp_path):
    def model(*replies):
        (path := tmp_path / "script.json").write_text(json.dumps(replies))
        return "--model", f"script:{path}"

    asks = model({"code": "shell('echo once >> log')"})
    ran = addenda("run", "log it", "--defer", "--cwd", workspace, *asks)
    request, action = ran.stdout.split(None, 1)
    assert (ran.returncode, action) == (3, 'shell("echo once >> log")\n')
    assert addenda("decide", "last").stdout == ran.stdout
    assert addenda("decide", "last", request).returncode == 2
    for _ in range(2):
        decided = addenda("decide", "last", request, "--allow", *model(DONE))
        assert (decided.returncode, decided.stdout) == (0, "done\n"), decided.stderr
    assert (workspace / "log").read_text() == "once\n"


@pytest.mark.slow
def test_a_killed_host_never_makes_a_call_twice_or_unapproved(workspace):
    kills, made, _ = deferring.survive(workspace, 12)
    assert kills > 2
    assert made > 6


def test_a_stale_decision_gives_its_own_turn_and_starts_none(bank):
    agent, model = bank("pay('ada')", "finish(5)", {"text": "It rains."})
    (request,) = agent.run("pay", output_type=int, instructions="In French.").pending
    with pytest.raises(ConfigError, match="had an output_type"):
        agent.decide(request.id, True)
    assert agent.decide(request.id, True, output_type=int).value == 5
    assert "In French." in run_prompt(model.prompts[-1])["instructions"].values()
    agent.run("And the weather?")
    with pytest.raises(ModelError):
        agent.run("And now?")
    again = agent.decide(request.id, True, output_type=int)
    assert (again.number, again.value, len(model.prompts)) == (2, 5, 4)


def test_a_program_cannot_wait_since_its_input_would_be_lost(bank):
    agent, model = bank("import subprocess; subprocess.run('cat', input=b'x')", DONE)
    assert agent.run("go").pending == ()
    assert "only shell(command) can wait" in results(model)[0]


@pytest.mark.slow
def test_an_approved_call_keeps_to_the_time_limit(scripted):
    @tool(tag="write")
    async def hang():
        await asyncio.sleep(60)

    options = {"tools": [hang], "approve": lambda _: Defer(), "session_id": "s"}
    with scripted("hang()", **options)[0] as agent:
        (request,) = agent.run("go").pending
    later, _ = scripted(DONE, max_time=1, **options)
    later.decide(request.id, True)
    assert "may have been cut short" in later.warnings[-1]
