"""Benchmarks of scaling with the image count (10x) and worker count (2x). Each run is a separate process."""

import os
import subprocess

import numpy as np
import pandas as pd
import pytest
from synthetic_data import make_dataset

pytestmark = pytest.mark.peers


def measure_peak_memory(executable, directory, *argv, thread_count=None):
    """Run `bench run` with `argv` in a subprocess, and return its peak resident memory in MB."""
    command = [executable, "run", *argv, "--cache", directory / "cache", "--out", directory / "out"]
    thread_variables = {"OMP_NUM_THREADS": str(thread_count)} if thread_count else {}
    process = subprocess.Popen(
        list(map(str, command)), env=os.environ | thread_variables, stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_maxrss // 1024


@pytest.mark.parametrize("image_count", [2_000, 20_000])
def test_image_count_scaling(benchmark, executable, image_count, tmp_path, capsys):
    benchmark.group = "image count"
    images, labels = zip(
        *(make_dataset(1000, seed, (3, 32, 32), class_count=10) for seed in range(image_count // 1000)),
        strict=True,
    )
    np.savez(tmp_path / "data.npz", x=np.concatenate(images), y=np.concatenate(labels))
    argv = [
        "--data",
        tmp_path / "data.npz",
        "--images",
        image_count // 10,
        "--set",
        "model.resnet18.epochs=1",
        "--min-accuracy",
        0,
    ]
    method_argv = ["--detectors", "kd,mahalanobis", "--correctors", "none", "--attacks", "pgd"]
    benchmark.extra_info["MB"] = peak_memory_mb = benchmark.pedantic(
        measure_peak_memory, (executable, tmp_path, *argv, *method_argv), rounds=1
    )
    with capsys.disabled():
        print(f"\n{image_count} images: {benchmark.stats['median']:.1f} s, {peak_memory_mb} MB")


@pytest.fixture(scope="module")
def result_tables():
    """Return a list that collects one result table per `worker_count`, for comparison."""
    return []


@pytest.mark.parametrize("worker_count", [1, 2])
def test_worker_count_scaling(
    benchmark, executable, request, input_options, worker_count, result_tables, tmp_path
):
    benchmark.group = "single-threaded workers"
    argv = [
        request.config.getoption("suite"),
        *(argument for key, value in input_options.items() for argument in (f"--{key}", value)),
    ]
    benchmark.pedantic(
        measure_peak_memory,
        (executable, tmp_path, *argv, "--workers", worker_count),
        {"thread_count": 1},
        rounds=1,
    )
    result_tables.append(pd.read_csv(tmp_path / "out/results.csv").query("metric != 'seconds'"))
    pd.testing.assert_frame_equal(result_tables[0], result_tables[-1])
