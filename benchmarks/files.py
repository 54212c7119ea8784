"""What knowing each write costs: in a real install and test suite, in reading, and at the start.

The install is of public packages, so the first run needs npm and its registry. `REPOSITORY=PATH`
copies a repository of your own in place of the generated one, and `TESTS=COMMAND` runs its tests.
"""

import importlib.util
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from addenda import Agent, events
from addenda.models import ScriptedModel
from benchmarks.grep import plant
from benchmarks.saving import stored_bytes
from benchmarks.timing import race, table, target, timed

ROUNDS = 5
PACKAGES = "express@4 eslint@8 jest@29 webpack@5"
NPM_FLAGS = "--silent --no-audit --no-update-notifier --ignore-scripts --cache .cache"
PYTHONS_TESTS = "python -m test test_argparse test_configparser test_csv test_gzip test_json"
READ_ALL = "find . -type f -not -path './.git/*' -exec cat {} + | wc -c"


def seconds_of_a_command(root, command, prepare="true", *, whole_turn=True):
    """A command's time outside the sandbox, and inside it with recording off and on.

    A `whole_turn` includes the work on the record, which a real model's thinking would hide.
    """

    def in_a_turn(**options):
        reply = {"code": f"assert shell({command!r}, timeout=600)['exit_code'] == 0"}
        model = ScriptedModel([{"code": "1"}, {"text": "Ready."}, reply, {"text": "Done."}])
        subprocess.run(prepare, shell=True, cwd=root, check=True)
        with Agent(model, workspace=root, yolo=True, **options) as agent:
            agent.run("Start.")
            agent.subscribe((heard := []).append)
            seconds = timed(lambda: agent.run("Run it."))
            assert not model.prompts[-1].messages[-1].is_error, model.prompts[-1].messages[-1].text
            (cell,) = (event for event in heard if isinstance(event, events.CellEnded))
            return seconds if whole_turn else cell.seconds

    def outside():
        subprocess.run(prepare, shell=True, cwd=root, check=True)
        path, began = f"{Path(sys.executable).parent}:{os.environ['PATH']}", time.perf_counter()
        env = os.environ | {"PATH": path}
        subprocess.run(command, shell=True, cwd=root, check=True, capture_output=True, env=env)
        return time.perf_counter() - began

    ways = {
        "outside the sandbox": outside,
        "recording off": lambda: in_a_turn(keep_workspace=False),
        "recording on": in_a_turn,
    }
    samples = [{name: way() for name, way in ways.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(sample[name] for sample in samples) for name in ways}


def report(title, seconds, at_most):
    table(title, seconds)
    target("on / off", seconds["recording on"] / seconds["recording off"], at_most)
    print(f"  => on / outside: {seconds['recording on'] / seconds['outside the sandbox']:.2f}")


def install(root):
    (root / "package.json").write_text('{"private": true}')
    first = f"npm install {NPM_FLAGS} --omit-lockfile-registry-resolved=false {PACKAGES}"
    subprocess.run(first, shell=True, cwd=root, check=True)
    count = sum(1 for _ in (root / "node_modules").rglob("*"))
    seconds = seconds_of_a_command(root, f"npm ci --offline {NPM_FLAGS}", "rm -r node_modules")
    report(f"npm installs {count:,} files and folders from its cache", seconds, 1.25)


def tests(root):
    if command := os.environ.get("TESTS"):
        repository(root)
    elif importlib.util.find_spec("test.test_json"):  # some systems leave Python's tests out
        command = PYTHONS_TESTS
    if command:
        report(command, seconds_of_a_command(root, command), 1.25)


def large(root):
    names, home = repository(root), Path(os.environ["ADDENDA_HOME"])
    megabytes = sum((root / name).lstat().st_size for name in names) / 1e6
    title = f"{len(names):,} files of {megabytes:,.0f} MB"
    report(f"reading {title}", seconds_of_a_command(root, READ_ALL, whole_turn=False), 1.1)

    def step(code):
        cells.append(code)
        agent.run("Go on.")

    def status():
        subprocess.run(["git", "status", "--porcelain"], cwd=root, capture_output=True)

    stored, cells, started = stored_bytes(home), [], []
    model = ScriptedModel([lambda _: {"code": cells.pop()}, {"text": "Done."}] * 20)
    with Agent(model, workspace=root) as agent:
        agent.subscribe(lambda e: isinstance(e, events.CellStarted) and started.append(time.time()))
        began = time.time()
        step("1")
        stored = stored_bytes(home) - stored
        changing = f"print(file=open({names[len(names) // 2]!r}, 'a'))"
        contestants = {"git status": status, "a turn that changes one file": lambda: step(changing)}
        seconds = race(contestants | {"a turn that changes none": lambda: step("1")}, 9)
    table(title, seconds)
    print(f"  => with an instant model, the first cell starts after {started[0] - began:.2f} s")
    print(f"  => stored by the first turn: {stored / 1e6:.1f} MB")


def repository(root):
    if source := os.environ.get("REPOSITORY"):
        subprocess.run(["git", "clone", "-q", source, root], check=True)
    else:
        plant(root)
        subprocess.run("git init -q . && git add .", shell=True, cwd=root, check=True)
    return subprocess.check_output(["git", "ls-files", "-z"], cwd=root).decode().split("\0")[:-1]


def main():
    for measure in (*([install] if shutil.which("npm") else []), tests, large):
        with tempfile.TemporaryDirectory() as folder:
            measure(Path(folder))
