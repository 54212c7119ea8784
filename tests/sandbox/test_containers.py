"""The tests of the walls, of undo and of toolchains, again, in a real container.

It has an ordinary user, no capabilities and podman's default seccomp profile, less what Docker's
refuses too. No image is needed: this machine's programs are mounted in an empty folder.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROFILE = Path("/usr/share/containers/seccomp.json")
REFUSED_BY_DOCKER = {"pidfd_getfd", "unshare", "setns", "mount"}
SUITES = [
    *(f"tests/sandbox/test_{name}.py" for name in ("walls", "writes", "network", "toolchains")),
    "tests/workspace/test_exact_undo.py",
]


def container(folder, profile):
    """The start of a command that runs in a new container, whose files are in `folder`."""
    command = ["podman", "--runtime=runc", "--cgroup-manager=cgroupfs", "--events-backend=file"]
    command += ["run", "--rm", "--network=none", "--user=1000", "--cap-drop=all", "--passwd=false"]
    command += ["--ulimit=nofile=1024:20000", "--ulimit=nproc=4096:4096", "--env=HOME=/tmp/home"]
    command += [f"--security-opt=seccomp={profile}", f"--workdir={ROOT}", "--env=LANG=C.UTF-8"]
    for path in dict.fromkeys(["/usr", "/etc", sys.base_prefix, sys.prefix, str(ROOT)]):
        command += [f"--volume={path}:{path}:ro"]
    for name in ("bin", "sbin", "lib", "lib64"):
        (folder / name).symlink_to(f"usr/{name}")
    for name in ("tmp", "tmp/home"):
        (folder / name).mkdir()
        (folder / name).chmod(0o1777)
    folder.chmod(0o755)
    return [*command, "--rootfs", str(folder)]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_in_a_container(tmp_path):
    if os.geteuid() or not (shutil.which("podman") and shutil.which("runc") and PROFILE.exists()):
        pytest.skip("needs root, podman, runc and the default seccomp profile")
    profile = json.loads(PROFILE.read_text())
    for rule in profile["syscalls"]:
        rule["names"] = [name for name in rule["names"] if name not in REFUSED_BY_DOCKER]
    profile["syscalls"] = [rule for rule in profile["syscalls"] if rule["names"]]
    (tmp_path / "profile.json").write_text(json.dumps(profile))
    (tmp_path / "root").mkdir()
    python = [*container(tmp_path / "root", tmp_path / "profile.json"), sys.executable, "-m"]
    said = subprocess.run([*python, "addenda", "doctor"], capture_output=True, text=True)
    assert "namespaces are not allowed here" in said.stdout, said.stderr
    assert said.returncode == 0
    assert "missing" not in said.stdout
    tests = ["pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-m", "not slow", *SUITES]
    ran = subprocess.run([*python, *tests], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout[-8000:]
