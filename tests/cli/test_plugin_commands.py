"""Tests of `bench new`, `bench check`, grid search and additional training seeds."""

import subprocess
import sys

import pandas as pd
import pytest
from conftest import get_result_row, invoke_cli

import bench
from bench.report import render_report

NEGATIVE_CONFIDENCE = "-classifier(images).softmax(dim=1).amax(dim=1)"


@pytest.mark.parametrize("kind", ["detector", "corrector", "attack"])
def test_generated_plugin_passes_contract_checks(warm_cache_environment, kind):
    assert (
        invoke_cli(
            "new", "my-idea", "--kind", kind, "--to", warm_cache_environment.temporary_directory
        ).exit_code
        == 0
    )
    result = invoke_cli(
        "check",
        warm_cache_environment.temporary_directory / "my_idea.py",
        "--cache",
        warm_cache_environment.cache,
    )
    assert (result.exit_code, result.stdout.splitlines()[0]) == (0, f"{kind} my-idea")
    assert (
        "exists already"
        in invoke_cli("new", "my-idea", "--to", warm_cache_environment.temporary_directory).stderr
    )


def test_generated_package_passes_its_tests(warm_cache_environment, monkeypatch):
    monkeypatch.setenv("BENCH_CACHE", str(warm_cache_environment.cache))
    invoke_cli("new", "my-package", "--package", "--to", warm_cache_environment.temporary_directory)
    process = subprocess.run(
        [sys.executable, "-m", "pytest"],
        cwd=warm_cache_environment.temporary_directory / "my-package",
        capture_output=True,
        text=True,
    )
    assert "8 passed" in process.stdout


@pytest.mark.parametrize(
    ("fit_source", "score_source", "expected_check"),
    [
        ("self.f = open", NEGATIVE_CONFIDENCE, "fitting"),
        ("pass", "classifier(images)", "shape and finiteness"),
        ("pass", f"({NEGATIVE_CONFIDENCE}).log()", "shape and finiteness"),
        ("pass", f"{NEGATIVE_CONFIDENCE} + 1e-6 * torch.rand(len(images))", "repeatability"),
        ("pass", f"{NEGATIVE_CONFIDENCE} + images.mean()", "batch independence"),
        ("FIT_CALLS.append(1)", f"{NEGATIVE_CONFIDENCE} + len(FIT_CALLS)", "saving and loading"),
        (
            "pass",
            "classifier.module.register_forward_hook(print if 0 else lambda *_: None) "
            f"and {NEGATIVE_CONFIDENCE}",
            "untouched model",
        ),
        ("pass", f"({NEGATIVE_CONFIDENCE}).detach()", "usable gradient"),
        ("pass", f"-({NEGATIVE_CONFIDENCE})", "sign"),
    ],
)
def test_contract_violation_fails_only_matching_check(
    warm_cache_environment, fit_source, score_source, expected_check
):
    plugin = warm_cache_environment.write_plugin(f"""
        FIT_CALLS = []

        class FaultyDetector(bench.Detector):
            name = "faulty"
            def fit(self, context):
                {fit_source}
            def score(self, images, classifier):
                return {score_source}
    """)
    result = invoke_cli("check", plugin, "--cache", warm_cache_environment.cache)
    failed_checks = [line[10:].partition(":")[0] for line in result.stdout.splitlines() if "FAILED" in line]
    assert (result.exit_code, failed_checks) == (1, [expected_check])


SIGNED_DETECTOR_SOURCE = f"""
class SignedDetector(bench.Detector):
    name = "signed"
    sign: float = -1
    def score(self, images, classifier):
        return self.sign * {NEGATIVE_CONFIDENCE}
"""


def test_grid_search_selects_option_on_tuning_images(warm_cache_environment):
    arguments = {
        "plugins": [warm_cache_environment.write_plugin(SIGNED_DETECTOR_SOURCE)],
        "detectors": ["signed", "signed@plain"],
    }
    run = warm_cache_environment.run(grid={"detector.signed.sign": [-1, 1, 0]}, **arguments)
    assert {label: options["sign"] for label, options in run.record["suite"]["set"]["detector"].items()} == {
        "signed": 1,
        "signed@plain": -1,
    }
    grid_values = run.curves[run.curves.curve == "grid"].set_index("x").value
    tuning_run = warm_cache_environment.run(tune=True, settings={"detector.signed.sign": 1}, **arguments)
    assert list(grid_values.index) == ["sign=-1", "sign=1", "sign=0"]
    assert grid_values["sign=1"] == get_result_row(tuning_run, "detector", "signed", "cw-lc", "pauc").value
    assert "sign=1 was chosen" in render_report(run, "markdown")
    for grid, message in [({"detector.kd.layer": ["1"]}, "is none"), ({"detector.signed.sign": 1}, "a list")]:
        with pytest.raises(bench.InputError, match=message):
            warm_cache_environment.run(grid=grid, **arguments)


def test_additional_seeds_add_curves_without_changing_results(warm_cache_environment):
    run = warm_cache_environment.run(detectors=["random", "max-softmax"], seeds=[1, 2])
    pd.testing.assert_frame_equal(
        run.results, warm_cache_environment.run(detectors=["random", "max-softmax"]).results
    )
    values_by_method = run.curves[run.curves.curve == "seed"].groupby("method").value
    assert (values_by_method.size().tolist(), values_by_method.nunique().tolist()) == ([3, 3], [1, 3])
    assert "Spread over training seeds" in render_report(run, "markdown")
