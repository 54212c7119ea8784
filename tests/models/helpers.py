import asyncio

from addenda import events, lab
from addenda.events import Place
from addenda.models import Message, ModelSettings, Prompt, System, create_model
from tests.servers import END, Response, chunk

SYSTEM = System("Run Python.", "anchor " * 700, "instructions", "session = {}")
PROMPT = Prompt(SYSTEM, (Message("user", Place(1), "go"),))


def model_at(server, spec=None, **settings):
    return create_model(spec or server.spec, ModelSettings(base_url=server.url, **settings))


def parts_of(model, prompt=PROMPT):
    async def collect():
        return [part async for part in model.stream(prompt)]

    return asyncio.run(collect())


def ask(server, response, spec=None, prompt=PROMPT, **settings):
    server.responses.append(response)
    return parts_of(model_at(server, spec, **settings), prompt)[-1]


def counted(**usage):
    return Response([chunk("stop", content="ok"), {"choices": [], "usage": usage}, END])


def stored(agent, kind):
    return [event for event in lab.load(agent.journal_path).events if isinstance(event, kind)]


def misses(agent):
    return [event.miss and event.miss.cause for event in stored(agent, events.ReplyReceived)]
