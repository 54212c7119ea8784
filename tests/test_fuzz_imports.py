"""Like `test_fuzz`, for what users bring from elsewhere: exports, logs, images, skills and data."""

import copy
import csv
import datetime
import hashlib
import io
import json
import re
import shutil
import zipfile
import zlib
from pathlib import Path

import PIL.Image
import pytest

from addenda import Agent, Tracker, lab
from addenda.context._data._images import image_of
from addenda.context._data._parcels import Parcel, pack
from addenda.events import Place, RequestSent, TurnEnded
from addenda.lab._audit import as_csv, as_page, headline, what_if
from addenda.loop._session._history import read_history
from addenda.loop._skills import Skills
from addenda.loop._window._images import read_images
from addenda.models import Message, Reply, ScriptedModel
from addenda.renderers._dialects._dialects import DIALECT_2
from addenda.renderers._replies._reading import Accepted, Expecting, read_reply
from addenda.workspace._trees import listing_of, read_tree
from tests.lab import test_bills as bills
from tests.mutation import (
    Tries,
    altered,
    as_lines,
    assert_whole_lines_kept,
    damaged_lines,
    rounds,
    scratched,
    scratched_text,
)
from tests.support import exact

STORED = Path(__file__).parent / "formats" / "2-every-event"


def is_a_file(change):
    return any(state and state.kind == "file" for state in (change.before, change.after))


def test_journals_with_every_event(home, refusable):
    shutil.copytree(STORED, home, dirs_exist_ok=True)
    real = (path := home / "sessions/shop/journal.jsonl").read_bytes()
    for chance in rounds(12):
        path.write_bytes(data := damaged_lines(chance, real))
        was_sound = False
        with refusable:
            verdict = lab.verify(history := lab.load("shop"))
            sent = [r.line for r in history.records if isinstance(r.event, RequestSent)]
            if was_sound := verdict.ok:
                assert verdict.requests == len(sent)
            else:
                assert verdict.requests <= sum(line < verdict.line for line in sent)
        with refusable:
            steps = lab.steps(history := lab.load("shop"))
            in_steps = [event for step in steps for event in step.events]
            assert sorted(map(id, in_steps)) == sorted(map(id, history.events))
        with refusable:
            assert lab.inspector_page(lab.load("shop")).rstrip().endswith("</html>")
        with refusable:
            diff = (history := lab.load("shop")).file_diff()
            assert all(change.path in diff for change in history.files() if is_a_file(change))
        with (
            refusable,
            Agent(ScriptedModel([{"text": "ok"}]), session_id="shop", workspace=None) as agent,
        ):
            agent.undo()
            assert agent.run("go on").answer == "ok"
        if not refusable.refusal:
            history = lab.load("shop")
            assert [e.answer for e in history.events if isinstance(e, TurnEnded)][-1] == "ok"
            assert lab.verify(history).ok or not was_sound
        assert_whole_lines_kept(path, data)


def test_exports(tmp_path, refusable):
    real = (STORED / "shop.addenda").read_bytes()
    with zipfile.ZipFile(io.BytesIO(real)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    for number, chance in enumerate(rounds(30)):
        name = chance.choice([name for name in members if ".json" in name])
        with zipfile.ZipFile(path := tmp_path / "file", "w") as archive:
            for each, data in (members | {name: damaged_lines(chance, members[name])}).items():
                archive.writestr(each, data)
        if chance.random() < 0.3:
            path.write_bytes(scratched(chance, real))
        home, imported = tmp_path / str(number), []
        with refusable:
            imported.append(lab.import_session(path, home=home))
            with zipfile.ZipFile(path) as archive:
                journal = archive.read("shop/journal.jsonl")
            assert_whole_lines_kept(lab.load(*imported, home=home).path, journal)
        assert [folder.name for folder in home.glob("sessions/*")] == imported
        assert not list(tmp_path.glob("*/import-*"))


def test_lists_of_a_workspace(refusable):
    files = {"a": {"kind": "file", "mode": 420, "size": 1}, "b": {"kind": "link", "content": "a"}}
    for chance in rounds(100):
        listing = altered(chance, [{"files": files}])[0]
        data = zlib.compress(json.dumps(listing).encode())
        with refusable:
            tree = read_tree("b", {"b": scratched(chance, data) if chance.random() < 0.2 else data})
        if not refusable.refusal:
            assert all(state.kind in ("file", "link", "folder") for state in tree.values())
            stated = {path: state["kind"] for path, state in listing["files"].items()}
            assert {path: state.kind for path, state in tree.items()} == stated
            assert read_tree("b", {"b": listing_of(tree)}) == tree


@pytest.mark.slow
@pytest.mark.parametrize(
    "form",
    [
        bills.pi,
        bills.claude_code,
        bills.codex,
        bills.litellm,
        bills.otlp,
        bills.opencode,
        bills.langfuse,
        bills.journal,
    ],
)
def test_other_agents_logs(form, tmp_path, refusable):
    real = as_lines(*form(bills.EXPIRY))
    for chance in rounds(40):
        (path := tmp_path / "log").write_bytes(damaged_lines(chance, real))
        with refusable:
            report = lab.audit(path)
            assert all([headline(report), as_csv(report), as_page(report, "log")])
            assert 0 <= report.hit_rate <= 1
            assert 1 <= report.conversations <= len(report.series) <= report.requests
            rows = list(csv.DictReader(io.StringIO(as_csv(report))))
            assert [row["place"] for row in rows] == [request.place for request in report.series]
            assert sum(int(row["lost_tokens"] or 0) for row in rows) == report.tokens
            assert all(int(row["lost_tokens"] or 0) <= int(row["input"]) for row in rows)
            paid, *simulated = what_if(report, {})
            assert paid.dollars == pytest.approx(sum(float(row["dollars"]) for row in rows))
            assert all(each.dollars >= 0 and 0 <= each.hit_rate <= 1 for each in simulated)


@pytest.mark.filterwarnings("ignore:invalid")  # of escapes and numbers, from Python's parser
def test_dumps_of_a_tracker(refusable):
    real = json.loads((STORED / "tracker.json").read_bytes())
    for chance in rounds(200):
        with refusable:
            tracker = Tracker.load(json.dumps(altered(chance, [real])[0]))
        if not refusable.refusal:
            twin, scope = Tracker.load(tracker.dump()), {"session": tracker.known([])}
            told = tracker.update({"cart": []}, [])
            assert (twin.system, twin.update({"cart": []}, [])) == (tracker.system, told)
            exec(DIALECT_2.split_section(told)[0], scope)
            assert scope["session"] == {"cart": []}
            assert Tracker.load(tracker.dump()).state == {"cart": []}


@pytest.mark.filterwarnings("ignore:invalid")  # of escapes and numbers, from Python's parser
def test_deltas_of_dialect_2(refusable):
    rows = [{"id": n, "text": f"the row with the number {n}"} for n in range(6)]
    before = {"open": rows, "done": [], "note": "One long sentence, then another one. " * 3}
    after = {"open": [*rows[2:], rows[1]], "done": rows[:1], "note": f"{before['note']}More."}
    told = DIALECT_2.tell(Place(1), before, after, "").text
    for chance in rounds(300):
        with refusable:
            message = Message("user", Place(1), scratched_text(chance, told))
            DIALECT_2.advance(read := copy.deepcopy(before), message)
            scope = {"session": copy.deepcopy(before)}
            exec(DIALECT_2.split_section(message.text)[0], scope)
            assert exact(read) == exact(scope["session"])


def test_calls_that_are_written_as_text():
    written = [
        '<tool_call>\n{"name": "python", "arguments": {"code": "print(1)"}}\n</tool_call>',
        "<function=python><parameter=code>print(1)</parameter></function>",
        '[TOOL_CALLS] [{"name": "python", "arguments": "{\\"code\\": \\"print(1)\\"}"}]',
    ]
    cells = []
    for chance in rounds(300):
        reply = Reply(scratched_text(chance, chance.choice(written)))
        if isinstance(
            read := read_reply(reply, Place(1, 1), Expecting(actions="native")), Accepted
        ):
            assert len(read.actions) == len(read.message.calls)
            cells += [action.code for action in read.actions]
    assert "print(1)" in cells


@pytest.mark.filterwarnings("ignore")  # Pillow's, of what it passes over
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF"])
def test_images(kind, refusable):
    PIL.Image.linear_gradient("L").resize((24, 24)).convert("RGB").save(file := io.BytesIO(), kind)
    for chance in rounds(60):
        data = scratched(chance, file.getvalue())
        with Tries():  # as the host reads a cell's, which it takes only as a PNG or a JPEG
            image = image_of(data)
            assert (image.media_type, image.data) == (PIL.Image.MIME[kind], data)
            assert (image.blob, image.size) == (hashlib.sha256(data).hexdigest(), len(data))
        with refusable:
            (image,) = read_images([data])
            (picture := PIL.Image.open(io.BytesIO(image.data))).load()
            assert picture.size == (image.width, image.height)
            assert picture.get_format_mimetype() == image.media_type


def test_parcels(refusable):
    import pandas

    frame = pandas.DataFrame({"a": [1, 2], "b": pandas.Categorical(["x", None]), "c": [{}, 1]})
    value = [frame, frame["a"].to_numpy(), b"x", datetime.date(2030, 1, 1), {1: 2}]
    parcel = pack(value, "value")
    for chance in rounds(150):
        tree, parts = parcel.tree, [bytes(part) for part in parcel.parts]
        if chance.random() < 0.5:
            tree = altered(chance, [tree])[0]
        else:
            parts[at] = scratched(chance, parts[at := chance.randrange(len(parts))])
        with refusable:
            opened = Parcel.from_bytes(Parcel(tree, parts).as_bytes()).open()
        if not refusable.refusal:
            again = Parcel.from_bytes(pack(opened, "value").as_bytes()).open()
            assert repr(again) == repr(opened)


def test_histories(refusable):
    call = {"id": "c", "function": {"name": "f", "arguments": "{}"}}
    real = [
        {"role": "user", "content": [{"type": "text", "text": "a"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "user", "content": [{"type": "tool_result", "content": "r"}]},
        {"type": "function_call_output", "output": "r"},
    ]
    texts = [each.text for each in read_history(real)]
    for chance in rounds(200):
        history = altered(chance, real)
        with refusable:
            read = read_history(history)
            assert all(each.text.encode() for each in read)
            assert len(read) <= len(history)
            undamaged = [texts[real.index(message)] for message in history if message in real]
            remaining = iter(each.text for each in read)
            assert all(text in remaining for text in undamaged)  # in their order
        if refusal := refusable.refusal:
            blamed = int(re.match(r"history\[(\d+)\]: ", str(refusal))[1])
            assert history[blamed] not in real


def test_skills(tmp_path):
    real, found = b"---\nname: tidy\ndescription: >\n  Tidies a [table].\n---\nText.", []
    for chance in rounds(150):
        (tmp_path / "SKILL.md").write_bytes(scratched(chance, real))
        warnings = []
        listed = Skills([tmp_path], None, warnings.append).listed()
        assert len(listed) + len(warnings) == 1
        assert all(f"{tmp_path / 'SKILL.md'} is left out: " in warning for warning in warnings)
        for name, skill in listed.items():
            assert re.fullmatch(r"[\w-]+", name)
            assert skill["description"] == " ".join(skill["description"].split())
        found += listed
    assert "tidy" in found
