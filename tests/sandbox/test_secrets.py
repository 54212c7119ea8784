"""The workspace's secrets stay in it. Every secret here is made up."""

import asyncio
import base64
import html
import json
import zipfile

import pytest

from addenda import Defer, Reject, lab, tool
from addenda.errors import ConfigError
from addenda.sandbox._secrets._finding import secrets_in
from tests.loop.trees import fill
from tests.support import DONE, in_process, results

SECRET = "zq8Vt3xk-Wm5rT9/pLd2+Hs7bYc4nJf6"
HIDDEN = "<secret:.env:DB_PASSWORD>"
ENV = f"CACHE_KEY=products\nDB_PASSWORD={SECRET}\n"
WAYS = [
    "read('.env')",
    "grep('PASSWORD', '.env')",
    "text = open('.env').read(); key = text.split('=')[-1].strip(); print(text)",
    "open('.env', 'rb').read()",
    "shell('cat .env')",
    "shell('. ./.env; echo $DB_PASSWORD >&2; exit 1')",
    "shell('grep --color=always Wm5 .env')",
    "job = start(f'echo {key}'); job.wait()",
    "import subprocess; subprocess.run(['cat', '.env'])",
    "import shutil; shutil.copy('.env', 'notes.txt'); read('notes.txt')",
    "write('config.py', f'KEY = {key!r}'); edit('config.py', 'KEY', 'NAME')",
    "raise ValueError(key)",
    "int(key)",
    "session['memory']['k'] = {key: [key]}",
    "long = 'x' * 70 + key; pair = {'a': key}; rows = [key] * 5000",
    "import json; json.dumps({'k': key}), repr(key)",
    "import urllib.parse; print('https://example.org/?k=' + urllib.parse.quote(key, safe=''))",
    "import os, time\nfor letter in key: os.write(1, letter.encode()); time.sleep(0.002)",
    "import logging; logging.error('bad %s', key)",
    "import textwrap; print(key[:20] + '...', '...' + key[-20:])",
    "print(text[:50], textwrap.fill(key, 16), key[5:25])",
    "open('page?k=' + key.replace('/', '%2F').replace('+', '%2B'), 'w'); os.symlink(key, 'l'); key",
    "shell('tar czf backup.tgz .env; tar xOf backup.tgz')",
    "echo(key)",
    "fail(key)",
    "spawn(f'use {key}', variables={'key': key})",
    "print(key)",  # the child's cell
    DONE,
    "import os; os.remove('.env'); os.remove('config.py'); print(key)",
    "finish(f'It is {key}')",
]


def parts_in(text):
    return [SECRET[n : n + 12] for n in range(len(SECRET) - 11) if SECRET[n : n + 12] in text]


@pytest.mark.slow
def test_it_is_in_no_request_journal_page_export_or_event(scripted, workspace, tmp_path):
    def echo(text: str) -> str:
        return text

    def fail(text: str) -> None:
        raise RuntimeError(text)

    fill(workspace, {".env": ENV})
    options = {"tools": [echo, fail], "yolo": True, "max_steps": 50, "output_type": str}
    agent, model = scripted(*WAYS, **options)
    agent.subscribe((heard := []).append)
    assert agent.run("go").value == f"It is {HIDDEN}"
    assert agent.get("key") == SECRET
    agent.close()
    told = results(model)
    assert [n for n, text in enumerate(told) if HIDDEN not in text] == [10, 13, 14, 25]
    assert "CACHE_KEY=products" in told[0]
    streamed = "".join(getattr(event, "text", "") or "" for event in heard)
    lab.load(agent.journal_path).export(tmp_path / "s.zip")
    with zipfile.ZipFile(tmp_path / "s.zip") as archive:
        exported = b"".join(map(archive.read, archive.namelist())).decode("latin-1")
        (saves,) = (archive.read(n) for n in archive.namelist() if n.endswith("variables.2.jsonl"))
    assert "\x1f\x8b\x08" not in exported
    indexes = b"".join(base64.b64decode(json.loads(s)["index"]) for s in saves.split(b"\n") if s)
    places = {
        "requests": repr(model.prompts),
        "journal": agent.journal_path.read_text(),
        "page": html.unescape(lab.load(agent.journal_path)._repr_html_()),
        "export": exported + indexes.decode("latin-1"),
        "diff": in_process("diff", agent.session_id, "start", "end", "--files").stdout,
    }
    assert {name: parts_in(text) for name, text in places.items()} == {name: [] for name in places}
    assert SECRET not in repr(heard) + streamed


def test_a_users_message_a_cut_line_and_a_diffs_old_value_hold_none(scripted, workspace):
    fill(workspace, {".env": ENV, ".flaskenv": "TOKEN=f1a5k-t0ken-x", ".env~": "TOKEN=0ld-t0ken-x"})
    cut = "shell('cut -c1-21 .env; cat .flaskenv .env~; echo; echo -DB_PASSWORD=earlier-0ne')"
    agent, model = scripted(cut, DONE, yolo=True)
    agent.run(f"why does this fail?\n{ENV}")
    sent = repr(model.prompts) + agent.journal_path.read_text()
    assert [part for part in (SECRET[:7], "t0ken") if part in sent] == []
    assert results(model)[0].count("<secret:") == 4


@tool(tag="write")
def pay() -> None:
    """Pay."""


def post_from_another_process(agent):
    assert in_process("steer", agent.session_id, SECRET).returncode == 0


def reject_with_a_reason(agent):
    agent.decide(agent.pending[0].id, Reject(SECRET))


TELLING = {
    "a steer": lambda agent: agent.append(SECRET),
    "a letter": post_from_another_process,
    "a note": lambda agent: agent.set_note("app", SECRET),
    "a goal": lambda agent: (agent.set_goal(SECRET), agent.update_goal("paused", SECRET)),
    "a warning": lambda agent: agent.warn(SECRET),
    "a reason": reject_with_a_reason,
    "a gist": lambda agent: asyncio.run(agent.fold("t1", SECRET)),
    "a cell": lambda agent: asyncio.run(agent.run_cell(f"size = len({SECRET!r})")),
    "a side request": lambda agent: asyncio.run(agent.complete(SECRET, system=SECRET)),
    "instructions": lambda agent: agent.run("Go on.", instructions=SECRET),
}


@pytest.mark.parametrize("way", TELLING)
def test_nothing_that_the_model_is_told_holds_one(scripted, workspace, way):
    fill(workspace, {".env": ENV})
    agent, model = scripted("pay()", DONE, DONE, tools=[pay], approve=lambda _: Defer())
    agent.run("Pay.")
    TELLING[way](agent)
    agent.run("Go on.")
    sent, stored = repr(model.prompts), agent.journal_path.read_text()
    assert (HIDDEN in sent, SECRET in sent, SECRET in stored) == (True, False, False)


def test_nothing_that_is_said_before_the_first_turn_holds_one(scripted, workspace):
    fill(workspace, {".env": ENV})
    history = [{"role": role, "content": SECRET} for role in ("user", "assistant")]
    agent, model = scripted(DONE, history=history, yolo=True)
    with pytest.raises(ConfigError, match="cannot hold a secret"):
        agent.set_goal("Pass.", check=f"DB_PASSWORD={SECRET} make test")
    agent.set_note("app", SECRET)
    agent.run("Go on.")
    sent, stored = repr(model.prompts), agent.journal_path.read_text()
    assert (HIDDEN in sent, SECRET in sent, SECRET in stored) == (True, False, False)


def test_variables_have_it_again_after_a_resume_and_an_undo(scripted, workspace):
    fill(workspace, {".env": ENV})
    first = "text = open('.env').read(); many = [text + str(n) for n in range(500)]"
    move = "import os; os.rename('.env', 'old.txt')"
    with scripted(first, DONE, move, DONE, session_id="s")[0] as agent:
        agent.run("one")
        agent.run("two")
    later, model = scripted("print(open('old.txt').read() == text, text)", DONE, session_id="s")
    later.run("three")
    assert results(model)[-1].split() == ["True", "CACHE_KEY=products", f"DB_PASSWORD={HIDDEN}"]
    later.undo("t2")
    assert (later.get("text"), later.get("many")[7]) == (ENV, f"{ENV}7")


def test_a_variable_whose_secret_the_user_has_changed_is_lost_and_not_garbled(scripted, workspace):
    fill(workspace, {".env": ENV})
    cell = "text = open('.env').read(); many = [text + str(n) for n in range(500)]; n = 1"
    with scripted(cell, DONE, session_id="s")[0] as agent:
        agent.run("one")
    fill(workspace, {".env": ENV.replace("zq8", "new")})
    later, model = scripted(DONE, session_id="s")
    later.run("two")
    assert "these variables are lost: text, many" in model.prompts[-1].messages[-1].text
    assert later.get("n") == 1


def test_a_secret_file_that_a_cell_makes_anywhere_is_known_at_once(box):
    code = f"import os; os.makedirs('a/b'); open('a/b/.env', 'w').write({ENV!r}); print({SECRET!r})"
    assert box.run(code).stdout == "<secret:a/b/.env:DB_PASSWORD>\n"


@pytest.mark.parametrize(
    "cell",
    [
        "write(NAME, 'A=1\\n' + TEXT)",
        "edit(NAME, TEXT, 'A=1\\n' + TEXT)",
        "print('A=1\\n' + TEXT, end='', file=open(NAME, 'w'))",
        "shell(f\"printf 'A=1\\n{TEXT}' > {NAME}\")",
    ],
)
@pytest.mark.parametrize("name", [".env", "settings.ini"])
def test_writing_the_placeholder_back_destroys_nothing(scripted, workspace, cell, name):
    fill(workspace, {".env": ENV, "settings.ini": ENV})
    given = f"NAME, TEXT = {name!r}, {ENV.replace(SECRET, HIDDEN)!r}"
    agent, _ = scripted(f"{given}; {cell}", DONE, yolo=True)
    agent.run("go")
    assert (workspace / name).read_text() == f"A=1\n{ENV}"
    assert (agent.undo().conflicts, (workspace / name).read_text()) == ((), ENV)


def test_a_placeholder_does_not_spread_its_secret(scripted, workspace):
    fill(workspace, {".env": ENV})
    agent, model = scripted(f"write('.env.example', 'DB_PASSWORD={HIDDEN}')", DONE)
    agent.run("go")
    assert (workspace / ".env.example").read_text() == f"DB_PASSWORD={HIDDEN}"
    assert "was written as it is" in results(model)[0]


def test_an_ordinary_word_does_not_block_a_call_that_waits(scripted, workspace, monkeypatch):
    @tool(tag="write")
    def drop(table: str) -> None: ...

    fill(workspace, {".env": ENV})
    monkeypatch.setenv("SORT_KEY", "products")
    agent, _ = scripted("drop('products')", tools=[drop], approve=lambda _: Defer())
    assert agent.run("go").stop_reason == "waiting"


def test_a_bare_sandbox_hides_new_and_nested_secrets_and_a_weak_one_by_its_name(box, workspace):
    fill(workspace, {"api/.env.local": "POSTGRES_PASSWORD=postgres\n"})
    code = f"open('.env', 'w').write({ENV!r})\n"
    code += "print(open('.env').read(), open('api/.env.local').read(), 'postgres')"
    words = box.run(code).stdout.split()
    assert words[1:] == [
        f"DB_PASSWORD={HIDDEN}",
        "POSTGRES_PASSWORD=<secret:api/.env.local:POSTGRES_PASSWORD>",
        "postgres",
    ]


@pytest.mark.parametrize(
    ("name", "text", "values"),
    [
        (".env", "export API_KEY='a b#c1d2e3'\r\nPORT=8080 # x\nDEBUG=true\n", ["a b#c1d2e3"]),
        (".env", 'TOKEN="tab\\there1"\nSECRET=hunter22 # a comment', ["tab\there1", "hunter22"]),
        (".env", "EMPTY_TOKEN=\nSECRET=hunter22\n# OLD_SECRET=hunter21", ["hunter22", "hunter21"]),
        (".env", "URL=postgres://app:p%40ss-w0rd@db/app", ["p%40ss-w0rd", "p@ss-w0rd"]),
        (
            ".env",
            "CACHE_KEY=user-sessions:v2\nTOKEN_URL=https://a.example/t\nSECRET_NAME=products",
            [],
        ),
        (".env", "KEY_FILE=/etc/app/key.pem\nTOKEN=${OTHER}\nMODEL=some-model-4-20250514", []),
        (
            ".env",
            "PASSWORD=correcthorsebattery\nSTRIPE=a1B2c3D4e5F6g7H8i9J0k1L2m3",
            ["correcthorsebattery", "a1B2c3D4e5F6g7H8i9J0k1L2m3"],
        ),
        ("secrets.yaml", "db:\n  password: s3cr3t-pass\n  host: db.internal\n", ["s3cr3t-pass"]),
        ("credentials.json", '{"user": "app", "client_secret": "abc123xyz789"}', ["abc123xyz789"]),
        (".npmrc", "//registry.example/:_authToken=npm_abc123def456\n", ["npm_abc123def456"]),
        (".netrc", "machine a.example login me password n3trc-pass\n", ["n3trc-pass"]),
        (".pgpass", "db:5432:app:me:pg-pa55word\n", ["pg-pa55word"]),
        ("master.key", "0f1e2d3c4b5a69788796a5b4c3d2e1f0\n", ["0f1e2d3c4b5a69788796a5b4c3d2e1f0"]),
        (
            "a.pem",
            "-----BEGIN PRIVATE KEY-----\nbWFkZSB1cCBmb3IgYSB0ZXN0\n-----END PRIVATE KEY-----",
            ["bWFkZSB1cCBmb3IgYSB0ZXN0"],
        ),
        (
            "a.pem",
            "-----BEGIN CERTIFICATE-----\nbWFkZSB1cCBmb3IgYSB0ZXN0\n-----END CERTIFICATE-----",
            [],
        ),
    ],
)
def test_which_values_are_secrets(name, text, values):
    assert [secret.value for secret in secrets_in(name, text)] == values


PASSWORD = "Tr0ub4dor-horse"


@pytest.mark.parametrize(
    "text",
    [
        "DB_PASSWORD_PROD=PW",
        "CONN=Server=db;User Id=sa;Password=PW;",
        'DATABASE_URL="host=db user=a password=PW"',
        "URL=jdbc:postgresql://h/db?user=a&password=PW&ssl=true",
        "DSN=root:PW@tcp(db:3306)/x",
        """CREDS='{"password":"PW"}'""",
        "export USER=a DB_PASSWORD=PW PORT=1",
        "# note: 'tis prod\nDB_PASSWORD=PW\n# it's so",
        "DB_PASSWORD=${OTHER_PASSWORD:-PW}",
        "DB_PASSWORD=PW${SUFFIX}",
        '{"port":5432,"password":"PW"}',
        "db:\n  password: >-\n    PW\n  host: db",
        "tokens:\n- PW\nhost: db",
        "db: {user: a, password: PW}",
        'password = """PW"""',
        'db = { port = 1, password = "PW" }',
    ],
)
def test_a_password_is_found_in_the_usual_formats(text):
    found = secrets_in("secrets", text.replace("PW", PASSWORD))
    assert {secret.value for secret in found} == {PASSWORD}


@pytest.mark.parametrize("value", ["/Jalr7K/bPxRfiCY", "$Zq8madeup77", "[Zq8made;up,77"])
def test_a_password_may_start_with_anything(value):
    assert [secret.value for secret in secrets_in(".env", f"DB_PASSWORD={value}")] == [value]


@pytest.mark.parametrize(
    "text",
    [
        "GOOGLE_APPLICATION_CREDENTIALS=service-account.json",
        "SSH_PRIVATE_KEY=keys/deploy.pem",
        "OAUTH=https://auth.example.com",
        '{"password": "Enter your password"}',
        "MAX_TOKEN=10000000",
    ],
)
def test_ordinary_values_are_hidden_nowhere_else(text):
    assert all(secret.only_after for secret in secrets_in(".env", text))
