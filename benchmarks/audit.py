"""How the time to audit a log grows with it, beside merely parsing its JSON."""

import functools
import json
import tempfile
from pathlib import Path

from addenda.lab._audit import audit
from benchmarks.timing import race, table, target

STEPS, AT_ONCE = 20, 25
SYSTEM = "Work carefully, and check each result before you go on. " * 40
TOOLS = [{"name": name, "input_schema": {"type": "object"}} for name in ("read", "edit", "shell")]


def request(conversation, step, clock):
    messages = [{"role": "user", "content": f"Mend module {conversation}."}]
    for done in range(step):
        call = f"call_{conversation}_{done}"
        use = {"type": "tool_use", "id": call, "name": "read", "input": {"path": f"{done}.py"}}
        result = {"type": "tool_result", "tool_use_id": call, "content": f"x = {done}\n" * 60}
        messages += [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    system = f"It is 10:{step:02}:00. {SYSTEM}" if clock else SYSTEM
    settings = {"model": "claude-sonnet-5-6", "cache_control": {"type": "ephemeral"}}
    return settings | {"tools": TOOLS, "system": system, "messages": messages}


def write(path, requests, clock):
    with path.open("w") as file:
        for first in range(0, requests // STEPS, AT_ONCE):
            for step in range(STEPS):
                for conversation in range(first, first + AT_ONCE):
                    print(json.dumps(request(conversation, step, clock)), file=file)


def parse(path):
    with path.open() as file:
        for line in file:
            json.loads(line)


def check(path, breaks):
    assert len(audit(path).findings) == breaks


def main():
    for title, clock in (("no breaks", False), ("a clock breaks every request", True)):
        with tempfile.TemporaryDirectory() as folder:
            work = {}
            for requests in (1_000, 10_000):
                write(path := Path(folder, str(requests)), requests, clock)
                breaks = clock * (requests - requests // STEPS)
                work[f"audit, {requests:,} requests"] = functools.partial(check, path, breaks)
                work[f"parse, {requests:,} requests"] = functools.partial(parse, path)
            seconds = race(work, rounds=3)
            table(f"{title} (the larger log has {path.stat().st_size >> 20} MB)", seconds)
        small, large = (
            seconds[f"audit, {size} requests"] / seconds[f"parse, {size} requests"]
            for size in ("1,000", "10,000")
        )
        print(f"  => auditing takes {small:.1f} and {large:.1f} times as long as parsing")
        target("growth of that ratio over ten times the requests", large / small, 1.5)
