"""All that happens in a session. The journal stores these events; every view is made from them.

The names and fields of the stored events are the journal's format (docs/reference/journal.md). The
checks of what users say to a session, such as a note, are at the end.
"""

from typing import Literal

from attrs import Factory, frozen

from addenda.context._data._images import Image
from addenda.context._files import FileChange
from addenda.context._goal import Goal
from addenda.context._messages import (
    NO_USAGE,
    Constraint,
    Message,
    Place,
    Reply,
    Route,
    System,
    Usage,
)
from addenda.errors import ConfigError

StopReason = Literal[
    "answered",
    "max_steps",
    "max_cost",
    "max_time",
    "context_full",
    "out_of_budget",
    "stalled",
    "bad_replies",
    "refused",
    "cancelled",
    "error",
    "waiting",
]
BreakCause = Literal[
    "model",
    "effort",
    "actions",
    "encoder",
    "fold",
    "rebase",
    "handoff",
    "images",
    "undo",
    "refusal",
]
CellStatus = Literal["ok", "error", "refused", "timeout", "interrupted", "memory", "crashed"]

MAX_NOTE_CHARS = 4000
MAX_NOTES = 64


@frozen
class SessionStarted:
    """A session begins. This is always a journal's first record."""

    format: int
    id: str
    version: str
    workspace: str | None
    handed_off_by: str | None = None
    spawned_by: str | None = None


@frozen
class Inherited:
    """What a session takes over besides its prompt, at a handoff or as a forked child."""

    turn: int
    request: tuple[str, ...]
    usage: Usage
    turn_usage: Usage
    goal: Goal | None
    goal_steps: int
    last_finished: Place | None
    request_ends: tuple[int, ...] = ()  # how many of its messages the last requests had


@frozen
class HandedOff:
    """The session goes on in another journal. This is always a journal's last record."""

    to: str
    reason: str


@frozen
class Forked:
    """The records before this one are copies of another session's."""

    source: str
    at: str
    # The fork has that step's variables. Where this is False, only a fork from the end has any.
    variables: bool = False
    files: bool = False  # the fork was given a copy of that step's files


@frozen
class GoalSet:
    """The goal was set, or its status changed."""

    goal: Goal


@frozen
class Folded:
    """`message` replaces the messages from `start` up to `stop`. With `system`, it is a rebase."""

    start: int
    stop: int
    message: Message
    system: System | None = None


@frozen
class Rebased:
    """Dead deltas are dropped, and the steps are kept.

    Each of the host's messages from `start` on gets a new section. Only the last one states
    anything: all that has changed since `start`, or since the new block in `system`.
    """

    start: int
    sections: tuple[tuple[int, str], ...]  # the old section's length in characters, and the new one
    system: System | None = None


@frozen
class Decided:
    """What the policy chose before a request."""

    place: Place
    action: Literal["continue", "compact", "hand off"]
    reason: str


@frozen
class Routed:
    """Which model answers from here on."""

    route: Route


@frozen
class PromptFrozen:
    """The system text, which ends in the block."""

    system: System
    tools: dict[str, str] = Factory(dict)  # the signatures of those that the prompt knows
    instructions: dict[str, str] = Factory(dict)  # a hash of each named part


@frozen
class CallDeferred:
    """A call was not made, and waits for the user's decision. Its cell ends there."""

    id: str
    place: Place
    name: str  # of the tool
    action: str  # as the user is shown it
    blob: str  # which holds its arguments
    workspace: str | None = None
    folder: str | None = None  # the cell's working folder


@frozen
class FilesFound:
    """The record of a workspace's files starts here.

    It stops here if there is no `blob`, unless the sandbox `knows_writes`.
    """

    root: str
    blob: str | None = None  # which lists the files
    knows_writes: bool = False  # else the files are copied, and changes found by looking
    private: tuple[str, ...] = ()  # the blobs of files that hold keys
    inode: str | None = None  # the root's, with its device, by which it is known after a rename


@frozen
class FilesChanged:
    """What changed in the workspace since the last such record. An undo always ends with one.

    `by` is "unknown" if both the agent and someone else may have written.
    """

    place: Place
    by: Literal["agent", "user", "unknown", "undo"]
    changes: tuple[FileChange, ...] = ()
    # The blobs that never leave the store. The first lists the changes to ignored files and to
    # those that hold keys, of which `changes` has only an outline.
    private: tuple[str, ...] = ()
    read: str | None = None  # a blob that lists the files that cells have read, for replay


@frozen
class Undone:
    """The session goes back to where it stood before `step`. Later steps get new names.

    The prompt becomes its first `kept` messages, and then `messages`, which a fold had replaced.
    """

    place: Place  # the undo's own name, by which it can be undone
    step: Place
    kept: int
    messages: tuple[Message, ...] = ()
    frozen: PromptFrozen | None = None  # set if the system text was different then
    request_ends: tuple[int, ...] = ()
    answered: bool = False
    request: tuple[str, ...] = ()
    request_turn: int = 0
    goal: Goal | None = None
    pending: tuple[CallDeferred, ...] = ()  # that waited then, and have not been decided since
    files: tuple[FileChange, ...] = ()  # which are still to be made
    is_redo: bool = False
    private: tuple[str, ...] = ()  # as in `FilesChanged`, for the rest of `files`


@frozen
class ChildStarted:
    """A cell has spawned a child agent, which has a journal of its own."""

    place: Place
    id: str
    task: str
    fork: bool = False


@frozen
class ChildEnded:
    """A child agent has ended. Its usage, with its own children's, counts as the session's."""

    place: Place
    id: str
    stop_reason: StopReason
    usage: Usage
    wrote: tuple[str, ...] = ()  # the application's tools that it called, other than to read


@frozen
class ChildEvent:
    """An event of a running child."""

    id: str
    event: "Event"


@frozen
class BreakDeclared:
    """The next request need not extend the last."""

    cause: BreakCause
    tokens: int  # of the prompt, that a cache can no longer serve
    reason: str = ""  # why the loop chose it, where it had a choice


@frozen
class MessageQueued:
    """A message that waits for the next step: the user's steer, or news of a host's tool call."""

    text: str
    source: Literal["user", "host", "undo"] = "user"


@frozen
class Said:
    """Words for the user, which the model does not see."""

    text: str


@frozen
class Warned:
    """A warning for the user. The model is told too."""

    text: str


@frozen
class SideRequestSent:
    """A side request goes to the model. `Completed` or `RequestFailed` ends it.

    A side request is one whose reply stays out of the transcript.
    """

    place: Place
    request: int  # pairs it with its end, since such requests may overlap
    purpose: Literal["gist", "complete", "keep warm", "probe"]
    model: str | None = None  # if it is not the session's


@frozen
class Completed:
    """The reply to a side request."""

    system: str
    prompt: str
    reply: Reply
    seconds: float
    after_messages: int = 0  # of the session's own prompt, which the call started with
    request: int = 0  # as in its `SideRequestSent`
    kept_warm: bool = False  # it was the last step's request again, sent to renew the cache


@frozen
class RequestFailed:
    """A request ended with no reply: it was refused, ran out of tries, or was cancelled."""

    place: Place
    error: str
    seconds: float
    request: int = 0  # as in its `SideRequestSent`; 0 for a step's own request
    usage: Usage = NO_USAGE  # of a reply that came, and had to be dropped


@frozen
class PermissionDecided:
    """A request for permission was allowed or refused. A resumed session asks again."""

    place: Place
    key: str
    allowed: bool


@frozen
class CallDecided:
    """The decision on a call that waited. It is on disk before the call is made."""

    id: str
    allowed: bool
    reason: str = ""


@frozen
class CallSettled:
    """What became of a call that was decided, in the words that the model is to be told."""

    id: str
    text: str


@frozen
class ImagesDropped:
    """These images leave the prompt, since they were refused or are lost."""

    blobs: tuple[str, ...]


@frozen
class Mended:
    """The provider refused something in the prompt, so it is taken out.

    The messages from `start` on lose their reasoning, and `message`, if given, replaces the first.
    """

    start: int
    message: Message | None = None


@frozen
class NoteSet:
    """An app's newest note."""

    app: str
    text: str  # blank removes the note


@frozen
class TurnStarted:
    """A turn begins, with the user's message, or the host's once deferred calls are decided."""

    turn: int
    text: str
    images: tuple[Image, ...] = ()
    by: Literal["user", "host"] = "user"
    variables: tuple[str, ...] = ()  # the names of the variables that came with the message
    instructions: str | None = None  # for this turn alone
    typed: bool = False  # the turn has an output type of its own
    from_history: bool = False  # the turn took place elsewhere


@frozen
class MessageAdded:
    """One more message in the prompt, exactly as it is sent."""

    message: Message


@frozen
class RequestSent:
    """A step's request goes to the model. `ReplyReceived` or `RequestFailed` ends it."""

    place: Place
    hash: str
    tokens: int
    reused_tokens: int  # of the request before, which this one starts with
    estimated: bool
    digest: dict[str, str]  # the worker's own hash of each key of its dict, in its order
    constraint: Constraint = Constraint()  # on the reply


@frozen
class RequestRetried:
    """A request failed, and is sent again after `wait` seconds."""

    place: Place
    attempt: int
    error: str
    wait: float


@frozen
class Miss:
    """Tokens that the last request had, and that the provider's cache did not serve."""

    cause: Literal[
        "declared break", "expired", "too short to cache", "cells ruled out", "unexplained"
    ]
    tokens: int


@frozen
class ReplyReceived:
    """A reply, as it came."""

    place: Place
    reply: Reply
    seconds: float
    miss: Miss | None = None


@frozen
class ReplyRejected:
    """Nothing of the reply ran, and the model is told why."""

    place: Place
    reason: str


@frozen
class CellStarted:
    """A cell is about to run."""

    place: Place
    code: str
    by: Literal["model", "user"] = "model"


@frozen
class ToolStarted:
    """A cell, or an extension, calls a tool."""

    place: Place
    call: int  # pairs it with its end, since calls may overlap
    name: str
    arguments: str  # as they would be written between the parentheses
    blob: str | None = None  # in a journal: the name of the blob that holds long arguments
    redacted: bool = False  # in a journal: `arguments` is not whole, as when a key was hidden


@frozen
class ToolEnded:
    """A tool call has ended, with what it gave or what it raised."""

    place: Place
    call: int
    name: str
    result: str | None  # a Python literal
    error: str | None
    seconds: float
    ran: bool = True  # False if the call was refused, or advice answered in the tool's place
    error_classes: tuple[str, ...] = ()  # the exception's own, then its built-in bases
    error_arguments: str | None = None  # a Python literal
    blob: str | None = None  # in a journal: the name of the blob that holds a long result
    outlined: bool = False  # in a journal: `result` is not whole, and no blob holds it
    is_parcel: bool = False  # in a journal: the blob holds rich data, which `result` only describes


@frozen
class CellEnded:
    """A cell's result."""

    place: Place
    result: str  # as the model reads it, below the section
    status: CellStatus
    seconds: float
    memory: str | None = None  # a Python literal, when the cell changed it
    reminder: str | None = None  # read after the result, such as coaching for a small model
    cut: bool = False  # `result` leaves out some of what the cell gave
    unstored_calls: int = 0  # further reads of the workspace, which the journal does not list
    images: tuple[Image, ...] = ()  # that it showed, whether or not the model can see


@frozen
class TurnEnded:
    """A turn's last event, however it ended."""

    turn: int
    stop_reason: StopReason
    answer: str
    usage: Usage
    steps: int
    hash: str  # of the prompt as the turn left it
    error: str | None = None
    files: dict[str, str] = Factory(dict)  # the first changed paths, with the kind of each change
    more_files: int = 0


@frozen
class TextStreamed:
    """Part of a reply, as it arrives. A `RequestRetried` voids the parts before it."""

    place: Place
    kind: Literal["text", "reasoning", "code"]  # "code" is a piece of a call's JSON arguments
    text: str


@frozen
class OutputStreamed:
    """What a running cell has just printed, or a command that it waits for."""

    place: Place
    stream: Literal["stdout", "stderr"]
    text: str
    command: str | None = None  # if it was a command that printed it


@frozen
class Waiting:
    """How far a model has got with slow work, such as its download or reading a long prompt."""

    what: str
    done: int
    total: int
    unit: Literal["bytes", "tokens"]


Stored = (
    SessionStarted
    | Routed
    | PromptFrozen
    | Inherited
    | HandedOff
    | Forked
    | GoalSet
    | Folded
    | Rebased
    | Decided
    | BreakDeclared
    | MessageQueued
    | Said
    | Warned
    | SideRequestSent
    | Completed
    | RequestFailed
    | PermissionDecided
    | CallDeferred
    | CallDecided
    | CallSettled
    | ImagesDropped
    | Mended
    | FilesFound
    | FilesChanged
    | Undone
    | ChildStarted
    | ChildEnded
    | NoteSet
    | TurnStarted
    | MessageAdded
    | RequestSent
    | RequestRetried
    | ReplyReceived
    | ReplyRejected
    | CellStarted
    | ToolStarted
    | ToolEnded
    | CellEnded
    | TurnEnded
)
Passing = TextStreamed | OutputStreamed | Waiting | ChildEvent  # shown, and never stored
Event = Stored | Passing


# Checks of what users say to a session


def not_blank(text: str, what: str) -> str:
    if not isinstance(text, str) or not text.strip():
        raise ConfigError(f"the {what} must be text that is not blank")
    return text


def make_note(app: str, text: str) -> NoteSet:
    if not app.strip() or len(app) > 200:
        raise ConfigError("a note's app needs a name of 1 to 200 characters")
    if len(text) > MAX_NOTE_CHARS:
        raise ConfigError(f"a note has at most {MAX_NOTE_CHARS:,} characters, not {len(text):,}")
    return NoteSet(app, text if text.strip() else "")


def check_room(note: NoteSet, notes: dict[str, str]) -> NoteSet:
    if note.text and note.app not in notes and len(notes) >= MAX_NOTES:
        raise ConfigError(f"at most {MAX_NOTES} apps can have a note; remove one first")
    return note
