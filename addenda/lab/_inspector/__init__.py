"""The inspector: a session as one self-contained HTML page.

A `History` shows itself with the inspector, so this package lies below `_sessions`. It imports
from there only types, and reads a session through the members of the one that it is given.
"""

from addenda.lab._inspector._page import SIGNATURE, inspector_page, summary_of

__all__ = ["SIGNATURE", "inspector_page", "summary_of"]
