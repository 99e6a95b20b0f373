"""Tests of the `bench` command, its output files and its reports."""

import json
import shutil
import subprocess
import sys

import pandas as pd
import pytest
from conftest import invoke_cli

from bench import runner
from bench.api.registry import KINDS, Registry
from bench.config.suite import list_built_in_suites, load_suite


def test_help_does_not_import_slow_dependencies():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "bench", "--help"], capture_output=True, text=True
    )
    modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "run" in process.stdout
    assert "typer" in modules
    assert not modules & {"torch", "numpy", "pandas", "pydantic", "pluggy", "bench_plugins"}


def test_list_shows_every_plugin_with_options_and_paper():
    result = invoke_cli("list")
    text = " ".join(result.stdout.split())
    assert result.exit_code == 0
    for plugin in (plugin for kind in KINDS for plugin in Registry().list_plugins(kind)):
        assert f"{plugin.name} {plugin.get_summary()}" in text
        assert plugin.paper in text
        assert all(f"{name} = " in text for name in plugin.get_option_schema().model_fields)


@pytest.mark.parametrize("name", list_built_in_suites())
def test_built_in_suites_resolve(name, tmp_path):
    assert runner.prepare_experiment(name, cache=tmp_path).failures == []


def test_run_writes_output_files_and_report_needs_no_cache(cold_cache_environment):
    result = cold_cache_environment.invoke_cli(
        "--detectors", "d-ad,g-ad", "--correctors", "pix2pix", "--attacks", "cw-lc,noise"
    )
    output_directory = cold_cache_environment.temporary_directory / "out"
    assert result.exit_code == 0
    assert sorted(path.name for path in output_directory.iterdir()) == [
        "curves.csv",
        "fitted",
        "pictures.json",
        "report.html",
        "results.csv",
        "run.json",
        "scores.parquet",
    ]
    results = pd.read_csv(output_directory / "results.csv")
    assert list(results) == ["kind", "method", "attack", "metric", "value", "low", "high", "n"]
    assert not results.duplicated(["kind", "method", "attack", "metric"]).any()
    assert set(results.metric[results.kind == "corrector"]) == {"accuracy", "accuracy-excluding", "mse"}
    assert list(pd.read_parquet(output_directory / "scores.parquet")) == ["method", "attack", "image", "score"]
    assert json.loads((output_directory / "run.json").read_text())["format"] == 1
    part = json.loads((output_directory / "fitted/detector/g-ad/method.json").read_text())["parts"]["gan"]
    assert (output_directory / "fitted" / part / "tensors.safetensors").exists()
    assert (output_directory / "fitted/detector/d-ad/calibration.safetensors").exists()
    shutil.rmtree(cold_cache_environment.cache)
    assert (
        invoke_cli("report", output_directory, "--format", "html").stdout
        == (output_directory / "report.html").read_text()
    )
    pauc = f"{results[results.metric == 'pauc'].value.iloc[0]:.4f}"
    assert pauc in result.stdout
    assert all(
        pauc in invoke_cli("report", output_directory, "--format", report_format).stdout
        for report_format in ("html", "markdown", "latex")
    )


def test_reports_escape_user_supplied_text(warm_cache_environment):
    plugin = warm_cache_environment.write_plugin("""
        class MarkupDetector(bench.Detector):
            name = "a_b"
            def fit(self, context):
                raise bench.Skip(r"<script>|[/red]\\input{x}&%")
            def score(self, images, classifier):
                return images
    """)
    assert (
        "<script>|[/red]" in warm_cache_environment.invoke_cli("--plugin", plugin, "--detectors", "a_b").stdout
    )
    html, markdown, latex = (
        invoke_cli(
            "report", warm_cache_environment.temporary_directory / "out", "--format", report_format
        ).stdout
        for report_format in ("html", "markdown", "latex")
    )
    assert "&lt;script&gt;" in html
    assert "<script>" not in html
    assert r"\<script\>\|\[/red\]" in markdown
    assert r"\textbackslash{}input\{x\}\&\%" in latex
    assert r"a\_b" in latex


def test_dry_run_reports_cache_state_without_computing(cold_cache_environment):
    def get_dry_run_states(*extra_argv):
        lines = (
            line.split(maxsplit=2)
            for line in cold_cache_environment.invoke_cli("--dry-run", *extra_argv).stdout.splitlines()
        )
        return {
            fields[1]: fields[2].strip() for fields in lines if fields and fields[0] in ("attack", "detector")
        }

    assert get_dry_run_states("--detectors", "kd") == {"cw-lc": "to compute", "kd": "to compute"}
    assert not cold_cache_environment.cache.exists()
    assert not (cold_cache_environment.temporary_directory / "out").exists()
    cold_cache_environment.invoke_cli("--detectors", "kd")
    entries = cold_cache_environment.list_cache_entries()
    assert get_dry_run_states("--detectors", "kd,ada") == {
        "cw-lc": "cached",
        "kd": "cached",
        "ada": "to compute",
    }
    assert get_dry_run_states("--detectors", "kd", "--attacks", "cw-lc,pgd")["kd"] == "to compute"
    assert cold_cache_environment.list_cache_entries() == entries


def test_run_overwrites_previous_run_but_not_unrelated_files(warm_cache_environment):
    (output_directory := warm_cache_environment.temporary_directory / "out").mkdir()
    (output_directory / "results.csv").write_text("user data")
    result = warm_cache_environment.invoke_cli()
    assert (result.exit_code, (output_directory / "results.csv").read_text()) == (2, "user data")
    (output_directory / "results.csv").rename(output_directory / "notes.txt")
    assert (
        warm_cache_environment.invoke_cli("--detectors", "kd").exit_code
        == warm_cache_environment.invoke_cli("--detectors", "random").exit_code
        == 0
    )
    assert [path.name for path in (output_directory / "fitted" / "detector").iterdir()] == ["random"]
    assert (output_directory / "notes.txt").read_text() == "user data"


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--detectors", "mahalanobs"], "Did you mean 'mahalanobis'"),
        (["--images", "0"], "images: Input should be greater"),
        (["--data", "missing.npz"], "no such file"),
        (["--plugin", "missing.py"], "no such file"),
        (["--model", "resnet18"], "--weights needs --model FILE.py:FACTORY"),
        (["--model", "missing.py:net"], "no such file"),
        (["--device", "abacus"], "cannot compute on the device 'abacus'"),
    ],
)
def test_invalid_arguments_exit_with_code_2(cold_cache_environment, argv, message):
    result = cold_cache_environment.invoke_cli(*argv)
    assert result.exit_code == 2
    assert message in result.stderr


def test_suite_file_resolves_relative_paths_and_rejects_unknown_keys(warm_cache_environment):
    shutil.copy(warm_cache_environment.input_directory / "data.npz", warm_cache_environment.temporary_directory)
    suite = warm_cache_environment.temporary_directory / "custom.toml"
    text = 'data = "data.npz"\r\nmin_accuracy = 0\r\n[set.model.resnet18]\r\nwidth = 2\r\nepochs = 0.5\r\n'
    suite.write_text(text, encoding="utf-8-sig")
    assert (
        invoke_cli(
            "run",
            suite,
            "--cache",
            warm_cache_environment.cache,
            "--out",
            warm_cache_environment.temporary_directory / "out",
        ).exit_code
        == 0
    )
    suite.write_text("detector = []")
    assert "Did you mean 'detectors'" in invoke_cli("run", suite).stderr


def test_overriding_methods_omits_default_defended_models():
    def get_defended_models(suite, **overrides):
        return load_suite(suite, overrides).defended

    assert (
        get_defended_models("leaderboard")
        == get_defended_models("leaderboard", attacks=["pgd"])
        == ["encoder-discriminator"]
    )
    assert (
        get_defended_models("leaderboard", detectors=["kd"])
        == get_defended_models("leaderboard", correctors=[])
        == []
    )
    assert get_defended_models("leaderboard", detectors=["kd"], defended=["fine-tuned"]) == ["fine-tuned"]
    assert get_defended_models("invariance", detectors=[]) == get_defended_models("invariance")


@pytest.mark.parametrize("line", ['gate = "kd@dep"', 'set.detector."kd@dep".layer = "layer3"'])
def test_suite_file_rejects_misspelled_variant(tmp_path, line):
    (tmp_path / "custom.toml").write_text(f'extends = "leaderboard"\ndetectors = ["kd@deep"]\n{line}')
    assert "Did you mean 'kd@deep'" in invoke_cli("run", tmp_path / "custom.toml").stderr
