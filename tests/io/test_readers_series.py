"""Several series: from a column, from several files or from a list. They are never joined into one unasked."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from reader_helpers import (
    are_equal,
    build_daily_table,
    generate_noise,
    read_source,
    read_text,
)

from l96exp.errors import UserError
from l96exp.io import expand_paths


@pytest.fixture
def panel():
    return pd.concat(
        [build_daily_table(40).assign(site="north"), build_daily_table(30).assign(site="south")], ignore_index=True
    )


@pytest.mark.parametrize("order", ["site", "date"])
def test_series_column_splits_table(panel, order):
    text = panel.sort_values([order, "date"], kind="stable").to_csv(index=False)
    with pytest.raises(UserError, match="Set series_column=site"):
        read_text(text)
    data = read_text(text, series_column="SITE")
    assert data.series_column == "site"
    assert data.channels == ("flow", "level")
    for series, label, rows in zip(data.series, ["north", "south"], [40, 30], strict=True):
        assert series.label == label
        assert are_equal(series.values, build_daily_table(rows)[["flow", "level"]])
        assert series.time_axis.get_timestamps([0])[0] == build_daily_table(rows)["date"].iloc[-1]


def test_empty_series_column_raises(panel):
    with pytest.raises(UserError, match="row 1 does not"):
        read_source(panel.assign(site=None, date=range(70)), series_column="site")


def test_similar_labels_get_note(panel):
    panel.loc[[3, 50], "site"] = [" north ", "South"]
    data = read_source(panel, series_column="site")
    assert [series.label for series in data.series] == ["north", "south", "South"]
    assert "'south' and 'South' are read as two series" in data.notes[1]


def test_labeled_blocks_without_time_require_series_column(panel):
    text = panel.drop(columns="date").to_csv(index=False)
    with pytest.raises(UserError, match="series_column=site, or series_column=none"):
        read_text(text)
    assert [len(series.values) for series in read_text(text, series_column="none").series] == [70]
    assert (
        len(read_source(build_daily_table().assign(regime=["dry"] * 30 + ["wet"] * 30)).series) == 1
    )  # the dates run on


def test_numbered_trajectories_are_split():
    table = pd.DataFrame(
        {"run": np.arange(50).repeat(8), "t": np.tile(np.arange(8) / 10, 50), "x": generate_noise(400)}
    )
    with pytest.raises(UserError, match="Set series_column=run"):
        read_source(table)
    with pytest.raises(UserError, match="appears again at row 9"):
        read_source(table.drop(columns="run"))
    data = read_source(table, series_column="run")
    assert data.channels == ("x",)
    assert are_equal(np.stack([series.values for series in data.series]), generate_noise(50, 8, 1))
    assert data.series[-1].label == "49"
    assert data.series[-1].time_axis.get_timestamps([1])[0] == 0.8


def test_short_series_uses_calendar_of_longest():
    days = pd.bdate_range("2021-01-04", periods=100)
    table = pd.DataFrame(
        {"id": ["a"] * 100 + ["b"] * 3 + ["c"], "date": [*days, *days[2:5], days[4]], "y": generate_noise(104)}
    )
    for series in read_source(table, series_column="id").series[1:]:
        assert series.time_axis.get_timestamps([1])[0] == days[5]


def test_several_files_are_several_series(tmp_path):
    for number in (1, 2, 10):
        build_daily_table(20 + number)[["date", "level", "flow"] if number == 2 else ["date", "flow", "level"]].to_csv(
            tmp_path / f"run{number}.csv", index=False
        )
    data = read_source(expand_paths("run*.csv", tmp_path))
    assert [series.label for series in data.series] == ["run1", "run2", "run10"]
    assert are_equal(data.series[1].values, build_daily_table(22)[["flow", "level"]])
    assert expand_paths("run2.csv, run1.csv", tmp_path) == [tmp_path / "run2.csv", tmp_path / "run1.csv"]
    with pytest.raises(UserError, match=r"existing file; got .*run3\.csv"):
        expand_paths("run1.csv,run3.csv", tmp_path)
    (tmp_path / "a,[b].csv").touch()
    assert expand_paths(str(tmp_path / "a,[b].csv"), Path("elsewhere")) == [tmp_path / "a,[b].csv"]


def test_mismatched_series_raise(panel):
    with pytest.raises(UserError, match="same channels"):
        read_source([build_daily_table(), build_daily_table().drop(columns="flow")])
    with pytest.raises(UserError, match="the longest has 1 day, and series 1 has 2 days"):
        read_source([build_daily_table(), build_daily_table()[::2]])
    with pytest.raises(UserError, match="row 4 does not"):
        read_source(panel.assign(site=panel["site"].mask(panel.index == 3)), series_column="site")
