"""A permission policy: some commands need no asking, one is never allowed, and the rest ask."""

import re

# No options, since git has some that write. pytest still runs whatever the workspace holds.
ALLOWED = re.compile(r"(pytest|git (status|diff|log))( \w[\w./-]*)*")
FORBIDDEN = re.compile(r"\bgit\s+push\b")


def setup(agent):
    async def policy(proceed, request):
        command = request.call.arguments["command"] if request.key == "shell" else ""
        if FORBIDDEN.search(command):
            agent.say(f"refused by policy: {command}")
            return False
        return bool(ALLOWED.fullmatch(command)) or await proceed(request)

    agent.advise("approve", "policy", policy)
