"""The walk against git itself, and the shortcuts of `grep` against a search of every line."""

import os
import random
import re
import subprocess

from addenda.workspace._confined import _searching
from addenda.workspace._confined._files import Scope
from addenda.workspace._confined._walking import walk

FILES = ["a.b", "ab", "b b", "#a", "!a", "[a]", "a/a", "a/b/a", "a/b/b.a", "b/a/b", "b/ab/a"]
PIECES = [*"aabb**//?.", "**/", "/**", "[ab]", "[!a]", "[^b]", "[a-b]", r"\#", r"\[", r"\ ", " "]


def plant(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)


def test_the_walk_ignores_what_git_ignores(tmp_path):
    chance = random.Random(1)

    def ignore_file():
        globs = ("".join(chance.choices(PIECES, k=chance.randint(1, 3))) for _ in range(4))
        # Git takes `a**/` for `a/**/` if `a` has no wildcard, which its manual denies.
        usual = (glob for glob in globs if not re.search(r"[^/]\*\*", glob))
        lines = [chance.choice(["", "", "!"]) + glob for glob in usual]
        end, encoding = chance.choice([("\n", "utf-8"), ("\r\n", "utf-8-sig")])
        return (end.join(lines) + end).encode(encoding)

    for n in range(150):
        ignoring = {name: ignore_file() for name in (".gitignore", "a/.gitignore")}
        plant(tmp_path / str(n), dict.fromkeys(FILES, b"") | ignoring)
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    plant(tmp_path, {".git/info/exclude": b"/1/\nb.a\n"})
    command = [
        "git",
        "ls-files",
        "-oz",
        "-X.git/info/exclude",
        "--exclude-per-directory=.gitignore",
    ]
    listed = os.fsdecode(subprocess.check_output(command, cwd=tmp_path)).split("\0")[:-1]
    expected = sorted(f"{tmp_path}/{name}" for name in listed)
    assert 500 < len(expected) < 1900
    assert list(walk(str(tmp_path), str(tmp_path))) == expected


def test_no_shortcut_loses_a_match(tmp_path):
    text = "one Kelvin\nthe café\nlast ſtep"  # noqa: RUF001
    files = {name: text.encode(name, "replace") for name in ("utf-8", "cp1252", "utf-16", "ascii")}
    files |= {"cr": b"one\rthe cafe\rlast", "crlf": b"one\r\nlast step\r\n", "empty": b""}
    files |= {f"big{n}": b"." * ((1 << 16) - n) + b"last step\n" for n in (0, 4, 10)}
    plant(tmp_path, files)
    scope = Scope(str(tmp_path), (str(tmp_path),), (), str(tmp_path))
    patterns = ["last step", "^the caf", "café$", "one$", "(?i)LAST STEP", "(?i)kelvin|zzz", "^la"]
    patterns += [r"\Alast", "last(?! s)", "(?x) the \\  caf", "lasts?", "(?-m:^)last", r"f\w$"]
    patterns += ["(nothing|the caf)", "last( step|)$", "(?i:LAST) |Kelvin", "(zzzz)?one|yyyy"]
    for pattern in patterns:
        regex = re.compile(pattern)
        every = [
            m for f in sorted(files) for m in _searching._search(scope, f"{tmp_path}/{f}", regex, 0)
        ]
        assert every
        assert _searching.grep(scope, pattern, ".", None, False, 99, 0) == {"matches": every}, (
            pattern
        )
