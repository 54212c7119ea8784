"""The commands that record and audit any agent's traffic."""

import json
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

import attrs
from rich.table import Table
from typer import Argument, Exit, Option

from addenda import lab
from addenda._util.log import ignoring
from addenda._util.wording import counted
from addenda.errors import ConfigError
from addenda.frontends._commands.flags import PAGES, TABLES, AsJson, PricesFlag, check_place, save
from addenda.frontends._terminal.output import make_console, styled, write_out
from addenda.lab import _audit
from addenda.lab._audit import Audit, Recorder
from addenda.models._protocol import Prices

_SHOWN, _ROWS_SHOWN = 20, 7


def audit(
    file: Annotated[
        Path, Argument(metavar="FILE", help="A log, a folder of logs, or a session's id.")
    ],
    prices: PricesFlag = None,
    everything: Annotated[bool, Option("--all", help=f"Not just the worst {_SHOWN}.")] = False,
    html: Annotated[Path | None, Option(help="Write a page with a chart to this file.")] = None,
    csv: Annotated[Path | None, Option(help="Write each request's figures to this file.")] = None,
    fail_under: Annotated[
        float | None,
        Option(min=0, max=100, metavar="RATE", help="Exit 1 only below this hit rate: 0.9, or 90."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Say where any agent's money went, and what lost the cache. Exits 1 if anything did."""
    check_place(html, PAGES)
    check_place(csv, TABLES)
    report = lab.audit(file, prices=_with_cache_prices(prices))
    # The files come first, since a reader such as `head` may close the pipe.
    if html:
        save(html, _audit.as_page(report, file.name))
    if csv:
        save(csv, _audit.as_csv(report))
    if as_json:
        totals = {"version": 1, "tokens": report.tokens, "cost": report.cost, "paid": report.paid}
        totals |= {"hit_rate": report.hit_rate}
        found: dict[str, object] = {"finding": _audit.headline(report)}
        found |= {"spending": _audit.spending(report), "spending_by": _audit.spending_by(report)}
        found |= {"deltas": _audit.about_deltas(report)}
        fields = attrs.asdict(report, filter=lambda field, _: field.name != "series")
        write_out(json.dumps(totals | found | fields, indent=1, default=attrs.asdict))
    else:
        _show(report, None if everything else _SHOWN)
    if fail_under is None:
        raise Exit(1 if report.findings else 0)
    least = fail_under / 100 if fail_under > 1 else fail_under
    if report.hit_rate < least:
        verdict = f"The hit rate is {report.hit_rate:.1%}, which is under {least:.1%}."
        make_console(stderr=True).print(styled(verdict, "bold red"))
        raise Exit(1)


def record(
    upstream: Annotated[str, Option(metavar="URL", help="The base URL that the agent uses now.")],
    out: Annotated[Path, Option(metavar="FILE", help="The log to add to.")] = Path(
        "requests.jsonl"
    ),
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Log any agent's requests, without credentials, through a proxy on loopback."""
    console = make_console(stderr=True)

    def warn(problem: str) -> None:
        console.print(styled(problem, "yellow"))

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    recorder = Recorder(upstream, out, port=port, on_problem=warn)
    with recorder, ignoring(KeyboardInterrupt):
        console.print(styled(f"Recording to {out} until Ctrl-C. Give the agent this base URL:"))
        write_out(json.dumps({"url": recorder.url, "log": str(out)}) if as_json else recorder.url)
        while True:
            signal.pause()
    console.print(styled(f"Recorded {counted(recorder.count, 'request')} in {out}."))


def compare_log(
    log: Path, sweep: Mapping[str, Sequence[float]], prices: str | None, as_json: bool
) -> None:
    """`cache compare` for another agent's log."""
    report = lab.audit(log, prices=_with_cache_prices(prices))
    outcomes = _audit.what_if(report, sweep)
    if as_json:
        return write_out(json.dumps({"format": 1, "outcomes": outcomes}, default=attrs.asdict))
    rows = [["", "cost", "difference", "hit rate", "extra requests"]]
    for each in outcomes:
        cost = each.dollars or 0.0
        more = cost - (outcomes[0].dollars or 0.0)
        difference = (
            f"{'-' if more < 0 else '+'}{_audit.money(abs(more))}" if abs(more) > 1e-9 else ""
        )
        rates = f"{each.hit_rate:.1%}", f"{each.extra_requests:,}"
        rows.append([each.settings, _audit.money(cost), difference, *rates])
    _show_table(rows)
    about = (
        "Each row changes one thing in the real bill, by simulation. A prompt that only grows is "
    )
    about += "the best case, and a fold also takes detail from the model, which no price shows."
    for line in (about, *_audit.remarks(report)):
        make_console().print(styled(line, "dim"))
    return None


def _with_cache_prices(text: str | None) -> Prices | None:
    prices = None if text is None else Prices.parse(text)
    if prices and prices.cache_read is None:
        raise ConfigError("--prices needs the price of a cache read too: IN,OUT,READ[,WRITE]")
    return prices


def _show_table(rows: Sequence[Sequence[str]]) -> None:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for number, heading in enumerate(rows[0]):
        table.add_column(heading, justify="right" if number else "left", overflow="fold")
    for row in rows[1:]:
        table.add_row(*map(styled, row))
    make_console().print(table)


def _show(report: Audit, limit: int | None) -> None:
    console = make_console()

    def say(*parts: tuple[str, str]) -> None:
        console.print(*(styled(*part) for part in parts), sep="")

    if spent := _audit.where_it_went(report):
        say((f"{spent}\n", "bold"))
    for table in _audit.tables(report, limit and _ROWS_SHOWN):
        if len(table.rows) > 2:  # a single row would only repeat the sums
            _show_table(table.rows)
            say((f"{table.more:,} more; --all shows them.\n" if table.more else "", "dim"))
    scope = (
        f"{counted(report.requests, 'request')}, {counted(report.conversations, 'conversation')}"
    )
    if report.findings:
        say((f"{_audit.headline(report)}\n", "bold"))
        say((counted(len(report.findings), "break"), "bold red"), (f" in {scope}:", ""))
    else:
        say(("No breaks", "bold green"), (f" in {scope}.", ""))
    for number, share in enumerate(_audit.shares(report)):
        say((f"  {len(share.findings):,} {share.cause}", "bold"), (f": {share.loss}", ""))
        if number:  # the first cause's remedy is in the headline
            say((f"    {share.remedy}", "dim"))
    if bill := _audit.bill(report):
        say((bill, ""))
    if deltas := _audit.about_deltas(report):
        say((f"\n{deltas.text}", "bold" if deltas.part else ""))
        if deltas.part:
            say((f"  {deltas.part.excerpt!r}", "cyan"))
    if report.findings:
        say()
    for finding in _audit.worst_first(report)[:limit]:
        broken = finding.broken
        file = finding.later.rpartition(", ")[0]  # in a folder of logs
        earlier = finding.earlier.removeprefix(f"{file}, ")
        where = f"{finding.later}, after {earlier} (conversation {finding.conversation})"
        loss = f"{where}: {_audit.loss_of((finding,))}"
        if broken.path:
            say((broken.cause, "bold red"), (" at ", ""), (broken.path, "cyan"))
            say((f"  {loss}", "dim"))
        else:
            say((broken.cause, "bold red"), (f" at {loss}", "dim"))
        for sign, text, colour in (("-", broken.before, "red"), ("+", broken.after, "green")):
            if text is not None:
                say((f"  {sign} {text!r}", colour))
    if limit and len(report.findings) > limit:
        say((f"\n{len(report.findings) - limit:,} more; --all shows them.", "dim"))
    for remark in _audit.remarks(report):
        say((remark, "yellow"))
