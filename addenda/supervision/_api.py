"""The face of `supervision`: what the other packages may use of it. It is not for users."""

from addenda.supervision._kinds._own import OwnAgent
from addenda.supervision._records import Event

__all__ = ["Event", "OwnAgent"]
