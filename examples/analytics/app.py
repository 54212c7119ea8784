"""Upload a table, ask about it, see the chart, download the result and approve a write.

    pip install 'addenda[ag-ui,data,postgres]' pandas matplotlib openpyxl uvicorn
    ADDENDA_MODEL=... ADDENDA_STORE=postgresql://... uvicorn examples.analytics.app:app

Any replica can take any request, if all share the store and the warehouse's folder. Without
ADDENDA_STORE, sessions are kept on this machine. A user is a random cookie; a real application
would authenticate.
"""

import asyncio
import contextlib
import re
import secrets
import sqlite3
from pathlib import Path

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.responses import FileResponse, JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from addenda import events, open_store
from addenda.adapters.ag_ui import endpoint
from addenda.errors import SessionBusyError, StateError
from examples.analytics.assistant import open_assistant, open_for_run
from examples.analytics.tables import as_csv, read_table, with_labels

FOLDER = Path("analytics-data")
SESSION = "thread-main"  # that of the page's one thread
MOST_BYTES = 50_000_000


class Warehouse:
    """One user's newest upload, and the tables that they have saved."""

    def __init__(self, request):
        if not re.fullmatch("[0-9a-f]{32}", user := request.cookies.get("user", "")):
            raise HTTPException(401, "open the page first")
        self.user, self._folder = user, FOLDER / user
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        # It is fixed here, so that one which comes during an answer waits for the next.
        with self._database("uploads") as db:
            db.execute("create table if not exists uploads (about, content)")
            newest = db.execute("select rowid, about from uploads order by rowid desc").fetchone()
        self.upload = newest and {"number": newest[0], "about": newest[1]}

    def add_upload(self, data):
        table = read_table(data)
        about = f"{len(table):,} rows of {', '.join(table.columns)}"[:300]
        with self._database("uploads") as db:
            db.execute("insert into uploads values (?, ?)", (about, data))
        return about

    def uploaded_table(self):
        with self._database("uploads") as db:
            found = db.execute(
                "select content from uploads where rowid = ?", [self.upload["number"]]
            )
            return read_table(found.fetchone()[0])

    def save(self, name, table):
        with self._database("tables") as db:  # by way of a draft, so that a failure loses nothing
            count = with_labels(table).to_sql(" draft", db, if_exists="replace", index=False)
            db.execute("begin")
            db.execute(f"drop table if exists {quoted(name.strip())}")
            db.execute(f'alter table " draft" rename to {quoted(name.strip())}')
        return f"saved {count} rows"

    def contents(self):
        """What the model and the page are both told."""
        with self._database("tables") as db:
            names = [
                name for (name,) in db.execute("select name from sqlite_master") if name != " draft"
            ]
            rows = {n: db.execute(f"select count(*) from {quoted(n)}").fetchone()[0] for n in names}
        return {"upload": self.upload, "saved": rows}

    @contextlib.contextmanager
    def _database(self, name):
        with contextlib.closing(sqlite3.connect(self._folder / f"{name}.db", timeout=60)) as db, db:
            yield db


def quoted(name):
    return '"{}"'.format(name.replace('"', '""'))


def page(request):
    response = FileResponse(Path(__file__).with_name("page.html"))
    if "user" not in request.cookies:
        response.set_cookie("user", secrets.token_hex(16), httponly=True, samesite="strict")
    return response


async def upload(request):
    warehouse, body = await asyncio.to_thread(Warehouse, request), bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MOST_BYTES:
            raise HTTPException(413, f"That file has more than {MOST_BYTES:,} bytes.")
    try:
        return PlainTextResponse(await asyncio.to_thread(warehouse.add_upload, bytes(body)))
    except ValueError as error:
        raise HTTPException(400, f"That file was not taken: {error}.") from None


def history(request):
    """All that the page shows. It is read from the store, so it never waits for an answer."""
    warehouse, store, shown, pending = Warehouse(request), open_store(), [], {}
    if any(session.id == SESSION for session in store.sessions(owner=warehouse.user)):
        pending = (stored := store.load(SESSION, owner=warehouse.user)).pending
        for event in stored.events:
            match event:
                case events.TurnStarted(text=text, by="user"):
                    shown.append({"kind": "question", "text": text})
                case events.CellEnded(images=images):
                    shown += ({"kind": "image", "text": image.url} for image in images)
                case events.TurnEnded(stop_reason="answered", answer=answer):
                    shown.append({"kind": "answer", "text": answer})
                case events.TurnEnded(stop_reason=reason) if reason != "waiting":
                    shown.append({"kind": "problem", "text": "This answer was not finished."})
    interrupts = [{"id": id, "message": action} for id, action in pending.items()]
    return JSONResponse({"shown": shown, "interrupts": interrupts, "state": warehouse.contents()})


def download(request):
    try:
        with open_assistant(SESSION, Warehouse(request)) as agent:
            text = as_csv(agent.get("result"))
    except SessionBusyError:
        raise HTTPException(409, "Wait until the answer is finished.") from None
    except (StateError, ValueError):
        raise HTTPException(404, "There is no table to download yet.") from None
    headers = {"content-disposition": 'attachment; filename="result.csv"'}
    return Response(text, headers=headers, media_type="text/csv")


agent = endpoint(lambda run: open_for_run(run, Warehouse(run.request)))
app = Starlette(
    routes=[
        Route("/", page),
        Route("/agent", agent, methods=["POST"]),
        Route("/table", upload, methods=["PUT"]),
        Route("/history", history),
        Route("/result.csv", download),
    ]
)
