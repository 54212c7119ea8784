import asyncio
import contextlib
import json
import socket
import threading

import httpx
import pytest

from addenda import lab
from addenda.models import Call, Reply, Route
from tests.support import body

pytestmark = pytest.mark.slow

USERS = [f"user{n:02}" for n in range(20)]


class Obedient:
    """Runs the user's words as a cell, and answers with its result."""

    async def describe(self):
        return Route("script", "obedient")

    async def stream(self, prompt):
        last = prompt.messages[-1]
        call = Call(f"c{len(prompt.messages)}", "python", json.dumps({"code": body(last)}))
        yield Reply(calls=(call,)) if last.kind == "turn" else Reply(body(last))


@contextlib.asynccontextmanager
async def serving(database):
    import uvicorn

    from examples.asgi_app import create_app

    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(create_app(database, Obedient()), log_level="error"))
        running = asyncio.create_task(server.serve([listener]))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        async with httpx.AsyncClient(base_url=url, timeout=100, trust_env=False) as client:
            yield lambda user, code: client.post(f"/users/{user}/chat", content=code)
        server.should_exit = True
        await running


def test_twenty_users_wait_in_their_cells_at_once_and_survive_a_restart(tmp_path, monkeypatch):
    from examples.asgi_app import Shop

    everyone, query = threading.Barrier(len(USERS) + 1, timeout=100), Shop.query

    def held_query(shop, sql, *values):
        if sql.startswith("insert"):
            everyone.wait()
        return query(shop, sql, *values)

    monkeypatch.setattr(Shop, "query", held_query)
    first = "mine = '{0}'; session['memory']['me'] = mine; add_to_cart('pen of {0}')"
    second = "mine, session['memory']['me'], session['user'], session['cart']"

    async def main():
        async with serving(tmp_path / "shop.db") as say:
            turns = asyncio.gather(*(say(user, first.format(user)) for user in USERS))
            while everyone.n_waiting < len(USERS) and not turns.done():
                await asyncio.sleep(0.02)
            refused = [await say(user, "1") for user in (USERS[0], "no such name")]
            everyone.wait()  # on the loop that the turns share
            statuses = [response.status_code for response in (*refused, *await turns)]
            assert statuses == [409, 400] + [200] * len(USERS)
        async with serving(tmp_path / "shop.db") as say:
            for user in USERS[::10]:
                answer = (await say(user, second)).json()["answer"]
                assert eval(answer) == (user, user, user, [f"pen of {user}"])

    asyncio.run(main())
    for user in USERS:
        history = lab.load(f"shop-{user}")
        assert lab.verify(history).ok
        assert [other for other in USERS if other in history.path.read_text()] == [user]
