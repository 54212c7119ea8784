"""What a cell's result tells the model: errors with their cure, tables, and variables."""

import re

import pytest

from addenda import Sandbox

FRAMES = """\
import pandas as pd, polars as pl
df = pd.DataFrame({"Sales Region": ["North"], "amount_usd": [1.5]})
pf = pl.DataFrame({"Sales Region": ["North"], "amount_usd": [1.5]})
record = {"orders": [{"order_id": 1, "total": 2}]}"""


def stock(sku):
    return {"count": 3}


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    """One for all, since importing the libraries takes a while."""
    workspace = tmp_path_factory.mktemp("workspace")
    (workspace / "data").mkdir()
    (workspace / "data" / "orders.csv").touch()
    (workspace / "sales.csv").touch()
    with Sandbox(workspace, tools=[stock]) as box:
        assert box.run(FRAMES).status == "ok"
        yield box


@pytest.mark.slow
def test_an_error_is_the_cells_line_and_the_last_message(box):
    cell = box.run("x = 1\ndf['Region'].sum()")
    assert cell.error.splitlines() == [
        "Traceback (most recent call last):",
        f'  File "<{cell.place}>", line 2, in <module>',
        "    df['Region'].sum()",
        "KeyError: 'Region'",
        "Did you mean 'Sales Region'? The columns are 'Sales Region', 'amount_usd'.",
    ]
    assert "pandas/core/frame.py" in box.run(f"recall({cell.place!r})").value


def test_the_models_own_chain_of_errors_is_kept(box):
    error = box.run(
        "try:\n    1 / 0\nexcept Exception as e:\n    raise ValueError('x') from e"
    ).error
    assert "ZeroDivisionError" in error


@pytest.mark.parametrize(
    ("code", "hint"),
    [
        ("df[['Amount_USD']]", "Did you mean 'amount_usd'?"),
        ("df.loc[0, 'amount']", "Did you mean 'amount_usd'?"),
        ("df.groupby('Sales Region')['amount']", "Did you mean 'amount_usd'?"),
        ("df.sort_values('amount')", "Did you mean 'amount_usd'?"),
        ("df.amount", "Did you mean 'amount_usd'?"),
        ("df['zzz']", "The columns are 'Sales Region', 'amount_usd'."),
        ("df.loc['North']", "'North' is a value, not a label"),
        ("pd.DataFrame({'a;b': [1]})['a']", "It has one column, 'a;b': read the file with ';'"),
        ("pf['amount']", "Did you mean 'amount_usd'?"),
        ("order = record['orders'][0]; order['id']", "`order` has the keys 'order_id', 'total'."),
        ("sum(row['total'] for row in record)", "`row` is the text 'orders'."),
        ("record.orders", "It is a dict, with the keys 'orders'."),
        ("open('Sales.csv')", "Did you mean 'sales.csv'?"),
        ("pd.read_csv('orders.csv')", "Did you mean 'data/orders.csv'?"),
        ("open('data/zzz')", "data holds: 'orders.csv'."),
        ("recrod", "Did you mean 'record'?"),
        ("stok('pen')", "Did you mean 'stock'?"),
        ("memory", 'It is a key of the dict: write session["memory"].'),
        ("np.zeros(1)", "Write `import numpy as np` first."),
        ("import stock", "`stock` needs no import"),
    ],
)
def test_an_error_points_to_its_cure(box, code, hint):
    assert box.run(code).error.splitlines()[-1].startswith(hint)


def test_finding_a_hint_runs_nothing_again(box):
    box.run("made = []\ndef make():\n    made.append(1)\n    return {}\nmake()['x']")
    assert box.run("made").value == [1]


@pytest.mark.parametrize("library", ["pd", "pl"])
@pytest.mark.parametrize("code", ["wide.head()", "print(wide.head())"])
def test_a_table_shows_all_its_columns(box, library, code):
    box.run(f"wide = {library}.DataFrame({{f'column_number_{{n}}': range(9) for n in range(14)}})")
    lines = box.run(code).render().splitlines()
    assert max(line.count("column_number_") for line in lines) == 14


def test_a_table_too_large_for_the_budget_stays_a_table(box):
    shown = box.run("pd.DataFrame({f'column_{n}': range(50) for n in range(400)})").shown
    assert 4000 < len(shown) <= 8000
    assert "characters left out" not in shown
    assert shown.endswith("[50 rows x 400 columns]")


@pytest.mark.parametrize(
    ("code", "described"),
    [
        ("v = df.head(0)[['amount_usd']]", "DataFrame, 0 rows x 1 columns: 'amount_usd' float64"),
        ("v = pf[['amount_usd']]", "DataFrame, 1 rows x 1 columns: 'amount_usd' Float64"),
        ("v = df['amount_usd']", "Series of 1 float64"),
        ("v = df[['amount_usd']].to_numpy()", "ndarray of 1 x 1 float64"),
        ("v = record['orders']", "list of 1; [0] has keys 'order_id', 'total'"),
        ("v = dict.fromkeys(range(50))", "dict of 50"),
        ("class Lazy:\n    def __len__(self): raise SystemExit\nv = Lazy()", "Lazy"),
    ],
)
def test_symbols_save_a_look(box, code, described):
    box.run(code)
    assert box.session["symbols"]["v"] == described


def test_symbols_follow_a_change_that_a_function_made(box):
    box.run("rows = []\ndef add(): rows.append(1)")
    box.run("add()")
    assert box.session["symbols"]["rows"] == "list of 1"


def test_a_wide_frames_description_is_bounded(box):
    box.run("v = pd.DataFrame({f'column_{n}': [1] for n in range(5000)})")
    assert re.fullmatch(
        r"DataFrame, 1 rows x 5000 columns: .{400,470}, \.\.\.", box.session["symbols"]["v"]
    )


def test_an_edited_module_is_said_to_be_stale_until_it_is_reloaded(make_box, workspace):
    (workspace / "shop.py").write_text("RATE = 1")
    box = make_box()
    assert box.run("import importlib, shop").notices == ()
    assert "shop.py has changed" in box.run("open('shop.py', 'w').write('RATE = 2')").notices[0]
    fresh = box.run("open('shop.py', 'w').write('RATE = 3'); importlib.reload(shop).RATE")
    assert (fresh.value, fresh.notices) == (3, ())


@pytest.mark.parametrize("character", ["x", "é"])
def test_the_count_of_what_is_left_out_is_true(make_box, character):
    shown = make_box(max_output_mb=1).run(f"print({character!r} * 5_000_000, end='')").render()
    head, count, tail = re.fullmatch(r"(.*)\n\[\.\.\. ([\d,]+) char.*\]\n(.*)", shown).groups()
    assert len(head) + int(count.replace(",", "")) + len(tail) == 5_000_000
    assert "has them" not in shown
