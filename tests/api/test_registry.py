"""Tests of plugin registration, options and fitted state through the public API."""

import sys

import pytest
from conftest import get_failure_reasons, get_result_row

import bench
from bench.api.registry import Registry

MEAN_DETECTOR_SOURCE = """
class MeanDetector(bench.Detector):
    name = "{name}"
    def score(self, images, classifier):
        return images.mean(dim=(1, 2, 3))
"""


def test_broken_entry_point_does_not_block_others(tmp_path, monkeypatch):
    (tmp_path / "good_package.py").write_text("import bench\n" + MEAN_DETECTOR_SOURCE.format(name="mean"))
    (tmp_path / "a_bad_package.py").write_text("import no_such_module")
    (dist_info_directory := tmp_path / "third_party-1.dist-info").mkdir()
    (dist_info_directory / "METADATA").write_text("Name: third_party\nVersion: 1\n")
    (dist_info_directory / "entry_points.txt").write_text("[bench]\nbad = a_bad_package\ngood = good_package\n")
    monkeypatch.syspath_prepend(tmp_path)
    registry = Registry()
    assert {"mean", "kd"} <= set(registry.list_names("detector"))
    assert "no_such_module" in registry.package_errors["a_bad_package"]
    del sys.modules["good_package"]


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("def broken(:", "SyntaxError"),
        ("x = 1", "defines no subclass"),
        ("@bench.hookimpl\ndef bench_plugin(): return []", "unknown hook 'bench_plugin'"),
        (MEAN_DETECTOR_SOURCE.format(name="<b>"), "must be letters, digits"),
        (
            MEAN_DETECTOR_SOURCE.format(name="mean").replace("def score", "def scores"),
            "does not define score()",
        ),
        (MEAN_DETECTOR_SOURCE.format(name="mean") + "    mean: torch.Tensor\n", "bench.fitted()"),
    ],
)
def test_plugin_load_failure_does_not_abort_run(warm_cache_environment, source, reason):
    result = warm_cache_environment.invoke_cli(
        "--plugin", warm_cache_environment.write_plugin(source), "--detectors", "mean,kd"
    )
    assert result.exit_code == 1
    assert reason in result.stdout
    assert (
        "detector,kd,cw-lc,pauc,0."
        in (warm_cache_environment.temporary_directory / "out" / "results.csv").read_text()
    )


def test_duplicate_plugin_name_raises_input_error(warm_cache_environment):
    with pytest.raises(bench.InputError, match="two plugins are the detector 'kd'"):
        warm_cache_environment.run(
            plugins=[warm_cache_environment.write_plugin(MEAN_DETECTOR_SOURCE.format(name="kd"))],
            detectors=["kd"],
        )


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("detector.kd.bandwith=1", "Did you mean 'bandwidth'"),
        ("detectors.kd.bandwidth=1", "Did you mean 'detector'"),
        ("detector.kde.bandwidth=1", "Did you mean 'kd'"),
        ("detector.kd.bandwidth=-1", "greater than 0"),
        ("detector.kd.bandwidth=wide", "valid number"),
        ("detector.kd.bank.image=5", "Did you mean 'images'"),
        ("detector.ada.components=2", "not in this run"),
        ("attack.pgd.steps=2", "not in this run"),
        ("part.ac-gan.epochs=2", "not in this run"),
        ("part.class-features.layer=3", "use detector.kd.layer"),
        ("kd.bandwidth=1", "expected KIND.NAME.OPTION=VALUE"),
    ],
)
def test_invalid_or_unused_setting_is_rejected(cold_cache_environment, setting, message):
    result = cold_cache_environment.invoke_cli("--detectors", "kd", "--set", setting)
    assert result.exit_code == 2
    assert message in result.stderr
    assert not cold_cache_environment.list_cache_entries()


def test_variant_has_separate_options_and_result_row(warm_cache_environment):
    settings = {"detector.kd.bandwidth": 0.5, "detector.kd@early.layer": "3"}
    run = warm_cache_environment.run(detectors=["kd", "kd@early"], settings=settings)
    options = run.record["suite"]["set"]["detector"]
    assert [(o["layer"], o["bandwidth"]) for o in options.values()] == [("penultimate", 0.5), ("3", 0.5)]
    assert len({get_result_row(run, "detector", name, "cw-lc", "auroc").value for name in options}) == 2


def test_fitted_state_round_trips_through_cache(warm_cache_environment):
    plugin = warm_cache_environment.write_plugin("""
        import numpy as np

        class StatefulDetector(bench.Detector):
            name = "stateful"
            def build(self, task):
                self.heads = {0: [torch.nn.Linear(task.classes, 1)]}
            def fit(self, context):
                self.heads[0][0].bias.data.fill_(7)
                self.nested_state = {(1, "a"): (np.arange(3), None, np.float32(0.5), float("inf"))}
            def score(self, images, classifier):
                array, none_value, half, infinity = self.nested_state[1, "a"]
                assert (array.tolist(), none_value, half, infinity) == ([0, 1, 2], None, 0.5, float("inf"))
                assert not self.heads[0][0].training
                return self.heads[0][0](0 * classifier(images))[:, 0]
    """)
    assert set(warm_cache_environment.run(plugins=[plugin], detectors=["stateful"]).scores.score) == {7}


@pytest.mark.parametrize(
    ("statement", "reason"),
    [
        ("self.model = object()", "'model' is a object, which cannot be saved"),
        ("self.net = torch.nn.Linear(1, 1)", "must be created in build()"),
        ("self.level = 2", "'level' is an option"),
    ],
)
def test_unserializable_state_fails_plugin(warm_cache_environment, statement, reason):
    source = (
        MEAN_DETECTOR_SOURCE.format(name="mean")
        + f"    level: int = 1\n    def fit(self, context):\n        {statement}\n"
    )
    assert (
        reason
        in get_failure_reasons(
            warm_cache_environment.run(
                plugins=[warm_cache_environment.write_plugin(source)], detectors=["mean"]
            )
        )["mean"]
    )
