import asyncio
import codecs
import contextlib
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from addenda.models import ScriptedModel
from addenda.workspace._confined import _files
from addenda.workspace._confined._files import Scope
from tests.loop.trees import recorded
from tests.support import DONE, results


@pytest.fixture
def caller(make_agent):
    def make(**options):
        agent = make_agent(ScriptedModel([]), **options)
        return lambda name, /, **given: asyncio.run(agent.call_tool(name, given, tell=False))

    return make


@pytest.fixture
def call(caller):
    return caller()


def test_read_gives_lines_by_plain_numbers(call, workspace):
    (workspace / "f").write_text("é\nb\nc", "utf-16", newline="\r\n")
    whole = {
        "path": "f",
        "encoding": "utf-16",
        "line": 1,
        "end_line": 3,
        "lines": 3,
        "text": "é\nb\nc",
    }
    assert call("read", path="f") == whole
    assert call("read", path="f", line=2, end_line=2) == whole | {
        "line": 2,
        "end_line": 2,
        "text": "b\n",
    }
    with pytest.raises(ValueError, match="only 3 lines"):
        call("read", path="f", line=9)


def test_binary_huge_and_special_files_get_a_bounded_answer(call, workspace):
    (workspace / "image").write_bytes(b"\x89PNG\r\n\x1a\n\0" * 7)
    (workspace / "long").write_bytes(b"x" * (20 << 20) + b"\nend\n")
    os.mkfifo(workspace / "pipe")
    assert call("read", path="image") == {"path": "image", "binary": True, "bytes": 63}
    long = call("read", path="long")
    assert (len(long["text"]), long["truncated"]) == (1_000_000, True)
    assert call("read", path="long", line=2)["text"] == "end\n"
    assert call("grep", pattern="PNG|end")["matches"] == [
        {"path": "long", "line": 2, "text": "end"}
    ]
    with pytest.raises(OSError, match="not a regular file"):
        call("read", path="pipe")


def test_lf_text_edits_a_crlf_file_and_keeps_its_mode_and_link(call, workspace):
    (workspace / "f").write_bytes(b"a=1\r\nb=2\r\n")
    (workspace / "f").chmod(0o555)
    (workspace / "link").symlink_to("f")
    assert call("edit", path="link", old="a=1\nb=2", new="a=1\nb=3") == {
        "path": "f",
        "line": 1,
        "end_line": 2,
    }
    assert (workspace / "f").read_bytes() == b"a=1\r\nb=3\r\n"
    assert (workspace / "f").stat().st_mode & 0o777 == 0o555
    assert sorted(os.listdir(workspace)) == ["f", "link"]
    assert (workspace / "link").is_symlink()


@pytest.mark.parametrize(
    ("content", "old", "new", "error"),
    [
        (b"all:\n\techo a\n", "    echo a", "x", r'nearest is line 2: "\\techo a"'),
        (b"x\nx\n", "x", "y", r"more than once \(lines 1 and 2\)"),
        (b"aaa", "aa", "b", "more than once"),
        (b"caf\xe9", "caf", "漢", "cp1252"),
        (b"a\0\0\0\0b", "a", "b", "binary"),
        (b"a", "", "b", "empty"),
    ],
)
def test_a_refused_edit_changes_nothing(call, workspace, content, old, new, error):
    (workspace / "f").write_bytes(content)
    with pytest.raises(ValueError, match=error):
        call("edit", path="f", old=old, new=new)
    assert (workspace / "f").read_bytes() == content


def test_an_edit_that_cannot_be_written_leaves_the_file_whole(caller, workspace):
    (workspace / "f").write_text("a")
    with pytest.raises(OSError, match="too large"):
        caller(max_file_mb=1)("edit", path="f", old="a", new="b" * (2 << 20))
    assert (os.listdir(workspace), (workspace / "f").read_text()) == (["f"], "a")


FORMS = [
    (b"", "utf-8"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (b"", "cp1252"),
]
around = st.text("ab \t\r\né€\x0c", max_size=30)


@given(
    st.sampled_from(FORMS),
    around,
    around,
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.binary(max_size=3),
)
def test_an_edit_leaves_all_other_bytes_alone(tmp_path, form, before, after, end, stray):
    mark, encoding = form
    stray = bytes(byte | 0x80 for byte in stray) if encoding in ("utf-8", "cp1252") else b""
    head, tail = mark + before.encode(encoding), after.encode(encoding) + stray
    (tmp_path / "f").write_bytes(head + f"OLD{end}TEXT".encode(encoding) + tail)
    scope = Scope(str(tmp_path), (), (str(tmp_path),), str(tmp_path))
    try:
        _files.edit(scope, "f", "OLD\nTEXT", "1\n2\n\\3", False)
        middle = f"1{end}2{end}\\3"
    except ValueError:  # these few bytes were taken for another encoding
        assert stray or encoding == "cp1252"
        middle = f"OLD{end}TEXT"
    assert (tmp_path / "f").read_bytes() == head + middle.encode(encoding) + tail


def test_write_makes_folders_and_keeps_an_existing_files_form(call, workspace):
    assert call("write", path="a/b", text="x\n") == {"path": "a/b", "bytes": 2, "created": True}
    (workspace / "f").write_bytes(codecs.BOM_UTF8 + b"a\r\n")
    call("write", path="f", text=call("read", path="f")["text"] + "b\n")
    assert (workspace / "f").read_bytes() == codecs.BOM_UTF8 + b"a\r\nb\r\n"


@pytest.fixture
def tree(workspace, caller):
    files = {
        ".gitignore": "build/\n*.log\n",
        "src/.gitignore": "!keep.log\n",
        "src/a.py": "x = 1\r\nneedle = 2\r\n",
        "src/deep/b.txt": "Needle\n",
        **dict.fromkeys(
            ["src/keep.log", "src/x.log", "build/c.py", ".git/d", ".hidden"], "needle\n"
        ),
    }
    for name, text in files.items():
        (workspace / name).parent.mkdir(parents=True, exist_ok=True)
        (workspace / name).write_text(text, newline="")
    return caller()


def test_grep_and_find_honour_gitignore(tree):
    def paths(**given):
        return [match["path"] for match in tree("grep", **given)["matches"]]

    assert paths(pattern="needle") == [".hidden", "src/a.py", "src/keep.log"]
    assert paths(pattern="needle", path="src") == ["src/a.py", "src/keep.log"]
    assert paths(pattern="^needle$", ignore_case=True, glob="*.{txt,py}") == ["src/deep/b.txt"]
    assert paths(pattern="(?<=needle = )2$") == paths(pattern="2$", path="src/a.py") == ["src/a.py"]
    assert tree("grep", pattern="2$") == {
        "matches": [{"path": "src/a.py", "line": 2, "text": "needle = 2"}],
        "ignored": ["src/x.log", "build/"],
    }
    assert tree("find", pattern="!*.*")["paths"] == []
    assert tree("grep", pattern="needle", limit=1)["truncated"]
    assert tree("find", pattern="*.py")["paths"] == ["src/a.py"]
    assert tree("find", pattern="src/**/*.txt")["paths"] == ["src/deep/b.txt"]
    assert tree("ls", path="src/deep") == {"entries": [{"name": "b.txt", "bytes": 7}]}
    with pytest.raises(ValueError, match="not a regular expression"):
        tree("grep", pattern="(")


@pytest.mark.parametrize("isolation", ["kernel", "language"])
def test_no_file_tool_reaches_outside(caller, workspace, tmp_path, isolation):
    (tmp_path / "secret").write_text("needle")
    (workspace / "link").symlink_to(tmp_path / "secret")
    (workspace / "up").symlink_to(tmp_path)
    call = caller(isolation=isolation)
    for name, more in {
        "read": {},
        "ls": {},
        "write": {"text": ""},
        "grep": {"pattern": "n"},
    }.items():
        for path in ("link", "../secret", "up/secret"):
            with pytest.raises(PermissionError):
                call(name, path=path, **more)
    assert call("grep", pattern="needle") == {"matches": []}
    assert (
        caller(isolation=isolation, allow_read=[tmp_path / "secret"])("read", path="link")["text"]
        == "needle"
    )


@pytest.mark.slow
def test_a_search_that_never_ends_is_stopped_with_its_cell(scripted, workspace):
    (workspace / "f").write_text("a" * 60 + "b")
    agent, model = scripted("grep('(?=(a+)+$)')", "read('f')['lines']", DONE, timeout=1.5)
    agent.run("go")
    assert "TimeoutError" in results(model)[0]
    assert results(model)[1] == "1"


def test_grep_finds_text_however_it_was_saved(tree, workspace):
    forms = {"a": "cp1252", "b": "utf-16", "c": "utf-16-le", "d": "utf-32", "e": "utf-8-sig"}
    for name, encoding in forms.items():
        (workspace / name).write_text("café crème\n", encoding)
    (workspace / "f").write_text("x\ncafé crème\n", newline="\r")
    (workspace / os.fsdecode(b"caf\xe9")).touch()
    assert [m["path"] for m in tree("grep", pattern=r"^caf\w cr.me$")["matches"]] == list("abcdef")


def test_the_ignore_files_of_a_repository_above_the_workspace_count(caller, workspace):
    (workspace.parent / ".git").mkdir()
    (workspace.parent / ".gitignore").write_text("*.log")
    (workspace / "a.log").write_text("x")
    call, passed = caller(), {"ignored": ["a.log"]}
    assert (call("find"), call("grep", pattern="x")) == (
        {"paths": [], **passed},
        {"matches": [], **passed},
    )


def test_an_ignore_file_that_is_a_pipe_hangs_no_search(tree, workspace):
    (workspace / ".git/info").mkdir()
    for name in ("src/deep/.gitignore", ".git/info/exclude"):
        os.mkfifo(workspace / name)
    assert tree("find", pattern="*.txt")["paths"] == ["src/deep/b.txt"]
    assert [m["path"] for m in tree("grep", pattern="N|Z")["matches"]] == ["src/deep/b.txt"]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("gbk", "你好，世界。这是一个测试文件。"),  # noqa: RUF001
        ("shift_jis", "こんにちは、世界。これはテストです。"),
        ("cp1252", "a,b\ncafé,3"),
        ("cp1252", "José, Köln, 5 €"),
        ("utf-8", "\x1b[1m\x07\x01 café \x1b[0m"),
    ],
)
def test_a_file_in_another_encoding_is_read_and_edited_in_it(scripted, workspace, encoding, text):
    (workspace / "f").write_text(f"{text}\nold", encoding)
    agent, _ = scripted("edit('f', 'old', 'new'); finish(read('f')['text'])")
    assert agent.run("go").value == f"{text}\nnew"
    assert (workspace / "f").read_text(encoding) == f"{text}\nnew"


@pytest.mark.parametrize("old", ["中文\n", "名称,数量\n苹果,3\n", "# é\n"])
def test_writing_back_what_was_read_keeps_the_old_text_or_is_refused(call, workspace, old):
    (workspace / "f").write_bytes(before := old.encode("gbk"))
    with contextlib.suppress(ValueError):
        call("write", path="f", text=call("read", path="f")["text"] + "新的一行\n")
    assert (workspace / "f").read_bytes().startswith(before)
    (workspace / "f").write_bytes(before)
    assert call("read", path="f", encoding="gbk")["text"] == old
    call("write", path="f", text=old + "新\n", encoding="gbk")
    call("edit", path="f", old="新", new="旧", encoding="gbk")
    assert (workspace / "f").read_text("gbk") == old + "旧\n"


def test_a_name_that_differs_by_a_narrow_space_is_shown(scripted, workspace):
    (workspace / "at 9.41\u202fAM.txt").touch()
    agent, model = scripted("read('at 9.41 AM.txt')", DONE)
    agent.run("go")
    assert results(model)[0].endswith(r"Did you mean 'at 9.41\u202fAM.txt'?")


def test_a_search_says_what_it_passed_over_and_looks_there_if_told(call, workspace):
    for name in ("out/app.js", "__pycache__/a", "b.log", "c"):
        call("write", path=name, text="needle")
    (workspace / ".gitignore").write_text("out/\n*.log\n__pycache__")
    assert call("find", pattern="out/app.js") == {"paths": [], "ignored": ["out/", "__pycache__/"]}
    assert call("grep", pattern="needle")["ignored"] == ["b.log", "out/"]
    assert call("find", path="out") == {"paths": ["out/app.js"]}


def test_files_that_tend_to_hold_keys_stay_out_of_the_sessions_folder(scripted, workspace):
    for name in (".envrc", "prod.env", ".netrc", "id_rsa", "tls.key", "id_rsa.pub", "env.py"):
        (workspace / name).write_text("text")
    agent, _ = scripted("1", DONE)
    agent.run("go")
    assert recorded(agent) == ["env.py", "id_rsa.pub"]


# A part never passes for the whole

ROWS = "".join(f"{n},a customer's name,old\n" for n in range(60_000))


@pytest.mark.slow
@pytest.mark.parametrize("text", [ROWS, ROWS.replace("\n", " ")], ids=["lines", "one line"])
def test_a_cell_reads_all_of_a_large_file(scripted, workspace, text):
    (workspace / "f").write_text(text)
    agent, _ = scripted("write('f', read('f')['text'].replace('old', 'new'))", DONE)
    agent.run("go")
    assert (workspace / "f").read_text() == text.replace("old", "new")


@pytest.mark.slow
def test_a_cell_gets_no_part_of_a_file_that_is_too_large_unless_it_asks(scripted, workspace):
    (workspace / "f").write_text(ROWS * 11)
    agent, model = scripted("write('copy', read('f')['text'])", "read('f', 2, 2)['text']", DONE)
    agent.run("go")
    assert "ask for fewer lines" in results(model)[0]
    assert "1,a customer" in results(model)[1]
    assert not (workspace / "copy").exists()


@pytest.mark.slow
@pytest.mark.parametrize("part", [{}, {"end_line": 9}, {"line": 59_000}])
def test_a_part_does_not_replace_the_file(call, workspace, part):
    (workspace / "f").write_text(ROWS)
    with pytest.raises(ValueError, match="only a part of f"):
        call("write", path="f", text=call("read", path="f", **part)["text"])
    assert (workspace / "f").read_text() == ROWS
    first = call("read", path="f")
    rest = call("read", path="f", line=first["end_line"] + 1)
    call("write", path="f", text=first["text"] + rest["text"] + "more")
    assert (workspace / "f").read_text() == ROWS + "more"


def test_grep_searches_a_long_line_or_says_that_it_did_not(call, workspace):
    (workspace / "a").write_text("x" * 3_000_000 + "needle\n")
    (workspace / "b").write_text("x" * 17_000_000 + "needle\n")
    found = call("grep", pattern="needle$")
    assert [(m["path"], m["text"][-7:]) for m in found["matches"]] == [("a", "xneedle")]
    assert "line 1 of b was searched only" in found["warning"]


# Someone else's save


@pytest.mark.parametrize(
    "meanwhile", ["pass", "edit('f', 'a', 'A')", "read('f', end_line=1)", "os.chdir('sub')"]
)
def test_a_write_from_old_text_does_not_lose_the_users_save(scripted, workspace, meanwhile):
    (workspace / "f").write_text("a\n")
    (workspace / "sub").mkdir()
    (workspace / "sub/link").symlink_to("../f")
    path = "link" if "chdir" in meanwhile else "f"
    agent, model = scripted(
        *("import os; old = read('f')['text']", DONE),
        *(f"{meanwhile}; write('{path}', old + 'agent')", DONE),
        *(f"write('{path}', read('{path}')['text'] + 'agent')", DONE),
    )
    agent.run("look")
    (workspace / "f").write_text("a\nuser\n")
    agent.run("change it")
    assert "nothing was written" in results(model)[-1]
    agent.run("again")
    assert (workspace / "f").read_text().lower() == "a\nuser\nagent"


def test_only_an_unseen_change_refuses_a_write(call, workspace):
    call("write", path="f", text="a")
    call("edit", path="f", old="a", new="b")
    (workspace / "f").write_text("b")  # saved as it was
    call("write", path="f", text="c")
    (workspace / "f").write_text("d")
    with pytest.raises(ValueError, match=r"f has changed since.*read it again"):
        call("write", path="f", text="e")
    (workspace / "f").unlink()
    assert call("write", path="f", text="e")["created"]


# Encodings

PLAIN = "".join(f"{n},Customer {n},Town\n" for n in range(600))


@pytest.mark.parametrize(
    ("encoding", "before", "word"),
    [
        ("cp1252", f"{PLAIN}Müller,Köln,Besançon,Renée,Zürich\n", "André"),
        ("cp1252", f"{PLAIN * 90}Müller\n", "André"),
        ("cp1250", "Gdańsk,Kraków\n", "Bielsko-Biała ó"),
        ("cp1251", "Привет\n", "«"),
    ],
    ids=["western", "late", "polish", "russian"],
)
def test_nothing_is_written_with_a_guess(call, workspace, encoding, before, word):
    (workspace / "f").write_bytes(data := f"{before}old".encode(encoding))
    read = call("read", path="f", line=before.count("\n"))
    assert read["encoding"] == "cp1252"
    assert "encoding=" in read["warning"]
    with pytest.raises(ValueError, match="encoding="):
        call("edit", path="f", old="old", new=word)
    assert (workspace / "f").read_bytes() == data
    call("edit", path="f", old="old", new="plain")
    call("edit", path="f", old="plain", new=word, encoding=encoding)
    assert (workspace / "f").read_bytes() == (before + word).encode(encoding)


def test_write_keeps_an_ambiguous_files_own_words_and_adds_none(call, workspace):
    (workspace / "f").write_text("Gdańsk,1\n", "cp1250")
    call("write", path="f", text=(text := call("read", path="f")["text"].replace("1", "2")))
    with pytest.raises(ValueError, match=r"ambiguous.*encoding="):
        call("write", path="f", text=text + "España")
    assert (workspace / "f").read_text("cp1250") == "Gdańsk,2\n"
    assert "encoding=" in call("grep", pattern="ń")["warning"]


@pytest.mark.parametrize(
    "data",
    [
        "Grüße aus Köln\n".encode() * 50 + b"\xff\n",
        b"\xe9 " + "Köln\n".encode(),
        b"\xff\n" + b"x" * (2 << 20) + "\nKöln\n".encode(),
        b"x" * ((1 << 20) - 3) + "\nKöln\n".encode(),
        b"x" * ((16 << 20) + 8189) + "\nKöln\n".encode(),
    ],
    ids=["stray", "one of each", "early stray", "straddling", "straddling the sample"],
)
def test_utf8_stays_utf8(call, workspace, data):
    (workspace / "f").write_bytes(data + b"old")
    line = call("grep", pattern="Köln")["matches"][0]["line"]
    assert "Köln" in call("read", path="f", line=line)["text"]
    call("edit", path="f", old="old", new="Straße")
    assert (workspace / "f").read_bytes() == data + "Straße".encode()


@pytest.mark.parametrize("encoding", ["", "utf-8"])
def test_a_byte_that_was_not_decoded_is_not_written_over(call, workspace, encoding):
    (workspace / "f").write_bytes(data := "Köln \ufffd".encode() + b"\xff")
    text = call("read", path="f", encoding=encoding)["text"]
    with pytest.raises(ValueError, match="could not decode"):
        call("write", path="f", text=text, encoding=encoding)
    assert (workspace / "f").read_bytes() == data


@pytest.mark.slow
def test_a_pdf_is_read_as_its_text(scripted, workspace):
    import matplotlib
    from matplotlib.backends.backend_pdf import PdfPages
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"pdf.fonttype": 42}), PdfPages(workspace / "a.pdf") as pages:
        (first := Figure()).text(0.1, 0.5, "Total: 42 €")
        pages.savefig(first)
        pages.savefig(Figure())
    (workspace / "cut.pdf").write_bytes((workspace / "a.pdf").read_bytes()[:300])
    agent, model = scripted(
        "r = read('a.pdf'); print(r['pages'], r['text'])", "read('cut.pdf')", DONE
    )
    agent.run("go")
    assert results(model)[0] == "2 [page 1]\nTotal: 42 €\n[page 2]\n(no text; it may be a scan)\n"
    assert "cut.pdf cannot be read as a PDF" in results(model)[1]
