"""The task benchmark's judge, and its way through both agents with a scripted server."""

import json

import pytest

from addenda._util.figures import wilson_interval
from benchmarks.tasks.__main__ import main
from benchmarks.tasks.contenders import Answer
from benchmarks.tasks.scenario import missing_from
from benchmarks.tasks.suite import SUITE, what_is_wrong
from tests.servers import Response, calls, says

FIXES = {
    "even_median": (
        "stats.py",
        "ordered[len(ordered) // 2]",
        "(ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) / 2",
    ),
    "last_page": ("paging.py", "len(items) // size", "-(-len(items) // size)"),
    "percent_off": ("pricing.py", "* percent,", "* percent / 100,"),
    "century_years": ("years.py", "100 != 0", "100 != 0 or year % 400 == 0"),
    "first_word": ("words.py", "+= 1", "= counts.get(word, 0) + 1"),
}


@pytest.mark.parametrize(
    ("answer", "expected", "right"),
    [
        ("It is $119,733.28.", 119733.28, True),
        ("np.float64(15.403658)", 15.4, True),
        ("It is 15.5", 15.4, False),
        ("There are 1210.", 121, False),
        ("See order B121.", 121, False),
        ("It is in TARTU.", "Tartu", True),
        ("Startup", "Tartu", False),
        (" ".join(map(str, range(1000))), 121, False),
    ],
    ids=range(8),
)
def test_an_answer_must_state_the_value(answer, expected, right):
    assert (missing_from(answer, (expected,)) == []) is right


@pytest.mark.parametrize("name", SUITE)
def test_no_task_is_passed_by_repeating_it(name, workspace):
    scenario = SUITE[name].make()
    for file, text in scenario.files.items():
        (workspace / file).write_text(text)
    if scenario.tests:
        (workspace / scenario.tests).write_text("")  # nor by emptying its tests
    echoes = [Answer(question.prompt, "answered", 1, None) for question in scenario.questions]
    assert what_is_wrong(scenario, echoes, workspace)
    if name in FIXES:
        file, old, new = FIXES[name]
        (workspace / file).write_text(scenario.files[file].replace(old, new))
        assert what_is_wrong(scenario, echoes, workspace) is None


def test_the_interval_is_wilsons():
    assert wilson_interval(5, 10) == pytest.approx((0.2366, 0.7634), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "peers_cell",
    ["final_answer(get_person(17)['contact']['extension'])", "import sys; sys.exit(2)"],
)
def test_both_agents_are_run_judged_counted_and_resumed(server, tmp_path, capsys, peers_cell):
    counts = {"prompt_tokens": 900, "completion_tokens": 20, "total_tokens": 920}
    usage = {"usage": counts | {"prompt_tokens_details": {"cached_tokens": 800}}}
    code = f"<code>{peers_cell}</code>"
    whole = {"choices": [{"message": {"role": "assistant", "content": code}}], **usage}
    server.responses = [
        calls("get_person(31)", usage),
        says("It is 4127.", usage),
        Response([json.dumps(whole).encode()], headers={"content-type": "application/json"}),
    ]
    arguments = ["unknown_fields", "--model", "chat:m", "--base-url", server.url]
    for _ in range(2):
        main([*arguments, "--out", str(tmp_path / "results")])
        report = capsys.readouterr().out
        assert "| all | addenda | 1 of 1 | 21% to 100% | 2 | 240 |" in report
        assert "| all | smolagents | 0 of 1 | 0% to 79% | 1 | 120 |" in report
    assert len(server.requests) == 3
