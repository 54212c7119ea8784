"""The lab's pages, in a real browser."""

import json
import random
import shutil
from pathlib import Path

import pytest
from attrs import evolve

from addenda import lab
from addenda.lab._cache import compare
from addenda.lab._cache._page import as_page
from addenda.lab._inspector import inspector_page
from addenda.models import Call, Reply, Usage
from addenda.models._prices import CACHES
from addenda.renderers._literals import literal
from tests.lab.test_bills import EXPIRY, MISS, as_text, pi
from tests.pictures import picture, showing
from tests.support import DONE, in_process, run_prompt

MARKUP = "</script><!--<script>document.title='ran'</script><img src=x><b id=planted>&amp;{{7*7}}"
HANDED_OFF = Path(__file__).parent.parent / "formats/1/sessions"


def page_of(agent):
    return inspector_page(lab.load(agent.journal_path))


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def marked(page):
    """The rows that moved, without the count of tokens, which always does."""
    rows = page.locator("#tree :is(.added, .changed, .removed):not([data-path*=utilization])")
    return rows.evaluate_all(
        "rows => rows.map(row => [row.classList[1], row.dataset.path,"
        " ...[...row.querySelectorAll('del, .value')].map(part => part.textContent)])"
    )


def after(page, *keys):
    for key in keys:
        page.keyboard.press(key)
    return page.text_content("#name")


def dicts_in(page):
    # The page's own functions are private to it, so the same source is run beside it.
    source = Path(lab.__file__).with_name("_inspector").joinpath("state.js").read_text()
    return page.evaluate(
        f"""() => {{ {source}
        const {{ entries }} = JSON.parse(document.getElementById("data").textContent);
        const at = statesOf(entries);
        return entries.flatMap((entry, i) => (entry.tokens ? literal(at(i)[0]) : [])); }}"""
    )


def billed(code, *counts):
    return Reply(calls=(Call("c", "python", json.dumps({"code": code})),), usage=Usage(*counts))


def test_markup_stays_text(scripted, visit):
    cell = f"print({MARKUP!r}, '\\x1bc\\u202e'); session['memory'][{MARKUP!r}] = {MARKUP!r}"
    agent, _ = scripted(cell, {"text": MARKUP}, context={"__proto__": {"constructor": 1}})
    agent.run(MARKUP)
    page = visit(page_of(agent), "#t1")
    assert texts(page, "#entry .user pre") == texts(page, ".is-turn .headline") == [MARKUP]
    assert {"__proto__", "memory"} <= set(texts(page, "#tree .key"))
    after(page, "ArrowRight")
    assert texts(page, "#entry .code pre") == [cell]
    assert texts(page, "#entry .result pre")[0].strip() == MARKUP + r" \u001bc\u202e"
    assert texts(page, "#tree .added .key") == [MARKUP]
    assert texts(page, "#tree .added .value") == [f'"{MARKUP}"']
    assert page.locator("img, #planted").count() == 0
    after(page, "ArrowRight")
    assert texts(page, "#entry .prose pre") == [MARKUP]
    assert page.title() == f"{agent.session_id} · addenda"


def test_the_tree_marks_what_moved_and_keeps_types_and_order(scripted, visit):
    agent, _ = scripted(
        "session['memory'].update({'b': 1, '2': 1, '1': 2**70, 'gone': None, 'xs': [1, 2, 3]})",
        "session['memory'].update({'b': 1.0, '2': True, 'xs': [2, 3, 4]})\n"
        "del session['memory']['gone']",
        DONE,
    )
    agent.run("go")
    page, memory = visit(page_of(agent)), 'session["memory"]'
    assert texts(page, "#tree .added .key") == ["b", "2", "1", "gone", "xs"]
    assert ["added", f'{memory}["1"]', str(2**70)] in marked(page)
    after(page, "j")
    assert marked(page) == [
        ["changed", f'{memory}["b"]', "1", "1.0"],
        ["changed", f'{memory}["2"]', "1", "True"],
        ["removed", f'{memory}["xs"][0]', "1"],
        ["added", f'{memory}["xs"][2]', "4"],
        ["removed", f'{memory}["gone"]', "None"],
    ]
    after(page, "j")
    assert marked(page) == []


def test_the_pages_dict_is_what_running_each_prompt_gives(scripted, visit):
    rng, rows = random.Random(0), [f"a row of some length, {n}" for n in range(9)]

    def churn():
        at = rng.randrange(len(rows))
        new = [rng.choice([1, 1.0, True, "é\ud800", float("nan"), {"9": [at], "1": -0.0}])]
        rows[at : at + rng.randrange(3)] = new * rng.randrange(1, 3)
        return {"app": {"rows": rows, str(rng.randrange(3)): at}}

    cells = ["x = 1"] * 6 + ["fold('t1/i2-i4', 'a gist')"] + ["y = 1"] * 30
    agent, model = scripted(*cells, DONE, context=churn)
    agent.run("go")
    assert dicts_in(visit(page_of(agent))) == [
        literal(run_prompt(prompt)) for prompt in model.prompts
    ]


def test_edits_and_moves_give_the_pages_dict_too(scripted, visit):
    rows = [{"id": n, "title": f"a ticket with a long title, number {n}"} for n in range(6)]
    state = {"draft": "It ships 😀 in 30 days. " + "Filler. " * 40, "rows": rows, "old": rows[:3]}
    changes = [
        lambda: None,
        lambda: state.update(draft=state["draft"].replace("30", '"14"')),
        lambda: state.update(draft=state["draft"] + "\nSigned."),
        lambda: rows.insert(0, rows.pop(4)),
        lambda: rows.append(rows.pop(1)),
        lambda: rows.append({"id": 9}),
        lambda: state.update(new=state.pop("old")),
    ]
    agent, model = scripted(*["1"] * 6, DONE, context=lambda: changes.pop(0)() or {"app": state})
    agent.run("go")
    told = "".join(message.text for message in model.prompts[-1].messages)
    assert all(way in told for way in (".replace(", "+=", ".pop(4)", '.pop("old")'))
    page = visit(page_of(agent), "#t1/i1")
    assert dicts_in(page) == [literal(run_prompt(prompt)) for prompt in model.prompts]
    ((kind, path, old, new),) = marked(page)
    assert (kind, path) == ("changed", 'session["app"]["draft"]')
    assert ("30" in old, "14" in new) == (True, True)


def test_images_show_also_in_a_notebooks_frame(scripted, visit):
    agent, _ = scripted(showing(1, (50, 20)), {"text": MARKUP})
    turn = agent.run("draw", images=[picture()])
    history = lab.load(agent.journal_path)
    changed = lab.differences({"a": MARKUP}, {"a": 1, MARKUP: 2})
    page = visit("".join(each._repr_html_() for each in (turn, history, changed)))
    assert page.locator("body > img").evaluate("image => image.naturalWidth") == 50
    assert (texts(page, "body > pre"), page.locator("#planted").count()) == ([MARKUP], 0)
    assert texts(page, "td")[:3] == ["changed", 'session["a"] = 1', MARKUP]
    frame = page.frame_locator("iframe")
    for row, width in ((".is-turn", 40), (".is-step", 50)):
        frame.locator(row).first.click()
        assert (
            frame.locator("#entry img").evaluate("i => i.decode().then(() => i.naturalWidth)")
            == width
        )


def test_files_children_and_an_undo_are_shown(scripted, visit):
    agent, _ = scripted(f"write('a', {MARKUP!r}); spawn('count')", "finish(7)", DONE, DONE)
    agent.run("go")
    agent.undo()
    agent.run("again")
    page = visit(page_of(agent), "#t1/i1")
    assert texts(page, "#entry .line-added")[-1] == f"+{MARKUP}\n"
    assert "finish(7)" in texts(page, "#entry .child .code pre")
    assert (page.locator(".tag.undone").count(), page.locator("#planted").count()) == (3, 0)


def test_keys_step_and_search_narrows(scripted, visit):
    agent, _ = scripted("print('a Needle (1)')", "1 / 0", DONE, "z = 'needle (1)'", DONE)
    agent.run("one")
    agent.run("two")
    page = visit(page_of(agent))
    keys = ["ArrowRight", "k", "Home", "ArrowLeft", "e", "t", "End", "j", "T"]
    places = ["t1/i2", "t1/i1", "start", "start", "t1/i2", "t2", "t2/i2", "t2/i2", "t2"]
    assert [after(page, key) for key in keys] == places
    after(page, "/")
    page.keyboard.type("needle (")
    assert texts(page, ".place") == ["t1/i1", "t2/i1"]
    assert page.evaluate("[...CSS.highlights.get('found')].map(String)") == ["Needle ("] * 2
    assert [after(page, "Enter") for _ in range(2)] == ["t2/i1", "t1/i1"]
    page.keyboard.type("nowhere")
    assert page.text_content("#found") == "0 found"
    assert after(page, "Enter", "Escape", "j") == "t1/i2"
    assert "ZeroDivisionError" in page.text_content("#entry .error pre")

    after(page, "End")
    row = page.locator("""[data-path='session["symbols"]["z"]']""")
    row.hover()
    row.locator(".find").click()
    assert texts(page, ".place") == ["t2/i1"]


def test_a_pinned_step_is_compared_with_another_and_the_address_holds_both(scripted, visit):
    cells = [f"session['memory'][{key!r}] = {n}" for n, key in enumerate("abac")]
    agent, _ = scripted(*cells, DONE)
    agent.run("go")
    page, memory = visit(page_of(agent), "#t1%2Fi2"), 'session["memory"]'
    assert after(page, "p", "j", "j") == "t1/i4"
    differences = [["changed", f'{memory}["a"]', "0", "2"], ["added", f'{memory}["c"]', "3"]]
    assert marked(page) == differences
    page.wait_for_url("**#t1/i2..t1/i4")
    page.reload()
    assert (page.text_content("#tree-name"), marked(page)) == ("t1/i2 → t1/i4", differences)
    page.click("#pin")
    assert marked(page) == differences[1:]


def test_a_missing_step_is_said_and_a_traceback_is_in_view(scripted, visit):
    agent, _ = scripted("1", "for n in range(150): print('line', n)\n1 / 0", DONE)
    agent.run("go")
    page = visit(page_of(agent), "#t99/i1")
    assert page.inner_text("#notice") == "This session has no step t99/i1."
    assert (after(page, "e"), page.is_hidden("#notice")) == ("t1/i2", True)
    result, pane = (page.locator(s).bounding_box() for s in ("#entry .error .text", "#entry"))
    assert pane["y"] < result["y"] + result["height"] <= pane["y"] + pane["height"] + 1


def test_the_chart_says_whose_counts_it_shows(scripted, visit):
    replies = billed("1", 2000, 0, 0, 30), billed("2", 2100, 2000, 0, 9), billed("3", 2200, 0, 0, 5)
    agent, _ = scripted(*replies, DONE)
    agent.run("go")
    page = visit(page_of(agent), "#t1/i2")
    assert page.text_content("#readout") == "t1/i2: 2,000 cached · 100 fresh · 9 output"
    assert "1 of 4 requests. Those paler bars are the host's own" in page.text_content("#source")
    assert page.locator("#plot .miss").count() == 1
    assert after(page, "b") == "t1/i3"
    assert "2,100 tokens were not served" in page.text_content("#entry .warning")
    page.click("#plot", position={"x": 5, "y": 30})
    assert page.text_content("#name") == "t1/i1"

    agent, _ = scripted(DONE)
    agent.run("go")
    page = visit(page_of(agent))
    assert "the host's own counts of the reused prefix" in page.text_content("#source")
    assert texts(page, "#legend span") == ["reused", "fresh", "output"]


@pytest.mark.parametrize("session", ["first", "second"])
def test_handoffs_are_followed_both_ways_and_folds_are_marked(session, home, visit):
    shutil.copytree(HANDED_OFF, home / "sessions")
    page = visit(inspector_page(lab.load(session)))
    assert page.text_content("#session") == "first → second"
    assert texts(page, ".place")[-6:] == ["t1/i4", "fold", "t1/i5", "t2", "handoff", "t2/i1"]
    assert page.locator("#plot .break").count() == 2
    assert after(page, "j") == "t1/i2"
    assert page.get_attribute("#entry a", "href") == "#fold"
    assert after(page, "b", "b") == "handoff"
    assert marked(page) == [["changed", 'session["id"]', '"first"', '"second"']]


def test_light_and_dark(visit):
    page = visit(inspector_page(lab.load(HANDED_OFF / "first")))

    def is_dark():
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(colour[4:].split(",")[0]) < 128

    assert not is_dark()
    page.emulate_media(color_scheme="dark")
    assert is_dark()
    page.click("#theme")
    assert not is_dark()
    page.reload()
    assert not is_dark()
    page.evaluate("localStorage.clear()")


@pytest.mark.slow
def test_a_step_adds_its_delta_to_the_page_and_not_the_dict(scripted):
    agent, _ = scripted(*(["1"] * 10 + [DONE]) * 2, context={"big": "unchanging " * 500})
    agent.run("one")
    first = page_of(agent)
    agent.run("two")
    second = page_of(agent)
    assert first.count("unchanging") == second.count("unchanging") > 0
    assert 0 < len(second) - len(first) < 11 * 1000


def test_the_command_writes_a_private_page_over_nothing_else(home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(HANDED_OFF, home / "sessions")
    facts = json.loads(in_process("inspect", "second", "--json").stdout)
    page = tmp_path / facts["path"]
    assert (page.name, facts["sessions"], facts["steps"]) == ("first.html", ["first", "second"], 6)
    assert (page.stat().st_size, page.stat().st_mode & 0o777) == (facts["bytes"], 0o600)

    copy = Path(shutil.copy(HANDED_OFF / "first/journal.jsonl", tmp_path))
    assert "5 steps" in in_process("inspect", copy, "-o", page).stdout
    refused = in_process("inspect", copy, "-o", copy)
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)
    assert copy.read_bytes() == (HANDED_OFF / "first/journal.jsonl").read_bytes()


@pytest.mark.parametrize("width", [375, 1024, 1440])
def test_the_comparisons_figures_are_on_the_screen_and_its_charts_can_be_read(visit, width):
    found = compare(lab.load(HANDED_OFF / "first"), sweep={"state": [5000], "churn": [0, 1]})
    page = visit(as_page(found))
    page.set_viewport_size({"width": width, "height": 800})
    hidden = page.locator("td").evaluate_all(
        """cells => cells.filter(cell => cell.scrollWidth > cell.clientWidth + 1
            || cell.getBoundingClientRect().right
                > cell.closest('div').getBoundingClientRect().right
        ).map(cell => cell.textContent)"""
    )
    assert (hidden, page.evaluate("document.documentElement.scrollWidth")) == ([], width)
    heights = "texts => texts.map(text => text.getBoundingClientRect().height)"
    assert min(page.locator("svg text").evaluate_all(heights)) >= 12


def test_the_comparisons_page_has_charts_and_its_names_stay_text(visit):
    caches = ["vllm", evolve(CACHES["anthropic"], name=MARKUP)]
    found = compare(
        lab.load(HANDED_OFF / "first"), strategies=["addenda", "rerender"], caches=caches
    )
    rows = [
        evolve(r, strategy="<img src=x>") if r.strategy == "rerender" else r for r in found.rows
    ]
    page = visit(as_page(evolve(found, session=MARKUP, rows=tuple(rows)), command=MARKUP))
    charts = page.locator("svg").all()
    assert len(charts) == len(caches)
    for chart in charts:
        assert chart.bounding_box()["height"] > 100
        assert chart.locator("polyline").count() == 2
        assert "<img src=x>" in chart.text_content()
    assert MARKUP in page.title()
    assert MARKUP in charts[1].get_attribute("aria-label")
    assert "<img src=x>" in texts(page, "td")
    assert texts(page, "code") == [MARKUP]
    assert texts(page, "dt") == ["addenda", "<img src=x>"]
    assert texts(page, ".lead > div")[-1].endswith(f"on {MARKUP}")
    papers = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        papers.add(page.locator(".paper").first.evaluate("paper => getComputedStyle(paper).fill"))
    assert len(papers) == 2
    assert page.locator("script, img, #planted").count() == 0


def test_the_audits_page_leads_with_its_finding_and_a_logs_text_stays_text(visit, tmp_path):
    log, report = tmp_path / "log.jsonl", tmp_path / "report.html"
    log.write_text(as_text(pi([*EXPIRY[:2], evolve(MISS, model=MARKUP)])))
    in_process("cache", "audit", log, "--html", report)
    page = visit(report.read_text())
    assert page.inner_text(".lead").startswith("1 request lost the cache (changed model)")
    assert page.inner_text("#paid").startswith("Paid $")
    assert MARKUP in page.text_content("#findings")
    assert page.locator("svg .break").count() == 1
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.locator("#findings td").last.bounding_box()["width"] > 280
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    assert page.locator("script, img, #planted").count() == 0


def test_a_fence_that_ran_is_shown_once(scripted, visit):
    agent, _ = scripted({"text": "I will add.\n```python\n20 + 22\n```"}, DONE, actions="fenced")
    agent.run("Add.")
    shown = visit(page_of(agent), "#t1/i1").text_content("#entry")
    assert "I will add." in shown
    assert shown.count("20 + 22") == 1
