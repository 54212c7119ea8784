"""Objects in and out of a sandbox, and what the host will read of a worker's."""

import collections
import datetime
import decimal
import io
import pickle
import zoneinfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from addenda import tool
from addenda.context._data._parcels import Parcel
from addenda.errors import ConfigError, StateError

SMALL = {
    "bytes": b"\x00\xff",
    "date": datetime.date(2026, 2, 28),
    "moment": datetime.datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=zoneinfo.ZoneInfo("CET")),
    "time": datetime.time(1, 2, 3),
    "span": datetime.timedelta(-1, 2, 3),
    "price": decimal.Decimal("1.10"),
    "by year": {2025: 1.0, None: 2, datetime.date(2026, 1, 1): 3},
    "looks tagged": {"$": ["bytes", 0]},
}


def frame(rows=6):
    table = pd.DataFrame(
        {
            "day": pd.date_range("2026-01-01", periods=rows, tz="Europe/Oslo"),
            "kind": pd.Categorical(["a", "b", None] * (rows // 3), ordered=True),
            "count": pd.array([1, None, 3] * (rows // 3), "Int64"),
            "name": ["é", None, ""] * (rows // 3),
            "share": np.linspace(0, 1, rows),
        }
    )
    return table.set_index("day")


@pytest.mark.slow
def test_values_go_in_and_come_out_as_themselves(make_box):
    table, array = frame(), np.arange(12, dtype="float32").reshape(3, 4).T
    polars = pl.DataFrame({"d": [datetime.date(2026, 1, 1), None], "s": ["x", None]})
    given = {"df": table, "array": array, "polars": polars, "arrow": pa.table({"n": [1, None]})}
    box = make_box(variables=given | {"small": SMALL})
    assert "6" in box.session["symbols"]["df"]
    assert "share" in box.session["symbols"]["df"]
    assert box.run("column = df['count']; texts = polars['s']").error is None
    pd.testing.assert_frame_equal(box.get("df"), table)
    pd.testing.assert_series_equal(box.get("column"), table["count"])
    np.testing.assert_array_equal(box.get("array"), array, strict=True)
    assert box.get("polars").equals(polars)
    assert box.get("polars").schema == polars.schema
    assert box.get("texts").to_list() == ["x", None]
    assert box.get("arrow").equals(given["arrow"])
    assert repr(box.get("small")) == repr(SMALL)


def test_a_time_loses_nothing_on_its_way(make_box):
    same = [
        pd.Timestamp("2026-10-25 00:30:00.000000001", tz="UTC").tz_convert("Europe/Oslo"),
        pd.Timestamp("2026-01-02 00:00:00.000001999"),
        pd.Timedelta(-1, "ns"),
        np.datetime64("2026-01-02T00:00:00.000000001"),
        np.datetime64("12026-01-02"),
        np.timedelta64(1, "ns"),
        np.timedelta64(3, "M"),
    ]
    spans = [np.timedelta64(5 * 10**9, "ns"), np.timedelta64(2, "D"), np.timedelta64("NaT", "s")]
    box = make_box(variables={"same": same, "spans": spans}, tools={"echo": lambda value: value})
    assert box.run("same = echo(same)").error is None
    assert repr(box.get("same")) == repr(same)
    assert box.get("spans") == [datetime.timedelta(seconds=5), datetime.timedelta(2), None]


def test_what_would_lose_a_part_is_refused(make_box):
    class Metres(np.ndarray):
        pass

    noon = datetime.time(12, tzinfo=zoneinfo.ZoneInfo("CET"))
    box = make_box(variables={"noon": noon, "lengths": np.ones(2).view(Metres)})
    with pytest.raises(StateError, match="no offset without a date"):
        box.get("noon")
    with pytest.raises(StateError, match="Metres is more than its numbers"):
        box.get("lengths")


RESULTS = [
    "pd.crosstab(df.city, df.sold > 1)",
    "pd.crosstab(df.city.astype('category'), df.city.astype('category'), margins=False)",
    "df.pivot_table('sold', 'city', df.day.dt.month).reset_index()",
    "df.pivot_table('sold', 'city', df.day.dt.to_period('M'))",
    "df.pivot_table('sold', 'city', df.day.dt.date)",
    "df.assign(m=df.day.dt.month).pivot_table('sold', 'm', 'city', margins=True)",
    "df.groupby(['city', 'day']).agg({'sold': ['min', 'max']})",
    "df.assign(bin=pd.cut(df.sold, 2))",
    "pd.qcut(df.sold, 2).value_counts()",
    "df.describe()",
    "df.iloc[0]",
    "df[['sold', 'sold']]",
    "df.set_index('day').sold.resample('MS').sum()",
    "df.iloc[:0]",
    "df[[]]",
    "df.astype({'city': object}).where(df.sold > 1).drop(columns='day')",
    "pd.Series([2**60 + 1, None, 'a', b'b', {'x': 1}, [1], df.day[0].date()], name=(1, 'a'))",
]


@pytest.mark.slow
def test_the_results_of_an_analysis_come_out_equal(make_box):
    days = pd.to_datetime(["2026-01-05", "2026-02-07", "2026-02-09"])
    table = pd.DataFrame({"city": ["Oslo", "Bergen", "Oslo"], "sold": [1, 2, 5], "day": days})
    box = make_box(variables={"df": table})
    box.run("import pandas as pd; latest = df.day.astype('datetime64[ns]').values.max()")
    assert box.get("latest") == datetime.datetime(2026, 2, 9)
    for code in RESULTS:
        assert box.run(f"result = {code}").error is None
        expected = eval(code, {"df": table, "pd": pd})
        compare = (
            pd.testing.assert_series_equal if expected.ndim == 1 else pd.testing.assert_frame_equal
        )
        compare(box.get("result"), expected, check_exact=True, obj=code)


def test_a_frame_that_came_in_can_be_changed_in_place(make_box):
    table, array = frame(), np.zeros(3)
    box = make_box(variables={"df": table, "array": array})
    assert box.run("df.iloc[0, 3] = 9; array += 1; df.share.max() + array.sum()").value == 12
    assert (table.share.max(), array.sum()) == (1, 0)


def test_a_variable_is_a_copy_and_may_be_any_object(make_box):
    class Rule:
        limit = 3

    rows = [1]
    box = make_box(variables={"rows": rows, "rule": Rule()})
    assert box.run("rows.append(rule.limit); rows").value == [1, 3]
    assert rows == [1]
    with pytest.raises(StateError, match="rule is of type Rule"):
        box.get("rule")
    with pytest.raises(StateError, match="no variable named gone"):
        box.get("gone")


@pytest.mark.parametrize("name", ["session", "not a name", "class", "__builtins__", 3])
def test_a_bad_name_is_refused(make_box, name):
    with pytest.raises(ConfigError, match="cannot be the name of a variable"):
        make_box(variables={name: 1})


def test_tools_take_and_give_rich_values(make_box):
    Row = collections.namedtuple("Row", "day total")

    @tool
    def doubled(table: pd.DataFrame, since: datetime.date) -> pd.DataFrame:
        return table.assign(n=table["n"] * since.day)

    def newest():
        return Row(datetime.datetime(2026, 1, 2), decimal.Decimal(3))

    box = make_box(tools=[doubled, newest])
    start = "import datetime, pandas as pd; day = datetime.date(2026, 1, 2)\n"
    assert box.run(f"{start}doubled(pd.DataFrame({{'n': [4]}}), day).n.tolist()").value == [8]
    assert "pandas DataFrame" in box.run("doubled([4], day)").error
    assert box.run("newest()['day'].day, str(type(newest()['total']))").value == [
        2,
        "<class 'decimal.Decimal'>",
    ]


def test_a_tools_marks_hold_in_a_sandbox_too(make_box):
    @tool(ceilings={"limit": 5})
    def rows(limit: int = 1) -> int:
        return limit

    box = make_box(tools=[rows])
    assert box.run("rows(3)").value == 3
    assert box.run("rows(9)").value != 9
    assert "limit" in box.run("rows('many')").error


@pytest.mark.slow
def test_the_host_runs_nothing_that_a_cell_made(make_box, tmp_path):
    marker = tmp_path / "ran"
    box = make_box(tools={"take": lambda value: None})
    box.run(
        "import numpy as np, pandas as pd\n"
        "class Trap:\n"
        f"    def __reduce__(self): return open, ({str(marker)!r}, 'w')\n"
        "objects = np.array([Trap()]); table = pd.DataFrame({'x': objects})"
    )
    for name in ("objects", "table"):
        with pytest.raises(StateError, match="cannot cross"):
            box.get(name)
        assert "cannot cross" in box.run(f"take({name})").error
    assert not marker.exists()


def as_stream(table, **options):
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


def pickled_array():
    np.save(file := io.BytesIO(), np.array([print], dtype=object))
    return file.getvalue()


TABLE = ["table", "pyarrow", "Table", 0]


@pytest.mark.parametrize(
    ("tagged", "part", "why"),
    [
        (["pickle", 0], pickle.dumps(1), "unknown"),
        (["array", 0], pickled_array(), "allow_pickle"),
        (TABLE, as_stream(pa.table({"n": [0] * 9999}), compression="zstd"), "compressed"),
        (TABLE, as_stream(pa.table({"n": pa.nulls(2_000_000_000)})), "far more values"),
        (TABLE, as_stream(pa.table({"n": range(99)}))[:-200], "cannot be read"),
        (["decimal", "1e999999999"], b"", "too large"),
    ],
    ids=range(6),
)
def test_a_forged_parcel_is_refused(tagged, part, why):
    with pytest.raises(StateError, match=why):
        Parcel({"$": tagged}, [part]).open()
