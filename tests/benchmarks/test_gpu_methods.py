"""Training and scoring on a GPU against another version: `tox -e peers -- -k test_gpu_methods --baseline DIR`.

Create DIR with `pip install --no-deps --target DIR` from a checkout of that version. The table has the time of
the whole command, and the printed figures are those that the run records for the method.
"""

import json
import os
import subprocess
import sys

import pandas as pd
import pytest
import torch

pytestmark = [
    pytest.mark.peers,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]
EPOCHS = 8
SETTINGS = {"d-ad": f"part.ac-gan.epochs={EPOCHS}", "odds": "detector.odds.images=1000"}


@pytest.mark.parametrize("version", ["baseline", "current"])
@pytest.mark.parametrize("detector", SETTINGS)
def test_method_time(benchmark, report_quality, request, input_options, tmp_path, detector, version):
    benchmark.group, environment = detector, dict(os.environ)
    if version == "baseline":
        baseline_directory = request.config.getoption("baseline") or pytest.skip("needs --baseline")
        environment["PYTHONPATH"] = os.pathsep.join([baseline_directory, environment.get("PYTHONPATH", "")])
    options = input_options | {
        "device": "cuda",
        "detectors": detector,
        "correctors": "none",
        "attacks": "fgsm",
        "images": 500,
        "set": SETTINGS[detector],
        "cache": tmp_path / "cache",
        "out": tmp_path / "out",
    }
    argv = [sys.executable, "-P", "-m", "bench", "run", request.config.getoption("suite")]
    argv += [f"--{name}={value}" for name, value in options.items()]
    benchmark.pedantic(subprocess.run, (argv,), {"env": environment, "check": True})
    record = json.loads((tmp_path / "out/run.json").read_bytes())
    cost = record["seconds"]["detector"][detector]
    rows = pd.read_csv(tmp_path / "out/results.csv").query("method == @detector and attack == 'fgsm'")
    report_quality(
        fit_seconds=round(cost["fit"], 2),
        milliseconds_per_image=round(1000 * cost["image"], 3),
        pauc=rows.set_index("metric").value["pauc"],
    )
