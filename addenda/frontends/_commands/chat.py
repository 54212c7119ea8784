"""The `chat` command, which is also what `addenda` alone runs."""

import asyncio
import contextlib
import shlex
from pathlib import Path
from typing import Any

from typer import Exit

from addenda.errors import ConfigError
from addenda.frontends._chat._conversation import Conversation, chat_plainly
from addenda.frontends._commands.flags import (
    Continue,
    NewId,
    Resume,
    Workspace,
    chosen_session,
    store_flags,
)
from addenda.frontends._config.agent import make_agent
from addenda.frontends._config.settings import Settings, with_settings
from addenda.frontends._terminal.output import has_screen, make_console, styled
from addenda.loop import Agent
from addenda.loop._insides import stored_of


@with_settings
def chat(
    settings: Settings,
    cwd: Workspace = Path(),
    session_id: NewId = None,
    resume: Resume = None,
    go_on: Continue = False,
) -> None:
    """Talk with the agent. This is what `addenda` alone does."""

    def open_agent(session_id: str | None, **keywords: Any) -> Agent:
        return make_agent(settings, cwd, session_id=session_id, **keywords)

    is_to_choose = resume == "" and has_screen()  # which is `--resume` with no id
    if resume == "" and not is_to_choose:
        raise ConfigError("--resume needs an id, where there is no terminal to choose at")
    chosen = chosen_session(session_id, resume or None, go_on, cwd)
    if not has_screen():
        with contextlib.closing(Conversation(open_agent, chosen)) as conversation:
            raise Exit(0 if chat_plainly(conversation) else 1)

    from addenda.frontends._chat._interactive import Chat

    screen = Chat(open_agent, chosen)
    with contextlib.closing(screen.conversation) as conversation:
        asyncio.run(screen.run("/resume" if is_to_choose else ""))
    if stored_of(conversation.agent).exists():
        words = [
            *settings.as_flags(),
            *store_flags(),
            *(["--cwd", str(cwd)] if cwd != Path() else []),
        ]
        command = shlex.join(["addenda", *words, "--resume", conversation.agent.session_id])
        make_console().print(styled(f"\nGo on with: {command}", "dim"))
