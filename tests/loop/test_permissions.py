import time

import pytest

from addenda import tool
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
