"""The user's toolchains and git, in a home folder that the test makes."""

import os
import subprocess

import pytest


@pytest.fixture
def user(tmp_path, monkeypatch):
    (folder := tmp_path / "user").mkdir()
    monkeypatch.setenv("HOME", str(folder))
    for name in ("XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL", "RUSTUP_HOME", "PYENV_ROOT"):
        monkeypatch.delenv(name, raising=False)
    return folder


@pytest.fixture
def sh(make_box):
    def run(command, **options):
        box = make_box(allow_programs=True, **options)
        return box.run(f"import subprocess; subprocess.getoutput({command!r})").value

    return run


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    subprocess.run(["git", *identity, *arguments], cwd=folder, check=True, capture_output=True)


def on_path(monkeypatch, *folders):
    monkeypatch.setenv("PATH", os.pathsep.join([*map(str, folders), os.environ["PATH"]]))


def test_the_users_programs_run_and_their_credentials_stay_unread(user, sh, monkeypatch):
    node, tool = user / ".nvm/versions/node/v9", user / ".local/share/uv/tools/ruff"
    put(node / "bin/node", '#!/bin/sh\ncat "$(dirname $0)/../lib/version"')
    put(node / "lib/version", "v9\n")
    put(user / ".cargo/bin/cargo", '#!/bin/sh\ncat "$RUSTUP_HOME/settings.toml"')
    put(user / ".rustup/settings.toml", "stable\n")
    put(tool / "bin/lint", f"#!/bin/sh\ncat {tool}/lib/rules")
    put(tool / "lib/rules", "E501")
    (user / ".local/bin").mkdir()
    (user / ".local/bin/lint").symlink_to(tool / "bin/lint")
    secrets = [
        *(user / name for name in (".cargo/credentials.toml", ".npmrc", ".netrc", ".ssh/id_rsa")),
        *(user / name for name in (".local/share/keyrings/a", ".rustup/credentials", "src/a")),
        *(node / name for name in ("etc/npmrc", "bin/.netrc")),
    ]
    for secret in secrets:
        put(secret, "hunter2")
    put(user / ".cargo/config.toml", '[registry]\ntoken = "hunter2"')
    on_path(monkeypatch, node / "bin", user / ".cargo/bin", user / ".local/bin", user, user / "bin")
    assert sh("node; cargo; lint").split() == ["v9", "stable", "E501"]
    read = sh(f"cat {user}/.cargo/config.toml {' '.join(map(str, secrets))}")
    assert read.count("Permission denied") == len(secrets) + 1
    assert "Permission denied" in sh(f"touch {node}/bin/new")


def test_a_link_in_the_workspace_grants_nothing_though_it_is_on_the_path(
    user, sh, workspace, monkeypatch
):
    put(user / "private/bin/tool", "hunter2")
    (workspace / "bin").mkdir()
    (workspace / "bin/tool").symlink_to(user / "private/bin/tool")
    (workspace / "more").symlink_to(user / "private/bin")
    on_path(monkeypatch, workspace / "bin", workspace / "more")
    assert "Permission denied" in sh("cat bin/tool")


def test_cells_and_commands_are_in_the_users_time_zone(make_box, sh, monkeypatch):
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    assert make_box().run("import time; time.strftime('%z')").value == sh("date +%z") == "+0900"


def test_git_has_the_users_name_and_ignore_file_and_no_other_setting(user, sh, workspace):
    put(user / ".gitconfig", '[user]\nname = "A \\"B\\""\n[github]\ntoken = hunter2')
    put(user / ".config/git/ignore", "*.swp")
    for name in ("a", "a.swp"):
        (workspace / name).touch()
    assert sh("git init -q && git add -A && git ls-files") == "a"
    settings = sh("git config --list")
    assert 'user.name=A "B"' in settings
    assert "hunter2" not in settings


def test_git_works_in_a_subfolder_and_in_a_linked_worktree(user, sh, tmp_path):
    put((root := tmp_path / "repository") / "part/a", "a")
    put(root / ".gitignore", "*.log")
    for command in ("init", "add .", "commit -m Start", f"worktree add {tmp_path}/linked"):
        git(root, *command.split())
    put(root / "secret", "hunter2")
    for folder in (root / "part", tmp_path / "linked/part", tmp_path / "linked"):
        (folder / "new").touch()
        (folder / "new.log").touch()
        said = sh("git status --short . && git log --format=%s", workspace=folder)
        assert said.splitlines()[0] == "?? new"
        assert said.splitlines()[-1] == "Start"
    assert "Permission denied" in sh("cat ../secret", workspace=root / "part")


def test_a_forged_link_to_a_repository_grants_nothing(user, sh, workspace, tmp_path):
    put((root := tmp_path / "repository") / "a", "a")
    for command in ("init", "add .", "commit -m Start", f"worktree add {tmp_path}/linked"):
        git(root, *command.split())
    for target in (root / ".git", root / ".git/worktrees/linked"):
        (workspace / ".git").write_text(f"gitdir: {target}\n")
        assert "Permission denied" in sh(f"cat {root}/.git/config")


def test_the_flag_that_a_worktree_is_told_of_lets_it_commit(user, make_box, sh, tmp_path):
    put((root := tmp_path / "repository") / "a", "a")
    for command in ("init", "add .", "commit -m Start", f"worktree add {tmp_path}/linked"):
        git(root, *command.split())
    commit, linked = "touch b && git add b && git commit -qm More && echo done", tmp_path / "linked"
    box = make_box(workspace=linked, allow_programs=True)
    (notice,) = box.run(f"import os; os.system({commit!r})").notices
    named = notice.partition("--allow-write ")[2]
    assert sh(commit, workspace=linked, allow_write=[named]) == "done"


def test_homebrews_programs_and_pips_user_installs_find_their_parts(user, sh, monkeypatch):
    brew = user / "brew"
    put(brew / "Cellar/zz/1/lib/data", "brewed\n")
    (brew / "opt").mkdir()
    (brew / "opt/zz").symlink_to(brew / "Cellar/zz/1")
    put(brew / "bin/tool", f"#!/bin/sh\ncat {brew}/opt/zz/lib/data")
    put(user / ".local/lib/data", "installed")
    put(user / ".local/bin/script", "#!/bin/sh\ncat $PYTHONUSERBASE/lib/data")
    on_path(monkeypatch, brew / "bin", user / ".local/bin")
    assert sh("tool; script").split() == ["brewed", "installed"]


@pytest.mark.parametrize("place", ["repository", "repository/part", "linked", "."])
def test_a_token_in_gits_settings_is_a_secret(user, sh, tmp_path, place):
    put((root := tmp_path / "all/repository") / "part/a", "a")
    for command in (
        *("init", "add .", "commit -m Start", "worktree add ../linked"),
        "remote add a https://ada:made-up-7Hq2xW9@git.invalid/a",
        "remote add b https://madeup4Rt8Zk3Vb6Ny1Qc5@git.invalid/b",
        "remote add c https://ada@git.invalid/c",
    ):
        git(root, *command.split())
    git(root, "config", "http.extraheader", "AUTHORIZATION: basic bWFkZTp1cDEyMzQ=")
    command = f"git -C {'repository' if place == '.' else '.'} config --list"
    said = sh(command, workspace=root.parent / place)
    assert said.count("<secret:") == 3
    assert "https://ada@git.invalid/c" in said


def test_a_worktree_that_may_commit_may_not_plant_a_hook(user, sh, tmp_path):
    put((root := tmp_path / "repository") / "a", "a")
    for command in ("init", "add .", "commit -m Start", f"worktree add {tmp_path}/linked"):
        git(root, *command.split())
    command = f"echo : > {root}/.git/hooks/pre-commit; git config core.pager less"
    sh(command, workspace=tmp_path / "linked", allow_write=[root / ".git"])
    assert not (root / ".git/hooks/pre-commit").exists()
    assert "pager" not in (root / ".git/config").read_text()
