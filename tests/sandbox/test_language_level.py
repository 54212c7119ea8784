import pytest


@pytest.fixture
def guarded(make_box):
    return make_box(isolation="language", tools=[divmod], timeout=0.3)


@pytest.mark.parametrize(
    "code",
    [
        "open('file', 'w')",
        "import os",
        "import socket",
        "from json import decoder",
        "from random import _os",
        "import random; random._os",
        "import typing; typing.sys",
        "import io; io.FileIO",
        "from operator import attrgetter",
        "__import__('os')",
        "eval('1')",
        "().__class__.__bases__",
        "getattr(recall, '__glob' + 'als__')",
        "(x for x in []).gi_frame",
        "import json; json.JSONEncoder.encode = print",
        "import fractions; fractions.Fraction(1)._numerator",
        "_own_ = print",
        "match recall:\n  case object(__self__=found): pass",
    ],
)
def test_the_known_ways_out_are_closed(guarded, code):
    assert guarded.run(code).error is not None


def test_a_refusal_says_what_to_use_instead(guarded):
    assert "file tools" in guarded.run("open('x')").error
    assert "itertools" in guarded.run("import os").error


def test_code_that_gets_past_the_guards_still_cannot_open_a_file(guarded, tmp_path):
    (tmp_path / "secret").write_text("s")
    guarded.run(
        "import functools\n"
        "class Catch: pass\n"
        "functools.update_wrapper(caught := Catch(), functools.wraps, (), ())\n"
        "class Sink:\n"
        "    def update(self, found): global scope; scope = found\n"
        "    def __getattr__(self, name): return self\n"
        "functools.update_wrapper(Sink(), functools.wraps, (), ['__builtins__'])"
    )
    assert guarded.run("scope['eval']('6 * 7')").value == 42
    assert "PermissionError" in guarded.run(f"scope['open']({str(tmp_path / 'secret')!r})").error


@pytest.mark.slow
def test_tools_memory_and_the_standby_work_here_too(guarded):
    guarded.run('session["memory"]["n"] = kept = tools.divmod(7, 2)')
    assert guarded.run("kept = 0; sum(range(10**12))").killed
    assert guarded.run('kept, session["memory"]').value == [[3, 1], {"n": [3, 1]}]
