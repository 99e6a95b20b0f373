"""Tests of exported guards, and of runs and guards that earlier versions stored."""

import io
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from art.defences.detector.evasion import EvasionDetector
from conftest import get_result_row, invoke_cli, save_image_folder
from synthetic_data import make_dataset

import bench
from bench.report import render_report
from bench.results.run_result import RunResult

FIXTURES = Path(__file__).parents[1] / "fixtures"


def make_clean_images(image_count, seed=5):
    return torch.from_numpy(make_dataset(image_count, seed)[0]).permute(0, 3, 1, 2)


@pytest.fixture
def guard_directory(warm_cache_environment):
    warm_cache_environment.run(
        detectors=["kd", "d-ad"], correctors=["d-ad"], out=warm_cache_environment.temporary_directory / "out"
    )
    argv = ["--fpr", 0.05, "--corrector", "d-ad", "--to", warm_cache_environment.temporary_directory / "guard"]
    assert invoke_cli("export", warm_cache_environment.temporary_directory / "out", "kd", *argv).exit_code == 0
    return warm_cache_environment.temporary_directory / "guard"


def test_guard_reproduces_run_scores_in_subprocess_without_art(warm_cache_environment, guard_directory):
    script = f"""
import sys, numpy, pandas, bench, safetensors.torch
sys.path.insert(0, "{warm_cache_environment.input_directory}")
from model import net
network = net()
network.load_state_dict(safetensors.torch.load_file("{warm_cache_environment.input_directory}/weights.safetensors"))
rows = pandas.read_parquet("{warm_cache_environment.temporary_directory}/out/scores.parquet")
rows = rows.query("method == 'kd' and attack == 'clean'")
images = numpy.load("{warm_cache_environment.input_directory}/data.npz")["x_test"][rows.image]
images = images.transpose(0, 3, 1, 2)
numpy.testing.assert_allclose(bench.load("{guard_directory}", network)(images).scores, rows.score, atol=1e-3)
assert network.training and not {{"art", "sklearn"}} & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    metadata, run = (
        json.loads((guard_directory / "guard.json").read_text()),
        RunResult.load(warm_cache_environment.temporary_directory / "out"),
    )
    assert metadata["threshold"] == run.record["thresholds"]["kd"]["5%"]
    assert metadata["fpr_reached"] == pytest.approx(get_result_row(run, "detector", "kd", "clean", "fpr").value)
    assert {path.suffix for path in guard_directory.rglob("*") if path.is_file()} == {".json", ".safetensors"}


def test_guard_outputs_gradients_and_thread_safety(warm_cache_environment, guard_directory):
    guard, experiment = (
        bench.load(guard_directory, warm_cache_environment.load_network()),
        warm_cache_environment.run_experiment(),
    )
    images = experiment.attack_batches["cw-lc"][0].load_images()
    labels, scores, flags = guard(images)
    assert flags.equal(scores > guard.threshold)
    corrected = guard.corrector.correct(images, experiment.target_model.reference_classifier).argmax(dim=1)
    assert labels.equal(
        torch.where(flags, corrected, experiment.target_model.reference_classifier(images).argmax(dim=1))
    )
    with ThreadPoolExecutor(4) as pool:
        per_image_scores = torch.cat([result.scores for result in pool.map(guard, images.split(1))])
    torch.testing.assert_close(per_image_scores, scores, rtol=1e-3, atol=1e-3)
    assert len(guard(images[:0]).flags) == 0
    assert torch.autograd.grad(guard.score(images.requires_grad_()).sum(), images)[0].abs().sum() > 0
    for invalid_images, message in [
        (images - 0.5, "before normalization"),
        (images.permute(0, 2, 3, 1), r"\(N, 3, 10, 12\)"),
    ]:
        with pytest.raises(bench.InputError, match=message):
            guard(invalid_images)


def test_load_rejects_mismatched_weights_or_logits(warm_cache_environment, guard_directory):
    modified_weights_model, modified_activation_model = (
        warm_cache_environment.load_network(),
        warm_cache_environment.load_network(),
    )
    modified_weights_model[0].bias.data += 1e-4
    modified_activation_model[9] = torch.nn.Softsign()
    for model, message in [
        (modified_weights_model, "model weights do not match"),
        (modified_activation_model, "model logits do not match"),
        (None, "model is required"),
    ]:
        with pytest.raises(bench.InputError, match=message):
            bench.load(guard_directory, model)


def test_load_rejects_any_corrupt_file(warm_cache_environment, guard_directory):
    for path in [path for path in guard_directory.rglob("*") if path.is_file()]:
        content = path.read_bytes()
        path.write_bytes(content[:-2] + b"0")
        with pytest.raises(bench.InputError, match="damaged"):
            bench.load(guard_directory, warm_cache_environment.load_network())
        path.write_bytes(content)


def test_guard_requires_plugin_file_and_embeds_trained_classifier(warm_cache_environment):
    assert invoke_cli("new", "mine", "--to", warm_cache_environment.temporary_directory).exit_code == 0
    warm_cache_environment.run(
        model="resnet18",
        plugins=[warm_cache_environment.temporary_directory / "mine.py"],
        detectors=["mine"],
        out=warm_cache_environment.temporary_directory / "out",
    )
    bench.export(
        warm_cache_environment.temporary_directory / "out",
        "mine",
        warm_cache_environment.temporary_directory / "guard",
        fpr=0.1,
    )
    with pytest.raises(bench.InputError, match="'mine' is not installed"):
        bench.load(warm_cache_environment.temporary_directory / "guard")
    assert (
        bench.load(
            warm_cache_environment.temporary_directory / "guard",
            plugins=[warm_cache_environment.temporary_directory / "mine.py"],
        )(make_clean_images(300)).flags.sum()
        < 60
    )


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["kd"], "needs 99 calibration images"),
        (["kd", "--fpr", 5], "a fraction"),
        (["kdd"], "Did you mean 'kd'"),
    ],
)
def test_export_rejects_invalid_arguments(warm_cache_environment, guard_directory, argv, message):
    result = invoke_cli(
        "export", warm_cache_environment.temporary_directory / "out", *argv, "--to", guard_directory
    )
    assert (result.exit_code, message in result.stderr) == (2, True)


def test_recalibrate_updates_threshold_directly_and_through_art(warm_cache_environment, guard_directory):
    guard, dark_images = (
        bench.load(guard_directory, warm_cache_environment.load_network()),
        make_clean_images(1200) / 255 * 0.6,
    )
    assert guard(dark_images).flags.float().mean() > 0.2
    guard.recalibrate(dark_images[:600].split(100), fpr=0.05).save(guard_directory)
    detector = bench.load(guard_directory, warm_cache_environment.load_network()).as_art()
    assert isinstance(detector, EvasionDetector)
    assert 0.02 < detector.detect(dark_images[600:].numpy())[1].mean() < 0.08
    detector.fit(
        np.concatenate([make_clean_images(200) / 255, dark_images[:200]]), np.eye(2)[[0] * 200 + [1] * 200]
    )
    assert detector.guard.facts.fpr_images == 200


def test_scan_escapes_names_and_continues_after_unreadable_file(warm_cache_environment, guard_directory):
    images, labels = make_dataset(40, 5)
    root = save_image_folder(
        warm_cache_environment.temporary_directory / "images", images, labels, ["=cmd()", "b, é", "c"]
    )
    (root / "c" / "bad.png").write_text("text")
    model_arguments = [
        "--model",
        f"{warm_cache_environment.input_directory}/model.py:net",
        "--weights",
        warm_cache_environment.input_directory / "weights.safetensors",
    ]
    result = invoke_cli("scan", guard_directory, root, *model_arguments)
    table = pd.read_csv(io.StringIO(result.stdout))
    assert (result.exit_code, table.file[0][:8]) == (2, "'=cmd()/")
    assert "bad.png is not a readable image" in table.error.iloc[-1]
    expected = bench.load(guard_directory, warm_cache_environment.load_network())(make_clean_images(40)).scores[
        np.argsort(labels, kind="stable")
    ]
    np.testing.assert_allclose(table.score[:-1], expected, atol=1e-3)
    assert (
        invoke_cli("scan", guard_directory, root, *model_arguments, "--out", root / "c" / "bad.png").exit_code
        == 2
    )
    assert (root / "c" / "bad.png").read_text() == "text"
    (root / "c" / "bad.png").unlink()
    assert (
        "2.50% of 40"
        in invoke_cli(
            "recalibrate",
            guard_directory,
            root,
            *model_arguments,
            "--to",
            warm_cache_environment.temporary_directory / "new",
        ).stdout
    )


@pytest.mark.parametrize(
    "run_directory", [FIXTURES / "run-0.1", FIXTURES / "run-0.2"], ids=lambda run_directory: run_directory.name
)
def test_stored_run_supports_report_and_export(run_directory, tmp_path):
    run = RunResult.load(run_directory)
    assert all(
        "mahalanobis" in render_report(run, report_format) for report_format in ("html", "markdown", "latex")
    )
    for method, rows in run.scores[run.scores.attack == "clean"].groupby("method"):
        bench.export(run_directory, method, tmp_path / method, fpr=0.05, corrector="d-ad")
        images = make_dataset(200, 1)[0][rows.image].transpose(0, 3, 1, 2)
        np.testing.assert_allclose(
            bench.load(tmp_path / method)(images).scores, rows.score, rtol=1e-2, atol=1e-2
        )


def test_stored_guard_reproduces_scores(tmp_path):
    rows = RunResult.load(FIXTURES / "run-0.2").scores.query("method == 'jury' and attack == 'clean'")
    images = make_dataset(200, 1)[0][rows.image].transpose(0, 3, 1, 2)
    np.testing.assert_allclose(bench.load(FIXTURES / "guard-0.2")(images).scores, rows.score, atol=1e-2)
    newer_guard_directory = shutil.copytree(FIXTURES / "guard-0.2", tmp_path / "newer")
    (newer_guard_directory / "guard.json").write_text('{"format": 2}')
    with pytest.raises(bench.InputError, match="needs a newer evasion-bench"):
        bench.load(newer_guard_directory)


def test_export_without_classifier_metadata_requires_matching_model(warm_cache_environment, guard_directory):
    record = json.loads((path := warm_cache_environment.temporary_directory / "out/run.json").read_text())
    del record["classifier"]
    path.write_text(json.dumps(record))
    argv = ["export", path.parent, "kd", "--fpr", 0.05, "--to", guard_directory]
    model_arguments = ["--model", f"{warm_cache_environment.input_directory}/model.py:net"]
    assert "pass the run's --model" in invoke_cli(*argv).stderr
    assert "do not match run" in invoke_cli(*argv, *model_arguments).stderr
    assert (
        invoke_cli(
            *argv, *model_arguments, "--weights", warm_cache_environment.input_directory / "weights.safetensors"
        ).exit_code
        == 0
    )
    assert (
        bench.load(guard_directory, warm_cache_environment.load_network()).threshold
        == record["thresholds"]["kd"]["5%"]
    )
