"""Installing with the real pip, uv, npm and cargo, from a registry that is the test's own."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from addenda.frontends._config.agent import make_agent
from addenda.frontends._config.settings import Settings
from addenda.models import ScriptedModel
from addenda.sandbox._access._installers import basic_login, read_installers
from tests.sandbox.registry import Registry, UsersProxy
from tests.support import DONE, results

pytestmark = pytest.mark.usefixtures("looked_up")

PASSWORD = "hunter2-very-private"
# All that a cell can see of its settings, with the login as a header would have it too.
EVERYTHING = (
    "shell('env; cat $(find ~ -type f -size -99k ! -path \"*/_cacache/*\") | strings')['stdout']"
)


@pytest.fixture
def users_home(tmp_path, monkeypatch):
    """Writes files in a home folder that has no settings of this machine's user."""
    for name, usual in (("RUSTUP_HOME", ".rustup"), ("PYENV_ROOT", ".pyenv")):
        monkeypatch.setenv(name, os.environ.get(name, str(Path.home() / usual)))
    for name in list(os.environ):
        if name.upper().startswith(
            ("PIP_", "UV_", "NPM_", "CARGO_", "XDG_")
        ) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(folder := tmp_path / "user"))

    def write(files):
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())

    return write


@pytest.fixture
def work(workspace):
    """Runs cells as the command line would. Gives their results, and the questions."""

    def run(*cells, answer="allow_once", session_id=None, **flags):
        model, asked = ScriptedModel([*({"code": cell} for cell in cells), DONE]), []

        def user(request):
            asked.append(request.action)
            return answer

        with make_agent(
            Settings(**flags), workspace, model=model, user=user, session_id=session_id
        ) as agent:
            agent.run("go")
        return results(model)[-len(cells) :], asked

    return run


def pip_settings(registry, login=""):
    url = registry.url.replace("//", f"//{login}")
    return {
        ".config/pip/pip.conf": f"[global]\nindex-url = {url}/simple\ncert = {registry.authority}\n"
    }


@pytest.mark.slow
def test_a_package_is_imported_at_once_and_after_a_resume(
    work, users_home, closing, tmp_path, workspace
):
    registry = closing(Registry(tmp_path, downloads="files.test"))
    users_home(pip_settings(registry))
    install = "lazy = (n for n in [7]); rows = [1]\n%pip install -q tiny\n"
    install += "import tiny\ntiny.ANSWER, next(lazy)"
    command = "shell('python -c \"import tiny, attrs\" && pytest --version')['exit_code']"
    said, asked = work(install, command, answer="allow_in_project", session_id="s")
    assert "(42, 7)" in said[0]
    assert said[1] == "0"
    assert asked == [
        f"connecting to {registry.host}, and to the hosts that its packages are downloaded from"
    ]
    said, _ = work("import tiny; tiny.ANSWER, rows", session_id="s")
    assert said[0].startswith("(42, [1])")
    shutil.rmtree(workspace / ".addenda-venv")
    said, asked = work(install)
    assert ("(42, 7)" in said[0], asked) == (True, [])


@pytest.mark.slow
def test_a_venv_that_the_model_makes_joins_the_cells(work, users_home, closing, tmp_path):
    users_home(pip_settings(closing(Registry(tmp_path))))
    make = "shell('python -m venv --without-pip .venv && pip install tiny')['exit_code']"
    first = "import tiny, numpy; kept = numpy.arange(3); tiny.__file__"
    said, _ = work(make, first, session_id="s")
    assert said[0] == "0"
    assert "/.venv/" in said[1]
    said, _ = work("import tiny; int(kept.sum()), session['env']['interpreter']", session_id="s")
    assert said == [f'(3, "{sys.executable}")']
    assert "/workspace/.venv/" in work("session['env']['interpreter']")[0][0]


@pytest.mark.slow
def test_sys_executable_is_the_python_that_has_the_packages(work, users_home, closing, tmp_path):
    users_home(pip_settings(closing(Registry(tmp_path))))
    run = "import subprocess, sys; subprocess.run([sys.executable, {}]).returncode"
    pool = "import multiprocessing as m; m.get_context('spawn').Pool(1).apply(abs, [-42])"
    said, _ = work(
        run.format("'-m', 'pip', 'install', '-q', 'tiny'"), run.format("'-c', 'import tiny'"), pool
    )
    assert said == ["0", "0", "42"]


def uv_settings(registry):
    url = registry.url.replace("//", f"//me:{PASSWORD}@")
    return {
        ".config/uv/uv.toml": f'[[index]]\nurl = "{url}/simple"\ndefault = true\n',
        ".npmrc": f"cafile={registry.authority}",
    }


def npm_settings(registry):
    lines = (
        f"registry={registry.url}/",
        f"//{registry.host}/team/:_authToken={PASSWORD}",
        f"cafile={registry.authority}",
        "audit=false",
    )
    return {".npmrc": "\ufeff" + "\r\n".join(lines)}


def cargo_settings(registry):
    config = '[source.crates-io]\nreplace-with = "ours"\n'
    config += f'[registries.ours]\nindex = "sparse+{registry.url}/index/"\n'
    return {
        ".cargo/config.toml": f'{config}[http]\ncainfo = "{registry.authority}"\n',
        ".cargo/credentials.toml": f'[registries.ours]\ntoken = "{PASSWORD}"\n',
    }


TOOLS = {
    "pip": (
        lambda r: pip_settings(r, f"me:{PASSWORD}@"),
        basic_login("me", PASSWORD),
        "pip install tiny",
    ),
    "uv": (
        uv_settings,
        basic_login("me", PASSWORD),
        "uv pip install tiny && python -c 'import tiny'",
    ),
    "npm": (npm_settings, f"Bearer {PASSWORD}", "echo {} > package.json; npm install tiny"),
    "cargo": (
        cargo_settings,
        PASSWORD,
        "cargo init -q --name a; echo 'tiny = \"1\"' >> Cargo.toml; cargo fetch",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("tool", TOOLS)
def test_a_mirror_with_a_login_behind_a_proxy_takes_one_yes(
    tool, work, users_home, closing, tmp_path, monkeypatch
):
    if not shutil.which(tool):
        pytest.skip(f"needs {tool}")
    settings, login, command = TOOLS[tool]
    registry, proxy = closing(Registry(tmp_path, login)), closing(UsersProxy())
    users_home(settings(registry))
    monkeypatch.setenv("HTTPS_PROXY", f"http://me:{PASSWORD}@127.0.0.1:{proxy.server_port}")
    words = "index.test", PASSWORD, basic_login("me", PASSWORD)[8:]
    look = f"text = {EVERYTHING}; tuple(word in text for word in {words})"
    said, asked = work(f"ran = shell({command!r}); ran['exit_code'] and ran", look)
    assert said == ["0", "(True, False, False)"]
    assert len(asked) == 1
    assert set(proxy.seen) == {(registry.host, basic_login("me", PASSWORD))}


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", [{"allow_hosts": ["index.test"]}, {"allow_net": True, "yolo": True}]
)
def test_a_login_only_reads_packages(work, users_home, closing, tmp_path, flags, any_kernel):
    registry = closing(Registry(tmp_path, f"Bearer {PASSWORD}"))
    users_home(npm_settings(registry))
    asks = [
        ("GET", "/team/tiny"),
        ("PUT", "/team/tiny"),
        ("GET", "/other"),
        ("GET", "/team/-/npm/v1/tokens"),
        ("GET", "/team/%2e%2e/other"),
        ("GET", "/team//-/whoami"),
        ("GET", "/team/%2d/whoami"),
    ]
    said, asked = work(
        f"from httpx import request\nurl = 'https://{registry.host}'\n"
        f"[request(method, url + path).status_code for method, path in {asks}]",
        **flags,
    )
    assert (said, asked) == (["[200, 401, 401, 401, 401, 401, 401]"], [])


def test_without_its_password_a_proxy_on_the_hosts_loopback_adds_no_login(
    work, users_home, closing, tmp_path
):
    registry = closing(Registry(tmp_path, f"Bearer {PASSWORD}"))
    users_home(npm_settings(registry))
    bare = "'http://' + os.environ['https_proxy'].partition('@')[2]"
    said, _ = work(
        f"import httpx, os; httpx.get('{registry.url}/tiny', proxy={bare}).status_code",
        allow_net=True,
    )
    assert said == ["401"]


def test_a_key_in_a_mirrors_path_is_added_and_taken_out_by_the_proxy(
    work, users_home, closing, tmp_path
):
    registry, key = closing(Registry(tmp_path)), "Zx81kQm2Lp0aWv7n"
    registry.pages[f"/{key}/simple/a/"] = f'<a href="https://{registry.host}/{key}/a.whl">'.encode()
    users_home(
        {
            ".pip/pip.conf": f"[global]\nindex-url=https://{registry.host}/{key}/simple\ncert={registry.authority}"
        }
    )
    index = "open(os.path.expanduser('~/.config/pip/pip.conf')).read().split()[3]"
    said, _ = work(f"import httpx, os; httpx.get({index} + '/a/').text")
    assert said == [f'<a href="https://{registry.host}/key-withheld----/a.whl">']


def test_a_registry_cannot_open_a_host_that_was_refused(workspace, users_home, closing, tmp_path):
    registry = closing(Registry(tmp_path, downloads="files.test"))
    users_home(pip_settings(registry))
    url = f"https://{{}}:{registry.server_port}/team/tiny"
    fetch = f"shell('curl -sfo /dev/null {url} # cargo x')['exit_code']"
    cells = [{"code": fetch.format(name)} for name in ("files.test", "index.test", "files.test")]

    def user(request):
        return "reject_always" if "files.test" in request.key else "allow_in_project"

    with make_agent(
        Settings(), workspace, model=(model := ScriptedModel([*cells, DONE])), user=user
    ) as agent:
        agent.run("go")
    assert [result.startswith("0") for result in results(model)] == [False, True, False]


def test_plain_http_goes_through_the_users_proxy_too(work, users_home, closing, monkeypatch):
    monkeypatch.setenv("http_proxy", f"127.0.0.1:{(proxy := closing(UsersProxy())).server_port}")
    users_home({".npmrc": "registry=http://index.test"})
    assert work("import httpx; httpx.get('http://index.test/a?b').status_code")[0] == ["204"]
    assert proxy.seen == [("http://index.test/a?b", None)]


@pytest.mark.parametrize(
    "text",
    [
        b"\xff\x00\xfe",
        b"[[",
        b"index = 3\nsource = 1",
        b"registry=http://:x/",
        b"[registries.a]\ntoken = 't'",
    ],
)
def test_broken_settings_of_one_tool_cost_only_its_own(users_home, monkeypatch, text):
    users_home(
        dict.fromkeys([".config/uv/uv.toml", ".cargo/config.toml", ".npmrc", ".netrc"], text)
    )
    monkeypatch.setenv("PIP_INDEX_URL", f"https://me:{PASSWORD}@index.test/simple")
    found = read_installers()
    assert found.mirrors == ("https://index.test/simple",)
    assert PASSWORD not in repr(found)
