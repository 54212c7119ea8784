"""Cells, commands, jobs, a user and a second session write at random. Then undo, and redo."""

import random
import subprocess

import pytest

from tests.loop.trees import fill, snapshot
from tests.support import DONE

FILES = ["a", "b", "c", "d/x", "d/y", "out/r", ".env"]
AGENT = ("cell", "open file", "thread", "tool", "command", "job")


def command_for(chance, mark):
    """A shell command, and the paths that it may change. What it writes is unlike anything else."""
    path, other = chance.sample(FILES, 2)
    return chance.choice(
        [
            (f"echo {mark} > {path}", [path]),
            (f"echo {mark} >> {path}", [path]),
            (f"echo {mark} > {mark}; mv {mark} {path}", [path]),
            (f"rm -f {path}", [path]),
            (f"test ! -e {other} || mv {other} {path}", [path, other]),
        ]
    )


def code_for(chance, who, mark):
    """The code by which the agent writes, and the paths that it may change."""
    path = chance.choice(FILES)
    if who in ("command", "job"):
        command, paths = command_for(chance, mark)
        return f"shell({command!r})" if who == "command" else f"start({command!r}).wait()", paths
    writing = f"print({mark!r}, file=open({path!r}, {chance.choice('wa')!r}))"
    return {
        "cell": writing,
        "open file": f"held += [f := open({path!r}, 'a')]; print({mark!r}, file=f, flush=True)",
        "thread": f"t = threading.Thread(target=lambda: {writing}); t.start(); t.join()",
        "tool": f"pathlib.Path({path!r}).unlink(missing_ok=True); write({path!r}, {mark!r})",
    }[who], [path]


@pytest.mark.slow
@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 15))]
)
def test_the_agents_changes_go_and_the_others_stay(scripted, workspace, any_kernel, seed):
    chance, changes = random.Random(seed), {path: [] for path in FILES}
    fill(workspace, dict.fromkeys(FILES, "first") | {".gitignore": "out/"})
    seen = snapshot(workspace)
    second, _ = scripted(*[lambda _: {"code": commands.pop()}, DONE] * 40, yolo=True)

    def note(by_agent: bool) -> None:
        """Note, with none of the product's code, who has just changed what.

        Changes in a row by one side count as one, and as none if they end where they began.
        """
        nonlocal seen
        before, seen = seen, snapshot(workspace)
        for path in FILES:
            if before.get(path) != seen.get(path):
                runs, start = changes[path], before.get(path)
                if runs and runs[-1][0] == by_agent:
                    start = runs.pop()[1]
                runs += [(by_agent, start)] if start != seen.get(path) else []

    def other(who: str, command: str) -> None:
        if who == "user":
            subprocess.run(command, shell=True, cwd=workspace, check=True)
        else:
            commands.append(f"shell({command!r})")
            second.run("go")
        others_wrote.update(command.split())
        note(False)

    commands, cells, others_wrote = [], [], set()
    for number in range(4):
        lines = ["import pathlib, threading; held = globals().get('held', [])"]
        for step in range(chance.randint(1, 5)):
            who, mark = chance.choice([*AGENT, "user", "user", "second"]), f"m{number}{step}"
            if who in AGENT:
                lines += [code_for(chance, who, mark)[0], "note(True)"]
            else:
                lines.append(f"other({who!r}, {command_for(chance, mark)[0]!r})")
        cells.append("\n".join(lines))
    agent, model = scripted(*cells[:2], DONE, *cells[2:], DONE, tools=[note, other], yolo=True)
    for _ in range(2):
        agent.run("go")
        other("user", command_for(chance, f"u{chance.random()}")[0])
    assert not [message.text for message in model.prompts[-1].messages if message.is_error]

    last, undone = snapshot(workspace), agent.undo("t1")
    now = snapshot(workspace)
    assert all("goes back to your own edit" in remain for remain in undone.remains)
    assert set(now) <= {*FILES, "d", "out", ".gitignore"}
    for path, history in changes.items():
        ours = [number for number, (by_agent, _) in enumerate(history) if by_agent]
        is_shared = bool(ours) and not all(by_agent for by_agent, _ in history[ours[0] :])
        wanted = history[ours[0]][1] if ours else last.get(path)
        if is_shared and path in "".join(undone.remains).partition(" (")[0].split(", "):
            assert history[-1] == (True, now[path]), path  # as the other left it
        elif is_shared:
            assert now.get(path) == last.get(path), path
            assert path in undone.conflicts or now.get(path) == wanted, path
        elif path in undone.conflicts:  # another wrote there too, and left no trace
            assert (now.get(path), path in others_wrote) == (last.get(path), True), path
        else:
            assert now.get(path) == wanted, path
    agent.redo()
    assert snapshot(workspace) == last
