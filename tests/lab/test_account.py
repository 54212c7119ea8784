"""The inspector, `show`, `diff` and `blame` give one account of a session, and it is right."""

import asyncio
import itertools
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from addenda import events, lab, tool
from addenda.context._state import lookup
from addenda.models import Call, Reply
from addenda.renderers._dialects._statements import render_path
from addenda.renderers._literals import literal
from tests.lab.test_bills import EXPIRY, as_text, pi
from tests.lab.test_pages import MARKUP, after, dicts_in, page_of, texts
from tests.pictures import showing
from tests.support import DONE, in_process

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def long_session(tmp_path_factory):
    """The example of 300 steps."""
    home = tmp_path_factory.mktemp("long")
    variables = os.environ | {"ADDENDA_HOME": str(home), "ADDENDA_VOCABULARY": "off"}
    script = [sys.executable, ROOT / "examples/long_session.py"]
    subprocess.run(script, check=True, cwd=home, env=variables)
    return lab.load(home / "sessions/shop")


def printed(*arguments):
    done = in_process(*arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


def as_json(*arguments):
    return json.loads(printed(*arguments, "--json"))


def searched(page, query):
    """The history that a search opens: the place, author and cause of each change."""
    page.fill("#search", query)
    if more := page.query_selector("#edits .more"):
        more.click()
    return page.locator("#edits a").evaluate_all(
        "links => links.map(link => ['b', 'i', 'small'].map("
        "part => link.querySelector(part)?.textContent ?? ''))"
    )


def blamed(history, path):
    """The same, as `blame` gives it."""
    return [
        [edit.place, edit.who, edit.code or (f"after {'; '.join(edit.calls)}" * bool(edit.calls))]
        for edit in lab.blame(history, path)
    ]


def tagged(page, tag):
    return texts(page, f".item:has(.tag.{tag}) .place")


def paths_in(table, parent=()):
    for key, value in table.items() if isinstance(table, dict) else enumerate(table):
        yield (*parent, key)
        if isinstance(value, dict | list):
            yield from paths_in(value, (*parent, key))


# Steps through the whole page, and notes what it shows at each row.
WALK = """() => [...document.querySelectorAll(".item")].map((row) => {
    row.click();
    const all = (selector, from = document) => [...from.querySelectorAll(selector)];
    const own = (kind) => all(`#entry > .parts > .${kind} > pre`).map((pre) => pre.textContent);
    return {
        name: document.getElementById("name").textContent,
        isBreak: row.matches(".is-fold, .is-start"),
        tags: all(".tag", row).map((tag) => tag.textContent),
        cells: own("code"),
        results: own("result"),
        moved: all("#tree .row:is(.added, .changed, .removed, .within)").map((r) => r.dataset.path),
    };
})"""


@pytest.fixture(scope="module")
def long_states(long_session):
    """The dict at each request, by its step, as `diff` reads it."""
    sent = (str(e.place) for e in long_session.events if isinstance(e, events.RequestSent))
    return {step: long_session.state(step) for step in sent}


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_each_step_of_the_long_example_is_as_show_and_diff_say(long_session, long_states, visit):
    page = visit(lab.inspector_page(long_session))
    assert dicts_in(page) == [literal(state) for state in long_states.values()]
    rows = page.evaluate(WALK)
    listed = [row for row in rows if not row["isBreak"]]
    for row, step in zip(listed, as_json("show", long_session.path)[1:], strict=True):
        marks = {"error": step["failed"], "folded": step["folded"], "undone": step["undone"]}
        assert row["name"] in (step["step"], "undo")
        assert row["tags"] == [tag for tag in marks if marks[tag]]
        assert row["cells"] == [e["code"] for e in step["events"] if e["type"] == "cell_started"]
        assert row["results"] == [e["result"] for e in step["events"] if e["type"] == "cell_ended"]
    assert tagged(page, "error") == ["t9/i6"]
    assert tagged(page, "undone") == ["t31", "t31/i1", "t31/i2"]

    pairs = [p for p in itertools.pairwise(rows) if all("/" in r["name"] for r in p)]
    assert len(pairs) > 260
    for row, following in pairs:
        old, new = long_states[row["name"]], long_states[following["name"]]
        differing = [difference.path for difference in lab.differences(old, new)]
        # Each names what the other does, though one may name a dict and the other its keys.
        assert all(path in row["moved"] for path in differing)
        assert all(any(a.startswith(b) or b.startswith(a) for b in differing) for a in row["moved"])


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_each_key_of_the_long_example_has_blames_history(long_session, long_states, visit):
    page = visit(lab.inspector_page(long_session))
    paths = {path for state in long_states.values() for path in paths_in(state)}
    assert {("utilization", "hint"), ("stock", "sku-11"), ("memory", "last_order")} <= paths
    for path in paths:
        text = render_path(path)
        assert searched(page, text) == blamed(long_session, text)
        edits = lab.blame(long_session, text)
        for step, state in long_states.items():
            here = events.Place.parse(step)
            earlier = [e for e in edits if e.place == "start" or events.Place.parse(e.place) < here]
            if earlier and earlier[-1].present:
                assert earlier[-1].value == lookup(state, path)
            else:
                assert path not in paths_in(state)


def test_a_click_on_a_key_opens_its_history_and_that_leads_to_the_step(long_session, visit):
    page = visit(lab.inspector_page(long_session))
    assert [who for _, who, _ in searched(page, "shipping.free_above")] == ["application"] * 3
    assert texts(page, ".place") == ["start", "t6", "t17/i6"]
    page.click("#edits a[href='#t17/i6']")
    assert page.text_content("#name") == "t17/i6"
    after(page, "Escape")
    assert page.is_hidden("#history")
    page.click("""[data-path='session["shipping"]["free_above"]'] .key""")
    assert texts(page, "#edits b") == ["start", "t6", "t17/i6"]


def test_a_fold_has_one_figure_for_what_it_freed_and_it_is_the_sessions(long_session, visit):
    told = re.search(r"Folded: ([\d,]+) tokens freed", long_session.path.read_text())[1]
    shown = visit(lab.inspector_page(long_session), "#compaction").inner_text("#entry")
    for text in (shown, printed("show", long_session.path, "--text", told)):
        assert re.findall(r"(?im)^.*freed.*$", text)[0].endswith(f"[Folded: {told} tokens freed.]")
        assert text.lower().count("freed") == 1


@pytest.mark.parametrize("width", [375, 1024, 1440])
def test_the_page_fits_and_its_heading_names_both_steps(long_session, visit, width):
    page = visit(lab.inspector_page(long_session), "#t16/i10..t29/i10")
    page.set_viewport_size({"width": width, "height": 800})
    assert page.text_content("#tree-name") == "t16/i10 → t29/i10"
    for step in ("t29/i10", "t12/i6"):
        page.click(f".item:has(.place:text-is('{step}'))")
        for selector in ("html", "#tree-name", "#tree-bar", "#entry", "#chart"):
            assert page.locator(selector).evaluate("e => e.scrollWidth <= e.clientWidth"), selector


def test_each_change_names_its_own_author_and_cell(scripted, visit):
    first, second = "session['memory']['a'] = 1", "session['memory']['b'] = 2"
    users = "session['memory']['c'] = 3; update_goal('complete')"
    calls = (Call(code[-1], "run_python", json.dumps({"code": code})) for code in (first, second))
    agent, _ = scripted(Reply(calls=tuple(calls)), DONE)
    agent.run("go")
    agent.set_goal("count")
    with ThreadPoolExecutor() as pool:  # since the browser's driver has this thread's event loop
        pool.submit(asyncio.run, agent.run_cell(users)).result()
    page, history = visit(page_of(agent)), lab.load("last")
    for path, right in {
        "memory.a": ["t1/i1", "cell", first],
        "memory.b": ["t1/i1.2", "cell", second],
        "memory.c": ["t1/i2.2", "user", users],
        "goal.status": ["t1/i2.2", "user", users],
    }.items():
        assert searched(page, path)[-1] == blamed(history, path)[-1] == right
    assert texts(page, "#entry h3")[0] == "The user's own cell"
    assert page.inner_text("#entry").count(users) == 1
    assert tagged(page, "user") == ["t1/i2.2"]
    assert f"t1/i2.2  the user's own cell\n  > {users}" in printed("show", "last")
    assert visit(page_of(agent), "#t1/i1.2").text_content("#name") == "t1/i1"


@pytest.mark.parametrize("fork", [False, True])
def test_a_childs_steps_are_shown_like_any_others(scripted, visit, fork):
    fails = "for n in range(150): print('a row of the table', n)\n1 / 0"
    child = [fails, showing(1, (50, 20)), "spawn('deeper')", f"finish({MARKUP!r})", "finish(7)"]
    agent, _ = scripted("earlier = 1", f"spawn('count', fork={fork})", *child, DONE)
    agent.run("go")
    page = visit(page_of(agent), "#t1/i2")
    assert texts(page, ".child .code pre") == child
    result, pane = (page.locator(s).bounding_box() for s in (".child .error .text", "#entry"))
    assert "ZeroDivisionError" in page.inner_text(".child .error .text")
    assert pane["y"] < result["y"] + result["height"] <= pane["y"] + pane["height"] + 1
    assert page.locator(".child img").evaluate("i => i.decode().then(() => i.naturalWidth)") == 50
    assert page.locator("#planted").count() == 0
    page.fill("#search", "zerodivision")
    assert texts(page, ".place") == ["t1/i2"]
    shown = printed("show", "last", "t1/i2")
    assert ("  │   | ZeroDivisionError" in shown, "earlier = 1" in shown) == (True, False)
    assert "  │   │   > finish(" in shown


def test_a_fold_that_was_undone_folds_nothing_until_a_redo(scripted, visit):
    agent, _ = scripted("1", DONE, "fold('t1', 'a gist')", DONE)
    agent.run("one")
    agent.run("two")

    def folded():
        in_show = re.findall(r"≡ (\S+) was later folded", printed("show", "last"))
        assert tagged(visit(page_of(agent)), "folded") == in_show
        return in_show

    assert folded() == ["t1", "t1/i1", "t1/i2"]
    agent.undo()
    assert folded() == []
    agent.redo()
    assert folded() == ["t1", "t1/i1", "t1/i2"]
    page = visit(page_of(agent), "#redo")
    assert (texts(page, ".place")[-2:], tagged(page, "undone")) == (["undo", "redo"], ["undo"])
    assert texts(page, ".is-undo .headline")[-1] == "the undo at t2/i2.2 is taken back"
    assert "t2/i2.3  redo: the undo at t2/i2.2 is taken back" in printed("show", "last")
    assert searched(page, "turn")[-2:] == [["t2/i2.2", "undo", ""], ["t2/i2.3", "redo", ""]]


@pytest.mark.parametrize("force", [False, True])
def test_an_undo_names_the_files_that_it_did_not_put_back(scripted, visit, workspace, force):
    for name in ("both", "mine"):
        (workspace / name).write_text("old")
    agent, _ = scripted("open('both', 'w').write('agent'); write('new', 'x')", DONE)
    agent.run("go")
    for name in ("both", "mine"):
        (workspace / name).write_text("the user's")
    conflicts = agent.undo(force=force).conflicts
    assert lab.steps(lab.load("last"))[-1].not_put_back == conflicts == ("both",) * (not force)
    page = visit(page_of(agent), "#undo")
    assert texts(page, "#entry .warning .text") == list(conflicts)
    assert tagged(page, "partial") == ["undo"] * (not force)
    assert ("did not put back both\n" in printed("show", "last")) is not force


def test_an_undo_says_what_it_could_not_take_back(scripted, visit):
    pay = tool(lambda: "paid", name="pay", tag="write")
    agent, _ = scripted("pay()", DONE, tools=[pay], yolo=True)
    agent.run("go")
    agent.undo()
    assert "calls of pay" in visit(page_of(agent), "#undo").inner_text("#entry .warning")
    assert "calls of pay" in printed("show", "last")


def test_all_files_are_listed_for_a_turn_and_between_two_steps(scripted, visit, workspace):
    (workspace / "old").write_text("old")
    many = "for n in range(40): write(f'out/{n:02}', 'x')\nwrite('brief', 'x')"
    agent, _ = scripted(many, "import os; os.remove('brief'); os.remove('old')", DONE, "1", DONE)
    changed = [f"{c.kind} {c.path}" for c in agent.run("go").files if c.path != "out"]
    agent.run("again")
    page = visit(page_of(agent), "#t1")
    made = [f"added out/{n:02}" for n in range(40)]
    assert page.inner_text("#entry .diff pre").splitlines() == changed == ["removed old", *made]
    after(page, "j")
    assert "added out/39" in page.inner_text("#entry .diff pre")
    # The page compares the ends of two steps, and `diff` their starts.
    for pinned, steps in {
        "t1..t1/i2": ("t1/i1", "t1/i3"),
        "t1/i1..t2": ("t1/i2", "t2/i1"),
        "t1/i2..t1": ("t1/i3", "t1/i1"),
    }.items():
        diff = printed("diff", "last", *steps, "--files")
        headings = re.findall(r"(?m)^(?:added|changed|removed) \S+", diff)
        page = visit(page_of(agent), f"#{pinned}")
        assert page.inner_text("#files pre").splitlines() == headings != []
    assert visit(page_of(agent), "#t2..t2/i2").is_hidden("#files")


def test_files_that_were_recorded_late_belong_to_the_step_that_changed_them(scripted, visit):
    agent, _ = scripted("write('a', 'x')", "1", DONE)
    agent.run("go")
    agent.close()
    lines = agent.journal_path.read_text().splitlines(keepends=True)
    (late,) = (line for line in lines if line.startswith('{"type": "files_changed"'))
    lines.remove(late)
    requests = [n for n, line in enumerate(lines) if line.startswith('{"type": "request_sent"')]
    lines.insert(requests[1] + 1, late)
    agent.journal_path.write_text("".join(lines))
    history = lab.load("last")
    assert ([c.path for c in history.files("t1/i1", "t1/i2")], history.files("t1/i2")) == (
        ["a"],
        [],
    )
    assert texts(visit(page_of(agent), "#t1/i1"), "#entry .line-added")[-1] == "+x\n"


@pytest.mark.parametrize(
    ("query", "keys"),
    [
        ("app.files.notes.txt", ("app", "files", "notes.txt")),
        ("app.files..env", ("app", "files", ".env")),
        ("app.files.my plan.v2.md[0].by", ("app", "files", "my plan.v2.md", 0, "by")),
        ("app.files['notes.txt']", ("app", "files", "notes.txt")),
        ('app.files.say "hi"', ("app", "files", 'say "hi"')),
    ],
)
def test_a_key_is_found_though_it_has_dots_and_was_deleted(scripted, visit, query, keys):
    files = {"notes.txt": 1, "notes": {}, ".env": 2, "my plan.v2.md": [{"by": 3}], 'say "hi"': 4}
    agent, _ = scripted("clear()", DONE, context={"app": {"files": files}}, tools=[files.clear])
    agent.run("go")
    page, history = visit(page_of(agent)), lab.load("last")
    right = [["start", "application", ""], ["t1/i1", "application", "after clear()"]]
    assert searched(page, query) == blamed(history, query) == right
    assert page.text_content("#history-name") == render_path(keys)
    assert searched(page, "notes.txt") == right
    assert 'did you mean session["app"]["files"]["notes.txt"]' in (
        in_process("blame", "last", "notes.txt").stderr
    )


def test_the_page_and_show_agree_on_what_failed(scripted, visit):
    caught = "try: read('missing')\nexcept OSError: pass"
    agent, _ = scripted("shell('exit 3')", "1", caught, DONE, yolo=True)
    agent.run("go")
    failed = [step["step"] for step in as_json("show", "last", "--errors")]
    assert tagged(visit(page_of(agent)), "error") == failed == ["t1/i1", "t1/i3"]


@pytest.mark.parametrize("command", ["blame LOG memory", "show LOG", "inspect LOG", "replay LOG"])
@pytest.mark.parametrize("name", ["log.jsonl", "log.json"])
def test_another_agents_log_is_named_with_the_command_that_reads_it(
    command, name, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path(name).write_text(as_text(pi(EXPIRY)))
    said = " ".join(in_process(*command.replace("LOG", name).split()).stderr.split())
    assert f"{name} is another agent's log, with {len(EXPIRY)} requests" in said
    assert f"`addenda cache audit {name}` reads it" in said
    journal = (ROOT / "tests/formats/1/sessions/first/journal.jsonl").read_text()
    for no_log in ('{"colour": "red"}\n', f"damage{journal}"):
        Path(name).write_text(no_log)
        refused = in_process(*command.replace("LOG", name).split())
        assert (bool(refused.returncode), "cache audit" in refused.stderr) == (True, False)
