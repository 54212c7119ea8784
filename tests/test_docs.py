"""Every Python example of the manual runs, with a scripted model in place of a real one."""

import re
from pathlib import Path

import pytest

from addenda.models import ScriptedModel, _registry

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
EXAMPLES = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in PAGES
    for number, code in enumerate(
        re.findall(r"^```python\n(.*?)^```$", page.read_text(), re.S | re.M)
    )
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_runs(code, workspace, monkeypatch):
    def scripted(name, settings):
        return ScriptedModel([{"code": "session"}, {"text": "done"}] * 5)

    monkeypatch.setattr(_registry, "_KINDS", dict.fromkeys(_registry._KINDS, scripted))
    monkeypatch.chdir(workspace)
    exec(compile(code, "example", "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
