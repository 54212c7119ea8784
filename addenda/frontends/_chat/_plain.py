"""The chat without a screen: a message a line, answers on stdout and progress on stderr."""

import asyncio
import sys

from addenda.errors import AddendaError
from addenda.frontends._chat._conversation import Conversation
from addenda.frontends._terminal.output import make_console, styled, write_out
from addenda.frontends._terminal.piped import input_lines
from addenda.frontends._terminal.progress import Progress


def chat_plainly(conversation: Conversation) -> bool:
    """Whether every line was answered."""
    console, answered = make_console(stderr=True), True
    for warning in conversation.agent.warnings:
        console.print(styled(f"warning: {warning}", "yellow"))
    with asyncio.Runner() as runner:
        for line in filter(None, map(str.strip, input_lines())):
            try:
                runner.run(
                    _take(conversation, line, Progress(console, conversation.agent.session_id))
                )
            except AddendaError as error:
                answered = False
                console.print(styled(f"addenda: {error}", "red"))
            except KeyboardInterrupt:
                if not sys.stdin.isatty():  # else it only stops the step
                    raise
            if conversation.over:
                break
    return answered


async def _take(conversation: Conversation, line: str, progress: Progress) -> None:
    if conversation.is_command(line):
        said, error = await conversation.command(line, progress), None
    else:
        turn = await conversation.say(line, progress)
        said, error = turn.answer, turn.error
    if said:
        write_out(said)
    if error:
        raise AddendaError(error)
