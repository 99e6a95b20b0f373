"""Tests that a run does not overwrite its own inputs."""

import shutil

import pytest

import bench

PLUGIN_SOURCE = """
from pathlib import Path

class FileDetector(bench.Detector):
    name = "file"
    path: Path
    def score(self, images, classifier):
        return images.mean(dim=(1, 2, 3))
"""


def test_run_refuses_to_overwrite_path_option_or_weights(warm_cache_environment):
    environment, output_directory = warm_cache_environment, warm_cache_environment.temporary_directory
    shutil.copy(environment.input_directory / "data.npz", output_directory)
    arguments = {"attacks": [], "out": output_directory, "data": output_directory / "data.npz"}
    for _ in range(2):  # Inputs beside the run's files are allowed.
        environment.run(detectors=["kd"], **arguments)
    with pytest.raises(bench.InputError, match=r"would overwrite the input .*results\.csv"):
        environment.run(
            plugins=[environment.write_plugin(PLUGIN_SOURCE)],
            detectors=["file"],
            settings={"detector.file.path": str(output_directory / "results.csv")},
            **arguments,
        )
    with pytest.raises(bench.InputError, match=r"would overwrite the input .*tensors\.safetensors"):
        environment.run(weights=output_directory / "fitted/detector/kd/tensors.safetensors", **arguments)


def test_output_directory_of_unknown_user_is_an_error(warm_cache_environment):
    result = warm_cache_environment.invoke_cli("--out", "~nosuchuser/run")
    assert (result.exit_code, "cannot expand" in result.stderr) == (2, True)
