"""The conditions under which each stress run is made: both stores, with namespaces and without.

CONDITIONS chooses some, as in "folders, postgresql+docker".
"""

import contextlib
import errno
import multiprocessing
import os
import sys

from addenda.sandbox._walls import _linux, _seccomp
from tests.postgres import Postgres

_ALL = "folders, folders+docker, postgresql, postgresql+docker"


def under_each(run):
    """Call `run` under each condition, in a process of its own."""
    for name in map(str.strip, os.environ.get("CONDITIONS", _ALL).split(",")):
        print(f"\n### {name}", flush=True)
        with Postgres() if name.startswith("postgresql") else contextlib.nullcontext() as server:
            url = server.new_database() if server else "folders"
            process = multiprocessing.get_context("fork").Process(
                target=_run, args=(run, name, url)
            )
            process.start()
            process.join()
        if process.exitcode:
            sys.exit(f"it failed under {name}")


def _run(run, name, url):
    os.environ.update(ADDENDA_STORE=url, ADDENDA_LEASE_SECONDS="2")
    if name.endswith("+docker"):  # refuse what its default profile does
        _linux.prctl(_linux.PR_SET_NO_NEW_PRIVS, 1)
        refused = dict.fromkeys(["pidfd_getfd"], _seccomp._fail(errno.EPERM))
        wants_pids = _seccomp._argument(0, 0x20000000)  # the small disk needs only its mounts
        refused["unshare"] = wants_pids + _seccomp._if_equal(0, _seccomp._ALLOW) + _seccomp._DENY
        _seccomp._attach(_seccomp._assemble(refused), 0)
    run()
