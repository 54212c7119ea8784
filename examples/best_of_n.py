"""Best of N: forks try the goal in their own copies, its check picks one, and that is adopted.

addenda run --extension examples/best_of_n.py --goal "fix the tests" --check "pytest -q" "/best 3"
"""

import asyncio

from addenda import Sandbox


def passes(check, folder, original):
    """Runs the check in a child's copy. Its `.venv` and the like are links to the original's."""
    code = f"import subprocess; subprocess.run({check!r}, shell=True).returncode"
    with Sandbox(folder, allow_read=[original], allow_programs=True, timeout=1800) as box:
        return box.run(code).value == 0


def setup(agent):
    async def best(count):
        """Have N forks try the goal, and adopt the smallest change that passes its check."""
        if not (goal := agent.goal) or not goal.check:
            return "set a goal with a check first"
        task = {
            "task": f"{goal.objective}\nThis must pass: {goal.check}",
            "fork": True,
            "copy": True,
        }
        tries = (agent.call_tool("spawn", task, tell=False) for _ in range(int(count or 3)))
        ended = [t for t in await asyncio.gather(*tries, return_exceptions=True) if type(t) is dict]
        for attempt in sorted(ended, key=lambda attempt: len(attempt["diff"])):
            if await asyncio.to_thread(passes, goal.check, attempt["folder"], agent.workspace):
                await agent.call_tool("adopt", {"id": attempt["id"]})
                agent.update_goal("complete", f"the child {attempt['id']} passed the check")
                return f"adopted:\n{attempt['diff']}"
        return f"{len(ended)} forks came to an end, and none passed the check"

    agent.add_command("best", best)
