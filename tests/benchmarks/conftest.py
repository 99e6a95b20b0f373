"""Benchmark fixtures. `--data`, `--model` and `--weights` override the inputs of the `small` configuration."""

import sys
from pathlib import Path

import numpy as np
import pytest
from synthetic_data import make_dataset

from bench import runner


def pytest_addoption(parser):
    for name in ("data", "model", "weights", "size"):
        parser.addoption(f"--{name}", help="Same as the option of bench run.")
    parser.addoption("--plugin", action="append", default=[], help="Also benchmark the plugins in this file.")
    parser.addoption(
        "--suite", default="leaderboard", help="Suite for the library comparison and worker benchmarks."
    )
    parser.addoption("--cache", help="Cache directory for the library comparison's fitted methods.")
    parser.addoption("--images", type=int, default=32, help="Number of images in the library comparison.")
    parser.addoption(
        "--baseline", help="Directory with an installation of the version to compare with on a GPU."
    )


@pytest.fixture
def report_quality(benchmark, capsys):
    """Return a function that stores its keyword arguments in `benchmark.extra_info` and prints them."""

    def report_metrics(**metrics):
        benchmark.extra_info.update(metrics)
        with capsys.disabled():
            print(f"\n{benchmark.name}: {benchmark.stats['median']:.3f} s, {metrics}")

    return report_metrics


@pytest.fixture(scope="session")
def executable():
    """Return the path of the installed `bench` executable.

    `python -m bench` would import the working tree's package, regardless of which version is installed.
    """
    return Path(sys.executable).with_name("bench")


@pytest.fixture(scope="session")
def input_options(request):
    """Return the data and model options that are set on the pytest command line."""
    options = {name: request.config.getoption(name) for name in ("data", "model", "weights", "size")}
    return {name: value for name, value in options.items() if value}


@pytest.fixture(scope="session", params=["small", "large"])
def run_arguments(request, input_options, tmp_path_factory):
    """Return the keyword arguments of `bench.run` for 28x28 or 96x96 images and the leaderboard's networks."""
    directory = tmp_path_factory.mktemp(request.param)
    shape, image_count = {"small": ((1, 28, 28), 1500), "large": ((3, 96, 96), 500)}[request.param]
    images, labels = make_dataset(image_count, 0, shape, class_count=4)
    # A class-dependent brightness offset makes training converge quickly.
    brightness = 8 * labels.astype(np.uint8)[:, None, None, None]
    np.savez(directory / "data.npz", x=images // 2 + brightness, y=labels)
    paths = {
        "suite": Path(__file__).with_name("timing.toml"),
        "data": directory / "data.npz",
        "cache": directory / "cache",
    }
    overrides = input_options if request.param == "small" else {}
    return paths | overrides | {"plugins": request.config.getoption("plugin"), "quiet": True}


@pytest.fixture(scope="session")
def experiment(run_arguments):
    """Return a completed experiment with the detectors max-softmax and jury."""
    experiment = runner.prepare_experiment(**run_arguments | {"detectors": ["max-softmax", "jury"]})
    experiment.run(create_plots=False)
    return experiment
