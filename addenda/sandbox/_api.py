"""The face of `sandbox`: what the other packages may use of it. It is not for users."""

from addenda.sandbox._backend import Backend
from addenda.sandbox._backends import (
    NO_BROKER,
    NO_NAMESPACES,
    NO_UNIX_SOCKETS,
    Isolation,
    backend_for,
    landlock_version,
)
from addenda.sandbox._bridge import cell_folder, off_the_clock, set_cell_folder
from addenda.sandbox._cell import Cell, fit_result, grants_lacked
from addenda.sandbox._exceptions import EndCell, describe_exception, rebuild_exception
from addenda.sandbox._interpreter import project_python
from addenda.sandbox._keeper import without_news_of_saving
from addenda.sandbox._options import SandboxKeywords, make_backend, make_repl, new_repl
from addenda.sandbox._refusals import Grant
from addenda.sandbox._repl import MAX_CODE_CHARS, Repl
from addenda.sandbox._variables import Packed
from addenda.sandbox._workspace._applying import apply_in_own_folder, from_nothing
from addenda.sandbox._workspace._left_out import touched_folders
from addenda.sandbox._workspace._scanning import ScanGivenUp, Scanner
from addenda.sandbox._workspace._shell import Shell, run_command
from addenda.sandbox._workspace._workspace import Workspace

__all__ = [
    "MAX_CODE_CHARS",
    "NO_BROKER",
    "NO_NAMESPACES",
    "NO_UNIX_SOCKETS",
    "Backend",
    "Cell",
    "EndCell",
    "Grant",
    "Isolation",
    "Packed",
    "Repl",
    "SandboxKeywords",
    "ScanGivenUp",
    "Scanner",
    "Shell",
    "Workspace",
    "apply_in_own_folder",
    "backend_for",
    "cell_folder",
    "describe_exception",
    "fit_result",
    "from_nothing",
    "grants_lacked",
    "landlock_version",
    "make_backend",
    "make_repl",
    "new_repl",
    "off_the_clock",
    "project_python",
    "rebuild_exception",
    "run_command",
    "set_cell_folder",
    "touched_folders",
    "without_news_of_saving",
]
