"""The inspector: a session as one self-contained HTML page."""

from addenda.lab._inspector._page import inspector_page

__all__ = ["inspector_page"]
