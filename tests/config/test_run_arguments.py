"""Tests that an invalid argument of a run is refused, and that a failure in a grid is reported."""

import pytest
from conftest import get_failure_reasons

import bench
from bench import runner
from bench_plugins.detectors.baselines import MaxSoftmax

FAILING_DETECTOR = """
    class FailingDetector(bench.Detector):
        name = "failing"
        mode: str = "ok"
        def check(self):
            assert self.mode != "construct"
        def score(self, images, classifier):
            if self.mode != "ok":
                raise {"skip": bench.Skip, "raise": ValueError}[self.mode]("unsupported mode")
            return -classifier(images).amax(dim=1)
"""
UNKNOWN_HOME = "~no-such-user"


def make_curves(**changes):
    return [{"title": "t", "kind": "detector", "metrics": ["pauc"], "points": {"kd": "1"}} | changes]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"spared": ["mahalanobi"]}, "spared: .*Did you mean 'mahalanobis'"),
        ({"spared": ["corrector.kd"]}, "spared: unknown method"),
        ({"spared": ["kd@lat"], "detectors": ["kd@late"]}, "Did you mean 'kd@late'"),
        ({"curves": make_curves(kind="detectors")}, "curves: unknown kind"),
        ({"curves": make_curves(metrics=["accuracy"])}, "curves: unknown detector metric"),
        ({"curves": make_curves(points={"kdd": "1"})}, "curves: unknown detector 'kdd'"),
        ({"gate": "dad"}, "gate: unknown detector"),
        ({"repeats": {"resnet": 2}}, "repeats: unknown model"),
        ({"seed": 2**32}, "seed: .* less than 4294967296"),
        ({"seeds": [2**32]}, "seeds.0: .* less than 4294967296"),
        ({"seeds": [-1]}, "seeds.0: "),
        *(({key: UNKNOWN_HOME}, "home directory") for key in ("out", "cache", "data", "weights")),
        ({"model": f"{UNKNOWN_HOME}/model.py:net"}, "home directory"),
        ({"plugins": [f"{UNKNOWN_HOME}/plugin.py"]}, "home directory"),
        ({"plugins": [MaxSoftmax()]}, "instance of MaxSoftmax; pass the class"),
        ({"plugins": [None]}, "only file paths and plugin classes"),
        ({"plugins": MaxSoftmax}, "must be a list"),
        ({"plugins": "plugin.py"}, "must be a list"),
    ],
)
def test_invalid_argument_is_refused_before_any_computation(cold_cache_environment, arguments, message):
    with pytest.raises(bench.InputError, match=message):
        cold_cache_environment.run(**arguments)
    assert not cold_cache_environment.list_cache_entries()


@pytest.mark.parametrize("key", ["extends", "data"])
def test_unknown_home_directory_in_a_suite_file_is_refused(tmp_path, key):
    (tmp_path / "suite.toml").write_text(f'{key} = "{UNKNOWN_HOME}/file"')
    with pytest.raises(bench.InputError, match="home directory"):
        runner.prepare_experiment(tmp_path / "suite.toml", cache=tmp_path / "cache")


@pytest.mark.parametrize("base_suite", ["extended", "mnist"])
def test_suite_may_omit_variants_that_its_base_refers_to(tmp_path, base_suite):
    (tmp_path / "suite.toml").write_text(f'extends = "{base_suite}"\ndetectors = ["kd"]')
    experiment = runner.prepare_experiment(tmp_path / "suite.toml", cache=tmp_path / "cache")
    assert list(experiment.plan.detectors) == ["kd"]


def test_largest_seed_runs_in_the_cache_of_the_environment_variable(cold_cache_environment, monkeypatch):
    monkeypatch.setenv("BENCH_CACHE", str(cold_cache_environment.cache))
    bench.run(
        cold_cache_environment.suite,
        **cold_cache_environment.make_arguments(cache=None, seed=2**32 - 1, images=2),
    )
    assert cold_cache_environment.list_cache_entries("attack")


def test_failed_grid_point_is_a_failure_of_the_run(warm_cache_environment):
    arguments = ["--plugin", warm_cache_environment.write_plugin(FAILING_DETECTOR), "--detectors", "failing"]
    grid = 'detector.failing.mode=["raise", "ok", "skip", "construct"]'
    assert warm_cache_environment.invoke_cli(*arguments, "--grid", grid, "--dry-run").exit_code == 1
    assert warm_cache_environment.invoke_cli(*arguments, "--grid", grid).exit_code == 1
    run = warm_cache_environment.run(
        plugins=arguments[1:2], detectors=["failing"], grid={"detector.failing.mode": ["raise", "ok", "skip"]}
    )
    assert get_failure_reasons(run) == {'of detector failing at mode="raise"': "ValueError: unsupported mode"}
    assert [skip["method"] for skip in run.record["skips"]] == ['of detector failing at mode="skip"']
    assert run.record["ranking"][0]["method"] == "failing"


@pytest.mark.parametrize(
    ("setting_key", "grid_key"),
    [
        ("detector.g-ad@v.steps", "detector.g-ad@v.steps"),
        ("detector.g-ad.steps", "detector.g-ad@v.steps"),
        ("part.ac-gan.epochs", "detector.g-ad@v.gan.epochs"),
    ],
)
def test_option_with_a_setting_and_a_grid_is_refused(cold_cache_environment, setting_key, grid_key):
    with pytest.raises(bench.InputError, match=f"{grid_key} has both a grid and a value from --set"):
        cold_cache_environment.run(detectors=["g-ad@v"], settings={setting_key: 1}, grid={grid_key: [2, 3]})
