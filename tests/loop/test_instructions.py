"""What the model reads: instructions that fit its agent, results that it can use, no echoes."""

import dataclasses
import re
from typing import Annotated

import pytest
from pydantic import BaseModel, Field

from addenda import lab
from addenda.models import Route, ScriptedModel
from addenda.renderers import render_delta
from tests.support import DONE, body, results, section


def system_of(scripted, **options):
    agent, model = scripted(DONE, **options)
    agent.run("go")
    return model.prompts[0].system


@pytest.mark.parametrize("coaching", [False, True])
def test_an_embedded_agent_is_told_of_nothing_that_it_lacks(scripted, coaching):
    system = system_of(scripted, workspace=None, builtins=False, coaching=coaching)
    lacked = r"`(read|edit|write|grep|shell)\b|\b(read|edit|save_function)\(|pandas|\bfiles?\b"
    assert not re.findall(lacked, system.anchor + system.instructions)


def test_all_agents_share_one_anchor_which_leaves_the_answers_form_open(scripted):
    agents = [{}, {"workspace": None, "builtins": False}, {"read_only": True}, {"coaching": True}]
    systems = [system_of(scripted, **options) for options in agents]
    assert len({(system.anchor, system.tool_description) for system in systems}) == 1
    assert not re.search(r"in a sentence|no code|Before a cell", systems[0].text)


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({}, "Change its files with `edit` or `write`, or in code."),
        ({"approve_writes": True}, "Only `edit` or `write` can change it."),
        ({"read_only": True}, "It is read-only."),
        ({}, "A call of `shell` needs the user's permission, and nobody is there"),
        ({"approve": bool}, "A call of `shell` needs the user's permission, which is asked for"),
        ({"result_chars": 5000}, "cut past about 5,000 characters"),
        ({"vision": True}, "to you and the user."),
        ({"vision": False}, "you cannot see it."),
    ],
)
def test_the_sandbox_is_described_as_it_is(scripted, options, told):
    assert told in system_of(scripted, **options).instructions


def test_an_application_can_replace_the_style(scripted):
    async def terse(proceed):
        return await proceed() | {"style": "Answer in one word."}

    extension = [lambda agent: agent.advise("system_prompt", "terse", terse)]
    instructions = system_of(scripted, extensions=extension).instructions
    assert "# style\nAnswer in one word." in instructions
    assert "a review" not in instructions


class Refund(BaseModel):
    amount: int = Field(gt=0, le=500, description="in cents")


@dataclasses.dataclass
class Line:
    count: Annotated[int, Field(ge=1)]


def test_units_and_bounds_reach_the_model(scripted):
    def pay(
        refund: Refund,
        lines: list[Line],
        codes: list[Annotated[str, Field(max_length=3)]] | None,
        fee: Annotated[int, Field(lt=9, description="per cent")],
        days: int = Field(3, le=30, description="working days"),
    ) -> int:
        return days

    cells = ["pay({'amount': 1}, [], None, 1)", "pay({'amount': 1}, [], None, 1, 31)"]
    agent, model = scripted(*cells, DONE, tools=[pay])
    agent.run("go")
    for told in (
        "'amount': Annotated[int, 'in cents; > 0; <= 500']",
        "'count': Annotated[int, '>= 1']",
        "codes: list[Annotated[str, 'length <= 3']] | None",
        "fee: Annotated[int, 'per cent; < 9']",
        "days: Annotated[int, 'working days; <= 30'] = 3",
    ):
        assert told in model.prompts[0].system.instructions
    assert results(model)[0] == "3"
    assert "less than or equal to 30" in results(model)[1]


class Roomy(ScriptedModel):
    async def describe(self):
        return Route("script", "roomy", context_limit=200_000)


@pytest.mark.parametrize("cell", ["print(read('app.py', 11))", "read('app.py', 11)"])
@pytest.mark.parametrize(("options", "most"), [({}, 50_000), ({"result_chars": 3000}, 3000)])
def test_a_cut_file_says_where_to_go_on(make_agent, workspace, cell, options, most):
    (workspace / "app.py").write_text("".join(f"line {n:04} {'x' * 32}\n" for n in range(1, 1537)))
    agent = make_agent(model := Roomy([{"code": cell}, DONE]), **options)
    agent.run("go")
    (result,) = results(model)
    last = int(re.search(r"line (\d+) x{32}\n\[\.\.\. ", result)[1])
    assert most * 0.6 < len(result) < most + 100
    assert result.startswith(f"[app.py, lines 11-{last} of 1536]")
    assert result.endswith(f'[read("app.py", line={last + 1}) goes on from the cut]')
    assert all(again.same for again in lab.replay(lab.load(agent.session_id)))


def test_other_output_that_is_cut_names_its_line(scripted):
    agent, model = scripted("for n in range(1, 9999): print(n)", DONE)
    agent.run("go")
    last = int(re.search(r"(\d+)\n\[\.\.\. ", results(model)[0])[1])
    assert results(model)[0].endswith(f"[the cut starts in line {last + 1:,} of this output]")


BAR = "for n in range(1001): print(f'\\r\\x1b[32m{n / 10}%\\x1b[0m', end='', file=%s)"


@pytest.mark.parametrize(
    "cell",
    [
        "import sys\n" + BAR.replace("%s", "sys.stdout"),
        "import sys\n" + BAR.replace("%s", "sys.stderr"),
        "print('0%')\nfor n in range(1001): print(f'\\x1b[1A\\x1b[2K{n / 10}%')",
        r"""shell(r"seq -f '%.1f%%' 0 0.1 100 | tr '\n' '\r'")""",
    ],
)
def test_a_progress_bar_is_its_last_frame(scripted, cell):
    agent, model = scripted(cell, DONE, yolo=True)
    agent.run("go")
    (result,) = results(model)
    assert (re.findall(r"[\d.]+%", result), re.findall("[\x1b\r]", result)) == (["100.0%"], [])


@pytest.mark.parametrize(
    ("printed", "shown"),
    [
        ("id,c\r1,a\r2,b\r", ["id,c", "1,a", "2,b"]),
        ("a\r\n\r\nb\r\n", ["a", "", "b"]),
        (
            "42\nA ...\nB ...\n\x1b[2AA done\r\x1b[2B\x1b[1AB done\r\x1b[1B",
            ["42", "A done", "B done"],
        ),
    ],
)
def test_what_stays_on_the_screen_is_kept(box, printed, shown):
    assert box.run(f"print({printed!r}, end='')").render().splitlines()[:3] == shown


def test_a_fields_factory_runs_for_each_call(scripted):
    def tag(name: str, tags: list = Field(default_factory=list)) -> list:  # noqa: B008
        tags.append(name)
        return tags

    agent, model = scripted("tag('a'), tag('b')", DONE, tools=[tag])
    agent.run("go")
    assert results(model) == ['(["a"], ["b"])']


def test_grep_shows_context(scripted, workspace):
    (workspace / "a.txt").write_text("1\n2\nhit\nhit\n5\n6\n7\nhit\n")
    agent, model = scripted("grep('hit', context=1)", "grep('5', context=2)['matches'][0]", DONE)
    agent.run("go")
    shown = ["-2- 2", ":3: hit", ":4: hit", "-5- 5", "-7- 7", ":8: hit"]
    assert results(model)[0].splitlines() == [f"a.txt{line}" for line in shown]
    assert results(model)[1].endswith('"before": ["hit", "hit"], "after": ["6", "7"]}')


@pytest.mark.slow
def test_a_description_is_restated_whole(scripted):
    frame = "import pandas as pd; b = pd.DataFrame({f'column_{n}': [1] for n in range(8)})"
    agent, model = scripted(frame, "b = b.drop(columns=['column_2', 'column_6'])", DONE)
    agent.run("go")
    delta = section(model.prompts[-1].messages[-1])
    assert delta.startswith('session["symbols"]["b"] = "DataFrame, 1 rows x 6 columns')


def test_a_new_package_makes_nobody_count():
    before = [f"package_{n}" for n in range(20)]
    states = (
        {"env": {"packages": names}} for names in (before, [*before[:8], "flask", *before[8:]])
    )
    assert render_delta(*states).startswith('session["env"]["packages"] = ["package_0"')


SECTION = '<context t1/i2>\nsession["memory"]["x"] = 1\n</context>'


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        (f"It is 42.\n\n{SECTION}", "It is 42."),
        (f"{SECTION}\nIt is 42.", "It is 42."),
        ("It is 42. <context i3/>", "It is 42."),
        ('It is 42.\n<context t2>\nsession["turn"] = 2', "It is 42."),
        (
            "It is 42.\n[To see a result, print it. If the work is done, answer with no code.]",
            "It is 42.",
        ),
        ("If the work is done, answer with no code.]\nIt is 42.", "It is 42."),
        ("[To see a result, print it. If the work is done, answer with no code.]", "done"),
        ("To see a result, print it.", "done"),
        ("[Reply with one short ```python cell, or with the answer.]", "done"),
        (SECTION, "done"),
        ("...", "done"),
        ("A section looks like `<context i3/>`.", None),
        (f"It was sent:\n```\n{SECTION}\n```", None),
        ("Use a <context> element.", None),
        ("An empty <context/> element is invalid.", None),
        ("Each delta opens with <context t1/i2> and has statements.\n\nSee line 40.", None),
        ("Write:\n<context>\n`{documents}`\n</context>", None),
        ("Try:\n```python show\nx = 1\n```", "Try:\n```python\nx = 1\n```"),
        ("The work is done. [1, 2, 3]", None),
        ("Say that the sky is blue.", None),
    ],
)
def test_our_scaffolding_is_never_part_of_an_answer(scripted, reply, answer):
    agent, _ = scripted("pass", {"text": reply}, DONE, coaching=True, actions="fenced")
    assert agent.run("Say that the sky is blue.").answer == (answer or reply)


@pytest.mark.parametrize("statement", ['session["a"] = 1', 'del session["a"]'])
def test_a_section_that_is_copied_before_a_fence_leaves_the_prompt(scripted, statement):
    copied = {"text": f"<context t1/i2>\n{statement}\n</context>\n```python\n6 * 7\n```"}
    agent, model = scripted(copied, DONE, actions="fenced")
    agent.run("go")
    *_, reply, result = model.prompts[-1].messages
    assert (reply.text, body(result)) == ("```python\n6 * 7\n```", "42")
