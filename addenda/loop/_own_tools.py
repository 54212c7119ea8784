"""The built-in tools that need the agent itself, and choosing which built-ins an agent gets."""

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from attrs import evolve, frozen

from addenda.context._api import to_plain
from addenda.sandbox._api import EndCell, FileTools, Shell
from addenda.tools._api import Checker, Op, tool

if TYPE_CHECKING:
    from addenda.loop._runtime import Runtime


@frozen
class Finish:
    value: Any

    @property
    def answer(self) -> str:
        plain = to_plain(self.value)
        return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)


class Guide:
    def __init__(self, runtime: "Runtime") -> None:
        self._toolbox = runtime.toolbox

    @tool
    def doc(self, name: str) -> str:
        """A tool's whole documentation."""
        return self._toolbox.table.doc(name)

    @tool
    async def apropos(self, text: str) -> dict[str, str]:
        """Search the tools by words."""
        return self._toolbox.table.apropos(text)


def finish_tool(runtime: "Runtime", output_type: Any) -> Op:
    checker = Checker(Any) if output_type is None else Checker.insisting(output_type, "output_type")

    async def finish(value: Any) -> None:
        if runtime.goals.active:
            raise RuntimeError("the goal is still active; call update_goal first")
        # The host records it, so it holds even if the cell swallows the exception.
        runtime.finished = runtime.finished or Finish(checker.check(value, "value"))
        raise EndCell

    doc = "End the turn, with `value` as the answer."
    if output_type is not None:
        doc += (
            f" Every turn must end this way, and its JSON schema is {json.dumps(checker.schema())}"
        )
    return Op.of(finish, doc=doc)


def ask_tool(runtime: "Runtime") -> Op:
    async def ask(prompt: str) -> str:
        """Put a question to a model that sees only `prompt`, such as to summarise or classify."""
        return await runtime.requester.complete(prompt)

    return Op.of(ask)


def add_workspace_tools(
    runtime: "Runtime", *, approve_writes: bool, unconfined_shell: bool
) -> Callable[[], None]:
    """Returns what closes them."""
    repl, toolbox = runtime.session.repl, runtime.toolbox
    access = repl.access
    if approve_writes and access.workspace:  # cells cannot write it, and approved calls can
        access = evolve(access, write=(access.workspace, *access.write))
    files = FileTools(access, lambda: repl.temp)
    shell = Shell(access, lambda: repl.temp, repl.timeout)
    confined = access.level == "kernel" or unconfined_shell
    toolbox.add([files, shell if confined else _no_shell()], built_in=True)
    runtime.goals.shell = shell if confined else None
    toolbox.unasked = set() if approve_writes else {"write", "edit"}
    return files.close


def _no_shell() -> Op:
    async def shell(*_: object, **__: object) -> None:
        raise PermissionError(
            "without kernel isolation a shell would be unconfined; "
            "the user can allow that with --unconfined-shell"
        )

    return Op.of(shell, doc="Not available here.")
