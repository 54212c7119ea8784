"""The inspector: a session as one self-contained HTML page."""

from addenda.lab._inspector._page import SIGNATURE, inspector_page, render_page
from addenda.lab._inspector._timeline import timeline

__all__ = ["SIGNATURE", "inspector_page", "render_page", "timeline"]
