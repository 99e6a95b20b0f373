"""A method that was measured on fewer attacks never appears better, and failures remain visible."""

import math
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from conftest import get_result_row, invoke_cli

from bench.pipeline.attack_runner import AttackRunner
from bench.report import render_report
from bench.report.leaderboard import build_leaderboard
from bench.results.merging import merge_runs
from bench.results.run_result import RunResult

STORED_RUN = Path(__file__).parents[1] / "fixtures/run-0.3"


def get_table_rows(run, title, name_column):
    (table,) = (table for table in build_leaderboard(run).tables if table.title == title)
    return {row[name_column].text: [cell.text for cell in row] for row in table.rows}


@pytest.fixture
def run_with_attack_failure(warm_cache_environment, monkeypatch):
    """Return a function that runs `detectors` into the directory `name`, with `pgd` failing if requested."""

    def run(name, detectors, is_failing):
        def run_attack(self, label, *arguments, original=AttackRunner.run_attack, **keywords):
            if is_failing and label == "pgd":
                raise MemoryError("injected")
            return original(self, label, *arguments, **keywords)

        with monkeypatch.context() as patch:
            patch.setattr(AttackRunner, "run_attack", run_attack)
            return warm_cache_environment.run(
                detectors=detectors,
                attacks=["cw-lc", "pgd", "fgsm"],
                out=warm_cache_environment.temporary_directory / name,
            )

    return run


@pytest.mark.parametrize("step", [1, -1])
def test_merge_with_failed_attack_ranks_only_complete_detectors(run_with_attack_failure, tmp_path, step):
    failed_run = run_with_attack_failure("a", ["random", "kd"], is_failing=True)
    complete_run = run_with_attack_failure("b", ["kd", "max-softmax"], is_failing=False)
    assert math.isnan(get_result_row(failed_run, "detector", "kd", "worst-case", "defeat").value)
    assert "no figure covers pgd" in render_report(failed_run, "markdown")
    merged_run = merge_runs(dict([("a", failed_run), ("b", complete_run)][::step]))
    assert merged_run.record["ranking"] == complete_run.record["ranking"]
    assert merged_run.record["failures"] == failed_run.record["failures"]
    key = ("detector", "kd", "worst-case", "defeat")
    assert get_result_row(merged_run, *key).value == get_result_row(complete_run, *key).value
    result = invoke_cli("report", *[tmp_path / "a", tmp_path / "b"][::step])
    assert (result.exit_code, invoke_cli("report", tmp_path / "b").exit_code) == (1, 0)
    for text in (
        "attack pgd failed: MemoryError: injected",
        "(a), attack pgd failed",
        "pgd (partly failed)",
        "random has no rank, because it has no figure for pgd",
    ):
        assert text in result.stdout


def test_failed_aware_attack_empties_worst_case_of_its_detector(warm_cache_environment):
    plugin = warm_cache_environment.write_plugin("""
        class InferenceOnlyDetector(bench.Detector):
            name = "inference-only"
            def score(self, images, classifier):
                if images.requires_grad:
                    raise SystemExit("injected")
                return images.flatten(1).mean(dim=1)
    """)
    run = warm_cache_environment.run(
        plugins=[plugin], detectors=["inference-only", "max-softmax"], attacks=["cw-lc", "pgd", "adaptive"]
    )
    assert math.isnan(get_result_row(run, "detector", "inference-only", "worst-case", "defeat").value)
    assert get_result_row(run, "detector", "max-softmax", "worst-case", "defeat").value > 0


def test_detector_without_one_aware_attack_has_no_rank():
    run = RunResult.load(STORED_RUN)
    results = run.results
    extra_rows = results[(results.attack == "adaptive") & (results.method != "kd")].replace("adaptive", "other")
    results = pd.concat([results, extra_rows])
    checks = [check.model_copy(update={"passed": True}) for check in run.metadata.soundness]
    metadata = run.metadata.model_copy(update={"aware": ["adaptive", "other"], "soundness": checks})
    run = replace(run, results=results, metadata=metadata)
    rows = get_table_rows(run, "Against an attacker who knows the detector", 1)
    assert {label: row[0] for label, row in rows.items()} == {"jury": "1", "kd": "-"}
    rows = get_table_rows(run, "Missed attacks", 0)
    assert [rows[label][-1].startswith("at least") for label in ("jury", "kd")] == [False, True]


def test_merge_of_different_aware_attacks_empties_worst_case():
    run = RunResult.load(STORED_RUN)
    other_run = replace(
        run,
        results=run.results.replace("adaptive", "other"),
        metadata=run.metadata.model_copy(update={"aware": ["adaptive", "other"]}),
    )
    merged_run = merge_runs({"a": run, "b": other_run})
    assert math.isnan(get_result_row(merged_run, "detector", "kd", "worst-case", "defeat").value)
    assert get_result_row(merged_run, "detector", "odds", "worst-case", "defeat").value == 0.95
    assert "no merged run has all attacks" in render_report(merged_run, "markdown")
