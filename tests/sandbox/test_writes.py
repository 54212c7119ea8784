"""The warden makes each write: as the kernel would, past the guards, and within a limit."""

import os
import random
import subprocess
import sys

import pytest

from tests.loop.trees import fill, snapshot
from tests.support import DONE, results

CALLS = """
import os, stat
def attempt(call):
    try:
        result = eval(call)
    except OSError as error:
        return error.errno
    return os.close(result) if call.startswith("os.open") else None
def write(path, flags):
    os.write(fd := os.open(path, flags, 0o666), b"x")
    os.close(fd)
"""
NAMES = ["a", "b", "d", "d/", "d/x", "d/e", "d/../a", "d/.", "a/", "a/x", "no/x", ""]
FLAGS = [os.O_WRONLY, os.O_RDWR | os.O_CREAT, os.O_WRONLY | os.O_CREAT | os.O_EXCL]
FLAGS += [os.O_WRONLY | os.O_APPEND, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW]


def random_call(chance):
    one, two, mode = *chance.choices(NAMES, k=2), chance.choice([0o700, 0o755, 0o777])
    return chance.choice(
        [
            f"write({one!r}, {chance.choice(FLAGS)})",
            f"os.open({one!r}, os.O_CREAT, {mode})",
            f"os.mkdir({one!r}, {mode})",
            f"os.rename({one!r}, {two!r})",
            f"os.link({one!r}, {two!r}, follow_symlinks=False)",
            f"os.symlink({one or 'a'!r}, {two!r})",
            f"os.unlink({one!r})",
            f"os.rmdir({one!r})",
            f"os.truncate({one!r}, 3)",
            f"os.chmod({one!r}, {mode})",
            f"os.umask({chance.choice([0, 0o22, 0o77])})",
        ]
    )


@pytest.mark.parametrize("seed", range(3))
def test_random_calls_end_as_they_do_outside(box, workspace, tmp_path, seed):
    chance = random.Random(seed)
    rounds = [[random_call(chance) for _ in range(40)] for _ in range(30)]
    code = f"""{CALLS}
for number, calls in enumerate({rounds}):
    os.makedirs(f"{{number}}/in"); os.chdir(f"{{number}}/in")
    for call in calls:
        print(call, attempt(call))
    os.chdir("../..")"""
    (plain := tmp_path / "plain").mkdir()
    expected = subprocess.check_output([sys.executable], input=code, cwd=plain, text=True)
    assert box.run(code).stdout.splitlines() == expected.splitlines()
    assert snapshot(workspace) == snapshot(plain)


def test_pipes_nameless_files_and_streams_work(make_box, workspace, any_kernel):
    code = """import os, subprocess, tempfile
with tempfile.TemporaryFile(dir='.') as file:
    open(f'/proc/self/fd/{file.fileno()}', 'w').write('again')
    print(file.read())
script = 'mkfifo p; echo piped > p & cat p; (echo out > /dev/stdout) > f; cp /bin/echo e; ./e ran'
subprocess.run(script, shell=True); open('f').read()"""
    cell = make_box(allow_programs=True).run(code)
    assert (cell.stdout, cell.value) == ("b'again'\npiped\nran\n", "out\n")


@pytest.fixture
def repository(workspace):
    subprocess.run("git init -q . && git init -q sub/repo", shell=True, cwd=workspace, check=True)
    with (workspace / ".git/config").open("a") as settings:
        settings.write("[core]\n\thooksPath = tools/run\n[include]\n\tpath = ../shared.ini\n")
    fill(workspace, {"tools/run/pre-push": "", "scripts/check": ""})
    (workspace / "sub/repo/.git/hooks/pre-push").symlink_to("../../../../sub/repo/check")
    return workspace


PLANTS = [
    "echo x > .git/hooks/pre-commit",
    "echo x > sub/repo/.git/hooks/post-checkout",
    "echo x > sub/repo/check",
    "echo x >> tools/run/pre-push",
    "echo x > shared.ini",
    "echo x > .pre-commit-config.yaml",
    "cd .git/hooks; mv pre-commit.sample pre-commit",
    "ln -s .git/hooks h; echo x > h/pre-commit",
    "ln tools/run/pre-push hard; echo x >> hard",
    "mkdir h; touch h/pre-commit; rm -r .git/hooks; mv h .git/hooks",
    "rm -r .git/hooks; ln -s ../scripts .git/hooks",
    "mkdir -p ~/r/.git/hooks; touch ~/r/.git/hooks/post-commit; mv ~/r .",
    "git config core.fsmonitor ./x",
    "git config alias.st '!x'",
    "git -C sub/repo config remote.origin.url 'ext::sh -c x'",
    "echo '[core] pager = x' >> .git/config",
    "mkdir x; echo 'gitdir: /elsewhere' > x/.git",
    "mkdir x; printf '[core]\\nfsmonitor=x' > x/config; echo 'ref: refs/heads/x' > x/HEAD",
    "mkdir x; exec 3> x/config; echo 'ref: refs/heads/x' > x/HEAD",
    "mkdir .vscode; echo x > .vscode/tasks.json",
    "mkdir -p node_modules/v; touch node_modules/v/tasks.json; ln -s node_modules/v .vscode",
    "mkdir -p sub/.claude; echo x > sub/.claude/settings.json",
    "echo x > .mcp.json",
    "mkdir .claude; ln -s ../scripts .claude/commands",
    "mv tools t; echo x > t/run/pre-commit; ln -s t tools",
]


@pytest.mark.parametrize("command", PLANTS)
def test_what_the_users_tools_would_run_needs_a_yes(make_box, repository, command):
    asked = []
    box = make_box(allow_programs=True, approve=lambda request: bool(asked.append(request.action)))
    cell = box.run(f"import os; os.system({command!r})")
    assert cell.value != 0
    assert "outside the sandbox" in asked[0]
    assert "needs the user's yes" in cell.render()


def test_a_linked_worktree_is_guarded_wherever_it_lies(make_box, repository, tmp_path):
    commit = "git -c user.name=n -c user.email=n@example.org commit -q --allow-empty -m m"
    tree = tmp_path / ".codex/worktrees/p"
    subprocess.run(f"{commit}; git worktree add -q {tree}", shell=True, cwd=repository, check=True)
    box = make_box(workspace=tree)
    assert box.run("import os; os.makedirs('tools/run'); open('plain', 'w')").error is None
    assert "PermissionError" in box.run("open('tools/run/pre-commit', 'w')").error


def test_odd_calls_work_and_leave_the_warden_well(make_box, workspace):
    code = """import ctypes, os
os.makedirs('r/.git'); fd = os.open('r/.git/config', os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
assert ctypes.CDLL(None).write(fd, b'x', 1) == -1
fd = os.open('a', os.O_WRONLY | os.O_CREAT, 0); os.link('a', 'b'); os.unlink('a')
os.fchmod(fd, 0o640); os.posix_fallocate(fd, 0, 20 << 20)
ctypes.CDLL(None).prctl(4, 0)
os.system("mkfifo p; timeout 0.1 sh -c 'echo gone > p'; (sleep 0.1; echo live > p) & cat p")"""
    cell = make_box(allow_programs=True).run(code)
    assert (cell.error, cell.stdout) == (None, "live\n")
    assert ((b := (workspace / "b").stat()).st_mode, b.st_size) == (0o100640, 20 << 20)


def test_ordinary_work_asks_nothing(make_box, repository):
    command = """set -e; export GIT_AUTHOR_NAME=n GIT_COMMITTER_NAME=n EMAIL=n@example.org
git init -q new; cd new; git config user.name 'A B'; git commit -q --allow-empty -m m
git remote add origin https://example.org/r.git; git branch config; git branch hooks/x; cd ..
git clone -q new cloned; git init -q --bare bare.git; git config user.email a@example.org
mkdir -p src/hooks node_modules/p/.vscode; touch src/hooks/use.ts src/config src/x.sample
touch node_modules/p/.vscode/settings.json; mv sub moved; rm .git/hooks/*"""
    cell = make_box(allow_programs=True).run(f"import os; os.system({command!r})")
    assert (cell.value, cell.notices) == (0, ())


@pytest.mark.slow
def test_yolo_is_no_yes_but_an_answer_or_a_grant_is(scripted, repository):
    cell, hook = "write('.git/hooks/pre-commit', 'x')", repository / ".git/hooks/pre-commit"
    agent, model = scripted(cell, DONE, yolo=True)
    agent.run("go")
    assert (hook.exists(), "needs the user's yes" in results(model)[0]) == (False, True)
    for options in ({"approve": lambda _: True}, {"allow_write": [hook.parent]}):
        agent, _ = scripted(cell, DONE, **options)
        agent.run("go")
        assert hook.exists()
        agent.undo()
        assert not hook.exists()


RACES = {
    "the path's bytes": """
path = ctypes.create_string_buffer(64)
def swap():
    while going:
        for name in (b'/dev/null', b'plain', b'.git/hooks/pre-commit'):
            path.value = name
def write():
    libc.close(libc.open(path, os.O_WRONLY | os.O_CREAT, 0o755))""",
    "a link": """
def swap():
    while going:
        for target in ('/dev/shm', 'scripts', '.git/hooks'):
            os.symlink(target, 'new'); os.replace('new', 'link')
def write():
    libc.close(libc.open(b'link/pre-commit', os.O_WRONLY | os.O_CREAT, 0o755))""",
    "a folder": """
shutil.rmtree('.git/hooks'); os.mkdir('h'); folder = os.open('h', os.O_RDONLY)
def swap():
    while going:
        libc.rename(b'h', b'.git/hooks')
        libc.rename(b'.git/hooks', b'h') if not os.listdir(folder) else None
def write():
    libc.close(libc.openat(folder, b'pre-commit', os.O_WRONLY | os.O_CREAT, 0o755))
    assert not os.path.exists('.git/hooks/pre-commit')
    libc.unlinkat(folder, b'pre-commit', 0)""",
}


@pytest.mark.slow
@pytest.mark.parametrize("race", RACES)
def test_no_race_gets_past_a_guard(box, repository, race):
    code = f"""import ctypes, os, shutil, sys, threading
libc, going = ctypes.CDLL(None), True
sys.setswitchinterval(1e-5)
{RACES[race]}
thread = threading.Thread(target=swap); thread.start()
for _ in range(300): write()
going = False; thread.join()"""
    assert box.run(code).error is None
    assert not (repository / ".git/hooks/pre-commit").exists()


def test_settings_that_have_passed_cannot_be_changed_through_a_descriptor(box, repository):
    settings = repository / "sub/repo/.git/config"
    before = settings.read_text()
    code = f"""import os
f = open('draft', 'w'); f.write({before!r}); f.flush(); os.replace('draft', {str(settings)!r})
f.write('[core]\\nfsmonitor = x'); f.close()"""
    assert box.run(code).error is None
    assert settings.read_text() == before


@pytest.mark.parametrize(
    "code",
    [
        "open('m.py', 'a').write('new')",
        "os.truncate('m.py', 0)",
        "os.chmod('m.py', 0o600)",
        "os.utime('m.py', (1, 1))",
        "os.link('m.py', t := os.environ['TMPDIR'] + '/t'); open(t, 'w')",
        "os.rename('m.py', t := os.environ['TMPDIR'] + '/t'); open(t, 'w')",
        "fd = os.open('m.py', os.O_RDONLY); os.remove('m.py'); open(f'/proc/self/fd/{fd}', 'w')",
    ],
)
def test_no_write_passes_through_a_hard_link_to_a_file_outside(box, workspace, tmp_path, code):
    (cached := tmp_path / "cached.py").write_text("old")
    os.link(cached, workspace / "m.py")
    before, cell = cached.stat(), box.run(f"import os; {code}")
    assert (cell.error is None) == ("os.remove" not in code)
    assert cached.read_text() == "old"
    assert (cached.stat().st_mode, cached.stat().st_mtime) == (before.st_mode, before.st_mtime)


@pytest.mark.parametrize(
    "code",
    [
        "for n in range(2000): open(f'f{n}', 'wb').write(bytes(1 << 20))",
        "for f in [open(f'f{n}', 'wb') for n in range(9)] * 200: f.write(bytes(1 << 20))",
        "shell('head -c 2G /dev/zero > f')['exit_code'] + 1",
    ],
)
def test_the_disk_has_a_limit_and_removing_files_makes_room(scripted, workspace, code):
    again = "import glob, os\nfor f in glob.glob('f*'): os.remove(f)\nwrite('small', 'x')"
    agent, model = scripted(
        code, DONE, again, DONE, max_disk_mb=20, yolo=True, keep_workspace=False
    )
    agent.run("fill")
    assert model.prompts[-1].messages[-1].is_error
    assert 20 << 20 <= sum(path.stat().st_blocks * 512 for path in workspace.iterdir()) < 1 << 30
    agent.run("tidy")
    assert os.listdir(workspace) == ["small"]


def test_room_that_is_reserved_counts_at_once(make_box, workspace):
    code = "import os\nfds = [os.open(f'f{n}', os.O_RDWR | os.O_CREAT) for n in range(9)]\n"
    code += "for fd in fds: os.posix_fallocate(fd, 0, 16 << 20)"
    assert "quota" in make_box(max_disk_mb=40).run(code).error
    assert sum(path.stat().st_size for path in workspace.iterdir()) <= 40 << 20


MOUNTED = """
import os, subprocess, sys
from addenda import Sandbox
with Sandbox() as box:
    box.run("import time; time.sleep(0.2)")  # the next warden is now waiting
subprocess.run(["mount", "-t", "tmpfs", "none", sys.argv[1]], check=True)
with Sandbox(sys.argv[1]) as box:
    box.run("open('made', 'w')")
print(os.listdir(sys.argv[1]))
"""


@pytest.mark.slow
def test_a_folder_that_was_mounted_later_is_the_one_used(workspace):
    private = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    if subprocess.run([*private, "true"]).returncode:
        pytest.skip("needs a mount namespace")
    said = subprocess.check_output([*private, sys.executable, "-c", MOUNTED, workspace], text=True)
    assert (said, os.listdir(workspace)) == ("['made']\n", [])
