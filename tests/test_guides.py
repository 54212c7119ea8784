"""Every command of the lab's guides runs, and prints what the guide quotes.

A ```text block quotes the ```sh block before it, and `...` stands for anything.
"""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.servers import Response
from tests.support import addenda, in_process

ROOT = Path(__file__).parent.parent
# How far a figure may be off. Costs move with the prompt's wording, and with the platform's name.
GUIDES = {"guides/finding-a-change.md": 0, "guides/cheapest-cache.md": 0.15}
FIGURE = r"\d[\d,]*(?:\.\d+)?"
ANSWER = [
    {"type": "message_start", "message": {"content": [], "usage": {"input_tokens": 1}}},
    {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
    {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "Sent."}},
    {"type": "content_block_stop", "index": 0},
    {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 1}},
    {"type": "message_stop"},
]


def blocks(guide):
    pattern = r"^```sh\n(.*?)^```\n(?:\n```text\n(.*?)^```$)?"
    text = (ROOT / "docs" / guide).read_text()
    found = re.findall(pattern, text, re.S | re.M)
    assert sum(bool(quote) for _, quote in found) == text.count("```text") > 0
    return found


def run(command):
    program, *arguments = shlex.split(command)
    if program == "python":
        script = [sys.executable, ROOT / arguments[0], *arguments[1:]]
        return subprocess.check_output(script, text=True, timeout=140)
    assert program == "addenda"
    done = (addenda if arguments[0] == "run" else in_process)(*arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


def agrees(quote, printed, leeway):
    quote, printed = (" ".join(text.split()) for text in (quote, printed))
    parts = (re.split(FIGURE, part.strip()) for part in quote.split("..."))
    pattern = ".*?".join(f"({FIGURE})".join(map(re.escape, words)) for words in parts)
    if not (match := re.fullmatch(pattern, printed)):
        return False
    quoted, real = (
        [float(figure.replace(",", "")) for figure in figures]
        for figures in (re.findall(FIGURE, quote), match.groups())
    )
    return real == pytest.approx(quoted, rel=leeway)


def test_a_quote_can_fail():
    assert agrees("... cost $0.50 ...", "the cost $0.52 in all", 0.1)
    assert not agrees("... cost $0.50 ...", "the cost $0.60 in all", 0.1)
    assert not agrees("cost 1", "cost 1 and more", 0)


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_the_guides_print_what_they_quote(workspace, server, monkeypatch):
    monkeypatch.chdir(workspace)
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "test")
    server.responses = [Response(ANSWER)]
    printed = {}  # both guides start by recording the same session
    for guide, leeway in GUIDES.items():
        for commands, quote in blocks(guide):
            if commands not in printed:
                printed[commands] = "".join(map(run, commands.splitlines()))
            assert agrees(quote or "...", printed[commands], leeway), printed[commands]

    (sent,) = (json.dumps(request.body) for request in server.requests)
    assert '"ttl": "1h"' in sent
    assert r"\"fold_above\": 4000" in sent
