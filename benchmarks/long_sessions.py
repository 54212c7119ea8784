"""Host time for a step as a session grows, beside smolagents; and how the stored session grows."""

import asyncio
import contextlib
import itertools
import statistics
import time
import tracemalloc

from smolagents import ChatMessage, CodeAgent, Model

from addenda import Agent
from addenda.models import Call, Reply, Route
from benchmarks.timing import table, target


def code(step):
    return f"x = {step}; print(x)"


class Counting:
    """A model that takes no time, and notes when it is asked."""

    def __init__(self, steps):
        self.steps, self.asked = steps, []

    async def describe(self):
        return Route("script", "counting")

    async def stream(self, prompt):
        self.asked.append(time.perf_counter())
        step = len(self.asked)
        call = Call(f"c{step}", "python", f'{{"code": "{code(step)}"}}')
        yield Reply(calls=(call,)) if step <= self.steps else Reply("done")


def ours(steps, **options):
    with Agent(model := Counting(steps), workspace=None, max_steps=steps + 1, **options) as agent:
        assert agent.run("count").answer == "done"
    return model.asked, agent


def smolagents(steps):
    asked = []

    class Scripted(Model):
        def generate(self, messages, **_):
            asked.append(time.perf_counter())
            cell = code(len(asked)) if len(asked) <= steps else "final_answer('done')"
            return ChatMessage(role="assistant", content=f"<code>\n{cell}\n</code>")

    CodeAgent(tools=[], model=Scripted(), max_steps=steps + 1, verbosity_level=-1).run("count")
    return asked


def around(asked, step):
    return statistics.median(b - a for a, b in itertools.pairwise(asked[step - 8 : step + 9]))


def per_step():
    runs = {"addenda": [], "smolagents": []}
    for _ in range(5):  # in turn, since either moves by half from run to run
        runs["addenda"].append(ours(1010)[0])
        runs["smolagents"].append(smolagents(1010))
    seconds = {
        f"{name}, step {n:,}": statistics.median(around(asked, n) for asked in its_runs)
        for name, its_runs in runs.items()
        for n in (10, 1000)
    }
    table("Host time for a step, with no folding", seconds)
    late = seconds["addenda, step 1,000"]
    target("step 1,000 / step 10", late / seconds["addenda, step 10"], 1.5)
    target("addenda / smolagents at step 1,000", late / seconds["smolagents, step 1,000"], 0.25)


def growth():
    print("\nA stored session: journal, memory once resumed, time to resume")
    for steps in (1000, 10_000):
        agent = ours(steps, checkpoint=False)[1]
        started = time.perf_counter()
        with Agent(Counting(0), workspace=None, session_id=agent.session_id):
            seconds = time.perf_counter() - started
        tracemalloc.start()
        with Agent(Counting(0), workspace=None, session_id=agent.session_id):
            held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        size = agent.journal_path.stat().st_size
        print(f"  {steps:6,} steps: {size / 1e6:6.2f} MB, {held / 1e6:6.2f} MB, {seconds:5.2f} s")


async def lateness():
    """How late a 5 ms timer fires while twenty agents take steps as fast as they can."""
    with contextlib.ExitStack() as stack:
        agents = [stack.enter_context(Agent(Counting(30), workspace=None)) for _ in range(20)]
        turns, delays = asyncio.gather(*(agent.arun("count") for agent in agents)), []
        while not turns.done():
            started = time.perf_counter()
            await asyncio.sleep(0.005)
            delays.append(time.perf_counter() - started - 0.005)
        await turns
    table(
        "The event loop's lateness under 20 busy agents",
        {"median": statistics.median(delays), "worst": max(delays)},
    )


def main():
    per_step()
    growth()
    asyncio.run(lateness())
