import pytest

from addenda.frontends._acp._prose import Prose


@pytest.mark.parametrize(
    ("fenced", "reply", "thought", "words"),
    [
        (False, "\n<think>a < b</think>\n\nSo `x`.", "a < b", "So `x`."),
        (False, "<thinking>never closed", "never closed", ""),
        (False, "<th", "", "<th"),
        (False, "See:\n```python\n1\n```", "", "See:\n```python\n1\n```"),
        (True, "Run `it`:\n```python\n1\n```\nIt gave 2.", "", "Run `it`:\n"),
        (True, "```sh\nls\n```\nNow:\n~~~py\n1\n~~~", "", "```sh\nls\n```\nNow:\n"),
        (True, "Use:\n```python show\n1\n```\nBye `", "", "Use:\n```python show\n1\n```\nBye `"),
    ],
)
def test_a_reply_is_sorted_the_same_however_it_is_cut(fenced, reply, thought, words):
    for size in range(1, len(reply) + 1):
        prose = Prose(fenced=fenced)
        pieces = [p for at in range(0, len(reply), size) for p in prose.add(reply[at : at + size])]
        pieces.append(prose.end())
        assert "".join(text for kind, text in pieces if kind == "reasoning") == thought
        assert "".join(text for kind, text in pieces if kind == "text") == words
