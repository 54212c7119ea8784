"""All that the supervisor says to an agent.

Each opens with a bracket, so that no agent takes it for a flag, a file or a slash command.
"""

from addenda.context._api import GIST_SHARE, KEPT_SHARE
from addenda.renderers._api import cut_text
from addenda.supervision._markers import HOW_TO_MARK
from addenda.supervision._state import CHARS_A_TOKEN, RunState

WORK = "[Work on the goal. If it is achieved or you must stop, end with the GOAL_STATUS line.]"
_ASK = (
    "[A fresh session is about to take over from you, and will know only the goal and what you "
    "write now. Write at most {words} words, and use no tools: what is done, what you found (exact "
    "values and paths), and what comes next.]"
)
_LARGEST_WINDOW = 50_000  # a larger one gets no longer a seed


def brief(state: RunState) -> str:
    return _joined(
        _part("You are working under a supervisor, on this goal", state.goal.objective),
        _part("Keep to these rules", state.opened.rules),
        f"[{HOW_TO_MARK}]",
    )


def from_user(message: str) -> str:
    return _part("The user says", message)


def ask_for_gist(state: RunState) -> str:
    return _ASK.format(words=max(_room(state, GIST_SHARE) // 8, 30))


def seed(state: RunState) -> str:
    """All that a fresh session is told."""
    gist = cut_text(state.gist, _room(state, GIST_SHARE))
    replies = cut_text("\n\n".join(state.replies), _room(state, KEPT_SHARE))
    return _joined(
        brief(state),
        _part("You take over from an earlier session, which left this gist", gist),
        _part("The last replies of the session before yours", replies),
        *map(from_user, state.messages),
    )


def _room(state: RunState, share: float) -> int:
    """The characters that take this share of the agent's window."""
    window = min(state.limit or _LARGEST_WINDOW, _LARGEST_WINDOW)
    return max(int(window * share * CHARS_A_TOKEN), 400)


def _part(title: str, text: str | None) -> str:
    return f"[{title}:]\n{text}" if text else ""


def _joined(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))
