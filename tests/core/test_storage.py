"""Tests of the module that writes and deletes files."""

import ast
import itertools
import json
import os
import re
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import bench
from bench.core import storage
from bench.core.errors import InputError, StorageError

OLD_FILES = {"marker": "old", "a/kept": "old", "b/stale": "old"}
NEW_FILES = {"marker": "new", "a/kept": "new", "c/added": "new"}
USER_FILES = {"notes": "user", "a/notes": "user"}


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def read_files(directory):
    names = [name for name in storage.list_files(directory) if not name.startswith(".bench-")]
    return {name: (directory / name).read_text() for name in names}


def replace_output(directory, files=NEW_FILES, old_names=tuple(OLD_FILES), inputs=()):
    with storage.replace_files(directory, lambda _: old_names, "marker", inputs) as staging_directory:
        write_files(staging_directory, files)


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def output_directory(tmp_path):
    write_files(tmp_path / "out", OLD_FILES | USER_FILES)
    return tmp_path / "out"


def interrupt_replacement(directory, monkeypatch, operation_index, snapshot_directory):
    """Interrupt before the file operation `operation_index`, and return whether there is such an operation.

    `snapshot_directory` receives the state that a kill at the same point would leave.
    """
    counter = itertools.count()

    def wrap_operation(operation):
        def run_operation(*arguments, **options):
            if next(counter) == operation_index:
                shutil.copytree(directory, snapshot_directory)
                raise KeyboardInterrupt
            return operation(*arguments, **options)

        return run_operation

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink", "rmdir", "mkdir"):
            patch.setattr(os, name, wrap_operation(getattr(os, name)))
        try:
            replace_output(directory)
        except KeyboardInterrupt:
            return True
    return False


def test_interrupt_or_kill_at_any_operation_leaves_one_complete_output(tmp_path, monkeypatch):
    complete_outputs, recovered_markers = (OLD_FILES | USER_FILES, NEW_FILES | USER_FILES), set()
    for index in itertools.count():
        interrupted, killed, rewritten = (tmp_path / f"{name}-{index}" for name in ("int", "kill", "rewrite"))
        write_files(interrupted, OLD_FILES | USER_FILES)
        if not interrupt_replacement(interrupted, monkeypatch, index, killed):
            break
        assert read_files(interrupted) in complete_outputs
        files = read_files(killed)
        assert not {"old", "new"} <= set(files.values())
        assert files in complete_outputs or "marker" not in files
        shutil.copytree(killed, rewritten)
        storage.recover_directory(killed)
        assert read_files(killed) in complete_outputs
        recovered_markers.add((files.get("marker"), read_files(killed)["marker"]))
        replace_output(rewritten, old_names=[*OLD_FILES, *NEW_FILES])
        assert storage.list_files(rewritten) == sorted(NEW_FILES | USER_FILES)
    assert recovered_markers == {("old", "old"), ("old", "new"), (None, "new"), ("new", "new")}


def test_concurrent_replacements_do_not_mix(tmp_path):
    def write_version(version):
        replace_output(tmp_path, dict.fromkeys(NEW_FILES, str(version)), list(NEW_FILES))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_version, range(24)))
    assert storage.list_files(tmp_path) == sorted(NEW_FILES)
    assert len(set(read_files(tmp_path).values())) == 1


def test_replacement_keeps_modes_and_deletes_empty_directories(output_directory):
    modes = {".": 0o700, "a": 0o750, "a/kept": 0o600}
    for name, mode in modes.items():
        (output_directory / name).chmod(mode)
    replace_output(output_directory)
    assert {name: get_mode(output_directory / name) for name in modes} == modes
    assert sorted(path.name for path in output_directory.iterdir()) == ["a", "c", "marker", "notes"]


@pytest.mark.parametrize("name", ["a", "b", "a/kept"])
def test_replacement_rejects_link(output_directory, tmp_path, name):
    (output_directory / name).rename(tmp_path / "target")
    (output_directory / name).symlink_to(tmp_path / "target")
    with pytest.raises(InputError, match="symbolic link"):
        replace_output(output_directory)
    assert {name: (output_directory / name).read_text() for name in OLD_FILES} == OLD_FILES


@pytest.mark.parametrize("name", ["link", "hard-link", "out/a/../b/stale", "out/b"])
def test_replacement_rejects_input_in_any_spelling(output_directory, tmp_path, name):
    (tmp_path / "link").symlink_to(output_directory / "a/kept")
    (tmp_path / "hard-link").hardlink_to(output_directory / "a/kept")
    with pytest.raises(InputError, match="would overwrite the input"):
        replace_output(output_directory, inputs=[tmp_path / name])
    assert read_files(output_directory) == OLD_FILES | USER_FILES


def test_replacement_rejects_collision_with_user_file(output_directory):
    with pytest.raises(InputError, match="not part of the previous output"):
        replace_output(output_directory, NEW_FILES | {"notes": "new"})
    assert read_files(output_directory) == OLD_FILES | USER_FILES


def test_stored_names_cannot_delete_outside_directory(output_directory, tmp_path):
    write_files(tmp_path, {"outside/file": "user"})
    (output_directory / "link").symlink_to(tmp_path / "outside")
    names = ["../outside/file", str(tmp_path / "outside/file"), "link/file"]
    storage.delete_files(output_directory, names)
    write_files(output_directory, {".bench-committed/journal.json": json.dumps({"old": names, "new": []})})
    storage.recover_directory(output_directory)
    assert (tmp_path / "outside/file").read_text() == "user"


def test_write_file_keeps_link_mode_and_content_after_failure(tmp_path):
    write_files(tmp_path, {"file": "old"})
    (tmp_path / "file").chmod(0o640)
    (tmp_path / "link").symlink_to("file")

    def write_until_disk_full():
        with storage.stage_file(tmp_path / "link") as staging_path:
            staging_path.write_text("partial")
            raise OSError("disk full")

    with pytest.raises(StorageError, match="disk full"):
        write_until_disk_full()
    assert read_files(tmp_path) == {"file": "old", "link": "old"}
    storage.write_file(tmp_path / "link", b"new")
    assert (read_files(tmp_path), get_mode(tmp_path / "file")) == ({"file": "new", "link": "new"}, 0o640)


def test_write_file_does_not_replace_named_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as stream:
        storage.write_file(pipe, b"content")
        assert (stream.read(), pipe.is_fifo()) == (b"content", True)


WRITE_CALL_PATTERN = re.compile(
    r"(shutil|tempfile)\.(?!gettempdir)\w+|(np|numpy|torch)\.save\w*"
    r"|os\.(remove|removedirs|renames|replace|makedirs|open|utime)"
    r"|(.*\.)?(unlink|rmdir|rmtree|rename|mkdir|mkdtemp|touch|chmod|truncate|symlink_to|hardlink_to|move|move_into"
    r"|copy_into|copyfile|copytree|write_text|write_bytes|save_file|tofile|open_memmap|extract|extractall"
    r"|TemporaryDirectory|NamedTemporaryFile)"
)


def is_write_call(call):
    name, keywords = ast.unparse(call.func), {keyword.arg: keyword.value for keyword in call.keywords}
    match name.rpartition(".")[2]:
        case "open":
            arguments = [*call.args, *keywords.values()]
            return any(re.fullmatch(r"'[rbt]*[wax+][bt+]*'", ast.unparse(argument)) for argument in arguments)
        case "replace":  # `Path.replace` has one argument, and `str.replace` has two.
            return name == "os.replace" or ("." in name and len(call.args) == 1 and not keywords)
        case "to_csv" | "to_parquet" | "to_json":
            return bool(call.args)
        case "rename" if keywords:  # `DataFrame.rename`
            return False
    return bool(WRITE_CALL_PATTERN.fullmatch(name))


def find_direct_writes(source):
    """Return the calls in `source` that change files, unless they use a path that `storage` provides."""
    calls = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call) and is_write_call(node)]
    return [text for call in calls if not STAGED_CALL_PATTERN.search(text := ast.unparse(call))]


STAGED_CALL_PATTERN = re.compile(r"^staging_path\.(open|write_)|^archive\.extract\(.*, temporary_directory\)$")


@pytest.mark.parametrize(
    "source", ["p.unlink()", "p.replace(q)", "open(p, mode='ab')", "shutil.move(p, q)", "table.to_csv(p)"]
)
def test_source_scan_detects_direct_write(source):
    assert find_direct_writes(f"{source}; p.open('rb'); text.replace('a', 'b')") == [source]


def test_only_storage_module_changes_files():
    root = Path(bench.__file__).parent
    modules = {path.relative_to(root).as_posix(): path for path in root.rglob("*.py")}
    names = modules.keys() - {"core/storage.py"}
    assert {name: calls for name in names if (calls := find_direct_writes(modules[name].read_text()))} == {}
