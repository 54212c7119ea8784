"""One conversation in each framework, kept in that framework's own stored history.

Each `ask` builds a new agent. `trim` is the number of the user's
questions that are kept, by a hook that is given after the adapter.
"""

import pydantic_ai
from agents import Agent, RunConfig, Runner, SQLiteSession, function_tool
from agents.models.openai_provider import OpenAIProvider
from agents.run_config import ModelInputData
from langchain.agents import create_agent
from langchain.agents.middleware import before_model
from langchain_core.messages import RemoveMessage
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from pydantic_ai.capabilities import ProcessHistory
from pydantic_ai.messages import ModelMessagesTypeAdapter

from addenda.adapters import langchain, openai_agents
from addenda.adapters import pydantic_ai as for_pydantic_ai


def last_questions(messages, count):
    starts = [at for at, message in enumerate(messages) if "Question" in repr(message)]
    return messages[starts[-count:][0] :] if count else messages


class Conversation:
    def __init__(self, live, tools=(), stream=False, context=None):
        self.live, self.tools, self.stream, self.context = live, tools, stream, context
        self.stored = self.new_store()


class PydanticAI(Conversation):
    LiveState = for_pydantic_ai.LiveState
    context_of = staticmethod(lambda ctx: ctx.deps)
    new_store = staticmethod(lambda: b"[]")

    async def ask(self, text, trim=0, more=()):
        more = [*more, ProcessHistory(lambda messages: last_questions(messages, trim))]
        agent = pydantic_ai.Agent(
            "openai-chat:m", instructions="Help.", tools=self.tools, capabilities=[self.live, *more]
        )
        history = ModelMessagesTypeAdapter.validate_json(self.stored)
        options = {"message_history": history, "deps": self.context}
        if self.stream:
            async with agent.run_stream(text, **options) as result:
                answer = await result.get_output()
        else:
            answer = (result := await agent.run(text, **options)).output
        self.stored = result.all_messages_json()
        return answer


class LangChain(Conversation):
    LiveState = langchain.LiveState
    context_of = staticmethod(lambda run: run.context)
    new_store = InMemorySaver

    def agent(self, middleware):
        return create_agent(
            ChatOpenAI(model="m"),
            self.tools,
            system_prompt="Help.",
            middleware=middleware,
            checkpointer=self.stored,
        )

    async def ask(self, text, trim=0):
        @before_model
        def trimmer(state, runtime):
            kept = last_questions(state["messages"], trim)
            return {"messages": [RemoveMessage(id=REMOVE_ALL_MESSAGES), *kept]} if trim else None

        agent, options = self.agent([self.live, trimmer]), {"context": self.context}
        call = {"messages": [("user", text)]}, {"configurable": {"thread_id": "1"}}
        if not self.stream:
            return (await agent.ainvoke(*call, **options))["messages"][-1].text
        pieces = agent.astream(*call, stream_mode="messages", **options)
        return "".join([piece.text async for piece, _ in pieces if piece.type == "AIMessageChunk"])


class OpenAIAgents(Conversation):
    LiveState = openai_agents.LiveState
    context_of = staticmethod(lambda context: context)
    new_store = staticmethod(lambda: SQLiteSession("1"))
    use_responses = True

    async def ask(self, text, trim=0):
        def trimmer(data):
            given = data.model_data
            return ModelInputData(last_questions(given.input, trim), given.instructions)

        tools = [*map(function_tool, self.tools), *self.live.tools]
        agent = Agent("helper", instructions="Help.", model="m", tools=tools)
        config = RunConfig(
            model_provider=OpenAIProvider(use_responses=self.use_responses),
            call_model_input_filter=trimmer,
            tracing_disabled=True,
        )
        options = {"context": self.context, **self.live.options(self.stored, run_config=config)}
        if not self.stream:
            return (await Runner.run(agent, text, **options)).final_output
        result = Runner.run_streamed(agent, text, **options)
        async for _ in result.stream_events():
            pass
        return result.final_output


class OpenAIAgentsOnChat(OpenAIAgents):
    use_responses = False
