"""The `models` command, which lists models with their limits and prices."""

import asyncio
import json
import os
from typing import Annotated

import attrs
from rich.table import Table
from typer import Argument, Option

from addenda.frontends._commands.flags import AsJson
from addenda.frontends._terminal.output import make_console, styled, write_out
from addenda.models._presets import PRESETS
from addenda.models._protocol import ModelSettings
from addenda.models._wires._catalog import catalog


def models(
    kind: Annotated[
        str | None, Argument(help="Such as anthropic. By default, all that are set up.")
    ] = None,
    base_url: Annotated[str | None, Option(metavar="URL", help="The server to ask.")] = None,
    refresh: Annotated[bool, Option("--refresh", help="Ask again within five minutes.")] = False,
    as_json: AsJson = False,
) -> None:
    """List models, with context limits and prices in US dollars for a million tokens."""
    base_url = base_url or os.environ.get("ADDENDA_BASE_URL")
    hosted = [name for name, preset in PRESETS.items() if preset.hosted]
    with_keys = [name for name in hosted if any(map(os.environ.get, PRESETS[name].key_variables))]
    best_known = [name for name in hosted if PRESETS[name].default_model]
    listed = []
    for name in [kind or "chat"] if kind or base_url else with_keys or best_known:
        found, problem = asyncio.run(
            catalog(name, ModelSettings(base_url=base_url), refresh=refresh)
        )
        listed += found
        if problem:
            make_console(stderr=True).print(styled(f"warning: {problem}", "yellow"))
    if as_json:
        write_out(json.dumps([attrs.asdict(entry) for entry in listed], indent=1))
        return
    table = Table("model", box=None, pad_edge=False)
    table.columns[0].overflow = "fold"
    for heading in ("context", "input", "cached", "output", "source"):
        table.add_column(heading, justify="right", no_wrap=True)
    for entry in listed:
        rates = (getattr(entry.prices, field, None) for field in ("input", "cache_read", "output"))
        window = f"{entry.context_limit:,}" if entry.context_limit else "?"
        table.add_row(
            styled(entry.model),
            window,
            *("?" if r is None else f"{r:.3g}" for r in rates),
            entry.source,
        )
    make_console().print(table, soft_wrap=False)
