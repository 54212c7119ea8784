import asyncio
import contextlib
import json
import socket

import httpx
import uvicorn

from addenda import lab
from addenda.models import Call, Reply, Route
from examples.asgi_app import create_app
from tests.support import body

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
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(create_app(database, Obedient()), log_level="error"))
        running = asyncio.create_task(server.serve([listener]))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        async with httpx.AsyncClient(base_url=url, timeout=100, trust_env=False) as client:

            async def say(user, code):
                return (await client.post(f"/users/{user}/chat", content=code)).json()["answer"]

            yield lambda code: asyncio.gather(*(say(user, code.format(user)) for user in USERS))
        server.should_exit = True
        await running


def test_twenty_users_at_once_across_a_restart(tmp_path, home):
    database = tmp_path / "shop.db"

    async def main():
        async with serving(database) as all_say:
            await all_say("mine = '{0}'; session['memory']['me'] = mine; add_to_cart('pen of {0}')")
        async with serving(database) as all_say:
            return await all_say("mine, session['memory']['me'], session['user'], session['cart']")

    assert [eval(answer) for answer in asyncio.run(main())] == [
        (u, u, u, [f"pen of {u}"]) for u in USERS
    ]
    for user in USERS:
        history = lab.load(f"shop-{user}")
        assert lab.verify(history).ok
        assert [other for other in USERS if other in history.path.read_text()] == [user]


def test_twenty_turns_wait_in_their_cells_at_once_without_blocking_the_loop(scripted):
    async def main():
        barrier = asyncio.Barrier(len(USERS))

        async def meet():
            await barrier.wait()  # only a running loop can release them

        agents = [scripted("finish(meet() or 'met')", tools=[meet])[0] for _ in USERS]
        return await asyncio.gather(*(agent.arun("go") for agent in agents))

    assert {turn.answer for turn in asyncio.run(main())} == {"met"}
