"""Tests of the cache with killed processes, a full disk, concurrent runs and pruning."""

import errno
import multiprocessing
import os
import random
import signal
import time
from pathlib import Path

import pandas as pd
import pytest
import torch
from conftest import invoke_cli

from bench.cache.cache_store import CacheStore
from bench.cache.pruning import list_entries, lock_against_pruning
from bench.core import storage
from bench.results.run_result import RunResult

RUN_ARGV = ["--detectors", "d-ad,kd", "--correctors", "runner-up", "--attacks", "cw-lc,noise", "--images", 30]


@pytest.fixture(scope="module")
def process_context():
    """Return a multiprocessing context that preloads torch, so that signals arrive after the imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["bench.runner", "bench_plugins.toolkit.art_bridge", "torch._dynamo", "conftest", __name__]
    )
    return context


def _run_cli(environment, started_event):
    torch.set_num_threads(1)
    started_event.set()
    raise SystemExit(environment.invoke_cli(*RUN_ARGV).exit_code)


def read_scores(environment):
    return RunResult.load(environment.temporary_directory / "out").scores


def start_run(process_context, environment):
    started_event = process_context.Event()
    process = process_context.Process(target=_run_cli, args=(environment, started_event))
    process.start()
    assert started_event.wait(120)
    return process


def complete_run(process_context, environment):
    (process := start_run(process_context, environment)).join()
    assert process.exitcode == 0
    return read_scores(environment)


def test_twenty_kills_and_one_interrupt_do_not_change_scores(process_context, cold_cache_environment):
    environment = cold_cache_environment
    expected_scores = complete_run(process_context, environment)
    entry_count = len(environment.list_cache_entries())
    environment.cache = environment.temporary_directory / "second"
    rng, kill_count = random.Random(0), 0
    for attempt in range(21):
        if len(environment.list_cache_entries()) >= entry_count:
            # All entries exist: prune them to force recomputation, and keep other files from killed runs.
            invoke_cli("cache", "--cache", environment.cache, "--max-size", 0)
        initial_entries = environment.list_cache_entries()
        process = start_run(process_context, environment)
        while process.is_alive() and environment.list_cache_entries() == initial_entries:
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 0.15))
        os.kill(process.pid, signal.SIGKILL if attempt else signal.SIGINT)
        process.join()
        kill_count += process.exitcode in (-signal.SIGKILL, 130)
    assert kill_count >= 18
    pd.testing.assert_frame_equal(complete_run(process_context, environment), expected_scores, check_exact=True)


def test_concurrent_runs_with_shared_cache_produce_identical_scores(process_context, cold_cache_environment):
    expected_scores = complete_run(process_context, cold_cache_environment)
    shared_cache = cold_cache_environment.temporary_directory / "shared"
    environments = [
        type(cold_cache_environment)(
            cold_cache_environment.input_directory,
            cold_cache_environment.temporary_directory / name,
            shared_cache,
        )
        for name in "ab"
    ]
    processes = [start_run(process_context, environment) for environment in environments]
    for environment, process in zip(environments, processes, strict=True):
        process.join()
        pd.testing.assert_frame_equal(read_scores(environment), expected_scores, check_exact=True)


@pytest.mark.parametrize("max_write_count", [0, 3, 9, 14])
def test_disk_full_aborts_run_without_corrupting_cache(cold_cache_environment, monkeypatch, max_write_count):
    assert cold_cache_environment.invoke_cli(*RUN_ARGV).exit_code == 0
    expected_scores = read_scores(cold_cache_environment)
    cold_cache_environment.cache = cold_cache_environment.temporary_directory / "second"
    original_write_bytes, written_paths = Path.write_bytes, []

    def write_until_disk_full(path, content):
        written_paths.append(path)
        if len(written_paths) <= max_write_count:
            return original_write_bytes(path, content)
        original_write_bytes(path, content[: len(content) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_until_disk_full)
        result = cold_cache_environment.invoke_cli(*RUN_ARGV)
    assert (result.exit_code, "No space left" in result.stderr) == (2, True)
    pd.testing.assert_frame_equal(read_scores(cold_cache_environment), expected_scores)
    assert cold_cache_environment.invoke_cli(*RUN_ARGV).exit_code == 0
    pd.testing.assert_frame_equal(read_scores(cold_cache_environment), expected_scores, check_exact=True)


def test_pruning_deletes_by_last_use_and_keeps_unrelated_directories(cold_cache_environment):
    def invoke_cache_command(*argv):
        return invoke_cli("cache", "--cache", cold_cache_environment.cache, *argv)

    cold_cache_environment.run(detectors=["kd"])
    for entry in cold_cache_environment.list_cache_entries():
        os.utime(entry, (0, 0))
    cold_cache_environment.run(attacks=[])
    for name in ("data/.partial-abcd1234/entry/file", "data/mine/file"):
        (cold_cache_environment.cache / name).parent.mkdir(parents=True)
        (cold_cache_environment.cache / name).write_text("text")
    assert {"leftover", "attack", "total"} <= set(invoke_cache_command().stdout.split())
    with lock_against_pruning(cold_cache_environment.cache):
        assert "a run is using" in invoke_cache_command("--prune").stderr
    invoke_cache_command("--older-than", 1)
    assert {entry.kind for entry in list_entries(cold_cache_environment.cache)} == {
        "data",
        "anatomy",
        "decisions",
        "pictures",
        "behavior",
    }
    invoke_cache_command("--max-size", 0)
    assert cold_cache_environment.list_cache_entries() == {cold_cache_environment.cache / "data/mine"}


USER_FILES = sorted(
    ["data/.partial-download/notes.txt", f"data/{'a' * 64}/manifest.json", f"model/{'b' * 64}", ".locks/door"]
)


def write_user_files(root):
    for name in USER_FILES:
        storage.write_file(root / name, b"{}")


def put_entry(root):
    return CacheStore(root).put("data", "c" * 64, lambda directory: storage.write_file(directory / "a", b"a"))


@pytest.mark.parametrize("argv", [[], ["--prune"], ["--max-size", 0]])
def test_cache_command_rejects_other_directory(tmp_path, argv):
    write_user_files(tmp_path)
    result = invoke_cli("cache", "--cache", tmp_path, *argv)
    assert (result.exit_code, "is not a cache directory" in result.stderr) == (2, True)
    assert storage.list_files(tmp_path) == USER_FILES


def test_pruning_unmarked_cache_keeps_user_files_and_link_targets(tmp_path):
    root, other_entry = tmp_path / "cache", put_entry(tmp_path / "other")
    write_user_files(root)
    (put_entry(root).directory / "notes").write_text("user")
    (root / ".evasion-bench-cache").unlink()
    (root / "scores").symlink_to(other_entry.directory.parent)
    (root / "data" / ("d" * 64)).symlink_to(other_entry.directory)
    assert "Removed 1 entries" in invoke_cli("cache", "--cache", root, "--max-size", 0).stdout
    expected_names = {
        *USER_FILES,
        "scores",
        f"data/{'d' * 64}",
        f"data/{'c' * 64}/notes",
        ".evasion-bench-cache",
    }
    assert set(storage.list_files(root)) == expected_names
    assert CacheStore(tmp_path / "other").get("data", "c" * 64) == other_entry
    assert (put_entry(root).directory / "notes").read_text() == "user"


@pytest.mark.parametrize("option", ["--older-than", "--max-size"])
@pytest.mark.parametrize("value", ["-1", "nan", "inf"])
def test_pruning_rejects_invalid_limit(tmp_path, option, value):
    entry = put_entry(tmp_path)
    result = invoke_cli("cache", "--cache", tmp_path, option, value)
    assert (result.exit_code, f"{option} must be finite" in result.stderr) == (2, True)
    assert entry.directory.exists()
