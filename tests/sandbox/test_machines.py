"""Machines that give less. Each is simulated, by a real filter around the whole host."""

import json
import os
import subprocess
import sys

import pytest

from addenda.sandbox._walls import _landlock
from tests.support import in_process

FILTERED = """
import errno, json, sys
from addenda.sandbox._walls import _landlock, _linux, _seccomp
refused, holds_listener, abi, *arguments = json.loads(sys.argv[1])
_linux.prctl(_linux.PR_SET_NO_NEW_PRIVS, 1)
rules = dict.fromkeys(refused, _seccomp._fail(errno.EPERM))
_seccomp._attach(_seccomp._assemble(rules), _seccomp._NEW_LISTENER if holds_listener else 0)
_landlock.abi = lambda: abi
if arguments[0] == "doctor":
    sys.argv = ["addenda", "doctor"]
    import addenda.__main__
from addenda import Sandbox
with Sandbox(timeout=20) as box:
    print(json.dumps([box.session["access"]["caveats"], *(box.run(c).render() for c in arguments)]))
"""
MACHINES = {
    "WSL with mirrored networking": [[], True, 3],
    "the same, with no namespaces": [["unshare"], True, 3],
    "Ubuntu 24.04": [["unshare"], False, 4],
    "Docker": [["unshare", "pidfd_getfd"], False, 4],
}
POOL = (
    "import multiprocessing as m\nwith m.Pool(1) as p: n = p.apply(abs, [-n]); p.close(); p.join()"
)


def on(machine, *arguments):
    command = [sys.executable, "-c", FILTERED, json.dumps([*MACHINES[machine], *arguments])]
    return subprocess.check_output(command, text=True)


@pytest.mark.parametrize("machine", MACHINES)
def test_cells_and_rollback_work_and_what_does_not_is_stated(machine):
    # So many, that some standby is dismissed before it has said that it is ready.
    cells = ["n = 0", *["n += 1"] * 100, POOL, "import os; n = 0; os._exit(1)", "n"]
    caveats, *told = json.loads(on(machine, *cells))
    assert told[-1] == "100"
    assert set(told[:-2]) == {"[no output]"}
    assert ("no loopback" in caveats) == (machine != "WSL with mirrored networking")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("machine", "advice"),
    [("WSL with mirrored networking", "networkingMode=nat"), ("Docker", "SYS_PTRACE")],
)
def test_the_doctor_names_the_cause_and_the_way_out(machine, advice):
    said = on(machine, "doctor")
    assert advice in said
    assert "shell          ok" in said


def test_a_kernel_that_refuses_what_it_reports_is_stepped_down_from(monkeypatch):
    real = _landlock.syscall

    def rhel_9_7(name, attributes, *others):
        if attributes is None:
            return 6
        if attributes[16] & 2:  # the scope of signals
            raise OSError(22, "Invalid argument")
        return real(name, attributes, *others)

    monkeypatch.setattr(_landlock, "syscall", rhel_9_7)
    assert _landlock.abi.__wrapped__() == 5


def test_windows_gets_one_line(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "name", "nt")
        ran = in_process("doctor")
    assert ran.returncode == "addenda: Windows is not supported; run it inside WSL (wsl --install)"
