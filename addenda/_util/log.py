"""The `addenda` logger, and the debug line that records each exception that the host ignores."""

import logging
from types import TracebackType

logger = logging.getLogger("addenda")


class ignoring:
    """Suppresses exceptions like `contextlib.suppress`, and logs what was raised, and where.

    The debug line leaves out the exception's message, which may quote a key.
    """

    def __init__(self, *kinds: type[BaseException]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        return None

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        if not isinstance(error, self._kinds):
            return False
        note_ignored(error)
        return True


def note_ignored(error: BaseException) -> None:
    """Log the type and place of `error`, for an `except` clause that goes on without it."""
    if logger.isEnabledFor(logging.DEBUG) and (caught := error.__traceback__):
        reason = f" ({error.strerror})" if isinstance(error, OSError) and error.strerror else ""
        code = caught.tb_frame.f_code
        where = f"{code.co_qualname} ({code.co_filename}:{caught.tb_lineno})"
        logger.debug("ignored %s%s in %s", type(error).__name__, reason, where)
