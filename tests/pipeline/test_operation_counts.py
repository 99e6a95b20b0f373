"""Checks operation counts, which are independent of machine load, against `baselines/budgets.toml`."""

import subprocess
import sys
import tomllib
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from benchmarks.compare import find_regressions

from bench.pipeline.local_executor import run_stage

COUNT_LIMITS = tomllib.loads((Path(__file__).parents[2] / "baselines" / "budgets.toml").read_text())
MODEL_PROBE_IMAGE_COUNT = 10
"""The number of images that every run passes to a user's model, for its logits and their gradient."""


@contextmanager
def count_classifier_inputs():
    """Yield a counter of the images passed to the test classifier.

    The classifier is identified by its first linear layer, the only one with a weight of shape (12, 16).
    """
    counts = Counter()

    def count_images(module, inputs):
        if isinstance(module, torch.nn.Linear) and module.weight.shape == (12, 16):
            counts["images"] += len(inputs[0])

    with torch.nn.modules.module.register_module_forward_pre_hook(count_images):
        yield counts


def count_rerun_inputs(environment, **arguments):
    """Return the number of images that a run passes to the classifier, and the keys that it computes."""
    with count_classifier_inputs() as counts:
        experiment = environment.run_experiment(**arguments)
    return counts["images"], experiment.execution_context.cache_index.computed


def measure_scoring_passes(cold_cache_environment, detector_names, **arguments):
    arguments |= {"detectors": detector_names, "attacks": []}
    experiment = cold_cache_environment.run_experiment(**arguments)
    probe_image_count, _ = count_rerun_inputs(cold_cache_environment, **arguments)
    for entry in cold_cache_environment.list_cache_entries("scores"):
        (entry / "manifest.json").unlink(missing_ok=True)
    image_count, _ = count_rerun_inputs(cold_cache_environment, **arguments)
    return (image_count - probe_image_count) / (
        len(experiment.data.calibration) + len(experiment.evaluation_set.clean)
    )


@pytest.mark.parametrize(("detector_names", "max_count"), COUNT_LIMITS["passes-to-score"].items())
def test_scoring_forward_passes_are_within_limit(cold_cache_environment, detector_names, max_count):
    assert 0 < measure_scoring_passes(cold_cache_environment, detector_names.split()) <= max_count


@pytest.mark.parametrize(("name", "max_count"), COUNT_LIMITS["passes-to-attack"].items())
def test_attack_forward_passes_are_within_limit(cold_cache_environment, monkeypatch, name, max_count):
    monkeypatch.setattr("bench.core.precision.has_bfloat16", lambda device: False)
    experiment = cold_cache_environment.run_experiment(attacks=[])
    with count_classifier_inputs() as counts:
        stage = experiment.attack_runner.run_attack(name, experiment.evaluation_set.sources)
        run_stage(experiment.execution_context, stage)
    assert 0 < counts["images"] / len(experiment.evaluation_set.sources) <= max_count


def test_gan_fit_count_and_rerun_operation_count_are_within_limits(cold_cache_environment):
    methods = {"detectors": ["d-ad", "g-ad", "all-ad", "f-anogan"], "correctors": ["d-ad", "defense-gan"]}
    assert (
        0
        < sum(
            kind == "part"
            for kind, _ in cold_cache_environment.run_experiment(
                **methods
            ).execution_context.cache_index.computed
        )
        <= COUNT_LIMITS["gan-fits"]
    )
    image_count, computed_keys = count_rerun_inputs(cold_cache_environment, **methods)
    assert len(computed_keys) + image_count - MODEL_PROBE_IMAGE_COUNT <= COUNT_LIMITS["work-in-a-repeat"]


def test_cli_import_count_is_within_limit():
    script = (
        "import sys; preloaded = set(sys.modules); import bench.cli; print(len(set(sys.modules) - preloaded))"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert int(process.stdout) <= COUNT_LIMITS["modules-for-help"]


def test_counter_detects_extra_forward_pass(cold_cache_environment):
    plugin = cold_cache_environment.write_plugin("""
        class UncachedForwardDetector(bench.Detector):
            name = "uncached-forward"
            def score(self, images, classifier):
                return classifier.module(images)[:, 0]
    """)
    assert measure_scoring_passes(cold_cache_environment, ["kd", "uncached-forward"], plugins=[plugin]) == 2


def test_commit_comparison_reports_slowdowns_and_unmatched_benchmarks():
    base = {"a": 1.0, "b": 0.0001}
    assert find_regressions(base, {"a": 1.2, "b": 0.001}) == []
    assert find_regressions(base, base | {"a": 1.5}) == ["a went from 1.0000 s to 1.5000 s"]
    assert find_regressions(base, {"a": 1.0, "renamed": 0.0001}) == [
        "b ran on one side only",
        "renamed ran on one side only",
    ]
    assert find_regressions({}, {}) == ["nothing was compared"]
