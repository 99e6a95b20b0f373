"""Timing benchmarks of each registered plugin, including installed plugins and those in `--plugin` files."""

from contextlib import contextmanager

import pytest

import bench
from bench.api.inference import apply_method
from bench.api.registry import Registry
from bench.pipeline.local_executor import run_stage
from bench.testing.uncached import attack_uncached, fit_uncached


def pytest_generate_tests(metafunc):
    registry = Registry(metafunc.config.getoption("plugin"))
    for fixture_name, kinds in {"method": ("detector", "corrector"), "attack": ("attack",)}.items():
        if fixture_name in metafunc.fixturenames:
            names = [(kind, name) for kind in kinds for name in registry.list_names(kind)]
            metafunc.parametrize(fixture_name, names, ids="-".join)


@contextmanager
def convert_skip_exception():
    """Convert `bench.Skip` into a pytest skip."""
    try:
        yield
    except bench.Skip as skip:
        pytest.skip(str(skip))


def fit_method(experiment, method):
    """Fit `method`, a (kind, name) pair, or read it from the cache, and return the `FittedPlugin`."""
    with convert_skip_exception():
        return run_stage(
            experiment.execution_context,
            experiment.create_fitter(0).fit(experiment.plan.create_plugin(*method)),
        )


def test_fit_time(benchmark, experiment, method, tmp_path):
    """Measure the time to fit `method` and each of its parts, bypassing the cache."""

    def fit_recursively(unfitted_plugin):
        for part in unfitted_plugin.get_parts().values():
            fit_recursively(part)
        fit_uncached(experiment, unfitted_plugin, tmp_path)

    benchmark.pedantic(fit_recursively, (fit_method(experiment, method).unfitted_plugin,), rounds=1)


@pytest.mark.parametrize("batch", ["single-image", "full-batch"])
def test_inference_time(benchmark, experiment, method, batch):
    plugin, classifier = (
        fit_method(experiment, method).load(experiment.execution_context.device),
        experiment.target_model.create_classifier(),
    )
    images = experiment.data.training[
        : 1 if batch == "single-image" else experiment.data.task.batch_size
    ].load()[0]
    outputs = benchmark.pedantic(apply_method, (plugin, images, classifier), rounds=5, warmup_rounds=1)
    assert len(outputs["scores"]) == len(images)


@pytest.mark.parametrize("batch", ["single-image", "full-batch"])
def test_attack_time(benchmark, experiment, attack, batch):
    clean_split = experiment.data.training[: 1 if batch == "single-image" else experiment.data.task.batch_size]
    unfitted_plugin = experiment.plan.create_plugin(*attack)
    for part in unfitted_plugin.get_parts().values():
        run_stage(experiment.execution_context, experiment.create_fitter(0).fit(part))
    with convert_skip_exception():
        success, _ = benchmark.pedantic(attack_uncached, (experiment, unfitted_plugin, clean_split), rounds=1)
    assert len(success) == len(clean_split[: unfitted_plugin.images if unfitted_plugin.aware else None])
