"""The slash commands that every agent has."""

import inspect
import os
import re
from collections.abc import Container
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from addenda import Agent
    from addenda.loop import GoalStatus

_VERBS: dict[str, "GoalStatus"] = {"pause": "paused", "resume": "active", "cancel": "cancelled"}
_NO_NOTE = "the model has no note; /note APP TEXT sets one"


def is_command(line: str, commands: Container[str], *, or_mistyped: bool = False) -> bool:
    """Whether a line is a slash command, and not a message that begins with a path.

    With `or_mistyped`, so is an unknown name that is no path on this machine.
    """
    if not (word := re.match(r"/([\w-]+)(?:\s|$)", line)):
        return False
    return word[1] in commands or (or_mistyped and not os.path.exists(f"/{word[1]}"))


def setup(agent: "Agent") -> None:
    _add_basic_commands(agent)
    _add_session_commands(agent)


def _add_basic_commands(agent: "Agent") -> None:
    def model(spec: str) -> str:
        """Show the model, or change it: /model KIND:NAME."""
        if spec:
            agent.set_model(spec)
            return f"{spec} answers from the next step on, with a cold cache"
        return ":".join(agent.session.get("routing", {}).values()) or "no model has answered yet"

    def effort(level: str) -> str:
        """Set the reasoning effort: /effort high. Alone, the default."""
        agent.set_effort(level or None)
        return f"the effort is {level or 'the default'} from the next step on"

    async def ls_here(path: str) -> str:
        """List a folder, for you and for the model."""
        listing = await agent.call_tool("ls", {"path": path or "."})
        return "\n".join(entry["name"] for entry in listing["entries"])

    def help_(_: str) -> str:
        """List the commands."""
        return "\n".join(f"/{n:10} {inspect.getdoc(f) or ''}" for n, f in agent.commands.items())

    agent.add_command("model", model)
    agent.add_command("effort", effort)
    agent.add_command("help", help_)
    if "ls" in agent.tools:
        agent.add_command("ls-here", ls_here)


def _add_session_commands(agent: "Agent") -> None:
    def goal(words: str) -> str:
        """Show the goal; or /goal TEXT, pause, resume or cancel."""
        if status := _VERBS.get(words.lower()):
            agent.update_goal(status)
        elif words.lower() not in ("", "status", "show"):
            agent.set_goal(words)
            return f"active: {words} (work on it starts with your next message)"
        return f"{agent.goal.status}: {agent.goal.objective}" if agent.goal else "there is no goal"

    def note(words: str) -> str:
        """Set an app's note: /note APP TEXT. Without TEXT, remove it."""
        app, text = [*words.split(None, 1), "", ""][:2]
        if not app:
            return (
                "\n".join(f"{a}: {t}" for a, t in agent.session.get("notes", {}).items())
                or _NO_NOTE
            )
        agent.set_note(app, text)
        return f"the note of {app} is {'set' if text else 'removed'}"

    async def fold(words: str) -> str:
        """Fold all but the last steps into a gist; or /fold STEPS GIST."""
        steps, gist = [*words.split(None, 1), "", ""][:2]
        return f"{await agent.fold(steps or None, gist):,} tokens freed"

    async def undo(words: str) -> str:
        """Take back the last turn, with its files; or /undo STEP. --force overwrites your edits."""
        step = words.replace("--force", "").strip()
        return str(await agent.aundo(step or None, force="--force" in words))

    async def redo(words: str) -> str:
        """Take back the last undo."""
        return str(await agent.aredo(force="--force" in words))

    for command in (goal, note, fold, undo, redo):
        agent.add_command(command.__name__, command)
