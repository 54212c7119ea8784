"""Where a run stands, as its records leave it."""

from attrs import Factory, define

from addenda.context._api import Goal, GoalStatus, Situation, Usage, moved, stated_sum
from addenda.supervision._markers import Marker, find_marker, without_markers
from addenda.supervision._protocol import StepResult
from addenda.supervision._records import Ending, Linked, Opened, Outcome, Record, Restarted, Stepped

_MOST_REPLIES = 8
_KEPT_BY_COMPACTION = 2
CHARS_A_TOKEN = 4
_GOAL_STATUS: dict[Ending, GoalStatus] = {
    "completed": "complete",
    "failed": "blocked",
    "blocked": "blocked",
    "stalled": "blocked",
    "out of budget": "out of budget",
}


@define
class Conversation:
    """One session of the agent's, from a reset to the next."""

    id: str | None = None
    usage: Usage = Factory(Usage)
    tokens: int = 0
    steps: int = 0  # that ended without an error
    overflowed: bool = False
    marker: Marker | None = None  # of its last step


@define
class RunState:
    """The state of a supervised run. It is built from the run's records alone, so it can resume."""

    opened: Opened
    goal: Goal
    conversation: Conversation = Factory(Conversation)
    usage: Usage = Factory(Usage)
    steps: int = 0
    window: int | None = None
    compactions: int = 0
    restarted: bool = False
    gist: str = ""
    replies: list[str] = Factory(list)  # the newest, for a seed
    messages: list[str] = Factory(list)

    @property
    def limit(self) -> int | None:
        return min(filter(None, (self.opened.context_limit, self.window)), default=None)

    @property
    def situation(self) -> Situation:
        now = self.conversation
        since = now.steps if self.restarted else None
        return Situation(now.tokens, self.limit, now.overflowed, self.compactions, since)

    def apply(self, record: Record) -> None:
        match record:
            case Opened():
                self.opened, self.goal = record, record.goal
                self.messages += filter(None, [record.message])
            case Linked(agent_session):
                self.conversation.id = agent_session
            case Stepped(purpose, result):
                self.usage = stated_sum(self.usage, result.usage)
                self.conversation.usage = stated_sum(self.conversation.usage, result.usage)
                if purpose == "work":
                    self._worked(result)
            case Restarted():
                self._restart(record)
            case Outcome(status=status, reason=reason):
                self.goal = moved(self.opened.goal, _GOAL_STATUS.get(status, "paused"), reason)

    def _worked(self, result: StepResult) -> None:
        now = self.conversation
        self.steps += 1
        self.window = result.limit or self.window
        now.tokens = result.tokens or now.tokens + len(result.text) // CHARS_A_TOKEN
        now.steps += not result.error
        now.overflowed = result.overflowed
        now.marker = None if result.cut_short or result.error else find_marker(result.text)
        if said := without_markers(result.text) or (now.marker and now.marker.reason):
            self.replies = [*self.replies, said][-_MOST_REPLIES:]

    def _restart(self, record: Restarted) -> None:
        self.conversation = Conversation()
        if record.action == "retry":
            return
        compacted = record.action == "compact"
        self.restarted, self.compactions = True, self.compactions + 1 if compacted else 0
        if record.gist:
            self.gist = record.gist
            self.replies = self.replies[-_KEPT_BY_COMPACTION:] if compacted else []
        elif not compacted:
            self.replies = self.replies[-1:]
