"""What the host itself says to the model, between the user's words and the cells' results.

No code recognises a message by these words, so any of them can be changed.
"""

NOT_RUN = "[not run: an earlier cell of this reply failed]"
AFTER_FINISH = "[not run: an earlier cell of this reply called finish]"
NEVER_STARTED = "[not run: the host stopped before this cell]"
INTERRUPTED = "[interrupted: the host stopped during this cell, so its effects are unknown]"
NOTHING_RAN = (
    "[Nothing of your reply ran: {reason}. It defined no variable and changed no file. {advice}.]"
)
USERS_CELL = "[The user ran this cell.]"
HOSTS_CALL = "[The host called {call} for you.]"
GO_ON = "[The goal is still active. Go on with it, or end it with update_goal.]"
ASK_FOR_ANSWER = (
    "[No more cells can run in this turn, not even finish. Write your answer now, from what you "
    "have found, in the form that was asked for. If anything is left to do, say what.]"
)
WITHHELD = "[Withheld, since the model's provider refused it. Do not show that content again.]"
MEMORY_WITHHELD = "[What the model's provider refused in `memory` was removed. Do not put it back.]"
WITHHELD_CODE = "# Withheld, since the model's provider refused it."
RESUMED = "[The session was resumed; {facts}.]"

ASK_FOR_GIST = (
    "[Your context is nearly full, so its earlier steps are about to be replaced by a gist. Write "
    "that gist now, as prose of at most {words} words, with no code: what is done, what you found "
    "(exact values and paths), and what comes next. Variables and `session` are kept anyway.]"
)
GIST_FOLLOWS = "[Folded. The gist:]"
NO_GIST = "(None was written. Go by `symbols`, `memory` and the files; `recall` has each result.)"
GIST_IS_ABOVE = "[Folded; see the gist above.]"
GIST_IS_PARTIAL = "[The last of them did not fit in it.]"
OPEN_REQUEST = "[The user's open request:]"
COMPACTED = "[Earlier steps were folded; history() has them. Go on.]"
REBASED = "[Old deltas were merged to make room. Go on.]"
HANDED_OFF = "[This session takes over from the last; history() has it. Go on.]"
GRANTED = "[The user has now allowed {action}. Try again.]"
GIVEN_IMAGE = "[attached: {image}]"
GIVEN_AGAIN = "[These variables have new values: {names}.]"
CANNOT_SEE = "[You cannot see images. The user can.]"

WAITS = (
    "[The cell stopped at {action}, which waits for the user's decision. Nothing after it ran. You "
    "will be told the outcome; do not make that call again.]"
)
AFTER_WAITING = "[not run: an earlier cell of this reply waits for the user]"
APPROVED = "[The user approved {action}. It has now run, once, and {outcome}]"
RETURNED = "returned {value}"
RETURNED_AS = "returned this, which is now the variable {name}: {value}"
RAISED = "raised {error}"
DECLINED = "[The user refused {action}, so it did not run.{reason}]"
CUT_SHORT = (
    "[The user approved {action}, and the host stopped while making it. Its effects are unknown, "
    "and it will not be made again.]"
)
DECIDED = (
    "[The calls that waited are decided. Go on with the request, from where their cell stopped.]"
)

EARLIER_INSTRUCTIONS = "[Instructions from earlier in the conversation:]"
EARLIER_RESULT = "[A tool gave:]"
EARLIER_CALL = "[called {name} with {arguments}]"
CONVERSATION_BEGINS = "[The conversation begins.]"

NOT_UNDONE = "[The user undid later steps. This could not be taken back: {remains}.]"
CHILDS_TASK = (
    "[You are now a child agent. Do only the task below, and give its result to finish(value), "
    "or as your answer.]\n{task}"
)
REPLY_IN_JSON = "Reply with only JSON that fits this JSON Schema: {schema}"
THAT_DID_NOT_FIT = (
    "{prompt}\n\n[You replied: {reply}\nThat does not fit, since {error}. Reply again.]"
)
