"""The prompt tokens that a llama.cpp server computes in each framework, by how state is given.

Run `python -m benchmarks.adapters http://127.0.0.1:8080/v1`. A step is one question, after one
record has changed. The counts are the server's own `timings`, read from each response. The last
column has the tokens that `cache audit`, from a recording, says that deltas would save.
"""

import argparse
import asyncio
import json
import random
import tempfile
import uuid
from pathlib import Path

import agents
import langsmith
import openai
import pydantic_ai
from langchain.agents import create_agent
from langchain.agents.middleware import dynamic_prompt
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

import addenda.adapters.langchain
import addenda.adapters.openai_agents
import addenda.adapters.pydantic_ai
from addenda import lab
from addenda.lab._audit import about_deltas

# In the body itself, since the frameworks send another name for the limit.
BODY = {"max_tokens": 2, "temperature": 0, "chat_template_kwargs": {"enable_thinking": False}}


def with_state(text, state):
    return f"{text}\n\nThe state now:\n{json.dumps(state)}"


def in_pydantic_ai(way, client, _http, text, state):
    agent = pydantic_ai.Agent(
        OpenAIChatModel("local", provider=OpenAIProvider(openai_client=client)),
        instructions=(lambda: with_state(text, state)) if way == "instructions" else text,
        capabilities=[addenda.adapters.pydantic_ai.LiveState(state)] if way == "LiveState" else [],
        model_settings={"extra_body": BODY},
    )
    if way == "agent.state":  # its own deltas, as JSON Patch

        @agent.state(authority="operator")
        def shop(_ctx: pydantic_ai.RunContext):
            return state

    history = []

    async def ask(question):
        history[:] = (await agent.run(question, message_history=history)).all_messages()

    return ask


def in_langchain(way, client, http, text, state):
    model = ChatOpenAI(
        model="local",
        base_url=str(client.base_url),
        api_key="none",
        http_async_client=http,
        extra_body=BODY,
    )
    if way == "LiveState":
        middleware = addenda.adapters.langchain.LiveState(state)
    else:
        middleware = dynamic_prompt(lambda _: with_state(text, state))
    saver, thread = InMemorySaver(), {"configurable": {"thread_id": "1"}}
    agent = create_agent(model, system_prompt=text, middleware=[middleware], checkpointer=saver)
    return lambda question: agent.ainvoke({"messages": [question]}, thread)


def in_openai_agents(way, client, _http, text, state):
    live, session = addenda.adapters.openai_agents.LiveState(state), agents.SQLiteSession("1")
    agent = agents.Agent(
        "clerk",
        instructions=text if way == "LiveState" else lambda _run, _agent: with_state(text, state),
        model=agents.OpenAIChatCompletionsModel("local", client),
        model_settings=agents.ModelSettings(extra_body=BODY),
    )
    if way == "LiveState":
        return lambda question: agents.Runner.run(agent, question, **live.options(session))
    return lambda question: agents.Runner.run(agent, question, session=session)


ROWS = [
    ("pydantic-ai", in_pydantic_ai, ["LiveState", "instructions", "agent.state"]),
    ("LangChain", in_langchain, ["LiveState", "instructions"]),
    ("OpenAI Agents", in_openai_agents, ["LiveState", "instructions"]),
]


async def measure(url, make, way, steps, records):
    """The tokens computed over all steps, and the size of the last prompt."""
    bodies, chance = [], random.Random(0)
    orders = [{"id": 1000 + n, "status": "open", "total": 10 + n} for n in range(records)]

    async def keep(response):
        bodies.append(json.loads(await response.aread()))

    async with openai.DefaultAsyncHttpxClient(event_hooks={"response": [keep]}) as http:
        client = openai.AsyncOpenAI(base_url=url, api_key="none", http_client=http)
        # Its first words are new, so that no row is served from an earlier one's cache.
        text = f"Shop {uuid.uuid4().hex[:8]}. Answer in one word."
        ask = make(way, client, http, text, {"orders": orders})
        for step in range(steps):
            order = chance.choice(orders)
            order["total"] += step + 1
            await ask(f"What is the total of order {order['id']}?")
    if not all("timings" in body for body in bodies):
        raise SystemExit(f"{url} gives no timings, so it is not a llama.cpp server")
    return sum(body["timings"]["prompt_n"] for body in bodies), bodies[-1]["usage"]["prompt_tokens"]


async def report(url, steps, records):
    print("| Framework | State by | Tokens computed | Times LiveState's | Last prompt | Audit |")
    print("|---|---|--:|--:|--:|--:|")
    for name, make, ways in ROWS:
        ours = None
        for way in ways:
            with tempfile.TemporaryDirectory() as folder:
                with lab.Recorder(url, log := Path(folder, "log.jsonl")) as recorder:
                    computed, last = await measure(recorder.url, make, way, steps, records)
                saving = about_deltas(lab.audit(log)).saved_tokens
            ours = ours or computed
            figures = f"{computed} | {computed / ours:.1f} | {last} | {saving}"
            print(f"| {name} | {way} | {figures} |", flush=True)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="the server's base URL, which ends in /v1")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--records", type=int, default=30, help="the size of the state")
    agents.set_tracing_disabled(True)
    with langsmith.tracing_context(enabled=False):
        asyncio.run(report(**vars(parser.parse_args(arguments))))


if __name__ == "__main__":
    main()
