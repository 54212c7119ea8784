"""Run the tasks through addenda and smolagents, and print the table. Run it again to resume."""

import argparse
import functools
import os
import sys
from pathlib import Path

from addenda.errors import AddendaError
from addenda.lab._batch._run import run_attempts
from addenda.models._registry import default_model
from benchmarks.tasks.contenders import CONTENDERS, Server
from benchmarks.tasks.report import render_report, tokens_computed
from benchmarks.tasks.suite import GROUPS, SUITE, as_task, attempt


def main(argv=None):
    parser = argparse.ArgumentParser(prog="make tasks ARGS=", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"tasks, or groups: {', '.join(GROUPS)} (all)")
    parser.add_argument("--model", help="KIND:NAME (the configured one)")
    parser.add_argument("--base-url", default=os.environ.get("ADDENDA_BASE_URL"))
    parser.add_argument("--agent", choices=CONTENDERS, help="only this one")
    parser.add_argument("--out", type=Path, default=Path(".tasks"), help="for results (.tasks)")
    given = parser.parse_args(argv)
    if unknown := set(given.names) - {*SUITE, *GROUPS}:
        parser.error(f"there is no task {min(unknown)}; the tasks are {', '.join(SUITE)}")
    tasks = [as_task(name) for name in SUITE if _is_chosen(name, given.names)]
    server = Server(given.model or default_model(), given.base_url)
    agents = [given.agent] if given.agent else CONTENDERS
    results = {agent: _run(agent, server, tasks, given.out) for agent in agents}
    print(render_report(results))
    if errors := sum(result.outcome == "error" for each in results.values() for result in each):
        raise AddendaError(f"{errors} tries met an error, and the same command tries them again")


def _is_chosen(name, chosen):
    return not chosen or {name, *SUITE[name].groups} & set(chosen)


def _run(agent, server, tasks, out):
    def show(result):
        figures = f"{result.steps} steps, {tokens_computed(result)} tokens, {result.seconds:.0f} s"
        print(f"{agent} {result.id}: {result.outcome} ({figures}) {result.why or ''}", flush=True)

    return run_attempts(
        tasks,
        functools.partial(attempt, agent, server),
        out / agent,
        label={"model": server.model, "agent": agent},
        scheduler=None,
        workers=1,  # so that one cache serves the tasks in turn, and times can be compared
        on_start=lambda done: print(f"{agent}: {len(tasks) - done} to run", flush=True),
        on_result=show,
    ).results


if __name__ == "__main__":
    try:
        main()
    except AddendaError as error:
        sys.exit(f"error: {error}")
