"""The analytics assistant in a real browser, with a server that is killed and started again."""

import contextlib
import io
import os
import socket
import sqlite3
import subprocess
import sys
import threading
from pathlib import Path

import openpyxl
import pandas as pd
import pytest

from examples.analytics.tables import as_csv, read_table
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
    page.wait_for_selector("#talk[aria-busy=false]", state="attached", timeout=90_000)
    page.fill("#question", question)
    page.click("text=Ask")


def last_words(page):
    page.wait_for_selector("#talk[aria-busy=false]", state="attached", timeout=90_000)
    return page.locator("#talk p").last.text_content()


def test_from_an_upload_to_a_write_that_is_approved_after_a_restart(
    browser, server, tmp_path, closing, postgres, monkeypatch
):
    monkeypatch.setenv("ADDENDA_STORE", postgres.new_database())
    listener = closing(socket.create_server(("127.0.0.1", 0)))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
    ada, bob = browser.new_page(), closing(browser.browser.new_context()).new_page()
    table, seen = tmp_path / "sales.csv", threading.Event()
    table.write_text("Sales;\r\ncity;sold\r\nOslo;2,5\r\n=1+1;-3\r\nOslo;5\r\n")

    def slowly(words):
        yield chunk(content=words)
        seen.wait(60)
        yield from (chunk(content=f"most. {MARKUP}"), chunk("stop"), END)

    with serving(listener, server.url, tmp_path):
        ada.goto(url, timeout=90_000)
        ada.set_input_files("#file", table)
        ada.wait_for_selector("text=3 rows of city, sold")
        server.responses = [calls(ANALYSIS), Response(slowly("Oslo sold "))]
        ask(ada, "Which city sold most?")
        ada.wait_for_selector("text=Oslo sold", timeout=90_000)
        assert "Which city" in ada.request.get(f"{url}history").text()  # during the answer
        table.write_text("city,sold\nRome,9\n")
        ada.set_input_files("#file", table)  # the same file again, and during the answer too
        ada.wait_for_selector("text=1 rows of")
        seen.set()
        assert last_words(ada) == f"Oslo sold most. {MARKUP}"
        assert (ada.locator("#planted").count(), ada.title()) == (0, "Analytics assistant")
        with ada.expect_download() as download:
            ada.click("text=Download")
        assert download.value.path().read_text("utf-8-sig") == "city,sold\n'=1+1,-3.0\nOslo,7.5\n"

        server.responses = [calls("print(df); save_table('totals', result)")]
        ask(ada, "Save it.")
        ada.wait_for_selector("text=Allow", timeout=90_000)
        (request,) = ada.request.get(f"{url}history").json()["interrupts"]

    with serving(listener, server.url, tmp_path):
        bob.goto(url, timeout=90_000)
        assert bob.request.get(f"{url}result.csv").status == 404
        resume = [{"interruptId": request["id"], "status": "resolved", "payload": True}]
        run = {"threadId": "main", "runId": "1", "messages": [], "resume": resume}
        assert "RUN_ERROR" in bob.request.post(f"{url}agent", data=run).text()
        server.responses = [calls("df"), says("You have no table."), Response("{}", status=401)]
        ask(bob, "What is in my table?")
        assert (last_words(bob), bob.locator("#talk *").count()) == ("You have no table.", 2)
        assert b"NameError" in server.requests[-1].raw
        assert b"Oslo" not in server.requests[-1].raw

        ada.reload()
        assert ada.text_content("#pending code").startswith('save_table("totals", ')
        assert "Oslo sold most" in ada.text_content("#talk")
        assert ada.locator("img").evaluate("i => i.decode().then(() => i.naturalWidth)") > 300
        ada.click("text=Allow")
        assert "not finished" in last_words(ada)  # the model fails, but the write was made
        assert ada.text_content("#saved") == "Saved: totals, 2 rows."
        assert b"Rome" in server.requests[-1].raw
        server.responses = [calls("save_table('totals', result)"), says("Saved again.")]
        ask(ada, "Again.")
        ada.click("text=Allow", timeout=90_000)
        ada.wait_for_selector("text=Saved again.", timeout=90_000)
        seen.clear()
        server.responses = [Response(slowly("Half an "))]
        ask(ada, "More?")
        ada.wait_for_selector("text=Half an", timeout=90_000)
        listener.close()
    seen.set()
    assert "connection was lost" in last_words(ada)
    saved = [sqlite3.connect(path) for path in tmp_path.rglob("tables.db")]
    rows = [
        db.execute("select * from totals").fetchall()
        for db in saved
        if db.execute("pragma table_info(totals)").fetchall()
    ]
    assert rows == [[("=1+1", -3), ("Oslo", 7.5)]]
    for db in saved:
        db.close()


ROWS = [["Müller & Söhne", "01234", "NA", 1200.5], ["Zoë", "99999", "DE", -3.0]]
GERMAN = "name;zip;country;total\r\nMüller & Söhne;01234;NA;1.200,50\r\n;;;\r\nZoë;99999;DE;-3\r\n"
ENGLISH = 'name,zip,country,total\r\nMüller & Söhne,01234,NA,"1,200.50"\r\nZoë,99999,DE,-3\r\n\r\n'


def workbook(*sheets):
    book, data = openpyxl.Workbook(write_only=True), io.BytesIO()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(data)
    return data.getvalue()


@pytest.mark.parametrize(
    "data",
    [
        f"Umsätze für 2024;;;\r\n;;;\r\n{GERMAN}".encode("cp1252"),
        f"sep=;\r\n{GERMAN}".encode("utf-8-sig"),
        GERMAN.replace(";", "\t").encode("utf-16"),
        f"Sales, by customer\r{ENGLISH}".replace(
            "Sales, by customer", '"Sales, by customer"'
        ).encode(),
        workbook([["Sales"], [], ["name", "zip", "country", "total"], *ROWS], []),
    ],
    ids=range(5),
)
def test_files_as_excel_saves_them(data):
    table = read_table(data)
    assert (list(table), table.to_numpy().tolist()) == (["name", "zip", "country", "total"], ROWS)


@pytest.mark.parametrize(
    ("data", "columns"),
    [
        (b",Sales\nNorth,10\nSouth,20\n", {"column 1": ["North", "South"], "Sales": [10, 20]}),
        ("Betrag\n1,50 €\n2,25 €\n".encode(), {"Betrag": ["1,50 €", "2,25 €"]}),
        (b"PK,a,a\n1,2,3\n", {"PK": [1], "a": [2], "a 3": [3]}),
        (b"Sales;;\ncity;2023;2024\nOslo;1;2\n", {"city": ["Oslo"], "2023": [1], "2024": [2]}),
        (b"a\n" + b"x\n" * 200_000 + "ë".encode(), {"a": ["x"] * 200_000 + ["ë"]}),
    ],
    ids=range(5),
)
def test_no_row_is_taken_for_a_title(data, columns):
    assert read_table(data).to_dict("list") == columns


def test_one_column_with_decimal_commas():
    assert list(read_table(b"total\r\n1200,50\r\n3,25\r\n")["total"]) == [1200.5, 3.25]


@pytest.mark.parametrize(
    ("data", "why"),
    [
        (b"", "empty"),
        (b"a,b\n1,2\n1,2\n1,2,3\n", "row 4 has more cells"),
        (b'a,b\n"1,2\n', "quotes"),
        (b"a\tb\nx\t1,200\n", "decimal point or a comma"),
        (b"PK\x03\x04", "damaged"),
        (workbook([["a"]], [["b"]]), "2 sheets"),
        (b"Monat;Menge\n12.2026;1.200\n", "decimal point or a comma"),
        (b"Date:,31/12/2026,\na,b,c\n1,2,3\n", "row 1 is neither"),
        ("Miasto;Kwota\nŁódź;1\nGdańsk;2\n".encode("cp1250"), "CSV UTF-8"),
        (workbook([["Amount"], [10], [30, "check this"], [40]]), "row 3 has more cells"),
    ],
    ids=range(10),
)
def test_a_file_that_cannot_be_read_says_why(data, why):
    with pytest.raises(ValueError, match=why):
        read_table(data)


def test_row_labels_are_kept():
    table = pd.DataFrame({"city": ["a", "a", "b"], "n": [1, 2, 4]})
    assert as_csv(table.describe()).startswith("\ufeffindex,n\ncount,3.0\n")
    assert as_csv(table.groupby("city").agg({"n": ["sum"]})) == "\ufeffcity,n sum\na,3\nb,4\n"
    assert as_csv(table[table.n > 2]) == "\ufeffcity,n\nb,4\n"
