"""Long sessions: a step's time beside smolagents, the time to open one, and many on one loop."""

import asyncio
import collections
import contextlib
import json
import statistics
import time

from smolagents import ChatMessage, CodeAgent, Model

from addenda import Agent
from addenda.models import Call, Reply, Route
from benchmarks.timing import THINKING_SECONDS, table, target
from tests.postgres import Postgres

MEASURED_STEPS = (10, 1000)
NEAR = 8  # steps on either side, of which the median is taken


def code(step):
    return f"x = {step}; print(x)"


class Clock:
    """Notes the host's time for each step: from a model's reply to its next request."""

    def __init__(self, thinks_near=()):
        self.requests, self.seconds = 0, []
        self._thinks_near, self._replied = thinks_near, None

    def on_request(self):
        """How long the model should think. To save time it does so only near the measured steps."""
        if self._replied:
            self.seconds.append(time.perf_counter() - self._replied)
        self.requests += 1
        is_near = any(abs(self.requests - step) <= NEAR + 1 for step in self._thinks_near)
        return THINKING_SECONDS if is_near else 0

    def on_reply(self):
        self._replied = time.perf_counter()

    def around(self, step):
        return statistics.median(self.seconds[step - NEAR - 1 : step + NEAR])


class Counting:
    """A scripted model that counts to `steps`."""

    def __init__(self, steps, clock=None):
        self.steps, self.clock = steps, clock or Clock()

    async def describe(self):
        return Route("script", "counting")

    async def stream(self, prompt):
        await asyncio.sleep(self.clock.on_request())
        step = self.clock.requests
        call = Call(f"c{step}", "python", f'{{"code": "{code(step)}"}}')
        self.clock.on_reply()
        yield Reply(calls=(call,)) if step <= self.steps else Reply("done")


def ours(steps, clock=None, **options):
    with Agent(Counting(steps, clock), workspace=None, max_steps=steps + 1, **options) as agent:
        assert agent.run("count").answer == "done"
    return agent


def smolagents(steps, clock):
    class Scripted(Model):
        def generate(self, messages, **_):
            time.sleep(clock.on_request())
            cell = code(clock.requests) if clock.requests <= steps else "final_answer('done')"
            clock.on_reply()
            return ChatMessage(role="assistant", content=f"<code>\n{cell}\n</code>")

    CodeAgent(tools=[], model=Scripted(), max_steps=steps + 1, verbosity_level=-1).run("count")


def per_step():
    agents = {"addenda": ours, "smolagents": smolagents}
    clocks = {name: [Clock(MEASURED_STEPS) for _ in range(3)] for name in agents}
    for run in range(3):  # in turn, since either moves by half from run to run
        for name, agent in agents.items():
            agent(1010, clocks[name][run])
    seconds = {
        f"{name}, step {n:,}": statistics.median(clock.around(n) for clock in its_clocks)
        for name, its_clocks in clocks.items()
        for n in MEASURED_STEPS
    }
    table(f"Host time for a step, after {THINKING_SECONDS} s of thinking, with no folding", seconds)
    late = seconds["addenda, step 1,000"]
    target("step 1,000 / step 10", late / seconds["addenda, step 10"], 1.5)
    target("addenda / smolagents at step 1,000", late / seconds["smolagents, step 1,000"], 0.25)


def resuming(stores):
    """Time to open a long session in each store, beside that to parse its journal's JSON."""
    for steps in (1000, 10_000):
        agent = ours(steps, checkpoint=False)
        journal = agent.journal_path.read_bytes()
        for store in filter(None, stores.values()):
            ours(steps, checkpoint=False, store=store, session_id=agent.session_id)
        seconds = collections.defaultdict(list)
        for _ in range(5):
            for name, store in stores.items():
                started = time.perf_counter()
                with Agent(Counting(0), workspace=None, store=store, session_id=agent.session_id):
                    seconds[name].append(time.perf_counter() - started)
            started = time.perf_counter()
            assert len(list(map(json.loads, journal.splitlines()))) > steps
            seconds["parsing the journal's JSON"].append(time.perf_counter() - started)
        medians = {name: statistics.median(times) for name, times in seconds.items()}
        table(f"Opening a session of {steps:,} steps, {len(journal) / 1e6:.1f} MB", medians)
    for name in stores:
        target(f"seconds to open 10,000 steps from {name}", medians[name], 0.3)


async def lateness(name, store):
    """How late a 5 ms timer fires while twenty agents take steps as fast as they can."""
    with contextlib.ExitStack() as stack:
        models = [Counting(1) for _ in range(20)]
        agents = [stack.enter_context(Agent(m, workspace=None, store=store)) for m in models]
        # The loop is idle while the sandboxes start, which would flatter the median.
        await asyncio.gather(*(agent.arun("start") for agent in agents))
        for model in models:
            model.steps = 60
        turns, delays = asyncio.gather(*(agent.arun("count") for agent in agents)), []
        while not turns.done():
            started = time.perf_counter()
            await asyncio.sleep(0.005)
            delays.append(time.perf_counter() - started - 0.005)
        await turns
    median = statistics.median(delays)
    table(
        f"The event loop's lateness under 20 busy agents, with {name}",
        {"median": median, "worst": max(delays)},
    )
    target("ms late at the median", median * 1000, 10)


def main():
    per_step()
    with contextlib.ExitStack() as stack:
        stores = {"folders": None}
        if Postgres.programs():
            stores["PostgreSQL"] = stack.enter_context(Postgres(durable=True)).new_database()
        resuming(stores)
        for name, store in stores.items():
            asyncio.run(lateness(name, store))
