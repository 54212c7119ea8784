"""The command that writes a session as a page."""

import json
import re
import webbrowser
from pathlib import Path
from typing import Annotated

from typer import Option

from addenda._util.wording import counted
from addenda.frontends._commands.flags import AsJson, SessionName, check_place, save
from addenda.frontends._commands.reading import load
from addenda.frontends._terminal.output import make_console, styled, write_out
from addenda.lab._inspector import SIGNATURE, inspector_page, summary_of


def inspect(
    session: SessionName,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="By default, ID.html here.")
    ] = None,
    launch: Annotated[bool, Option("--open", help="Open it in a browser.")] = False,
    as_json: AsJson = False,
) -> None:
    """Write a session as one HTML page: its steps, its dict and its use of the cache."""
    whole = summary_of(history := load(session))
    name = re.sub(r"[^A-Za-z0-9._@-]", "_", whole.sessions[0])
    path, page = output or Path(f"{name}.html"), inspector_page(history)
    check_place(path, [SIGNATURE])
    save(path, page)
    steps, size = whole.steps, len(page.encode())
    if as_json:
        facts = {"path": str(path), "sessions": whole.sessions, "steps": steps, "bytes": size}
        write_out(json.dumps(facts))
    else:
        about = f"  {counted(steps, 'step')}, {size / 1000:,.0f} kB"
        make_console().print(styled("Wrote ") + styled(str(path), "bold") + styled(about, "dim"))
    if launch and not webbrowser.open(path.absolute().as_uri()):
        make_console(stderr=True).print(styled("No browser was found to open it in.", "yellow"))
