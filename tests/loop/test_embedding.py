"""What an application meets when it changes its tools between runs, or hands over odd input."""

import asyncio

import attrs
import pytest

from addenda import tool
from addenda.renderers import render_value
from tests.support import DONE


@attrs.frozen
class Order:
    id: int


def shop(doc, kind=Order):
    def find_order(number: int) -> kind:
        return kind(number)

    find_order.__doc__ = doc
    return find_order


@pytest.mark.parametrize(
    ("before", "after", "told"),
    [
        ({"output_type": int}, {"output_type": list[str]}, '"type": "array"'),
        ({"output_type": int}, {}, "def finish"),
        ({"tools": [shop("Prices in cents.")]}, {"tools": [shop("Prices in euros.")]}, "in euros"),
        (
            {"tools": [shop("An order.")]},
            {
                "tools": [
                    shop("An order.", attrs.make_class("Order", {"code": attrs.field(type=str)}))
                ]
            },
            "code",
        ),
    ],
    ids=["another output type", "no output type", "docstring", "record"],
)
def test_a_resume_says_by_a_delta_what_is_no_longer_as_the_prompt_has_it(
    scripted, before, after, told
):
    for _ in range(2):
        with scripted("finish(1)", session_id="s", **before)[0] as agent:
            agent.run("go")
            assert "tools" not in agent.session
    agent, model = scripted("finish(['a'])", session_id="s", **after)
    agent.run("go on")
    (announced,) = agent.session["tools"].values()
    assert told in announced
    assert 'session["tools"]' in model.prompts[0].messages[-1].text


def test_a_sandbox_checks_a_marked_tool_as_an_agent_does(make_box):
    @tool(ceilings={"count": 5})
    def take(count: int) -> int:
        return count

    box = make_box(tools=[take])
    assert box.run("take(3)").value == 3
    assert box.run("take('many')").error
    assert box.run("take(900)").value != 900


def test_code_that_is_too_long_to_run_stays_out_of_the_prompt(scripted):
    agent, model = scripted(DONE)
    assert asyncio.run(agent.run_cell("x = 1\n" * 900_000)).status == "refused"
    agent.run("go")
    assert sum(len(message.text) for message in model.prompts[0].messages) < 30_000


@pytest.mark.parametrize("room", range(60))
def test_a_text_that_is_cut_never_shows_a_part_twice(room):
    shown = render_value("ABCDEFGH", room)
    assert all(shown.count(letter) <= 1 for letter in "ABCDEFGH")
    assert "-" not in shown
