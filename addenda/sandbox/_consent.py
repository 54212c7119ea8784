"""Who decides whether a cell may start a program."""

from collections.abc import Awaitable, Callable

from addenda._util.aio import awaited

Approve = Callable[[str], Awaitable[None] | None]  # raises `PermissionError` to refuse a command


def _refuse(command: str) -> None:
    raise PermissionError(
        "the user can let cells start programs with --allow-programs (allow_programs=True)"
    )


class Programs:
    """It is set before the worker starts. `are_expected` says whether `approve` may ever agree."""

    def __init__(self) -> None:
        self.approve: Approve = _refuse
        self.are_expected = False
        self._refusals: dict[str, None] = {}

    async def check(self, command: str) -> None:
        await awaited(self.approve(command))

    async def for_cell(self, command: str) -> None:
        """The broker's question. The cell itself gets only an errno, so its result says why."""
        try:
            await self.check(str(command))
        except Exception as error:
            self._refusals[f"`{command!s:.80}` did not run: {error!s:.300}"] = None
            raise

    def take_notices(self) -> list[str]:
        refusals, self._refusals = self._refusals, {}
        return list(refusals)[:3]
