import asyncio
import dataclasses
import time
import typing

import pydantic
import pytest

from addenda import Defer, Reject, tool
from tests.support import DONE, results


@pytest.fixture
def pay():
    @tool(tag="write")
    def pay(cents: int) -> int:
        pay.made.append(cents)
        return cents

    pay.made = []
    return pay


@pytest.mark.parametrize(
    ("answers", "made"),
    [
        (["allow_once", "reject_once", True], [1, 3]),
        (["allow_always"], [1, 2, 3]),
        (["allow_once", "reject_always"], [1]),
        (["yes please", None, False], []),
    ],
)
def test_the_four_answers_and_what_is_remembered(scripted, pay, answers, made):
    asked = []

    async def approve(request):
        asked.append(request.action)
        return answers[len(asked) - 1]

    agent, _ = scripted(
        "pay(1)", "pay(2)", DONE, "pay(cents=3)", DONE, tools=[pay], approve=approve
    )
    agent.run("one")
    agent.run("two")
    assert (pay.made, asked) == (made, ["pay(1)", "pay(2)", "pay(cents=3)"][: len(answers)])


def test_with_nobody_to_ask_the_model_reads_a_hint(scripted, pay):
    agent, model = scripted(
        "pay(1)", "shell('true')", "write('f', 'x')['created']", DONE, tools=[pay]
    )
    agent.run("go")
    assert ["--yolo" in result for result in results(model)] == [True, True, False]
    assert not pay.made


@pytest.mark.slow
def test_a_slow_answer_is_asked_once_and_is_not_the_cells_time(scripted, pay):
    asked = []

    def approve(request):
        asked.append(time.sleep(1.2))
        return "allow_always"

    code = "import concurrent.futures as f; sum(f.ThreadPoolExecutor(4).map(pay, range(4)))"
    agent, model = scripted(code, DONE, tools=[pay], approve=approve, timeout=1)
    agent.run("go")
    assert (results(model), len(asked)) == (["6"], 1)


def test_a_call_that_cannot_work_is_not_asked_about(scripted, pay):
    agent, model = scripted("pay('much')", DONE, tools=[pay], approve=lambda _: 1 / 0)
    agent.run("go")
    assert "TypeError: cents: Input should be a valid integer" in results(model)[0]


def test_approve_writes_cannot_be_sidestepped_with_open(scripted, workspace):
    cells = "open('a', 'w')", "write('no', 'x')", "write('yes', 'x')", "open('yes').read()"
    agent, model = scripted(
        *cells, DONE, approve_writes=True, approve=lambda r: r.call.arguments["path"] == "yes"
    )
    agent.run("go")
    assert ["PermissionError" in result for result in results(model)] == [True, True, False, False]
    assert [path.name for path in workspace.iterdir()] == ["yes"]


@pytest.mark.parametrize("approve", [lambda request: "no", lambda: True])
def test_a_faulty_approve_function_refuses_and_its_author_is_warned(scripted, workspace, approve):
    agent, _ = scripted("shell('touch made')", DONE, approve=approve)
    agent.run("go")
    assert not (workspace / "made").exists()
    assert agent.warnings[0].startswith("the approve function")


@pytest.mark.parametrize(
    ("default", "used"),
    [(1, 1), (0, 0), (pydantic.Field(2), 2), (None, 12), (99, 12), (-1, 12)],
    ids=range(6),
)
def test_a_count_that_is_left_out_is_its_default_within_its_ceiling(scripted, default, used):
    @tool(tag="write", ceilings={"months": 12})
    def extend(months: int = default):
        return months

    asked = []
    cell = "extend(), extend(months=None)"
    agent, model = scripted(cell, DONE, tools=[extend], approve=lambda r: not asked.append(r))
    agent.run("go")
    assert results(model) == [f"({used}, {used})"]
    assert {(r.action, r.call.arguments["months"]) for r in asked} == {
        (f"extend(months={used})", used)
    }
    assert ("if left out" in agent.tools.doc("extend")) == (used == 12)


@dataclasses.dataclass
class Refund:
    cents: int
    currency: str = "EUR"


@tool(tag="write")
def refund(what: Refund, force: bool, notify=True, key="not for the model to see", **tags): ...


@typing.overload
def close(id: int, months: int = ...): ...
@typing.overload
def close(names: list[str], months: int = ...): ...
@tool(tag="write", ceilings={"months": 12})
def close(which, months=1): ...


@pytest.mark.parametrize("owner", ["agent", "sandbox"])
def test_an_approver_sees_the_arguments_that_will_be_used(scripted, make_box, owner):
    asked = []
    cell = "refund({'cents': '5'}, force='yes', by='ada'); close(['bo'])"
    options = {"tools": [refund, close], "approve": lambda r: not asked.append(r)}
    if owner == "agent":
        scripted(cell, DONE, **options)[0].run("go")
    else:
        make_box(**options).run(cell)
    assert [request.action for request in asked] == [
        'refund({"cents": 5, "currency": "EUR"}, force=True, by="ada", notify=True, key=...)',
        'close(["bo"], months=1)',
    ]
    assert asked[0].call.arguments == {
        "what": {"cents": 5, "currency": "EUR"},
        "force": True,
        "tags": {"by": "ada"},
        "notify": True,
        "key": "not for the model to see",
    }
    assert asked[1].call.arguments == {"names": ["bo"], "months": 1}


def test_a_bare_sandbox_with_nobody_to_ask_refuses(make_box, pay):
    assert "PermissionError: pay needs" in make_box(tools=[pay]).run("pay(1)").error
    assert "approve=" in make_box(tools={"send": pay}).run("send(1)").error
    assert pay.made == []


@pytest.mark.slow
def test_a_bare_sandbox_takes_an_agents_answers(make_box, pay):
    answers = [Defer(), Reject("too much"), "allow_once", False, "allow_always"]

    async def approve(request):
        await asyncio.sleep(1 if request.call.args == (2,) else 0)
        return answers.pop(0)

    box = make_box(tools=[pay], approve=approve, timeout=0.8)
    errors = [box.run(f"pay({cents})").error for cents in range(6)]
    assert pay.made == [2, 4, 5]
    assert ("was refused" in errors[0], "too much" in errors[1]) == (True, True)
