"""Shared fixtures: a three-class dataset of non-square RGB images, and a classifier trained on it."""

import textwrap
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings
from PIL import Image
from safetensors.torch import load_file, save_file
from synthetic_data import make_dataset
from typer.testing import CliRunner

import bench
from bench import runner
from bench.cache.module_loading import import_file
from bench.cli import app

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")

MODEL = """
from torch import nn

def net():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True),
        nn.Conv2d(8, 8, 3, stride=2), nn.ReLU(inplace=True), nn.Dropout(0.3),
        nn.Conv2d(8, 8, 3, stride=2), nn.Flatten(), nn.Linear(16, 12), nn.Tanh(), nn.Linear(12, 3),
    )
"""

# These options reduce the run time of every built-in plugin.
SUITE = """
images = 60
attacks = ["cw-lc"]

[set.model]
fine-tuned = { network_name = "test_resnet", pretrained = false, epochs = 1 }
resnet18 = { width = 4, epochs = 3, batch_size = 32 }

[set.attack]
cw-lc = { steps = 15 }
cw-hc = { steps = 15 }
cw-art = { searches = 4, steps = 5, constant = 1.0 }
pgd = { steps = 5, budget = "40/255" }
cw-margin = { steps = 15, margin = 2 }
cw-untargeted = { steps = 15 }
pgd-untargeted = { steps = 5, budget = "40/255" }
fgsm-untargeted = { min_successes = 0, budget = "40/255" }
apgd = { steps = 5, budget = "40/255" }
apgd-untargeted = { steps = 5, budget = "40/255" }
square = { queries = 60, budget = "60/255" }
hop-skip-jump = { steps = 1 }
deepfool = { steps = 5 }
transfer = { steps = 5, budget = "60/255" }
art = { budget = "40/255", arguments.max_iter = 5 }
adaptive = { steps = 10, weights = [5], queries = 10, probes = 20, scales = [0.25], budget = "40/255" }
adaptive-untargeted = { steps = 10, weights = [5], queries = 10, probes = 20, scales = [], budget = "40/255" }
jury-breaker = { steps = 10, weights = [5], queries = 10, probes = 20, scales = [], budget = "40/255" }
fgsm = { min_successes = 0, budget = "40/255" }

[set.part]
ac-gan = { width = 8, generator_width = 8, latent = 4, epochs = 2, batch_size = 32 }
feature-ac-gan = { width = 8, generator_width = 8, latent = 4, epochs = 2, batch_size = 32 }
plain-net = { width = 8, epochs = 2, batch_size = 32 }
wavelet-net = { width = 8, epochs = 2, batch_size = 32 }
substitute-net = { width = 8, epochs = 2, batch_size = 32 }
noisy-net = { width = 8, epochs = 2, batch_size = 32 }
robust-net = { width = 8, epochs = 2, batch_size = 32 }
reformer = { width = 4, epochs = 1 }
wgan = { width = 8, latent = 4, epochs = 1 }
pix2pix = { width = 4, epochs = 1 }
invariant-cnn = { width = 4, epochs = 3, batch_size = 32 }
layer-codes = { hidden = 16, code = 3, batch_size = 32 }

[set.detector]
odds = { draws = 2, images = 100 }
sid = { images = 100, steps = 20 }
lid = { images = 100, references = 30 }
binary-input = { images = 100, width = 4, epochs = 2 }
binary-activation = { images = 100, width = 4, epochs = 2 }
feature-squeezing = { radius = 1 }
g-ad = { steps = 3 }
all-ad = { steps = 3 }

[set.corrector]
defense-gan = { steps = 3, starts = 2, candidates = 8 }
"""


def save_image_folder(root, images, labels, class_names):
    """Save `images` as PNG files in one subdirectory of `root` per class name, and return `root`."""
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (root / class_names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / class_names[label] / f"{index:03}.png")
    return root


@dataclass
class BenchmarkEnvironment:
    """Runs `small.toml` on the data and model in `input_directory`, with `cache` as the cache directory."""

    input_directory: Path
    temporary_directory: Path
    cache: Path
    suite: Path | None = None

    def __post_init__(self):
        self.suite = self.input_directory / "small.toml"

    def load_network(self):
        """Return the trained test classifier in evaluation mode."""
        network = import_file(self.input_directory / "model.py").net()
        network.load_state_dict(load_file(self.input_directory / "weights.safetensors"))
        return network.eval()

    def make_arguments(self, **overrides):
        """Return the keyword arguments of `bench.run`, updated with `overrides`."""
        default_model_arguments = {
            "model": f"{self.input_directory}/model.py:net",
            "weights": self.input_directory / "weights.safetensors",
        }
        model_arguments = {} if "model" in overrides else default_model_arguments
        base_arguments = {"data": self.input_directory / "data.npz", "cache": self.cache, "quiet": True}
        return base_arguments | model_arguments | overrides

    def run(self, **overrides):
        """Call `bench.run` with `overrides`, and return its `RunResult`."""
        return bench.run(self.suite, **self.make_arguments(**overrides))

    def run_experiment(self, **overrides):
        """Run the suite with `overrides`, and return the completed `Experiment` with its internal state."""
        experiment = runner.prepare_experiment(self.suite, **self.make_arguments(**overrides))
        experiment.run()
        return experiment

    def make_argv(self, *extra_arguments):
        """Return the command-line arguments of `bench run`, followed by `extra_arguments`."""
        argv = ["run", self.suite, "--out", self.temporary_directory / "out"]
        for name, value in self.make_arguments().items():
            argv += [f"--{name}", value] if name != "quiet" else []
        return [str(argument) for argument in [*argv, *extra_arguments]]

    def invoke_cli(self, *extra_arguments):
        """Invoke `bench run` in this process with `extra_arguments`, and return the result."""
        return CliRunner().invoke(app, self.make_argv(*extra_arguments), catch_exceptions=False)

    def write_plugin(self, source, name="plugin.py"):
        """Write `source`, preceded by imports of bench and torch, to the file `name`, and return its path."""
        path = self.temporary_directory / name
        path.write_text("import bench\nimport torch\n" + textwrap.dedent(source))
        return path

    def list_cache_entries(self, *kinds):
        """Return the paths of the cache entries of `kinds`, or of all kinds if none is specified."""
        return {path for kind in kinds or ["[!.]*"] for path in self.cache.glob(f"{kind}/*")}


@pytest.fixture(scope="session")
def input_directory(tmp_path_factory):
    """Return a directory with the dataset, the suite file, and the classifier's source and weights."""
    directory = tmp_path_factory.mktemp("inputs")
    (x_train, y_train), (x_test, y_test) = make_dataset(400, 0), make_dataset(400, 1)
    y_test[::10] = (y_test[::10] + 1) % 3  # Wrong labels ensure that some images are misclassified.
    np.savez(directory / "data.npz", x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)
    (directory / "model.py").write_text(MODEL)
    (directory / "small.toml").write_text(SUITE)
    torch.manual_seed(0)
    network = import_file(directory / "model.py").net()
    images, labels = torch.from_numpy(x_train).permute(0, 3, 1, 2) / 255, torch.from_numpy(y_train)
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(60):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(images), labels).backward()
        optimizer.step()
    save_file(network.state_dict(), directory / "weights.safetensors")
    return directory


@pytest.fixture
def cold_cache_environment(input_directory, tmp_path):
    """Return an environment with an empty cache."""
    return BenchmarkEnvironment(input_directory, tmp_path, tmp_path / "cache")


@pytest.fixture
def warm_cache_environment(input_directory, tmp_path):
    """Return an environment whose cache is shared by all tests in the session."""
    return BenchmarkEnvironment(input_directory, tmp_path, input_directory / "cache")


def invoke_cli(*argv):
    """Invoke the CLI in this process with the arguments `argv`, and return the result."""
    return CliRunner().invoke(app, [str(argument) for argument in argv], catch_exceptions=False)


def get_result_row(run, *key):
    """Return the row of `run.results` whose (kind, method, attack, metric) equals `key`."""
    return run.results.set_index(["kind", "method", "attack", "metric"]).loc[key]


def get_failure_reasons(run):
    """Return the reason of each failure recorded in `run`, keyed by method label."""
    return {failure["method"]: failure["reason"] for failure in run.record["failures"]}
