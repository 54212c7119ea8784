"""Where cells run: a worker process inside kernel walls, and the bridge to the host's tools."""

from addenda.sandbox._cell import Cell
from addenda.sandbox._host._bridge import off_the_clock
from addenda.sandbox._sandbox import Sandbox

__all__ = ["Cell", "Sandbox", "off_the_clock"]
