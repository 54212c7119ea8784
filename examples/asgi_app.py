"""An agent for each user of a web application, with that user's own live state and tools.

    ADDENDA_MODEL=... uvicorn examples.asgi_app:app
    curl localhost:8000/users/ada/chat -d "put a pen in my cart"

Each request resumes the user's session and closes it again, so an idle user costs no process, and
any worker of the server can take the next request.
It takes the user's name from the path; a real application would authenticate.
"""

import asyncio
import contextlib
import logging
import sqlite3

from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from addenda import AddendaError, Agent
from addenda.errors import ConfigError, SessionBusyError


class Shop:
    def __init__(self, path):
        self.path = path
        self.query("create table if not exists cart(user, item)")

    def query(self, sql, *values):
        with contextlib.closing(sqlite3.connect(self.path, timeout=60)) as db, db:
            return [row[0] for row in db.execute(sql, values)]

    def open_agent(self, user, model):
        def add_to_cart(item: str) -> None:
            """Put an item in the user's cart."""
            self.query("insert into cart values (?, ?)", user, item)

        async def state():
            items = await asyncio.to_thread(
                self.query, "select item from cart where user = ?", user
            )
            return {"user": user, "cart": items}

        return Agent(
            model,
            session_id=f"shop-{user}",
            workspace=None,
            builtins=False,
            tools=[add_to_cart],
            context=state,
        )


def create_app(database="shop.db", model=None):
    async def chat(request):
        user, text = request.path_params["user"], (await request.body()).decode(errors="replace")
        try:
            # Opening an agent reads its journal, so not on the event loop.
            async with await asyncio.to_thread(request.state.shop.open_agent, user, model) as agent:
                turn = await agent.arun(text)
        except SessionBusyError:
            return JSONResponse({"error": "your last message is still being answered"}, 409)
        except AddendaError as error:
            logging.error("%s", error)  # it may name the server's paths and addresses
            status = 400 if isinstance(error, ConfigError) else 503
            return JSONResponse({"error": "that could not be answered"}, status)
        return JSONResponse({"answer": turn.answer, "stop_reason": turn.stop_reason})

    @contextlib.asynccontextmanager
    async def lifespan(_):
        yield {"shop": await asyncio.to_thread(Shop, database)}

    return Starlette(
        routes=[Route("/users/{user}/chat", chat, methods=["POST"])], lifespan=lifespan
    )


app = create_app()
