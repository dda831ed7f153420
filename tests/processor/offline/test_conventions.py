"""A CSV file's numbers and times are read as its author meant them, or not at all."""

import csv

import pytest

from f3.artifacts.errors import F3Error
from f3.artifacts.graph.schema import SourceSpec
from f3.processor.offline.history import SortedEvents
from f3.processor.offline.readers import csv_files

SPEC = SourceSpec(topic="t", time="ts", fields={"x": "float", "n": "int", "day": "time", "text": "str"})


@pytest.fixture
def read(tmp_path):
    def columns(delimiter=",", **cells):
        count = max(map(len, cells.values()))
        given = {"ts": ["1"] * count} | dict.fromkeys(SPEC.fields, [""] * count) | cells
        with (tmp_path / "a.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, delimiter=delimiter).writerows([given, *zip(*given.values(), strict=True)])
        history = SortedEvents(SPEC)
        history.add_files([tmp_path / "a.csv"])
        rows = [row for table in history.in_time_order() for row in table.to_pylist()]
        return {name: [row[name] for row in rows] for name in rows[0]}

    return columns


@pytest.mark.parametrize(
    ("delimiter", "cells", "values"),
    [
        (";", ["12,5", "1.234,25", "1.200", "1,200", "7"], [12.5, 1234.25, 1200, 1.2, 7]),
        (";", ["0.125", "1.200"], [0.125, 1.2]),
        ("\t", ["1\u202f234,567", "1.200"], [1234.567, 1200]),
        (",", ["1,234.25"], [1234.25]),
        (",", ["1.5", "1,200", "1.200", "1'000", "1,23,456"], [1.5, 1200, 1.2, 1000, 123456]),
        (",", ["1.200"], [1.2]),
        (",", ["\u22120.75", "(0.75)", "0.75-", "\uff11\uff12"], [-0.75, -0.75, -0.75, 12]),
        (",", ["1", "10²", "1,2,3", "(-1)", "n/a"], [1, None, None, None, None]),
    ],
)
def test_numbers_are_read_by_the_files_own_convention(read, delimiter, cells, values):
    columns = read(delimiter, x=cells, text=cells)
    assert (columns["x"], columns["text"]) == (values, cells)


def test_a_column_that_shows_no_convention_goes_by_the_others(read):
    assert read(";", x=["0,5"], n=["1.000"])["n"] == [1000]
    assert read(";", x=["0.5"], n=["1.000"])["n"] == [1]
    assert read(",", x=["0.5", "1"], n=["1,000", "2.125"])["n"] == [1000, None]


@pytest.mark.parametrize(
    "cells",
    [
        ["02/01/2025 00:05", "14/02/2025 21:30:00"],
        ["1/2/2025 12:05 AM", "2/14/2025 9:30:00 pm"],
        ["02.01.2025 0:05", "14.02.2025, 21:30"],
        ["2025/01/02 01:05+01:00", "2025-02-14 21:30"],
        ["2-Jan-2025 00:05 UTC", "February 14, 2025 21:30"],
    ],
)
def test_times_are_read_by_the_files_own_convention(read, cells):
    assert read(ts=cells, day=cells) == read(**dict.fromkeys(["ts", "day"], ("2025-01-02T00:05", "2025-02-14T21:30")))


def test_the_cell_that_settles_the_others_may_come_last(read, monkeypatch):
    monkeypatch.setattr(csv_files, "BLOCK_BYTES", 256)
    columns = read(";", x=["1.200"] * 99 + ["0,5"], day=["02/01/2025"] * 99 + ["14/02/2025"])
    assert (columns["x"][0], columns["day"][0].month) == (1200, 1)


@pytest.mark.parametrize(
    ("delimiter", "cells", "message"),
    [
        (",", {"x": ["7", "1,200"]}, "row 3: '1,200' in 'x' is ambiguous.*nothing that tells a decimal point from"),
        (";", {"x": ["7", "1.200"]}, "row 3: '1.200' in 'x' is ambiguous"),
        (",", {"x": ["1.5", "2,5", "1,200"]}, "both a decimal point ..1.5.. and a decimal comma ..2,5.."),
        (",", {"day": ["01/01/2025", "01/02/2025"]}, "row 3.*the day first from the month first; save it like 2026"),
        (",", {"day": ["14/02/25"]}, "no value of 'day'"),
        (",", {"ts": ["45659.375"]}, "spreadsheet's day numbers"),
        (",", {"day": ["20250102"]}, "looks like dates"),
    ],
)
def test_what_the_file_does_not_settle_is_refused(read, delimiter, cells, message):
    with pytest.raises(F3Error, match=message):
        read(delimiter, **cells)


def test_counts_of_eight_digits_that_spell_no_date_are_times(read):
    assert read(ts=["20000000", "20001000"])["$time"] == [20_000_000_000, 20_001_000_000]
