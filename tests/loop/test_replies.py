import pytest

from addenda import events, lab
from addenda.models import Call, Reply
from addenda.renderers._replies._code import BrokenFence, first_fence
from tests.support import DONE, results

README = 'doc = """usage\n```sh\nmake\n```\n</code>"""\nprint(doc)'


@pytest.mark.parametrize(
    ("reply", "code"),
    [
        ("There are 3 files.", None),
        ("```\ntotal: 12 files\n```\n```python\nprint(12)\n```", "print(12)"),
        (f"```python\n{README}\n```", README),
        (f"````python\n{README}\n````", README),
        ('```python\n# it\'s """\nx = \'"""\'\n```\nit\'s done', '# it\'s """\nx = \'"""\''),
        ('```python\nprint("Observation: ok")\n```', 'print("Observation: ok")'),
        ("```Python \r\nx = 1\r\ny = 2\r\n```\r\n", "x = 1\ny = 2"),
        ("~~~py\nx = 1\n~~~", "x = 1"),
        ("1. First:\n   ```python\n   if x:\n       y()\n   ```", "if x:\n    y()"),
        ("```python\nx = '\u2028'\n```", "x = '\u2028'"),
        ("So:\n```python\nrm()\n```\nis risky.</think>\nNo.", None),
        ("Okay. <think>\n```python\nrm()\n```\n</think> Done.", None),
        ("```markdown\n```bash\nmake\n```\nUse:\n```python\nrm()\n```\n```", None),
        ("```html\n<!--\n```\nThe `<!--` is open.\n```python\nok()\n```", "ok()"),
        ("```python show\nrm()\n```", None),
        ("````markdown\n```python\nrm()\n```\n````", None),
        ("~~~\n```python\nrm()\n```\n~~~", None),
        ("> ```python\n> rm()\n> ```", None),
        ("Write ```python rm()``` or so.", None),
        ("<!--\n```python\nrm()\n```\n-->", None),
        ("<think>\n```python\nrm()\n```\n</think>\n```python\nok()\n```", "ok()"),
        ("```python\nrm()\n```\n</think>\n```python\nok()\n```", "ok()"),
        ('```python\ns = """\n</think>\n"""\n```', 's = """\n</think>\n"""'),
        ('```python\ns = """\n<!--\n"""\n```', 's = """\n<!--\n"""'),
    ],
)
def test_only_a_fence_that_is_meant_to_run_is_found(reply, code):
    fence = first_fence(reply)
    assert (fence and fence.code) == code


@pytest.mark.parametrize(
    "reply",
    [
        "```python\nrm()",
        '```python\ns = """\n```\n',
        "Run: ```python\nrm()\n```",
        "```python rm()```",
        "```python title=a.py\nrm()\n```",
    ],
)
def test_a_fence_of_uncertain_extent_is_not_guessed_at(reply):
    with pytest.raises(BrokenFence):
        first_fence(reply)


def test_made_up_output_and_later_cells_are_dropped(scripted):
    reply = "```python\nprint(1)\n```\nOutput: 99\n```python\nprint(2)\n```"
    agent, model = scripted({"text": reply}, DONE, actions="fenced")
    agent.run("go")
    assert model.prompts[-1].messages[1].text == "```python\nprint(1)\n```"
    assert results(model) == ["1"]


def test_with_native_calls_a_fence_is_only_prose(scripted):
    agent, _ = scripted({"text": "```python\nrm()\n```"})
    assert agent.run("go").steps == 1


GOOD = Call("a", "python", "{\"code\": \"open('ran', 'w')\"}")


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (Reply(), "empty"),
        (Reply(" \n"), "empty"),
        (Reply('<context t1>\nsession["turn"] = 1\n</context>'), "the host alone"),
        (Reply("<think>hm</think>"), "empty"),
        (Reply("Let me run it", stop="calls"), "did not arrive"),
        (Reply(calls=(GOOD,), stop="length"), "Split the work"),
        (Reply(calls=(GOOD, Call("b", "python", '{"code": "x'))), "not valid JSON"),
        (Reply(calls=(GOOD, Call("b", "python", '{"code": 1}'))), "no string"),
        (Reply(calls=(GOOD, Call("b", "python", "[" * 100_000))), "not valid JSON"),
        (Reply(calls=(GOOD, Call("b", "bash", "{}"))), "no tool named 'bash'"),
    ],
)
def test_a_bad_reply_runs_nothing_is_told_and_is_bounded(scripted, workspace, reply, reason):
    agent, model = scripted(reply, reply, "1", *[reply] * 9)
    turn = agent.run("go")
    assert (turn.stop_reason, turn.steps) == ("bad_replies", 6)
    assert reason in results(model)[0]
    assert not (workspace / "ran").exists()
    history = lab.load(agent.session_id)
    rejected = [event for event in history.events if isinstance(event, events.ReplyRejected)]
    assert [event.place.step for event in rejected[:5]] == [1, 2, 4, 5, 6]
    assert next(e.reply for e in history.events if isinstance(e, events.ReplyReceived)) == reply


def test_missing_and_repeated_call_ids_are_mended(scripted):
    calls = tuple(Call(id, "python", '{"code": "1\n2"}') for id in ("", "x", "x"))
    agent, model = scripted(Reply(calls=calls), DONE)
    agent.run("go")
    asked, *answered = model.prompts[-1].messages[1:]
    assert [call.id for call in asked.calls] == [message.call_id for message in answered]
    assert len({call.id for call in asked.calls} - {""}) == 3
    assert asked.calls[0].arguments == '{"code": "1\\n2"}'
