"""Tests that commands keep the user's files, and report invalid paths and values without a traceback."""

import errno
import io
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import invoke_cli, save_image_folder
from synthetic_data import make_dataset

import bench
from bench.core import storage
from bench.core.errors import InputError
from bench.guard.calibration import SCORES_FILE
from bench.results.run_directory import replace_atomically, validate_output_directory
from bench.results.run_result import RUN_FILES

FIXTURES = Path(__file__).parents[1] / "fixtures"
EXPORT_ARGV = ["export", FIXTURES / "run-0.3", "odds", "--fpr", 0.1, "--to"]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Change to a directory that contains `guard`, `images` and `run`."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(FIXTURES / "guard-0.3-kd", "guard")
    shutil.copytree(FIXTURES / "run-0.3", "run")
    save_image_folder(Path("images"), *make_dataset(12, 5), "abc")


def read_tree(directory):
    return {name: Path(directory, name).read_bytes() for name in storage.list_files(Path(directory))}


def read_scan(result):
    return pd.read_csv(io.StringIO(result.stdout), index_col="file")


def write_run(directory, method_file):
    with replace_atomically(directory) as staging_directory:
        for name in (*RUN_FILES, method_file):
            storage.write_file(staging_directory / name, b'{"format": 1, "suite": {}}')


def test_rerun_deletes_only_files_of_previous_run():
    user_names = ["notes", "fitted/mine/notes", "fitted/detector/kd/notes", "fitted/detector/copy/method.json"]
    for name in user_names:
        storage.write_file(Path("run", name), b"user")
    for method_file in ("fitted/detector/a/table.bin", "fitted/detector/b/method.json"):
        write_run(Path("run"), method_file)
        assert set(read_tree("run")) == {*RUN_FILES, "fitted/.manifest.json", method_file, *user_names}
    assert sorted(path.name for path in Path("run/fitted").glob("*/")) == ["detector", "mine"]


def test_rerun_rejects_linked_fitted_directory_before_computing(cold_cache_environment):
    Path("run/fitted").rename("elsewhere")
    Path("run/fitted").symlink_to("../elsewhere")
    result = cold_cache_environment.invoke_cli("--out", "run")
    assert (result.exit_code, "symbolic link" in result.stderr) == (2, True)
    assert read_tree("elsewhere") == read_tree(FIXTURES / "run-0.3/fitted")
    assert not cold_cache_environment.cache.exists()


def test_run_directory_validation_rejects_input():
    with pytest.raises(InputError, match="would overwrite the input"):
        validate_output_directory(Path("run"), [Path("run/fitted/model/resnet18/tensors.safetensors")])


@pytest.mark.parametrize("target", ["links", "run", "run/fitted", "images", "."])
@pytest.mark.parametrize(
    "argv", [["export", "links/run", "kd"], ["recalibrate", "guard", "links/images"]], ids=lambda argv: argv[0]
)
def test_guard_commands_reject_unrelated_directory(argv, target):
    Path("links").mkdir()
    for name in ("run", "images"):
        Path("links", name).symlink_to(f"../{name}")
    expected_names = storage.list_files(Path())
    result = invoke_cli(*argv, "--fpr", 0.1, "--to", target)
    assert (result.exit_code, "neither an empty directory nor a guard" in result.stderr) == (2, True)
    assert storage.list_files(Path()) == expected_names


def test_guard_is_replaced_in_working_directory_with_user_files_and_mode(monkeypatch):
    monkeypatch.chdir("guard")
    Path().chmod(0o700)
    user_names = {".DS_Store", "notes.txt", "detector/kd/notes.txt"}
    for name in user_names:
        Path(name).write_text("user")
    assert invoke_cli(*EXPORT_ARGV, ".").exit_code == 0
    assert invoke_cli("recalibrate", ".", "../images", "--to", ".").exit_code == 0
    assert set(read_tree(".")) == {*read_tree(FIXTURES / "guard-0.3-odds"), SCORES_FILE, *user_names}
    assert (bench.load(".").facts.fpr_images, Path().stat().st_mode & 0o777) == (12, 0o700)


def test_load_completes_failed_guard_replacement(monkeypatch):
    original_replace = Path.replace

    def fail_on_metadata(path, target):
        if ".bench-committed" in path.parts and path.name == "guard.json":
            raise OSError(errno.EIO, "Input/output error")
        return original_replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", fail_on_metadata)
        assert invoke_cli(*EXPORT_ARGV, "guard").exit_code == 2
    assert bench.load("guard").detector.name == "odds"


def test_scan_writes_row_for_every_file(monkeypatch, tmp_path):
    root, content = tmp_path / "incoming", next(Path("images").rglob("*.png")).read_bytes()
    image_names = ["upload", ".hidden", "a.txt", "__MACOSX/a.png", ".git/a", os.fsdecode(b"\xff"), "a\r\nb"]
    for name in [*image_names, "locked/a.png"]:
        storage.write_file(root / name, content)
    for name, invalid_content in {"empty.png": b"", "truncated.png": content[:60], "notes": b"text"}.items():
        (root / name).write_bytes(invalid_content)
    for name, target in {"dangling": "missing", "self": "self", "loop": ".", "parent": ".."}.items():
        (root / name).symlink_to(target)
    os.mkfifo(root / "pipe.png")
    original_iterdir = Path.iterdir

    def deny_locked_directory(path):  # File modes do not restrict the root user.
        if path.name == "locked":
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return original_iterdir(path)

    monkeypatch.setattr(Path, "iterdir", deny_locked_directory)
    result = invoke_cli("scan", "guard", root)
    table = pd.read_csv(io.BytesIO(result.stdout_bytes), index_col="file")
    scored_rows, error_rows = table[table.error.isna()], table[table.error.notna()]
    assert set(scored_rows.index) == {*image_names[:5], r"\xff", "a\r\nb"}
    np.testing.assert_allclose(scored_rows.score, scored_rows.score.iloc[0], rtol=1e-4)
    expected_names = "dangling empty.png locked loop notes parent pipe.png self truncated.png"
    assert " ".join(sorted(error_rows.index)) == expected_names
    assert (error_rows.flag.tolist(), error_rows.score.count()) == ([True] * 9, 0)
    assert (result.exit_code, str(tmp_path) in result.stdout) == (2, False)


@pytest.mark.parametrize("statement", ["raise OSError(__file__)", "raise SystemExit(0)"])
def test_failing_detector_gives_error_rows_and_keeps_guard(statement, tmp_path):
    source = (FIXTURES / "user_plugin.py").read_text()
    signature = "def score(self, images, classifier):\n"
    check = f"        if (images.flatten(1).amax(1) == 0).any():\n            {statement}\n"
    Path("failing.py").write_text(source.replace(signature, signature + check))
    save_image_folder(Path("images"), np.zeros((1, 10, 12, 3), np.uint8), [0], ["black"])
    argv = [FIXTURES / "guard-0.3-projection", "images", "--plugin", "failing.py"]
    result = invoke_cli("scan", *argv)
    table = read_scan(result)
    assert (result.exit_code, table.score.count(), table.flag["black/000.png"]) == (1, 12, True)
    assert "detector projection failed" in result.stderr
    assert str(tmp_path) not in result.stdout
    result = invoke_cli("recalibrate", *argv, "--to", "guard")
    assert (result.exit_code, "detector projection failed" in result.stderr) == (1, True)
    assert read_tree("guard") == read_tree(FIXTURES / "guard-0.3-kd")


def test_scan_replaces_previous_scan_only_after_complete_write(monkeypatch):
    argv = ["scan", "guard", "images", "--out", "images/scan.csv"]
    assert invoke_cli(*argv).exit_code == invoke_cli(*argv).exit_code == 0
    assert len(pd.read_csv("images/scan.csv")) == 12
    expected_files, original_write_bytes = read_tree("images"), Path.write_bytes

    def write_until_disk_full(path, content):
        original_write_bytes(path, content[:9])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_until_disk_full)
    result = invoke_cli(*argv)
    assert (result.exit_code, "No space left" in result.stderr) == (2, True)
    assert read_tree("images") == expected_files


@pytest.mark.parametrize("output_file", ["images/empty", "link", "plugin.py"])
def test_scan_rejects_input_as_output(output_file):
    for name in ("images/empty", "plugin.py"):
        Path(name).touch()
    Path("link").symlink_to("images/empty")
    result = invoke_cli("scan", "guard", "images", "--plugin", "plugin.py", "--out", output_file)
    assert (result.exit_code, "would overwrite the input" in result.stderr) == (2, True)
    assert Path(output_file).read_bytes() == b""


@pytest.mark.parametrize(("name", "options"), [("mine.py", []), ("mine", ["--package"])])
def test_new_rejects_dangling_link(name, options):
    Path(name).symlink_to("missing")
    expected_names = storage.list_files(Path())
    result = invoke_cli("new", "mine", *options)
    assert (result.exit_code, "exists already" in result.stderr) == (2, True)
    assert storage.list_files(Path()) == expected_names


@pytest.mark.parametrize(
    "command",
    [
        "export ~nosuchuser kd --to new",
        "export run kd --to ~nosuchuser/guard",
        "scan ~nosuchuser images",
        "scan guard ~nosuchuser",
        "scan guard images --out ~nosuchuser",
        "scan guard images --model ~nosuchuser/net.py:net",
        "recalibrate guard images --to new --weights ~nosuchuser",
        "cache --cache ~nosuchuser",
        "new mine --to ~nosuchuser",
        "list --plugin ~nosuchuser/a.py",
        "check ~nosuchuser/a.py",
        "layers ~nosuchuser",
        "layers --data ~nosuchuser",
    ],
)
def test_unknown_home_directory_exits_with_code_2(command):
    result = invoke_cli(*command.split())
    assert (result.exit_code, "~nosuchuser is not a known home directory" in result.stderr) == (2, True)


@pytest.mark.parametrize("command", ["export run kd", "recalibrate guard images"])
def test_denormal_fpr_exits_with_code_2(command):
    result = invoke_cli(*command.split(), "--to", "new", "--fpr", "1e-320")
    assert (result.exit_code, "fpr must be a fraction" in result.stderr) == (2, True)


def test_recalibrate_rejects_named_pipe():
    os.mkfifo("images/pipe.png")
    result = invoke_cli("recalibrate", "guard", "images", "--to", "new")
    assert (result.exit_code, "not a regular file" in result.stderr) == (2, True)


def test_guard_rejects_non_array_input_and_scores_empty_batch():
    guard = bench.load("guard")
    for images in ("a.png", Path("a.png"), None, [[0.0], [0.0, 1.0]], [None], [[]], 1):
        for function in (guard, guard.score, guard.recalibrate):
            with pytest.raises(InputError, match="images must"):
                function(images)
    empty_batch = torch.empty(0, *guard.facts.shape)
    torch.testing.assert_close(guard.score(empty_batch), guard(empty_batch).scores)
