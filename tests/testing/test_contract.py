"""Runs the contract checks for every registered plugin, on non-square RGB and small grayscale images."""

import numpy as np
import pytest
from conftest import BenchmarkEnvironment
from synthetic_data import make_dataset

import bench
from bench.api.registry import KINDS, Registry
from bench.core import precision
from bench.testing.contract import MethodContractChecks

REGISTRY = Registry()
METHODS = [(kind, name) for kind in ("detector", "corrector") for name in REGISTRY.list_names(kind)]
UNAWARE_ATTACKS = [plugin.name for plugin in REGISTRY.list_plugins("attack") if plugin().role != "aware"]
MINIMAL_ADAPTIVE_SETTINGS = {
    f"attack.adaptive.{option}": value
    for option, value in {"steps": 1, "queries": 1, "scales": [], "draws": 1}.items()
}
ALL_METHOD_ARGUMENTS = {
    "detectors": REGISTRY.list_names("detector"),
    "correctors": REGISTRY.list_names("corrector"),
}


@pytest.fixture(scope="module", params=["rgb", "grayscale"])
def experiment(request, input_directory, tmp_path_factory):
    """Return a completed experiment with every method, model and unaware attack."""
    directory = tmp_path_factory.mktemp("contract")
    overrides = {}
    if request.param == "grayscale":
        images, labels = make_dataset(500, 0, shape=(1, 19, 7), class_count=2)
        np.savez(directory / "grayscale.npz", x=images, y=labels)
        overrides = {"data": directory / "grayscale.npz", "model": "resnet18"}
    cold_cache_environment = BenchmarkEnvironment(input_directory, directory, directory / "cache")
    return cold_cache_environment.run_experiment(
        attacks=UNAWARE_ATTACKS,
        defended=REGISTRY.list_names("model"),
        images=12,
        **ALL_METHOD_ARGUMENTS,
        **overrides,
    )


def test_every_plugin_loads_and_runs(experiment):
    assert not REGISTRY.package_errors
    assert experiment.failures == []


@pytest.mark.parametrize(
    "plugin",
    [plugin for kind in KINDS for plugin in REGISTRY.list_plugins(kind)],
    ids=lambda plugin: plugin.name,
)
def test_plugin_has_metadata_and_round_trips_options(plugin):
    assert plugin.get_summary()
    assert plugin.paper or plugin().control or plugin.kind == "part"
    assert all(field.description for field in plugin.get_option_schema().model_fields.values())
    assert plugin(**plugin().get_options()).compute_cache_key() == plugin().compute_cache_key()


@pytest.mark.parametrize(("kind", "name"), METHODS)
def test_method_satisfies_contract(experiment, kind, name):
    for check in MethodContractChecks(
        experiment.plan.create_plugin(kind, name), lambda: experiment
    ).list_checks():
        if check.name != "sign":  # The test networks are too small to separate adversarial from clean images.
            check()


@pytest.mark.parametrize("check_name", ["usable gradient", "sign"])
def test_check_is_skipped_if_only_a_control_attack_succeeded(warm_cache_environment, check_name):
    plugin = warm_cache_environment.write_plugin("""
        class IdentityAttack(bench.Attack):
            name = "identity"
            def generate(self, images, labels, targets, context):
                return images
    """)
    experiment = warm_cache_environment.run_experiment(
        plugins=[plugin], attacks=["identity", "noise"], settings={"attack.noise.like": "pgd"}
    )
    assert experiment.raw_results.attacks["noise"].success.any()
    checks = MethodContractChecks(experiment.plan.create_plugin("detector", "kd"), lambda: experiment)
    with pytest.raises(bench.Skip, match="requires adversarial images"):
        next(check for check in checks.list_checks() if check.name == check_name)()


@pytest.mark.parametrize("name", UNAWARE_ATTACKS)
def test_attack_succeeds_within_budget(experiment, name):
    attack_result = experiment.raw_results.attacks[name]
    assert attack_result.success.any()
    assert not experiment.notes


def test_all_methods_run_with_bfloat16_and_success_is_evaluated_in_float32(cold_cache_environment, monkeypatch):
    monkeypatch.setattr(precision, "has_bfloat16", lambda device: True)
    epoch_settings = {
        f"part.{part}.epochs": 0.2 for part in ("ac-gan", "feature-ac-gan", "plain-net", "invariant-cnn")
    }
    experiment = cold_cache_environment.run_experiment(
        attacks=["cw-hc", "pgd", "adaptive"],
        images=8,
        settings=epoch_settings | MINIMAL_ADAPTIVE_SETTINGS,
        **ALL_METHOD_ARGUMENTS,
    )
    assert experiment.failures == []
    assert experiment.raw_results.attacks["cw-hc"].success.all()
