"""Timing benchmarks of the CLI, the Python API and a loaded guard."""

import subprocess

import pytest

import bench

METHOD_ARGUMENTS = {"detectors": ["kd", "mahalanobis", "max-softmax"], "attacks": ["pgd"], "images": 64}


def run_command(*argv):
    """Run `argv` in a subprocess, and return the completed process with its captured output."""
    return subprocess.run(list(map(str, argv)), capture_output=True, check=True)


def test_cli_help_time(benchmark, executable):
    assert b"run" in benchmark.pedantic(run_command, [executable, "--help"], rounds=5).stdout


@pytest.mark.parametrize("cache_state", ["cold", "warm"])
def test_cli_run_time(benchmark, executable, run_arguments, cache_state, tmp_path_factory):
    def run_suite():
        directory = tmp_path_factory.mktemp("command")
        input_argv = [
            argument
            for key in ("data", "model", "weights", "size")
            if key in run_arguments
            for argument in (f"--{key}", run_arguments[key])
        ]
        method_argv = [
            "--detectors",
            ",".join(METHOD_ARGUMENTS["detectors"]),
            "--attacks",
            "pgd",
            "--images",
            64,
        ]
        directory_argv = [
            "--cache",
            directory if cache_state == "cold" else run_arguments["cache"],
            "--out",
            directory / "out",
        ]
        return run_command(
            executable, "run", run_arguments["suite"], *input_argv, *method_argv, *directory_argv
        )

    assert (
        b"Written" in benchmark.pedantic(run_suite, rounds=3, warmup_rounds=int(cache_state == "warm")).stdout
    )


def test_python_api_run_time(benchmark, run_arguments):
    assert len(
        benchmark.pedantic(
            bench.run, kwargs=run_arguments | METHOD_ARGUMENTS, rounds=5, warmup_rounds=1
        ).results
    )


@pytest.mark.parametrize("operation", ["load", "single-image", "full-batch"])
def test_guard_time(benchmark, run_arguments, experiment, operation, tmp_path):
    bench.run(out=tmp_path / "out", **run_arguments | METHOD_ARGUMENTS)
    bench.export(tmp_path / "out", "mahalanobis", tmp_path / "guard", fpr=0.05)
    model = experiment.target_model.create_classifier().module
    if operation == "load":
        assert benchmark.pedantic(bench.load, (tmp_path / "guard", model), rounds=5).threshold > 0
        return
    images = experiment.data.training[
        : 1 if operation == "single-image" else experiment.data.task.batch_size
    ].load()[0]
    assert len(benchmark(bench.load(tmp_path / "guard", model), images).flags) == len(images)
