"""The analytics assistant in a real browser, with a server that is killed and started again."""

import contextlib
import os
import socket
import sqlite3
import subprocess
import sys
import threading
from pathlib import Path

from tests.servers import END, Response, calls, chunk, says

MARKUP = "<img src=x onerror=\"document.title='ran'\"><b id=planted>"
ANALYSIS = """
import matplotlib.pyplot as plt
result = df.groupby('city')[['sold']].sum()
result.plot.bar(); plt.show()
"""


@contextlib.contextmanager
def serving(listener, model_url, folder):
    command = ["-m", "uvicorn", "examples.analytics.app:app", "--fd", str(listener.fileno())]
    settings = {"ADDENDA_MODEL": "chat:m", "ADDENDA_BASE_URL": model_url}
    settings["PYTHONPATH"] = str(Path(__file__).parents[2])
    with subprocess.Popen(
        [sys.executable, *command],
        cwd=folder,
        env=os.environ | settings,
        pass_fds=[listener.fileno()],
    ) as process:
        try:
            yield
        finally:
            process.kill()


def ask(page, question):
    page.fill("#question", question)
    page.click("text=Ask")


def answer(page, number):
    return page.locator(".answer[aria-busy=false]").nth(number).text_content(timeout=90_000)


def test_from_an_upload_to_a_write_that_is_approved_after_a_restart(
    browser, server, tmp_path, closing
):
    listener = closing(socket.create_server(("127.0.0.1", 0)))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
    ada, bob = browser.new_page(), closing(browser.browser.new_context()).new_page()
    (table := tmp_path / "sales.csv").write_text(
        "\ufeffcity,sold\r\nOslo,2\r\n=1+1,-3\r\nOslo,5\r\n"
    )
    seen = threading.Event()

    def slowly():
        yield chunk(content="Oslo sold ")
        seen.wait(60)
        yield from (chunk(content=f"most. {MARKUP}"), chunk("stop"), END)

    with serving(listener, server.url, tmp_path):
        ada.goto(url, timeout=90_000)
        ada.set_input_files("#file", table)
        ada.wait_for_selector("text=3 rows")
        server.responses = [calls(ANALYSIS), Response(slowly())]
        ask(ada, "Which city sold most?")
        ada.wait_for_selector("text=Oslo sold", timeout=90_000)
        seen.set()
        assert answer(ada, 0) == f"Oslo sold most. {MARKUP}"
        assert (ada.locator("#planted").count(), ada.title()) == (0, "Analytics assistant")
        assert ada.locator("img").evaluate("i => i.decode().then(() => i.naturalWidth)") > 300
        with ada.expect_download() as download:
            ada.click("text=Download")
        assert download.value.path().read_text() == "city,sold\n'=1+1,-3\nOslo,7\n"

        server.responses = [calls("save_table('totals', result)")]
        ask(ada, "Save it.")
        answer(ada, 1)
        (request,) = ada.request.get(f"{url}pending").json()
    assert not list(tmp_path.rglob("*.db"))

    with serving(listener, server.url, tmp_path):
        bob.goto(url, timeout=90_000)
        assert bob.request.get(f"{url}result.csv").status == 404
        assert "could not" in bob.request.post(f"{url}pending/{request['id']}/allow").text()
        server.responses = [calls("df"), says("You have no table."), says("Saved.")]
        ask(bob, "What is in my table?")
        answer(bob, 0)
        assert b"NameError" in server.requests[-1].raw
        assert b"Oslo" not in server.requests[-1].raw

        ada.reload()
        assert ada.text_content("#pending code").startswith('save_table("totals", ')
        ada.click("text=Allow")
        assert (answer(ada, 0), ada.text_content("#pending")) == ("Saved.", "")
    (database,) = tmp_path.rglob("*.db")
    with contextlib.closing(sqlite3.connect(database)) as db:
        assert db.execute("select sold from totals").fetchall() == [(-3,), (7,)]
