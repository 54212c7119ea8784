"""The face of `sandbox`: what the other packages may use of it. It is not for users."""

from addenda.sandbox._access import Access
from addenda.sandbox._bridge import cell_folder, off_the_clock
from addenda.sandbox._cell import Cell
from addenda.sandbox._exceptions import EndCell, rebuild_exception
from addenda.sandbox._interpreter import project_python
from addenda.sandbox._options import SandboxKeywords, SandboxOptions
from addenda.sandbox._repl import Repl
from addenda.sandbox._workspace._confined._walking import entries
from addenda.sandbox._workspace._files import FileTools
from addenda.sandbox._workspace._shell import Shell

__all__ = [
    "Access",
    "Cell",
    "EndCell",
    "FileTools",
    "Repl",
    "SandboxKeywords",
    "SandboxOptions",
    "Shell",
    "cell_folder",
    "entries",
    "off_the_clock",
    "project_python",
    "rebuild_exception",
]
