"""Every Python example of the manual runs, and asserts a result that depends on its cells."""

import inspect
import re
import traceback
from pathlib import Path

import pytest

from addenda.errors import ConfigError, ModelError, StateError
from addenda.models import Reply, ScriptedModel, _registry
from addenda.sandbox._repl import Repl
from docs import generate
from tests.adapters.server import OpenAIServer

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
ADAPTERS = "addenda.adapters"  # whose frameworks take seconds to import
EXAMPLES = [
    pytest.param(code, id=f"{page.name}-{number}", marks=[pytest.mark.slow] * (ADAPTERS in code))
    for page in PAGES
    for number, code in enumerate(
        re.findall(r"^```python\n(.*?)^```$", page.read_text(), re.S | re.M)
    )
]
# What the model replies where an example names a real one.
STAND_IN = [{"code": "finish(all(stock(sku)['count'] for sku in session['cart']['items']))"}]
# How addenda refuses to read a variable or a key that no cell has made.
NEVER_MADE = re.compile(r"the sandbox has no variable named|never existed in this session")


@pytest.fixture
def run_example(workspace, tmp_path, monkeypatch, request, closing):
    """Runs an example, and then each test that it defines."""
    kinds = dict.fromkeys(_registry._KINDS, lambda name, settings: ScriptedModel(STAND_IN))
    monkeypatch.setattr(_registry, "_KINDS", kinds)
    monkeypatch.chdir(workspace)

    def run(code):
        if "LiveState" in code:
            assert len(code.splitlines()) <= 15
            closing(OpenAIServer()).use(monkeypatch)
        for sdk in re.findall(r"^import (anthropic|openai)$", code, re.M):
            from tests.models import formats, strict

            server = closing(formats.Messages() if sdk == "anthropic" else formats.Responses())
            server.responses = [strict.Say("An answer.")] * 2
            address = server.url.removesuffix("/v1") if sdk == "anthropic" else server.url
            monkeypatch.setenv(f"{sdk.upper()}_BASE_URL", address)
            monkeypatch.setenv(f"{sdk.upper()}_API_KEY", "test")
        (script := tmp_path / "example.py").write_text(code)
        scope = {"__name__": "__main__", "__file__": str(script)}
        exec(compile(code, script, "exec"), scope)
        for test in [value for name, value in scope.items() if name.startswith("test_")]:
            test(*map(request.getfixturevalue, inspect.signature(test).parameters))

    return run


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_runs(code, run_example):
    assert re.search(r"^ *assert ", code, re.M)
    run_example(code)


def shows_that_it_noticed(error):
    """Whether one of an example's own assertions failed, or it asked for what a cell makes."""
    if isinstance(error, ConfigError | StateError):
        return NEVER_MADE.search(str(error))
    frame = traceback.extract_tb(error.__traceback__)[-1]
    lacks_an_item = isinstance(error, IndexError) and frame.line.startswith("assert ")
    is_its_own = Path(frame.filename).name == "example.py"
    return is_its_own and (isinstance(error, AssertionError) or lacks_an_item)


# A snapshot is stored under its test's name, so here it would fail whatever the cells did.
@pytest.mark.slow
@pytest.mark.parametrize("code", [e for e in EXAMPLES if "prompt_snapshot" not in e.values[0]])
def test_an_example_notices_when_its_cells_fail(code, run_example, monkeypatch):
    cells, run, stream = [], Repl.run, ScriptedModel.stream

    def fail(repl, source, *arguments, **options):
        cells.append(source)
        return run(repl, "1 / 0", *arguments, **options)

    async def give_up_at_the_end(model, prompt):
        """A script that ran out would stop the example before it had checked anything."""
        try:
            async for piece in stream(model, prompt):
                yield piece
        except ModelError:
            if not cells:
                raise
            yield Reply("I give up.")

    monkeypatch.setattr(Repl, "run", fail)
    monkeypatch.setattr(ScriptedModel, "stream", give_up_at_the_end)
    try:
        run_example(code)
    except Exception as error:
        if not (cells and shows_that_it_noticed(error)):
            raise
    else:
        assert not cells


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


@pytest.mark.parametrize("page", generate.PAGES, ids=lambda page: page.name)
def test_the_generated_reference_is_current(page):
    assert page.read_text() == generate.PAGES[page](), "run `make docs`"
