import pytest

from tests.support import DONE, results


def test_a_cell_gives_its_output_and_its_last_value(box):
    cell = box.run("import sys\nx = 1\nprint(x)\nprint('oh', file=sys.stderr)\n{'x': (x, 2)}")
    assert (cell.stdout, cell.stderr, cell.value, cell.error) == (
        "1\n",
        "oh\n",
        {"x": [1, 2]},
        None,
    )
    assert cell.render() == '1\n[stderr]\noh\n{"x": (1, 2)}'
    assert box.run("range").value == "<class 'range'>"


def test_an_error_shows_the_cells_own_lines_and_what_was_kept(box):
    box.run("import json\ndef parse(text):\n    return json.loads(text)")
    cell = box.run("got = [1, 2]\nparse('{')")
    assert 'File "<t1/i2>", line 2' in cell.error
    assert "return json.loads(text)" in cell.error
    assert "addenda" not in cell.error
    assert cell.notices == ("assigned before the error, and kept: got",)
    assert box.run("got").value == [1, 2]


@pytest.mark.parametrize(
    "write",
    [
        'session["new"] = 1',
        'del session["access"]',
        'del session["memory"]',
        "session.clear()",
        'session["access"].update(network=True)',
        'session["access"].setdefault("new", 1)',
        'session["access"]["write"].append("/")',
        'session["access"]["write"] += ["/"]',
        'session["symbols"] |= {"a": "b"}',
    ],
)
def test_host_keys_are_read_only_and_the_error_says_where_to_write(box, write):
    before = box.session
    assert 'session["memory"]' in box.run(write).error.splitlines()[-1]
    assert box.run("session").value == before


def test_read_only_containers_are_dicts_and_lists_and_copy_to_plain_ones(box):
    cell = box.run(
        "import copy, json, pickle\n"
        "access = session['access']\n"
        "assert isinstance(access, dict) and isinstance(access['write'], list)\n"
        "assert json.loads(json.dumps(session)) == session\n"
        "for made in access.copy(), copy.copy(access), copy.deepcopy(access), "
        "pickle.loads(pickle.dumps(access)):\n"
        "    made['write'].append(1)\n"
        "    assert type(made) is dict"
    )
    assert cell.error is None


def test_memory_is_writable_in_every_usual_way(box):
    box.run('session["memory"] = {"hits": {"n": 1}}; session["memory"]["hits"]["n"] += 4')
    box.run('session.setdefault("memory", {})["t"] = (1, 2); session["memory"] |= {"s": {2, 1}}')
    assert box.session["memory"] == {"hits": {"n": 5}, "t": [1, 2], "s": [1, 2]}
    assert box.run('type(session["memory"]["t"]).__name__').value == "list"


@pytest.mark.parametrize(
    ("value", "why"),
    [
        ("object()", "not plain data"),
        ("'x' * 10**6", "past its 48,000 characters"),
        ("[0] * 10**7", "items"),
        ("session['memory']", "nested|itself"),
    ],
)
def test_a_bad_memory_entry_is_put_back_and_named_even_after_an_error(box, value, why):
    box.run('session["memory"]["old"] = 1')
    cell = box.run(f'session["memory"].update(old={value}, fine=2); 1 / 0')
    assert cell.notices[0].startswith('session["memory"]["old"]')
    assert any(word in cell.notices[0] for word in why.split("|"))
    assert box.run('session["memory"]').value == box.session["memory"] == {"old": 1, "fine": 2}


def test_symbols_follow_what_cells_define(box):
    box.run("import json\nrows = []\n_own = 1\ndef f(a, b=object(), *c): ...\nclass K: ...")
    symbols = {"json": "module", "rows": "list of 0", "f": "def(a, b=, *c)", "K": "class()"}
    assert box.run('rows.sort(); session["symbols"]').value == symbols == box.session["symbols"]
    box.run("del json, K\nrows = 1\ndef f(z): ...")
    assert box.session["symbols"] == {"rows": "int", "f": "def(z)"}


def test_symbols_are_bounded_and_keep_the_newest(box):
    box.run("globals().update({f'v{n}': n for n in range(5000)})")
    assert len(box.session["symbols"]) == 101
    assert "v4999" in box.session["symbols"]


def test_cut_values_and_output_can_be_recalled_whole(box):
    assert 'recall("t1/i1")' in box.run("list(range(50_000))").render()
    assert 'recall("t1/i2", "stdout")' in box.run("print('z' * 2_000_000)").render()
    assert box.run('len(recall("t1/i1")), len(recall("t1/i2"))').value == [50_000, 2_000_001]
    assert "LookupError" in box.run('recall("t9/i9")').error


def test_memory_is_never_too_deep_for_the_dict_that_holds_it(scripted):
    nest = "x = 1\nfor _ in range({}): x = [x]\nsession['memory']['d'] = x".format
    agent, model = scripted(nest(62), nest(63), DONE)
    agent.run("go")
    assert ["levels deep, so it was put back" in told for told in results(model)] == [False, True]


def test_a_cell_may_be_a_file_as_windows_saves_it(box):
    assert box.run("\ufeffx = '''a\r\nb'''\r\nx\r\n").value == "a\nb"


def test_a_cell_that_uses_the_dict_may_have_an_int_too_long_to_print(box):
    assert box.run(f"n = {hex(7**6000)}; len(session), n == 7**6000").value == [4, True]
