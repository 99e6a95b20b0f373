"""Reading of `run.json` and of CSV tables that other programs saved again."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import bench
from bench.results.run_result import RunResult

ROOT = Path(__file__).parents[2]
STORED_RUNS = sorted([*ROOT.glob("tests/fixtures/run-*"), *ROOT.glob("baselines/results/*")])


@pytest.fixture
def run_directory(tmp_path):
    return shutil.copytree(
        ROOT / "tests/fixtures/run-0.3", tmp_path / "run", ignore=shutil.ignore_patterns("fitted")
    )


def assert_contains(actual, expected):
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    else:
        assert actual == expected


@pytest.mark.parametrize("directory", STORED_RUNS, ids=lambda directory: directory.name)
def test_stored_record_keeps_every_value(directory):
    assert_contains(RunResult.load(directory).record, json.loads((directory / "run.json").read_text()))


def test_unknown_keys_and_infinite_options_are_preserved(run_directory):
    stored = json.loads((run_directory / "run.json").read_text())
    stored["comment"] = stored["data"]["images"]["comment"] = stored["ranking"][0]["comment"] = "text"
    stored["suite"]["set"]["detector"]["kd"]["bandwidth"] = float("inf")
    (run_directory / "run.json").write_text(json.dumps(stored))
    assert RunResult.load(run_directory).record == stored


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"format": 2}, "needs a newer evasion-bench"), ({"ranking": [{}]}, "ranking.0.rank")],
)
def test_invalid_record_is_rejected(run_directory, changes, message):
    stored = json.loads((run_directory / "run.json").read_text())
    (run_directory / "run.json").write_text(json.dumps(stored | changes))
    with pytest.raises(bench.InputError, match=message):
        RunResult.load(run_directory)


def test_repr_is_short_summary(run_directory):
    assert repr(RunResult.load(run_directory)) == (
        "<RunResult of suite 'tiny': 11 methods, 40 source images, 110 result rows, 0 failed, 0 skipped>"
    )


@pytest.mark.parametrize(
    "options",
    [
        {"index": True},
        {"encoding": "utf-8-sig", "lineterminator": "\r\n"},
        {"sep": ";", "decimal": ","},
        {"sep": ";", "index": True},
        {"decimal": ","},
        {"sep": "\t", "na_rep": "NA"},
    ],
    ids=str,
)
@pytest.mark.parametrize("column_step", [1, -1])
def test_resaved_tables_are_equal(run_directory, options, column_step):
    expected = RunResult.load(run_directory)
    for path in run_directory.glob("*.csv"):
        table = pd.read_csv(path)
        table.iloc[:, ::column_step].to_csv(path, **{"index": False} | options)
    actual = RunResult.load(run_directory)
    pd.testing.assert_frame_equal(actual.results, expected.results, check_exact=True)
    pd.testing.assert_frame_equal(actual.curves, expected.curves, check_exact=True)


@pytest.mark.parametrize(
    ("old_text", "new_text", "message"),
    [
        (",0.55,", ',"1,234",', "line 2: column value has '1,234'"),
        (",0.55,", ",55%,", "line 2: column value has '55%'"),
        (",140\n", ",1.400\n", "line 2: column n has '1.400'"),
        ("low,high", "lower,high", "one column each for low"),
        ("cw-lc,l2", "cw-lc,success", "line 4: .* one row per"),
        ("model,resnet18", "model,", "line 2: column method"),
        ("detector,kd,", "detector,KD,", "no rows for detector kd"),
    ],
)
def test_ambiguous_table_is_rejected(run_directory, old_text, new_text, message):
    path = run_directory / "results.csv"
    path.write_text(path.read_text().replace(old_text, new_text))
    with pytest.raises(bench.InputError, match=message):
        RunResult.load(run_directory)
