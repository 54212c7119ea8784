import re
from pathlib import Path

from addenda import lab

GUIDE = Path(__file__).parents[2] / "docs/guides/embedding.md"


def test_the_embedding_guides_own_test_passes(scripted_agent):
    scope = {}
    exec(re.findall(r"^```python\n(.*?)^```$", GUIDE.read_text(), re.S | re.M)[-1], scope)
    scope["test_nothing_is_paid_without_approval"](scripted_agent)


def test_a_tests_agents_share_a_home_of_their_own(scripted_agent, home):
    with scripted_agent("n = 41", {"text": "ok"}, session_id="u") as agent:
        agent.run("Remember.")
    assert scripted_agent("finish(n + 1)", session_id="u").run("Add one.").value == 42
    assert not lab.load("u").path.is_relative_to(home)
