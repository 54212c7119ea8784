import pytest

from addenda import events as ev
from addenda.models import Message, Reply
from addenda.renderers._narrator import Narrator, with_prose

PLACE = ev.Place(1, 1)
LEAKED = '<tool_call>{"name": "python", "arguments": {"code": "1"}}</tool_call>'


def events_of(reply, kept, size):
    """Of one step. With a size of 0 nothing is streamed, as in a journal."""
    yield ev.RequestSent(PLACE, "", 0, 0, False, {})
    for at in range(0, len(reply), size) if size else ():
        yield ev.TextStreamed(PLACE, "text", reply[at : at + size])
    yield ev.ReplyReceived(PLACE, Reply(reply), 0)
    yield ev.MessageAdded(Message("assistant", PLACE, kept or reply))
    if kept:
        yield ev.CellStarted(PLACE, "1")
    else:
        yield ev.TurnEnded(1, "answered", reply, Reply().usage, 1, "")


@pytest.mark.parametrize(
    ("fenced", "reply", "kept", "thought", "prose"),
    [
        (False, "\n<think>a < b</think>\n\nSo `x`.", None, "a < b", "So `x`."),
        (False, "<thinking>never closed", None, "never closed", ""),
        (False, "<th", None, "", "<th"),
        (False, "See:\n```python\n1\n```", None, "", "See:\n```python\n1\n```"),
        (False, "Hm.\n</think>\nIt is 2.", None, "", "It is 2."),
        (
            True,
            "Run `it`:\n```py\n1\n```\nIt gave 2.",
            "Run `it`:\n```py\n1\n```",
            "",
            "Run `it`:\n",
        ),
        (True, *["```sh\nls\n```\nNow:\n~~~py\n1\n~~~"] * 2, "", "```sh\nls\n```\nNow:\n"),
        (
            True,
            "Use:\n```python show\n1\n```\nBye `",
            None,
            "",
            "Use:\n```python show\n1\n```\nBye `",
        ),
        (True, LEAKED, "```python\n1\n```", "", ""),
    ],
)
def test_a_reply_is_sorted_the_same_however_it_arrives(fenced, reply, kept, thought, prose):
    for size in range(len(reply) + 1):
        narrator = Narrator(lambda: fenced)
        words = [w for event in events_of(reply, kept, size) for w in narrator.words(event)]
        assert "".join(w.text for w in words if w.kind == "thought") == thought
        assert with_prose("", words) == prose
        assert not [w for w in words if w.kind == "answer" or "tool_call" in w.text]
