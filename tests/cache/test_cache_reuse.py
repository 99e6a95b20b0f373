"""Tests of cache reuse, invalidation and recovery from corruption."""

import shutil
import subprocess
import sys

import pandas as pd
import pytest
import torch
from conftest import MODEL, invoke_cli
from safetensors.torch import load_file, save_file

from bench import runner
from bench.api.training import Trainer
from bench.cache.cache_store import CacheStore
from bench.cache.fingerprint import compute_fingerprint
from bench.cache.module_loading import import_file
from bench.core.errors import StorageError

TWO_DETECTORS_SOURCE = """
SCALE = 1.0

def compute_brightness(images):
    return SCALE * images.mean(dim=(1, 2, 3))

class Mean(bench.Part):
    name = "mean"
    def fit(self, context):
        self.value = context.training.load()[0].mean()

class First(bench.Detector):
    '''A docstring.'''
    name = "first"
    mean: Mean = bench.shared()
    def score(self, images, classifier):
        return compute_brightness(images) - self.mean.value

class Second(bench.Detector):
    name = "second"
    mean: Mean = bench.shared()
    def score(self, images, classifier):
        return images.std(dim=(1, 2, 3)) - self.mean.value
"""


def test_cached_run_calls_no_module_and_imports_neither_art_nor_scikit_learn(cold_cache_environment):
    extra_argv = ["--detectors", "ada,d-ad,kd", "--correctors", "pix2pix", "--defended", "resnet18@copy"]
    argv = [
        "run",
        str(cold_cache_environment.suite),
        *("--data", str(cold_cache_environment.input_directory / "data.npz"), "--model", "resnet18"),
        *("--cache", str(cold_cache_environment.cache), *extra_argv),
        *("--out", str(cold_cache_environment.temporary_directory / "out")),
    ]
    cold_result = invoke_cli(*argv)
    script = f"""
import sys, torch
from bench.cli import app
def reject_forward(*arguments): raise RuntimeError("unexpected forward call in a cached run")
torch.nn.modules.module.register_module_forward_pre_hook(reject_forward)
exit_code = app({argv!r}, standalone_mode=False)
sys.exit(exit_code or any(name in sys.modules for name in ("art", "sklearn", "torchvision")))
"""
    warm_result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert warm_result.returncode == 0, warm_result.stderr
    assert (
        warm_result.stdout.partition("\nCost")[0].split() == cold_result.stdout.partition("\nCost")[0].split()
    )


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected_fit_counts"),
    [
        ("A docstring.", "Other words.", {}),
        ("SCALE = 1.0", "SCALE = 2.0", {"detector": 1}),
        ("SCALE * images", "SCALE + images", {"detector": 1}),
        ("images.std", "images.var", {"detector": 1}),
        ("[0].mean()", "[0].max()", {"detector": 2, "part": 1}),
    ],
)
def test_code_edit_invalidates_only_dependent_entries(
    cold_cache_environment, old_text, new_text, expected_fit_counts
):
    arguments = {"detectors": ["first", "second", "random"], "attacks": []}
    original_scores = cold_cache_environment.run(
        plugins=[cold_cache_environment.write_plugin(TWO_DETECTORS_SOURCE)], **arguments
    ).scores
    entries = cold_cache_environment.list_cache_entries()
    edited_scores = cold_cache_environment.run(
        plugins=[cold_cache_environment.write_plugin(TWO_DETECTORS_SOURCE.replace(old_text, new_text))],
        **arguments,
    ).scores
    new_entry_counts = (
        pd.Series([path.parent.name for path in cold_cache_environment.list_cache_entries() - entries])
        .value_counts()
        .drop(["behavior", "contract"], errors="ignore")
        .to_dict()
    )
    changed_methods = set(edited_scores.method[edited_scores.score != original_scores.score])
    assert len(changed_methods) == expected_fit_counts.get("detector", 0)
    assert new_entry_counts == (
        expected_fit_counts and expected_fit_counts | {"scores": 2 * len(changed_methods)}
    )


@pytest.mark.parametrize(
    "source_template",
    [
        "from {0} import get_value\ndef call_helper(): return get_value()",
        "import {0}\ndef call_helper(): return {0}.get_value()",
        "from {0} import *\ndef call_helper(): return get_value()",
        "def call_helper():\n    from {0} import get_value\n    return get_value()",
        "import {0} as alias\ndef call_helper(): return getattr(alias, 'get_value')()",
        "from {0} import get_value\ndef call_helper(): return globals()['get_value']()",
        "from {0} import get_value\nREGISTRY = {{}}\nREGISTRY['a'] = get_value\n"
        "def call_helper(): return REGISTRY['a']()",
        (
            "from {0} import get_value\nREGISTRY = []\n"
            "def register_function(function): REGISTRY.append(function)\n"
            "@register_function\ndef forward_call(): return get_value()\n"
            "def call_helper(): return REGISTRY[0]()"
        ),
    ],
)
def test_edit_to_imported_helper_changes_fingerprint(tmp_path, source_template):
    module_name = f"helper_{tmp_path.name[-8:]}"
    (tmp_path / "main.py").write_text(source_template.format(module_name))
    fingerprints = []
    for value in (1, 2, 1):
        (tmp_path / f"{module_name}.py").write_text(f"VALUE = {value}\ndef get_value(): return VALUE\n")
        fingerprints.append(compute_fingerprint(import_file(tmp_path / "main.py").call_helper))
    assert fingerprints[0] == fingerprints[2] != fingerprints[1]


def test_changed_weights_or_model_code_invalidate_classifier_entries(cold_cache_environment):
    weights_path, model_path = (
        cold_cache_environment.temporary_directory / "w.safetensors",
        cold_cache_environment.write_plugin(MODEL, "m.py"),
    )
    weights = load_file(cold_cache_environment.input_directory / "weights.safetensors")

    def compute_score():
        save_file(weights, weights_path)
        return cold_cache_environment.run(
            model=f"{model_path}:net", weights=weights_path, detectors=["max-softmax"], attacks=[]
        ).scores.score[0]

    original_score = compute_score()
    weights["10.weight"] = weights["10.weight"] * 2
    new_weights_score = compute_score()
    cold_cache_environment.write_plugin(MODEL.replace("Tanh", "Softsign"), "m.py")
    assert len({original_score, new_weights_score, compute_score()}) == 3


def test_cache_keys_are_independent_of_file_paths(cold_cache_environment):
    cold_cache_environment.run(
        plugins=[cold_cache_environment.write_plugin(TWO_DETECTORS_SOURCE)], detectors=["first"]
    )
    entries = cold_cache_environment.list_cache_entries()
    cold_cache_environment.input_directory = shutil.copytree(
        cold_cache_environment.input_directory,
        cold_cache_environment.temporary_directory / "moved",
        ignore=shutil.ignore_patterns("cache"),
    )
    cold_cache_environment.run(
        plugins=[cold_cache_environment.write_plugin(TWO_DETECTORS_SOURCE, "renamed.py")], detectors=["first"]
    )
    assert cold_cache_environment.list_cache_entries() == entries


def test_path_option_is_hashed_by_file_content(cold_cache_environment):
    plugin = cold_cache_environment.write_plugin("""
        from pathlib import Path

        class Table(bench.Detector):
            name = "table"
            file: Path
            def score(self, images, classifier):
                return torch.full((len(images),), float(self.file.read_text()))
    """)
    for value in (1, 2):
        (cold_cache_environment.temporary_directory / "value").write_text(str(value))
        settings = {"detector.table.file": str(cold_cache_environment.temporary_directory / "value")}
        assert (
            cold_cache_environment.run(
                plugins=[plugin], detectors=["table"], attacks=[], settings=settings
            ).scores.score[0]
            == value
        )


@pytest.mark.parametrize("corruption", ["truncate", "flip", "delete"])
def test_corrupt_entries_are_rejected_and_recomputed(cold_cache_environment, corruption):
    original_scores = cold_cache_environment.run(detectors=["kd"]).scores
    for index, entry in enumerate(sorted(cold_cache_environment.list_cache_entries())):
        files = sorted(entry.iterdir(), key=lambda path: -path.stat().st_size)
        file = files[0] if corruption != "delete" else files[index % len(files)]
        content = file.read_bytes()
        file.unlink()
        if corruption != "delete":
            file.write_bytes(
                content[:-9] + (b"" if corruption == "truncate" else bytes(byte ^ 64 for byte in content[-9:]))
            )
        assert CacheStore(cold_cache_environment.cache).get(entry.parent.name, entry.name) is None
    pd.testing.assert_frame_equal(cold_cache_environment.run(detectors=["kd"]).scores, original_scores)


def test_concurrent_put_keeps_first_committed_entry(tmp_path):
    store = CacheStore(tmp_path)

    def make_writer(text, concurrent_writer=None):
        def write_entry(directory):
            (directory / "file").write_text(text)
            if concurrent_writer:
                store.put("kind", "key", concurrent_writer)

        return write_entry

    assert (
        store.put("kind", "key", make_writer("slow", make_writer("fast"))).directory / "file"
    ).read_text() == "fast"
    assert [path.name for path in (tmp_path / "kind").iterdir()] == ["key"]


def test_unwritable_cache_raises_storage_error(cold_cache_environment):
    cold_cache_environment.cache.write_text("a file")
    with pytest.raises(StorageError, match="cannot write to"):
        cold_cache_environment.run()


@pytest.mark.parametrize(
    ("detector", "interrupt_at_save", "expected_save_count"),
    [("d-ad", 1, 2), ("ada", 1, 2), ("encoder-discriminator", 2, 3)],
)
def test_interrupted_training_resumes_from_last_checkpoint(
    cold_cache_environment, monkeypatch, detector, interrupt_at_save, expected_save_count
):
    expected_scores = cold_cache_environment.run(
        detectors=[detector], attacks=[], cache=cold_cache_environment.temporary_directory / "uninterrupted"
    ).scores
    original_save, saved_epochs = Trainer._save_checkpoint, []

    def save_and_interrupt(self, *arguments):
        original_save(self, *arguments)
        saved_epochs.append(arguments[0])
        if len(saved_epochs) == interrupt_at_save:
            raise KeyboardInterrupt

    monkeypatch.setattr(Trainer, "_save_checkpoint", save_and_interrupt)
    assert cold_cache_environment.invoke_cli("--detectors", detector, "--attacks", "none").exit_code == 130
    torch.manual_seed(123)
    pd.testing.assert_frame_equal(
        cold_cache_environment.run(detectors=[detector], attacks=[]).scores, expected_scores, check_exact=True
    )
    assert len(saved_epochs) == expected_save_count
    assert not cold_cache_environment.list_cache_entries("checkpoint")


def test_edit_during_run_does_not_cache_stale_results_under_new_fingerprint(cold_cache_environment):
    helper_path = cold_cache_environment.temporary_directory / "edited_during_run.py"
    helper_path.write_text("VALUE = 1.0")
    plugin = cold_cache_environment.write_plugin("""
        from edited_during_run import VALUE

        class Constant(bench.Detector):
            name = "constant"
            def score(self, images, classifier):
                return torch.full((len(images),), VALUE)
    """)
    arguments = cold_cache_environment.make_arguments(plugins=[plugin], detectors=["constant"], attacks=[])
    experiment = runner.prepare_experiment(cold_cache_environment.input_directory / "small.toml", **arguments)
    helper_path.write_text("VALUE = 2.0")
    experiment.run()
    assert set(cold_cache_environment.run(**arguments).scores.score) == {2}
