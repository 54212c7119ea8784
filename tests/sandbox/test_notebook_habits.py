"""What a model brings from IPython does what it would there, or names what to write."""

import re

import pytest


def stock(sku: str) -> dict:
    return {"sku": sku, "count": 3}


@pytest.mark.parametrize(
    ("code", "outcome"),
    [
        ("%matplotlib inline\n6 * 7", "42"),
        ("(await stock('pen'))['count']", "3"),
        ("async def f():\n    return await tools.stock('pen')\n(await f())['count']", "3"),
        ("async def stock(sku):\n    return 9\nawait stock('pen')", "9\n.*"),
        ("text = '''\n!ls\n%pip install x'''\nprint(text.split())", r".*'!ls', '%pip'.*"),
        ("(7\n%ls if (ls := 4) else 0)", "3"),
        ("display('a', 1)", "'a'\n1"),
        ("len?", "Help on built-in function len.*"),
        ("%time 6 * 7", r"Wall time: [\d.]+ .s\n42"),
        ("if True:\n    %time for n in range(3): total = n\ntotal", r"Wall time: .*\n2"),
        ("%%time\na = 6\n%time b = 7\na, b", r"Wall time: .*Wall time: .*\(6, 7\)"),
        ("n = 1\n%timeit -n 5 -r1 n = 2\nn", r"[\d.]+ .s per loop \(mean of [\d,]+\)\n1"),
        ("%%timeit rows = [3, 1]\nfor row in rows:\n    abs(row)", r".* per loop .*"),
        ("%cd data", r".*write os.chdir\(...\)."),
        ("%%html\n<b>", ".*%%html is for notebooks.*"),
        ("!ls", ".*there is no shell here"),
        ("%time f.__globals__", "Refused, and nothing ran.*"),
        ("Is this Python?", r"(?!.*During handling).*SyntaxError.*"),
    ],
)
def test_a_habit(make_box, code, outcome):
    assert re.fullmatch(outcome, make_box(tools=[stock]).run(code).render().strip(), re.DOTALL)


@pytest.mark.parametrize(
    ("code", "command"),
    [
        (
            "name = 'a.csv'\n!head {name} $name ${name} $HOME {}",
            "head a.csv a.csv ${name} $HOME {}",
        ),
        ("%%bash\nfor n in 1; do\n  ls\ndone", "bash -c 'for n in 1; do\n  ls\ndone'"),
        ("found = !ls\nassert found == ['a', 'b']", "ls"),
    ],
)
def test_a_command_goes_to_the_shell_tool(make_box, code, command):
    ran = []
    box = make_box(tools={"shell": lambda text: ran.append(text) or {"stdout": "a\nb\n"}})
    assert (box.run(code).error, ran) == (None, [command])


def test_a_file_is_written_by_the_write_tool(make_box):
    written = {}
    box = make_box(tools={"write": lambda path, text: written.update({path: text})})
    box.run("%%writefile shop.py\nRATE = 1")
    assert written == {"shop.py": "RATE = 1\n"}


def test_an_install_runs_where_a_host_is_allowed(make_box):
    ran = []
    box = make_box(tools={"shell": lambda text: ran.append(text)}, allow_hosts=["index.test"])
    box.run("%pip install x")
    assert ran == ["pip install x"]
