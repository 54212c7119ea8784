"""The built-in tools that are about the session itself, and the settings of one call of `run`.

The tools are `doc`, `apropos`, `finish` and `ask`. The settings are an output type, tools and
instructions. They are never frozen into the system text: they come and go as deltas, so the prefix
holds.
"""

import contextlib
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from addenda._util.log import ignoring
from addenda.context._data._plain import from_json
from addenda.loop._calls._toolbox import Toolbox
from addenda.loop._limits import Current, Finish, Goals
from addenda.loop._options import RunKeywords
from addenda.loop._requests import Requester
from addenda.models._protocol import Model
from addenda.renderers._instructions import REPLY_IN_JSON, THAT_DID_NOT_FIT
from addenda.sandbox._protocol import EndCell
from addenda.tools._op import Op, tool
from addenda.tools._table import OpTable
from addenda.tools._types import Checker, JsonSchema

_OF_THE_SANDBOX = ("recall", "display")  # functions that cells have, and that are no tools
_FENCED = re.compile(r"```\w*\n(.*?)```", re.DOTALL)


class Guide:
    """The built-in tools that tell the model about the other tools."""

    def __init__(self, toolbox: Toolbox) -> None:
        self._toolbox = toolbox

    @tool
    def doc(self, name: str) -> str:
        """A tool's whole documentation."""
        if name in _OF_THE_SANDBOX and name not in self._toolbox.table:
            return f"help({name}) describes it."
        return self._toolbox.table.doc(name)

    @tool
    async def apropos(self, text: str) -> dict[str, str]:
        """Search the tools by words."""
        return self._toolbox.table.apropos(text)


def finish_tool(current: Current, goals: Goals, output_type: Any) -> Op:
    checker = checker_for(output_type)
    if isinstance(checker, Checker) and output_type is not None:
        checker = Checker.insisting(output_type, "output_type")

    async def finish(value: Any) -> None:
        if goals.active:
            raise RuntimeError("the goal is still active; call update_goal first")
        # The host records it, so it holds even if the cell swallows the exception.
        if (turn := current.turn) and not turn.finished:
            turn.finished = Finish(checker.check(value, "value"), value)
        raise EndCell

    doc = "End the turn, with `value` as the answer."
    if output_type is not None:
        must = "Prose will do too" if checker.takes_text else "Every turn must end this way"
        doc += f" {must}, and its JSON schema is {json.dumps(checker.schema())}"
    return Op.of(finish, doc=doc)


def checker_for(output_type: Any) -> Checker | JsonSchema:
    if isinstance(output_type, JsonSchema):
        return output_type
    return Checker(Any if output_type is None else output_type)


def ask_tool(requester: Requester, other_model: Callable[[str], Model]) -> Op:
    async def ask(
        prompt: str, schema: dict[str, Any] | None = None, model: str | None = None
    ) -> Any:
        """Put a question to a model that sees only `prompt`, such as to summarise or classify.
        Returns text, or with a JSON `schema`, data."""
        chosen = None if model is None else (model, other_model(model))
        if schema is None:
            return await requester.complete(prompt, other=chosen)
        checker = JsonSchema(schema)
        system = REPLY_IN_JSON.format(schema=json.dumps(checker.schema()))
        reply = await requester.complete(prompt, system, chosen)
        try:
            return _data_in(reply, checker)
        except (ValueError, TypeError) as error:
            again = THAT_DID_NOT_FIT.format(prompt=prompt, reply=reply, error=error)
        return _data_in(await requester.complete(again, system, chosen), checker)

    return Op.of(ask)


def _data_in(reply: str, checker: JsonSchema) -> Any:
    fence = _FENCED.search(reply)
    try:
        data = json.loads(fence[1] if fence else reply)
    except (ValueError, RecursionError):
        raise ValueError(f"the reply is not JSON: {reply!r:.200}") from None
    return checker.check(data, "the reply")


# The settings of one call


class CallSettings:
    """The output type, tools and instructions in force. Between calls they are the agent's own."""

    def __init__(self, toolbox: Toolbox, current: Current, goals: Goals, output_type: Any) -> None:
        self._toolbox, self._current, self._goals = toolbox, current, goals
        self._set_output_type(output_type)

    def value_in(self, answer: str) -> Any:
        """Convert a stored answer to the output type. Returns None if its text is not enough."""
        if self._output_type is None or self.prose_is_value:
            return answer if self.prose_is_value else None
        with ignoring(ValueError, TypeError):
            return checker_for(self._output_type).check(from_json(answer), "value")
        return None

    @contextlib.contextmanager
    def of_one_call(self, given: RunKeywords) -> Iterator[None]:
        toolbox, tools = self._toolbox, OpTable(given["tools"])
        with contextlib.ExitStack() as afterwards:
            if (output_type := given["output_type"]) is not None:
                afterwards.callback(toolbox.replace, toolbox.table["finish"])
                toolbox.replace(finish_tool(self._current, self._goals, output_type))
                afterwards.callback(self._set_output_type, self._output_type)
                self._set_output_type(output_type)
            if list(tools):
                afterwards.callback(toolbox.remove, toolbox.add(tools))
            afterwards.callback(self._current.instructions.clear)
            self._current.instructions["for this request"] = given["instructions"] or ""
            yield

    def _set_output_type(self, output_type: Any) -> None:
        self._output_type = output_type
        self.prose_is_value = checker_for(output_type).takes_text
        self._current.must_finish = output_type is not None and not self.prose_is_value
