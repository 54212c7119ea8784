"""The output type, tools and instructions that hold for one call of `run`.

They are never frozen into the system text. They come and go as deltas, so the prefix holds.
"""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from addenda._util.log import ignoring
from addenda.loop._built_ins import checker_for, finish_tool
from addenda.loop._current import Current
from addenda.loop._goals import Goals
from addenda.loop._options import RunKeywords
from addenda.loop._tools import Toolbox
from addenda.tools._api import OpTable


class Terms:
    """Those in force. Between calls, they are the agent's own."""

    def __init__(self, toolbox: Toolbox, current: Current, goals: Goals, output_type: Any) -> None:
        self.instructions: dict[str, str] = {}
        self._output_type = output_type
        self._toolbox, self._current, self._goals = toolbox, current, goals

    @property
    def must_finish(self) -> bool:
        """Whether prose cannot be the answer."""
        return self._output_type is not None and not self.prose_is_value

    @property
    def prose_is_value(self) -> bool:
        return checker_for(self._output_type).takes_text

    def value_in(self, answer: str) -> Any:
        """A stored answer as the output type wants it, or None if it does not say all."""
        if self._output_type is None or self.prose_is_value:
            return answer if self.prose_is_value else None
        with ignoring(ValueError, TypeError):
            return checker_for(self._output_type).check(json.loads(answer), "value")
        return None

    @contextlib.contextmanager
    def of_one_call(self, given: RunKeywords) -> Iterator[None]:
        toolbox, tools = self._toolbox, OpTable(given["tools"])
        with contextlib.ExitStack() as afterwards:
            if (output_type := given["output_type"]) is not None:
                afterwards.callback(toolbox.replace, toolbox.table["finish"])
                toolbox.replace(finish_tool(self._current, self._goals, output_type))
                afterwards.callback(setattr, self, "_output_type", self._output_type)
                self._output_type = output_type
            if list(tools):
                afterwards.callback(toolbox.remove, toolbox.add(tools))
            afterwards.callback(self.instructions.clear)
            self.instructions["for this request"] = given["instructions"] or ""
            yield
