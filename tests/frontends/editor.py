"""An editor, as the official client SDK lets one be written."""

import asyncio

from acp import schema


class Editor:
    """Keeps what a real one would show."""

    def __init__(self):
        self.updates, self.cards, self.asked, self.answers = [], {}, [], []

    async def session_update(self, session_id, update, **_):
        self.updates.append((session_id, update))
        if update.session_update == "tool_call":
            assert (session_id, update.tool_call_id) not in self.cards
            self.cards[session_id, update.tool_call_id] = {"content": []}
        if update.session_update.startswith("tool_call"):
            self.cards[session_id, update.tool_call_id] |= update.model_dump(exclude_none=True)

    async def request_permission(self, session_id, tool_call, options, **_):
        self.asked.append(tool_call)
        offered = {option.kind: option.option_id for option in reversed(options)}
        if (answer := self.answers.pop(0)) == "never answers":
            await asyncio.Event().wait()
        outcome = schema.AllowedOutcome(option_id=offered.get(answer, answer))
        return schema.RequestPermissionResponse(outcome=outcome)

    def of(self, kind):
        return [update for _, update in self.updates if update.session_update == kind]

    def text(self, kind="agent_message_chunk"):
        return "".join(update.content.text for update in self.of(kind))

    def shown(self):
        return [
            (card["status"], *(c["content"]["text"] for c in card["content"] if "content" in c))
            for card in self.cards.values()
        ]

    def shows_spinning(self):
        return any(card[::2] == ("in_progress", "```text\nspinning\n```") for card in self.shown())

    async def until(self, condition):
        async with asyncio.timeout(60):
            while not condition():
                await asyncio.sleep(0.01)

    async def ask(self, session, *blocks):
        self.updates.clear()
        self.cards.clear()
        blocks = [schema.TextContentBlock(text=b) if isinstance(b, str) else b for b in blocks]
        return await self.agent.prompt(session_id=session, prompt=blocks)

    async def new(self, workspace, *servers):
        made = await self.agent.new_session(cwd=str(workspace), mcp_servers=list(servers))
        return made.session_id
