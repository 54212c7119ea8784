"""Every error that addenda raises on purpose. Each message is one line that names the cause."""

from typing import Literal

__all__ = [
    "AddendaError",
    "ConfigError",
    "JournalError",
    "ModelError",
    "ModelFault",
    "PromiseError",
    "SandboxError",
    "SessionBusyError",
    "StateError",
]

ModelFault = Literal["transient", "overflow", "auth", "quota", "refused"]


class AddendaError(Exception):
    """The base class of every error that addenda raises."""


class ConfigError(AddendaError, ValueError):
    """An argument, a flag or a file given to addenda is wrong."""


class StateError(AddendaError, ValueError):
    """A value cannot become part of the session dict."""


class SandboxError(AddendaError):
    """The sandbox cannot start, or is closed. A failing cell is a result, not an error."""


class JournalError(AddendaError):
    """A journal is missing, damaged, too new or cannot be written."""


class SessionBusyError(AddendaError):
    """The session is in use by another turn or another process."""


class PromiseError(AddendaError):
    """A request did not extend the one before it, and so was not sent."""


class ModelError(AddendaError):
    """The model gave no reply. Only a "transient" fault is worth another try."""

    def __init__(
        self, message: str, fault: ModelFault = "refused", retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.fault = fault
        self.retry_after = retry_after
