"""Like `test_fuzz`, for what users bring from elsewhere: exports, logs, images, skills and data."""

import contextlib
import datetime
import io
import json
import shutil
import zipfile
import zlib
from pathlib import Path

import pandas
import PIL.Image
import pytest

from addenda import Agent, Tracker, lab
from addenda.context._data._images import image_of
from addenda.context._data._parcels import Parcel, pack
from addenda.context._messages import Message, Place
from addenda.errors import AddendaError
from addenda.lab._audit._explaining import as_csv, as_page, headline
from addenda.lab._audit._what_if import what_if
from addenda.loop._session._history import read_history
from addenda.loop._skills import Skills
from addenda.loop._window._images import read_images
from addenda.models import Reply, ScriptedModel
from addenda.renderers._dialects._dialects import DIALECT_2
from addenda.renderers._replies._reading import Accepted, Expecting, read_reply
from addenda.workspace._trees import _read_listing
from tests.lab import test_bills as bills
from tests.mutation import (
    altered,
    as_lines,
    assert_whole_lines_kept,
    damaged_lines,
    rounds,
    scratched,
    scratched_text,
)

STORED = Path(__file__).parent / "formats" / "2-every-event"


def test_journals_with_every_event(home, refusable):
    shutil.copytree(STORED, home, dirs_exist_ok=True)
    real = (path := home / "sessions/shop/journal.jsonl").read_bytes()
    for chance in rounds(12):
        path.write_bytes(data := damaged_lines(chance, real))
        for read in (lab.verify, lab.steps, lab.inspector_page, lab.History.file_diff):
            with refusable:
                read(lab.load("shop"))
        with (
            refusable,
            Agent(ScriptedModel([{"text": "ok"}]), session_id="shop", workspace=None) as agent,
        ):
            agent.undo()
            agent.run("go on")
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
        with refusable:
            lab.load(lab.import_session(path, home=(home := tmp_path / str(number))), home=home)
        assert not list(tmp_path.glob("*/import-*"))


def test_lists_of_a_workspace(refusable):
    files = {"a": {"kind": "file", "mode": 420, "size": 1}, "b": {"kind": "link", "content": "a"}}
    for chance in rounds(100):
        data = zlib.compress(json.dumps(altered(chance, [{"files": files}])[0]).encode())
        with refusable:
            tree = _read_listing(scratched(chance, data) if chance.random() < 0.2 else data)
            assert all(state.kind in ("file", "link", "folder") for state in tree.values())


@pytest.mark.parametrize(
    "form", [bills.pi, bills.claude_code, bills.codex, bills.litellm, bills.otlp]
)
def test_other_agents_logs(form, tmp_path, refusable):
    real = as_lines(*form(bills.EXPIRY))
    for chance in rounds(40):
        (path := tmp_path / "log").write_bytes(damaged_lines(chance, real))
        with refusable:
            report = lab.audit(path)
            assert all([headline(report), as_csv(report), as_page(report, "log")])
            what_if(report, {})


def test_dumps_of_a_tracker(refusable):
    real = json.loads((STORED / "tracker.json").read_bytes())
    for chance in rounds(200):
        with refusable:
            tracker = Tracker.load(json.dumps(altered(chance, [real])[0]))
            tracker.update({"cart": []})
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
            DIALECT_2.advance(json.loads(json.dumps(before)), message)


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
        with contextlib.suppress(AddendaError):
            image_of(data)  # as the host reads a cell's
        with refusable:
            PIL.Image.open(io.BytesIO(read_images([data])[0].data)).load()


def test_parcels(refusable):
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
            Parcel.from_bytes(Parcel(tree, parts).as_bytes()).open()


def test_histories(refusable):
    call = {"id": "c", "function": {"name": "f", "arguments": "{}"}}
    real = [
        {"role": "user", "content": [{"type": "text", "text": "a"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "user", "content": [{"type": "tool_result", "content": "r"}]},
        {"type": "function_call_output", "output": "r"},
    ]
    for chance in rounds(200):
        with refusable:
            assert all(each.text.encode() for each in read_history(altered(chance, real)))


def test_skills(tmp_path):
    real, found = b"---\nname: tidy\ndescription: >\n  Tidies a [table].\n---\nText.", []
    for chance in rounds(150):
        (tmp_path / "SKILL.md").write_bytes(scratched(chance, real))
        warnings = []
        listed = Skills([tmp_path], None, warnings.append).listed()
        assert len(listed) + len(warnings) == 1
        found += listed
    assert "tidy" in found
