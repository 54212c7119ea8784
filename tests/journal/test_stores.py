"""What every store must do. Each test runs on the folders, and on a real PostgreSQL server."""

import asyncio
import contextlib
import io
import os
import pickle
import subprocess
import sys

import pytest

from addenda import Defer, Reject, events, lab, open_store, tool
from addenda.errors import ConfigError, JournalError, SessionBusyError
from addenda.journal import _bookmarks, _log
from addenda.journal import _sessions as stores
from addenda.journal._store import Need, blob_name
from addenda.loop import Decision
from tests.pictures import showing
from tests.support import DONE, asks_for_gist, in_process, results

pytestmark = pytest.mark.usefixtures("any_store")


def test_lines_saves_letters_and_blobs_come_back_as_they_went():
    store, lines = stores.open_store(), [b"%d \r \xff" % n * 99 for n in range(500)]
    store.create("a", lines[:300])
    with pytest.raises(ConfigError, match="already exists"):
        store.create("a", [b"other"])
    with contextlib.closing(store.lock("a")) as writer:
        with pytest.raises(SessionBusyError):
            stores.open_store().lock("a")
        for line in lines[300:]:
            writer.append(line)
        assert store.append_saves("a", lines)
        assert store.is_locked("a")
    assert not store.is_locked("a")
    assert list(store.read("a")) == [line + b"\n" for line in lines]
    assert next(store.read("a", sum(map(len, lines[:7])) + 7)) == lines[7] + b"\n"
    assert (store.last_line("a"), [s[:-1] for s in store.saves("a")]) == (lines[-1], lines[::-1])
    for letter in (b"first", b"second"):
        store.post("a", letter)
    next(store.letters(["a"]))[1]()
    assert [line.strip() for line, _ in store.letters(["a"])] == [b"second"]
    name = store.put("a", b"blob")
    assert (store.get(name), store.get(name, 3), store.get("../a\0")) == (b"blob", None, None)
    assert (store.renew([name]), store.renew([name, blob_name(b"other")])) == (True, False)
    store.remove("a")
    store.collect()
    assert (store.exists("a"), store.get(name)) == (False, None)


def test_all_that_moves_a_session(any_store, scripted, workspace, home, tmp_path):
    hands_off = []

    def policy(_):
        return Decision(hands_off.pop() if hands_off else "continue", "asked for")

    first = ["n = 1; write('a', 'one')", DONE, "n = 2; write('a', 'two')", DONE]
    with scripted(*first, session_id="s")[0] as agent:
        agent.run("one")
        agent.run("two")
    assert in_process("note", "s", "editor", "line 4").returncode == 0

    def gist(prompt):
        assert asks_for_gist(prompt.messages[-1].text)
        return {"text": "n is set"}

    replies = ["n", "spawn('Add one.', fork=True)", "finish(n + 1)", DONE, gist, "n + 2", DONE]
    agent, model = scripted(*replies, session_id="s", policy=policy)
    agent.undo()
    assert (workspace / "a").read_text() == "one"
    agent.run("three")
    assert (results(model)[1:], agent.session["notes"]) == (["1", "2"], {"editor": "line 4"})
    hands_off.append("hand off")
    agent.run("four")
    assert (results(model)[-1], agent.session_id != "s") == ("3", True)
    agent.close()

    history = lab.load("s")
    assert lab.verify(history).problem is None
    assert in_process("export", "s", tmp_path / "s.addenda").returncode == 0
    assert "finish(n + 1)" in lab.inspector_page(history)  # which only the child's journal has
    history.fork("t2", session_id="forked", files=tmp_path / "files")
    lab.import_session(tmp_path / "s.addenda", session_id="imported")
    assert (tmp_path / "files" / "a").read_text() == "one"
    assert [scripted(session_id=name)[0].get("n") for name in ("forked", "imported")] == [1, 1]
    assert len(stores.open_store().sessions()) == 5
    assert in_process("sessions", "--remove", "s").returncode == 0
    assert {each.id for each in open_store().sessions()} == {"forked", "imported"}
    assert (home / "sessions").exists() == (home / "blobs.1").exists() == (any_store == "folders")


@pytest.fixture
def paying(scripted):
    """Opens the session "s", whose model asks for payments that wait. `paid` has those made."""

    @tool(tag="write")
    def pay(cents: int) -> str:
        open_it.paid.append(cents)
        return "paid"

    def open_it(*replies, **options):
        own = {"session_id": "s", "workspace": None, "tools": [pay], "approve": lambda _: Defer()}
        return scripted(*replies, **own | options)[0]

    open_it.paid = []
    return open_it


def test_every_command_that_reads_a_session(any_store, paying, tmp_path, monkeypatch):
    with paying("n = 1", showing(1), "pay(5)", owner="ada") as agent:
        (request,) = agent.run("one").pending
    monkeypatch.setenv("ADDENDA_STORE", "postgresql://nowhere.invalid/")
    for words in (
        *("sessions", "show s", "diff s start end", "blame s symbols", "verify s", "fork s"),
        *("decide s", "cache compare s", "steer s hello", "replay s", f"inspect s -o {tmp_path}/a"),
    ):
        ran = in_process(*words.split(), "--store", any_store, "--owner", "ada")
        assert (words, ran.returncode) == (words, 0), ran.stderr
    assert request.id in in_process("decide", "s", "--store", any_store, "--owner", "ada").stdout
    assert (
        "unknown session" in in_process("show", "s", "--store", any_store, "--owner", "bob").stderr
    )


def test_owners_share_nothing_and_go_whole(paying, any_store, home, request):
    for owner in ("ada", "bob"):
        with paying(f"mine = '{owner} is my name' * 999", DONE, owner=owner) as agent:
            agent.run(f"I am {owner}, with a secret wish")
    with paying("spawn('Say the wish.', fork=True)", "finish('wish')", DONE, owner="ada") as agent:
        agent.run("again")
    store = open_store()
    store.load("s", owner="ada").fork(session_id="copy")
    assert {(s.owner, s.id) for s in store.sessions()} == {
        ("ada", "s"),
        ("ada", "copy"),
        ("bob", "s"),
    }
    assert store.load("copy").messages[0]["content"].startswith("I am ada")
    with pytest.raises(ConfigError, match="2 owners"):
        store.load("s")
    with pytest.raises(JournalError, match="unknown session"):
        store.load("copy", owner="bob")
    with paying(owner="ada"), pytest.raises(SessionBusyError):
        store.remove(owner="ada")
    assert len(store.sessions(owner="ada")) == 2
    store.remove(owner="ada")
    if any_store == "folders":
        kept = b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file())
    else:
        parts = {"lines": "lines", "blobs": "data", "sessions": "owner::bytea"}
        union = " union all ".join(
            f"select {part} from addenda_{name}" for name, part in parts.items()
        )
        kept = b"".join(
            row[0] for row in request.getfixturevalue("postgres").query(union, any_store)
        )
    assert (b"I am ada" in kept, b"ada is my" in kept, b"I am bob" in kept) == (False, False, True)
    assert paying(owner="bob").get("mine").startswith("bob")


@pytest.mark.parametrize("other", ["ada", "bob"])
def test_what_a_session_needs_to_go_on_is_never_evicted(paying, monkeypatch, other):
    monkeypatch.setenv("ADDENDA_STORE_MB", "1")
    with paying("import os; mine = os.urandom(100_000)", "pay(5)", owner="ada") as agent:
        (request,) = agent.run("pay").pending
    store, stored = stores.open_store(owner=other), []
    store.create("greedy", [])
    for _ in range(30):
        stored.append(store.put("greedy", os.urandom(200_000)))
        store.keep("greedy", filter(None, stored[-1:]), Need.GOING_ON)
    assert sum(map(bool, stored)) == (4 if other == "ada" else 5)  # the rest is refused
    agent = paying(DONE, owner="ada")
    assert (agent.decide(request.id, True).stop_reason, paying.paid) == ("answered", [5])
    assert len(agent.get("mine")) == 100_000


def test_opening_a_full_store_again_gives_it_no_more_room(any_store, monkeypatch):
    monkeypatch.setenv("ADDENDA_STORE_MB", "1")
    stores.open_store().create("s", [])
    for _ in range(40):
        store = stores.open_store()
        for data in (b"in every session", os.urandom(50_000)):
            store.keep("s", filter(None, [store.put("s", data)]), Need.GOING_ON)
    assert store._size() == 20 * 50_000 + len(b"in every session")


@pytest.mark.slow
def test_an_owner_whose_store_is_full_is_told(any_store, scripted, monkeypatch):
    monkeypatch.setenv("ADDENDA_STORE_MB", "2")
    warnings = []
    for _ in range(7):
        with scripted("import os; x = os.urandom(400_000)", DONE, workspace=None)[0] as agent:
            agent.run("go")
        warnings.append("".join(agent.warnings))
    assert "no room" not in warnings[0]
    assert "no room for the variables" in warnings[-1]


def test_several_calls_are_decided_together_or_not_at_all(paying):
    agent = paying("pay(1)", "pay(2)", "pay(3)", DONE)
    first, second, third = [agent.run("pay").pending[-1].id for _ in range(3)]
    with pytest.raises(ConfigError, match="no call"):
        agent.decide({first: True, "unknown": True})
    assert agent.decide({first: True, second: Reject("no"), third: True}).answer == "done"
    assert (paying.paid, agent.pending) == ([1, 3], ())
    with pytest.raises(ConfigError, match="already refused: no"):
        agent.decide(second, True)


@pytest.mark.slow
def test_a_move_that_would_lose_something_is_refused(paying, tmp_path, monkeypatch):
    with paying("import os; x = os.urandom(400_000)", "pay(5)") as agent:
        agent.run("pay")
    (history := lab.load(agent.session_id)).export(file := tmp_path / "moved", move=True)
    with pytest.raises(ConfigError, match="waiting calls"):
        history.export(file, move=True)
    with pytest.raises(ConfigError, match="waiting calls"):
        lab.import_session(file, session_id="other")
    monkeypatch.setenv("ADDENDA_OWNER", "bob")
    monkeypatch.setenv("ADDENDA_STORE_MB", "2")
    for number in range(5):
        with paying(
            "import os; x = os.urandom(400_000)", DONE, session_id=f"n{number}", owner="bob"
        ) as full:
            full.run("go")
    with pytest.raises(JournalError, match="no room"):
        lab.import_session(file)
    assert len(open_store().sessions(owner="bob")) == 5


@pytest.mark.parametrize("move", [True, False])
def test_a_waiting_call_is_paid_once_wherever_the_session_goes(paying, tmp_path, move):
    with paying("n = 7", "pay(5)") as agent:
        (request,) = agent.run("pay").pending
    lab.load("s").export(file := tmp_path / "s.addenda", move=move)
    elsewhere = {"store": "folders", "home": tmp_path / "elsewhere"}
    lab.import_session(file, **elsewhere)
    has_it, lacks_it = (elsewhere, {}) if move else ({}, elsewhere)
    with pytest.raises(ConfigError, match="already refused"):
        paying(DONE, **lacks_it).decide(request.id, True)
    agent = paying(DONE, **has_it)
    assert agent.decide(request.id, True).answer == "done"
    assert (paying.paid, agent.get("n")) == ([5], 7)


def test_a_session_is_read_during_its_turn(paying):
    async def read_meanwhile():
        async for event in agent.stream("hello"):
            if isinstance(event, events.CellEnded):
                return open_store().load("s")
        return None

    agent = paying("print('first')", "import time; time.sleep(5)", DONE)
    history = asyncio.run(read_meanwhile())
    assert history.messages == [{"role": "user", "content": "hello"}]
    assert "first" in [e.result for e in history.events if isinstance(e, events.CellEnded)]


def test_a_long_session_opens_from_its_bookmark(paying, monkeypatch):
    def state_of_opened():
        with paying() as agent:
            log = agent._log
            images = [image.data for image in log.transcript.images]
            facts = vars(log.transcript), vars(log.cache), log.meter.sizes(), images
            return log._since_bookmark, (*facts, agent.session, agent._session.state._patches)

    monkeypatch.setattr(_log, "_RECORDS_A_BOOKMARK", 20)
    edit = "session['memory'].setdefault('a', [0] * 99)[3] += 1"
    with paying(showing(1), edit, edit, "pay(1)", edit, DONE) as agent:
        agent.run("one")
        monkeypatch.setattr(_log, "_RECORDS_A_BOOKMARK", 9999)
        agent.run("two")
    for change in (lambda agent: None, lambda agent: agent.undo("t1/i3")):
        with paying() as agent:
            change(agent)
        read, quick = state_of_opened()
        with monkeypatch.context() as patch:
            patch.setattr(_bookmarks, "_hash_of_code", lambda: b"another version")
            read_without, whole = state_of_opened()
        assert (read < read_without - 20, quick) == (True, whole)


def test_a_bookmark_can_run_nothing(paying, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (tmp_path / "ran",)

    with paying(DONE) as agent:
        agent.run("one")
    data = pickle.dumps(Trap())
    stores.open_store().attach("s", "bookmark.1", io.BytesIO(_bookmarks._seal(data) + data))
    assert (paying().session["turn"], (tmp_path / "ran").exists()) == (1, False)


HOMELESS = """
import os, pwd
def nobody(_): raise KeyError
pwd.getpwuid = nobody
from addenda import Agent
from addenda.models import ScriptedModel
try:
    with Agent(ScriptedModel([{"code": "finish(6 * 7)"}]), workspace=None) as agent:
        print(agent.run("go").value)
except Exception as error:
    print(type(error).__name__, error)
"""


@pytest.mark.slow
def test_a_user_with_no_home(any_store, tmp_path):
    def run(code):
        variables = {
            "TMPDIR": str(tmp_path),
            "ADDENDA_STORE": any_store,
            "ADDENDA_VOCABULARY": "off",
        }
        return subprocess.check_output(
            [sys.executable, "-c", code], env=variables, cwd=tmp_path, text=True
        )

    assert run(HOMELESS) == "42\n"
    no_temp = "import tempfile; tempfile._candidate_tempdir_list = lambda: ['/nonexistent']"
    assert run(no_temp + HOMELESS).startswith("ConfigError no temp folder can be written")


@pytest.mark.parametrize("url", ["", "mysql://localhost/x"])
def test_a_url_that_names_no_store_is_refused(url):
    with pytest.raises(ConfigError, match="postgresql:// URL"):
        open_store(url)
