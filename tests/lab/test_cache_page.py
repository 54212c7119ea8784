"""The comparison's page, in a real browser."""

from attrs import evolve

from addenda import lab
from addenda.lab._cache import compare
from addenda.lab._cache._page import as_page
from tests.lab.test_pages import MARKUP, browser  # noqa: F401
from tests.support import DONE


def test_the_page_stands_alone_in_light_and_dark_and_markup_stays_text(browser, scripted):  # noqa: F811
    agent, _ = scripted(f"print({MARKUP!r})", "1", DONE)
    agent.run("go")
    comparison = compare(lab.load(agent.session_id), caches=["vllm"])
    rows = tuple(evolve(row, strategy=row.strategy + MARKUP) for row in comparison.rows)
    page, fetched = browser.new_page(), []
    page.on("request", fetched.append)
    page.set_content(as_page(evolve(comparison, session=MARKUP, rows=rows), command=MARKUP))

    assert (page.locator("#planted, img, script").count(), fetched) == (0, [])
    assert page.locator("td").first.inner_text() == "addenda" + MARKUP
    assert page.locator("polyline").count() == len(rows)
    papers = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        papers.add(page.locator(".paper").evaluate("paper => getComputedStyle(paper).fill"))
    assert len(papers) == 2
