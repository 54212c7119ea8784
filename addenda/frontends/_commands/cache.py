"""The cache experiments: `cache compare` and `cache probe`."""

import json
import os
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated

import attrs
from typer import Option

from addenda import __version__
from addenda._util.log import ignoring
from addenda.errors import AddendaError, ConfigError
from addenda.frontends._commands.audit import compare_log
from addenda.frontends._commands.flags import (
    PAGES,
    TABLES,
    AsJson,
    PricesFlag,
    SessionName,
    check_place,
    save,
)
from addenda.frontends._config.agent import choose
from addenda.frontends._config.settings import Settings
from addenda.frontends._terminal.approval import confirm
from addenda.frontends._terminal.output import inert, make_console, styled, write_out
from addenda.journal._sessions import StoredSession
from addenda.lab import _cache, load
from addenda.lab._cache import FORMAT, SECONDS_IN, Table, as_page
from addenda.loop._options import model_settings
from addenda.models import ModelSettings

Strategies = Annotated[
    list[str] | None,
    Option(
        metavar="NAME",
        help="addenda, rerender, snapshots, last-message, pruned or FILE.py:CLASS. Repeatable.",
    ),
]
ModelName = Annotated[str | None, Option(metavar="KIND:NAME", help="The real model.")]
BaseUrl = Annotated[str | None, Option(metavar="URL", help="Its server.")]
CsvFile = Annotated[Path | None, Option(help="Write the results and their settings to this file.")]
Yes = Annotated[bool, Option("--yes", help="Send without asking.")]


def compare(
    session: SessionName,
    tune: Annotated[
        bool, Option("--tune", help="Find the cheapest --cache-ttl and --fold-above.")
    ] = False,
    strategy: Strategies = None,
    switch: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Add an arm with clock, shuffled-tools or stripped-reasoning."),
    ] = None,
    cache: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="anthropic, openai, vllm, llama.cpp or FILE.py:RULES."),
    ] = None,
    sweep: Annotated[
        list[str] | None,
        Option(metavar="NAME=N,N", help="Vary ttl, pause, fold, state or churn. Repeatable."),
    ] = None,
    csv: CsvFile = None,
    html: Annotated[Path | None, Option(help="Write a page with charts to this file.")] = None,
    live: Annotated[bool, Option("--live", help="Send the requests to --model too.")] = False,
    model: ModelName = None,
    base_url: BaseUrl = None,
    repeats: Annotated[int, Option(min=1, help="How often each live arm runs.")] = 1,
    yes: Yes = False,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Sweep on Dask.")] = None,
    workers: Annotated[int | None, Option(min=1, help="How many points at once.")] = None,
    prices: PricesFlag = None,
    as_json: AsJson = False,
) -> None:
    """Price one session under several ways of carrying state, on simulated or real caches."""
    if live != bool(model):
        raise ConfigError("--live and --model KIND:NAME go together")
    if tune and (strategy or switch or sweep or live or scheduler or workers):
        raise ConfigError("--tune chooses its own sweep; for yours, use --sweep without it")
    check_place(html, PAGES)
    check_place(csv, TABLES)
    if _is_a_foreign_log(session):
        if strategy or switch or cache or live or scheduler or workers or csv or html:
            raise ConfigError("another agent's log takes only --sweep, --prices and --json")
        compare_log(Path(session), _parse_sweep(sweep or []), prices, as_json)
        return
    if prices:
        raise ConfigError("--prices is for another agent's log; --cache chooses a session's")
    history = load(session)
    strategies, switches = strategy or list(_cache.STRATEGIES), switch or []
    if tune:
        comparison = _cache.tune(history, caches=cache or _cache.CACHES)
    else:
        comparison = _cache.compare(
            history,
            strategies=strategies,
            switches=switches,
            caches=cache or _cache.CACHES,
            sweep=_parse_sweep(sweep or []),
            scheduler=scheduler,
            workers=workers,
        )
    measured = None
    if model:
        measured = _cache.measure(
            history,
            model,
            _settings(model, base_url),
            strategies=strategies,
            switches=switches,
            cache=cache[0] if cache and len(cache) == 1 else None,
            repeats=repeats,
            confirm=lambda bill: confirm(bill, yes),
            progress=lambda name, number, _: _status(f"{name}: request {number}"),
        )
        _status("")
        if measured is None:
            raise AddendaError("nothing was sent")

    words = ["compare", comparison.session if session == "last" else session]
    words += ["--tune"] if tune else []
    words += ["--live", "--model", model, "--repeats", str(repeats)] if model else []
    command = _command(words, base_url, strategy=strategy, switch=switch, cache=cache, sweep=sweep)

    if as_json:
        report = {"format": _cache.FORMAT, "command": command, **attrs.asdict(comparison)}
        write_out(json.dumps(report | {"live": measured and attrs.asdict(measured)}))
    else:
        console = make_console()
        console.print(styled(f"{comparison.session}: {comparison.requests} requests\n", "bold"))
        _show(_cache.tables(comparison, measured))
        for line in _cache.answers(comparison, measured):
            console.print(styled(line, "bold"))
        for line in _cache.findings(comparison, measured):
            console.print(styled(line, "yellow"))
        for line in ("", *_cache.basis(comparison, measured), f"To repeat it: {command}"):
            console.print(styled(line, "dim"))
    if csv:
        save(csv, _cache.as_csv(comparison, measured, command))
    if html:
        save(html, as_page(comparison, measured, command))


def _is_a_foreign_log(name: str) -> bool:
    path = Path(name)
    if not (os.sep in name or path.suffix) or not (path.is_file() or path.is_dir()):
        return False
    with ignoring(OSError), StoredSession.at(path).journal_path.open("rb") as file:
        return b"session_started" not in file.read(400)
    return True


def probe(
    model: Annotated[str, Option(metavar="KIND:NAME", help="The real model.")],
    base_url: BaseUrl = None,
    deltas: Annotated[str, Option(metavar="N,N", help="Ask after this many.")] = "1,10,50",
    trials: Annotated[int, Option(min=1, help="How many different histories.")] = 5,
    strategy: Strategies = None,
    state: Annotated[str, Option(metavar="stock|desk", help="What is asked about.")] = "stock",
    max_output_tokens: Annotated[int, Option(min=1, help="For each answer.")] = 1024,
    csv: CsvFile = None,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Ask a real model for current values after deltas, and with the state re-rendered."""
    depths = _numbers(deltas, "--deltas", {})
    if not all(depth.is_integer() for depth in depths):
        raise ConfigError("--deltas takes whole numbers")
    check_place(csv, ["format,model,strategy,"])
    answers = _cache.probe(
        model,
        attrs.evolve(_settings(model, base_url), max_output_tokens=max_output_tokens),
        deltas=map(int, depths),
        trials=trials,
        state=state,
        strategies=strategy or ("addenda", "rerender"),
        confirm=lambda bill: confirm(bill, yes),
        progress=lambda answer: _status(f"{answer.strategy}: after {answer.deltas} deltas"),
    )
    _status("")
    if answers is None:
        raise AddendaError("nothing was sent")
    words = ["probe", "--model", model, "--deltas", deltas, "--trials", str(trials)]
    words += ["--state", state, "--max-output-tokens", str(max_output_tokens)]
    command = _command(words, base_url, strategy=strategy)
    if as_json:
        about = {"format": FORMAT, "version": __version__, "model": model, "trials": trials}
        given = list(map(attrs.asdict, answers))
        write_out(json.dumps(about | {"command": command, "answers": given}))
    else:
        _show([_cache.probe_table(model, answers)])
        for line in _cache.probe_answer(answers):
            make_console().print(styled(line, "bold"))
    if csv:
        save(csv, _cache.as_csv(answers, command=command))


def _command(words: Sequence[str], base_url: str | None, **repeated: Sequence[str] | None) -> str:
    """Write the command that repeats an experiment. The address is left out: it may hold a key."""
    flags = [w for name, its in repeated.items() for it in its or () for w in (f"--{name}", it)]
    address = ["--base-url", "URL"] if base_url else []
    return shlex.join(["addenda", "cache", *words, *flags, *address])


def _settings(model: str, base_url: str | None) -> ModelSettings:
    chosen = choose(Settings().changed(model=model), Path())
    access = {name: chosen.get(name) for name in ("headers", "extra_body", "key_command")}
    return model_settings(access | {"base_url": base_url})


def _parse_sweep(texts: Sequence[str]) -> dict[str, list[float]]:
    sweep: dict[str, list[float]] = {}
    for name, _, values in (text.partition("=") for text in texts):
        units = {"ttl": SECONDS_IN, "pause": SECONDS_IN}.get(name.strip(), {"k": 1000})
        sweep.setdefault(name.strip(), []).extend(_numbers(values, f"--sweep {name:.40}=", units))
    return sweep


def _numbers(text: str, what: str, units: Mapping[str, int]) -> list[float]:
    try:
        parts = (part.strip() for part in text.split(","))
        return [float(p[:-1]) * units[p[-1]] if p[-1:] in units else float(p) for p in parts]
    except ValueError:
        raise ConfigError(f"{what} takes numbers with commas between, not {text!r:.40}") from None


def _status(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{inert(text)}", end="", file=sys.stderr, flush=True)


def _show(tables: Iterable[Table]) -> None:
    """Print tables, padded by hand because rich would cut figures to fit a terminal or a pipe."""
    console = make_console()
    for table in tables:
        console.print(styled(table.title, "bold"))
        widths = [max(map(len, cells)) for cells in zip(table.headings, *table.rows, strict=True)]
        for number, row in enumerate((table.headings, *table.rows), start=-1):
            line = styled("", "dim" if number < 0 else "")
            for column, (cell, width) in enumerate(zip(row, widths, strict=True)):
                text = cell.rjust(width + 2) if column else cell.ljust(width)
                line += styled(text, "green" if (number, column) in table.best else "")
            console.print(line)
        console.print()
