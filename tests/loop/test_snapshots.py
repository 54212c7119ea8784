import re

import pytest
from syrupy.extensions.single_file import SingleFileSnapshotExtension, WriteMode

from addenda.models import Reply
from addenda.renderers import render_prompt


class TextFile(SingleFileSnapshotExtension):
    _write_mode = WriteMode.TEXT
    file_extension = "txt"


def stock(sku: str) -> dict:
    """How many of an article are in stock."""
    return {"sku": sku, "count": 3}


@pytest.mark.parametrize("actions", ["native", "fenced"])
def test_a_whole_prompt(scripted, workspace, snapshot, actions):
    cart = {"items": ["pen"], "total": 2.5}
    agent, model = scripted(
        'level = stock("pen")\nsession["memory"]["pens"] = level["count"]\nlevel',
        {"text": "There are 3."},
        Reply("rows = [", stop="length"),
        {"code": ["print(session['cart']['total'])\nraise ValueError('no ink')", "print(2)"]},
        {"text": "It is 9.0."},
        tools=[stock],
        context={"cart": cart},
        session_id="demo",
        actions=actions,
        context_limit=200_000,
    )
    agent.set_note("shop", "the user is on the checkout page")
    agent.run("How many pens are left?")
    cart.update(items=["pen", "ink"], total=9.0)
    agent.set_note("shop", "")
    agent.run("And my total?")

    text = render_prompt(model.prompts[-1]).replace(str(workspace), "/workspace")
    text = re.sub(r'"env": \{.*?\}', '"env": {...}', text)
    text = re.sub(r'("tokens"\]?(?::| =)) \d+', r"\1 N", text)  # they depend on the path's length
    assert text + "\n" == snapshot.use_extension(TextFile)
