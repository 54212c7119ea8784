"""The commands that record and audit any agent's traffic."""

import json
import signal
from pathlib import Path
from typing import Annotated

import attrs
from typer import Argument, Exit, Option

from addenda import lab
from addenda._util.log import ignoring
from addenda._util.wording import counted
from addenda.frontends._commands.flags import AsJson
from addenda.frontends._terminal.output import make_console, styled, write_out
from addenda.lab._audit import Audit, Finding, Recorder
from addenda.models._api import Prices

_SHOWN = 20


def audit(
    file: Annotated[Path, Argument(metavar="FILE", help="Requests, as JSON Lines or HAR.")],
    prices: Annotated[
        str | None,
        Option(metavar="IN,OUT,READ[,WRITE]", help="Dollars for a million tokens."),
    ] = None,
    everything: Annotated[bool, Option("--all", help=f"Not just the first {_SHOWN}.")] = False,
    as_json: AsJson = False,
) -> None:
    """Find what breaks the prompt cache in any agent's requests. Exits 1 if anything does."""

    report = lab.audit(file, prices=None if prices is None else Prices.parse(prices))
    if as_json:
        totals = {"version": 1, "tokens": report.tokens, "cost": report.cost}
        write_out(json.dumps(totals | attrs.asdict(report), indent=1))
    else:
        _show(report, None if everything else _SHOWN)
    raise Exit(1 if report.findings else 0)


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


def _show(report: Audit, limit: int | None) -> None:

    console = make_console()

    def say(*parts: tuple[str, str]) -> None:
        console.print(*(styled(*part) for part in parts), sep="")

    for finding in report.findings[:limit]:
        broken = finding.broken
        where = f"{finding.later}, after {finding.earlier} (conversation {finding.conversation})"
        say((broken.cause, "bold red"), (" at ", ""), (broken.path, "cyan"))
        say((f"  {where}: {_loss([finding])}", "dim"))
        for sign, text, colour in (("-", broken.before, "red"), ("+", broken.after, "green")):
            if text is not None:
                say((f"  {sign} {text!r}", colour))
        say()
    if limit and len(report.findings) > limit:
        say((f"{len(report.findings) - limit:,} more; --all shows them.\n", "dim"))
    scope = (
        f"{counted(report.requests, 'request')}, {counted(report.conversations, 'conversation')}"
    )
    if report.findings:
        say((counted(len(report.findings), "break"), "bold red"), (f" in {scope}:", ""))
    else:
        say(("No breaks", "bold green"), (f" in {scope}.", ""))
    for cause in dict.fromkeys(finding.broken.cause for finding in report.findings):
        alike = [finding for finding in report.findings if finding.broken.cause == cause]
        say((f"  {len(alike):,} {cause}", "bold"), (f": {_loss(alike)}", ""))
    if report.cost is None:
        say(("Some models' prices are unknown; --prices gives them.", "dim"))
    if not report.compared:
        say(("No request continues another, so nothing was compared.", "yellow"))
    for why, count in report.skipped.items():
        say((f"Skipped {count:,}: {why}.", "yellow"))


def _loss(findings: "list[Finding]") -> str:
    tokens = counted(sum(finding.broken.tokens for finding in findings), "token")
    costs = [finding.cost for finding in findings if finding.cost is not None]
    if len(costs) < len(findings):
        return f"about {tokens} lost"
    money = "under $0.0001" if 0 < sum(costs) < 0.0001 else f"${sum(costs):,.4f}"
    return f"about {tokens} lost ({money})"
