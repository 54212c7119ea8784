"""Upload a table, ask about it, see the chart, download the result and approve a write.

    pip install 'addenda[data]' pandas matplotlib starlette uvicorn
    ADDENDA_MODEL=... uvicorn examples.analytics.app:app

Each request opens the user's session and closes it again, so the server can restart at any time.
A user is a random cookie; a real application would authenticate.
"""

import asyncio
import contextlib
import io
import json
import logging
import re
import secrets
import sqlite3
import weakref
from pathlib import Path

import pandas as pd
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.responses import FileResponse, JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from addenda import AddendaError, Reject, events
from addenda.errors import StateError
from examples.analytics.assistant import open_assistant

MOST_BYTES = 50_000_000
FORMULA = r"^(?=[=+\-@\t\r])"  # how a text starts that a spreadsheet would run


class Warehouse:
    """A database for each user, and the upload that their assistant has yet to be given."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def upload_path(self, user):
        self.folder.mkdir(0o700, exist_ok=True)
        return self.folder / f"{user}.parquet"

    def save(self, user, name, table):
        with contextlib.closing(sqlite3.connect(self.folder / f"{user}.db")) as db:
            return f"saved {table.to_sql(name, db, if_exists='append', index=False)} rows"


def user_of(request):
    if not re.fullmatch("[0-9a-f]{32}", user := request.cookies.get("user", "")):
        raise HTTPException(401, "open the page first")
    return user


async def body_of(request):
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MOST_BYTES:
            raise HTTPException(413, f"that has more than {MOST_BYTES:,} bytes")
    return bytes(body)


@contextlib.asynccontextmanager
async def assistant_of(request):
    """One request of a user's at a time. Opening an agent reads its journal, so in a thread."""
    state, user = request.app.state, user_of(request)
    async with (
        state.locks.setdefault(user, asyncio.Lock()),
        await asyncio.to_thread(open_assistant, state.model, user, state.warehouse) as agent,
    ):
        yield agent


def waiting(requests):
    return [{"id": request.id, "action": request.action} for request in requests]


def streamed(request, take_turn):
    """A line of JSON for each piece of the answer, and then one for the whole turn."""
    user_of(request)  # while a refusal can still be the response
    lines = asyncio.Queue()

    def on_event(event):
        if isinstance(event, events.TextStreamed) and event.kind == "text":
            lines.put_nowait({"piece": event.text})

    async def work():
        outcome = {"answer": "That could not be answered."}
        try:
            async with assistant_of(request) as agent:
                turn = await take_turn(agent, on_event)
            outcome = {
                "answer": turn.answer or turn.error or "",
                "images": [image.url for image in turn.images],
                "pending": waiting(turn.pending),
            }
        except AddendaError as error:
            logging.error("%s", error)  # it may name the server's paths and addresses
        finally:
            lines.put_nowait(outcome)

    async def body():
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(work())
            while "piece" in (line := await lines.get()):
                yield json.dumps(line) + "\n"
            yield json.dumps(line) + "\n"

    return StreamingResponse(body(), media_type="application/x-ndjson")


async def page(request):
    response = FileResponse(Path(__file__).with_name("page.html"))
    if "user" not in request.cookies:
        response.set_cookie("user", secrets.token_hex(16), httponly=True, samesite="strict")
    return response


async def upload(request):
    path = request.app.state.warehouse.upload_path(user_of(request))
    file = io.BytesIO(await body_of(request))
    try:
        table = await asyncio.to_thread(pd.read_csv, file, low_memory=False)
    except ValueError as error:
        raise HTTPException(400, f"that is not a CSV file in UTF-8: {error}") from None
    await asyncio.to_thread(table.to_parquet, path)
    return Response(f"{len(table):,} rows", media_type="text/plain")


async def ask(request):
    path = request.app.state.warehouse.upload_path(user_of(request))
    question = (await body_of(request)).decode(errors="replace")

    async def take_turn(agent, on_event):
        new = {"df": await asyncio.to_thread(pd.read_parquet, path)} if path.exists() else {}
        turn = await agent.arun(question, variables=new, on_event=on_event)
        if new:
            path.unlink()
        return turn

    return streamed(request, take_turn)


async def pending(request):
    async with assistant_of(request) as agent:
        return JSONResponse(waiting(agent.pending))


async def decide(request):
    call, allowed = request.path_params["id"], request.path_params["answer"] == "allow"
    answer = allowed or Reject("they do not want it saved")
    return streamed(request, lambda agent, on_event: agent.adecide(call, answer, on_event=on_event))


async def download(request):
    try:
        async with assistant_of(request) as agent:
            table = pd.DataFrame(await agent.aget("result"))
    except (StateError, ValueError):
        raise HTTPException(404, "there is no table to download yet") from None
    if any(table.index.names):
        table = table.reset_index(allow_duplicates=True)
    table = table.map(as_text).rename(columns=as_text)
    headers = {"content-disposition": 'attachment; filename="result.csv"'}
    return Response(table.to_csv(index=False), headers=headers, media_type="text/csv")


def as_text(value):
    return re.sub(FORMULA, "'", value) if isinstance(value, str) else value


def create_app(folder="analytics-data", model=None):
    app = Starlette(
        routes=[
            Route("/", page),
            Route("/table", upload, methods=["PUT"]),
            Route("/ask", ask, methods=["POST"]),
            Route("/pending", pending),
            Route("/pending/{id}/{answer}", decide, methods=["POST"]),
            Route("/result.csv", download),
        ],
    )
    app.state.model, app.state.warehouse = model, Warehouse(folder)
    app.state.locks = weakref.WeakValueDictionary()
    return app


app = create_app()
