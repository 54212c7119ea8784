"""What only a store in PostgreSQL has: leases, outages, and hosts that share nothing else."""

import concurrent.futures
import shutil
import threading

import pytest

from addenda import Defer, lab, open_store, tool
from addenda.errors import ConfigError, JournalError, SessionBusyError
from addenda.journal._postgres import _database
from tests.journal.replicas import survive
from tests.models.strict import Say
from tests.postgres import PASSWORD
from tests.support import DONE, in_process


@pytest.fixture(autouse=True)
def url(postgres, monkeypatch):
    monkeypatch.setenv("ADDENDA_STORE", url := postgres.new_database())
    return url


def test_a_host_whose_session_was_taken_over_can_do_nothing_more(
    scripted, postgres, url, monkeypatch
):
    @tool(tag="write")
    def pay() -> None:
        paid.append(1)

    paid, options = [], {"session_id": "s", "workspace": None, "tools": [pay]}
    stale, _ = scripted("n = 1", "pay()", DONE, approve=lambda _: Defer(), **options)
    (request,) = stale.run("pay").pending
    stale.get("n")
    with pytest.raises(SessionBusyError):
        scripted(**options)
    postgres.query("update addenda_sessions set writer = null", url)  # as when its lease runs out
    newer, _ = scripted("n = 2", DONE, **options)
    with pytest.raises(JournalError, match="taken over"):
        stale.decide(request.id, True)
    assert paid == []
    newer.decide(request.id, True)
    stale.close()
    with pytest.raises(SessionBusyError):
        scripted(**options)
    newer.close()
    assert (paid, scripted(**options)[0].get("n")) == ([1], 2)


def test_the_writes_of_a_host_that_was_taken_over_can_be_undone(scripted, postgres, url, workspace):
    def lose_lease() -> None:
        postgres.query("update addenda_sessions set writer = null", url)

    cell = "lose_lease(); open('new', 'w').close()"
    stale, _ = scripted(cell, DONE, session_id="s", tools=[lose_lease])
    with stale, pytest.raises(JournalError, match="taken over"):
        stale.run("go")
    assert (workspace / "new").exists()
    scripted(session_id="s")[0].undo()
    assert not (workspace / "new").exists()


def test_a_database_that_is_away_costs_a_wait(scripted, postgres):
    def outage() -> None:
        postgres.crash()
        back.start()

    back = threading.Timer(1.5, postgres.start)
    with scripted("n = 1; outage()", "n += 1", DONE, session_id="s", tools=[outage])[0] as agent:
        assert agent.run("go").answer == "done"
    back.join()
    assert scripted(session_id="s")[0].get("n") == 2


def test_a_new_host_waits_for_one_that_is_not_yet_taking_connections(postgres, monkeypatch):
    def restart():
        postgres.crash()
        postgres.start()

    monkeypatch.setattr(_database, "_FIRST_PATIENCE_SECONDS", 0.1)
    with postgres.refusing_connections():
        (back := threading.Timer(1, restart)).start()
        try:
            assert list(open_store().sessions()) == []
        finally:
            back.join()


def test_one_that_stays_away_is_an_error_that_loses_nothing(scripted, postgres, monkeypatch):
    agent, _ = scripted(DONE, DONE, workspace=None)
    agent.run("one")
    monkeypatch.setattr(_database, "PATIENCE_SECONDS", 0.2)
    postgres.crash()
    try:
        with pytest.raises(JournalError, match="cannot be used"):
            agent.append("remember this")
    finally:
        postgres.start()
    agent.run("two")
    assert "remember this" in [
        message["content"] for message in lab.load(agent.session_id).messages
    ]


def test_many_open_sessions_share_a_few_connections(scripted, postgres, url):
    with concurrent.futures.ThreadPoolExecutor(20) as pool:  # which also make the tables at once
        list(pool.map(lambda _: scripted(workspace=None), range(60)))
    ours = "select count(*) from pg_stat_activity where datname = current_database()"
    assert postgres.query(ours, url)[0][0] <= 9


def test_a_session_moves_with_the_same_bytes(make_agent, strict, tmp_path):
    options = {"base_url": strict.url, "session_id": "s", "workspace": None}
    strict.responses = [Say(cells=("n = 41",), thinking="hm"), Say("one"), Say("two")]
    for host in ("a", "b"):
        with make_agent(strict.spec, home=tmp_path / host, **options) as agent:
            agent.run("go")
            assert agent.get("n") == 41
    history = lab.load("s")
    assert [history.request(step) for step in ("t1/i2", "t2/i1")] == [
        r.raw for r in strict.requests[-2:]
    ]
    assert history.prompt("t2/i1").extends(history.prompt("t1/i2"))


def test_a_workspace_that_is_not_the_sessions_is_refused(scripted, workspace, tmp_path):
    with scripted("write('a', 'one')", DONE, session_id="s")[0] as agent:
        agent.run("go")
    workspace.rename(volume := tmp_path / "volume")
    workspace.mkdir()
    for other in (workspace, volume, None):
        with pytest.raises(ConfigError, match="the workspace of the session s is"):
            scripted(session_id="s", workspace=other)
    shutil.rmtree(workspace)
    volume.rename(workspace)
    scripted(session_id="s", home=tmp_path / "another host")[0].undo()
    assert not (workspace / "a").exists()


def test_the_password_is_a_key(scripted, url, postgres):
    def settings() -> str:
        return f"it is {PASSWORD}"

    agent, _ = scripted("len(settings())", DONE, tools=[settings], store=open_store(url))
    agent.run("go")
    assert PASSWORD not in repr([lab.load(agent.session_id).records, open_store(url)])
    for bad in (
        url + "_gone",
        url.replace("@", "@x@"),
        url.replace("@", "/x@"),
        url.replace("@", "%zz@"),
        url[1:],
    ):
        ran = in_process("sessions", "--store", bad)
        assert (ran.returncode > 0, "sesame" in ran.stderr, "Traceback" in ran.stderr) == (
            True,
            False,
            False,
        )


def test_tables_of_a_later_version_are_left_alone(postgres, url):
    postgres.query("create table addenda_format as select generate_series(1, 9) version", url)
    with pytest.raises(JournalError, match="has format 9"):
        open_store().sessions()


def test_replicas_that_are_killed_and_paused(postgres, url, tmp_path):
    outcome = survive(postgres, url, tmp_path, sessions=6, seconds=12)
    assert (
        min(outcome["payments made"], outcome["kills"], outcome["pauses"], outcome["restarts"]) > 0
    )
