"""Tests of recording the files that code reads, and of detecting changes to them."""

import json
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch

import bench
from bench.cache import observation as observation_module
from bench.cache.observation import find_changed_files, observe_files


def write_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text("1")
    return [directory / name for name in names]


def list_file_names(observation):
    return sorted(Path(path).name for path in observation.files)


def test_changed_appeared_and_vanished_files_are_reported(tmp_path):
    paths = write_files(tmp_path, "changed", "vanished", "rewritten")
    with observe_files() as observation, suppress(FileNotFoundError):
        for path in [*paths, tmp_path / "appeared"]:
            path.read_text()
    files = json.loads(json.dumps(observation.files))
    assert find_changed_files(files) == {}
    paths[0].write_text("2")
    paths[1].unlink()
    write_files(tmp_path, "rewritten", "appeared")
    expected_changes = {str(tmp_path / name): name for name in ("changed", "vanished", "appeared")}
    assert find_changed_files(files) == expected_changes


def test_only_user_inputs_are_recorded(tmp_path):
    paths = write_files(tmp_path, "input", "cache/entry", "site-packages/library.py")
    os.mkfifo(tmp_path / "pipe")
    with observe_files([tmp_path / "cache"]) as observation:
        for path in (*paths, json.__file__, torch.__file__, bench.__file__, os.devnull):
            Path(path).read_bytes()
        write_files(tmp_path, "output")[0].read_text()
        os.close(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK))
    write_files(tmp_path, "later")[0].read_text()
    assert list_file_names(observation) == ["input", "pipe"]
    assert observation.files[str(tmp_path / "pipe")].digest is None


def test_import_of_user_module_is_recorded_but_reads_of_library_import_are_not(tmp_path, monkeypatch):
    settings_path, library_path = write_files(tmp_path, "settings", "site-packages/observed_library.py")
    library_path.write_text(f"open({str(settings_path)!r}).close()")
    write_files(tmp_path, "observed_module.py")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(library_path.parent)
    with observe_files() as observation:
        for name in ("observed_library", "observed_module"):
            __import__(name)
            del sys.modules[name]
    assert list_file_names(observation) == ["observed_module.py"]


def test_nested_observations_and_threads_record_separate_files(tmp_path):
    outer_path, inner_path, child_path, unrelated_path = write_files(tmp_path, "a", "b", "c", "d")
    with ThreadPoolExecutor(1) as earlier_pool:
        earlier_pool.submit(int).result()
        with observe_files() as outer_observation:
            outer_path.read_text()
            with observe_files() as inner_observation:
                inner_path.read_text()
                (thread := threading.Thread(target=child_path.read_text)).start()
                thread.join()
                earlier_pool.submit(unrelated_path.read_text).result()
    assert list_file_names(outer_observation) == ["a", "b", "c"]
    assert list_file_names(inner_observation) == ["b", "c"]


def test_unchanged_file_is_not_hashed_again(tmp_path, monkeypatch):
    (path,) = write_files(tmp_path, "large")
    time.sleep(0.1 if path.stat().st_ctime_ns % 10**9 else 2.1)
    with observe_files() as observation:
        path.read_text()
    observation_module._hash_file_version.cache_clear()
    with monkeypatch.context() as patch:
        patch.delattr(observation_module, "hash_file")
        assert find_changed_files(observation.files) == {}
    status = path.stat()
    path.write_text("2")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert find_changed_files(observation.files) == {str(path): "changed"}
