"""`/goal`, `/note`, `/fold`, `/undo` and `/redo`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from addenda import Agent
    from addenda.loop import GoalStatus

_VERBS: dict[str, "GoalStatus"] = {"pause": "paused", "resume": "active", "cancel": "cancelled"}
_NO_NOTE = "the model has no note; /note APP TEXT sets one"


def setup(agent: "Agent") -> None:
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
