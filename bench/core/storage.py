"""The only module that writes, renames or deletes files.

A file or a new directory is written to a staging path and then renamed. An existing output directory, which may
also contain the user's files, is updated by `replace_files` through a journal. No deletion follows a symbolic
link. File names are POSIX paths relative to their directory.
"""

import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from .errors import InputError, StorageError

_PARTIAL_PREFIX = ".partial-"
_LOCK_FILE, _STAGING_DIRECTORY, _COMMITTED_DIRECTORY = ".bench-lock", ".bench-staging", ".bench-committed"
_JOURNAL_FILE, _NEW_FILES_DIRECTORY = "journal.json", "files"


@contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    """Re-raise an `OSError` from the context as a `StorageError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot write to {path}: {error.strerror or error}") from error


def list_files(directory: Path) -> list[str]:
    """Return the names of everything but subdirectories under `directory`, without following links."""
    return sorted(
        (parent / name).relative_to(directory).as_posix()
        for parent, _, names in directory.walk()
        for name in names
    )


def is_empty_directory(directory: Path) -> bool:
    """Return whether `directory` is missing, or contains only hidden files and a staging directory."""
    if not directory.is_dir():
        return not os.path.lexists(directory)
    return all(
        path.name == _STAGING_DIRECTORY or (path.name.startswith(".") and path.is_file())
        for path in directory.iterdir()
    )


def _find_link(directory: Path, name: str) -> Path | None:
    """Return the first symbolic link on the path from `directory`, exclusive, to its file `name`."""
    paths = (directory / path for path in (*reversed(Path(name).parents[:-1]), Path(name)))
    return next((path for path in paths if path.is_symlink()), None)


def _is_relative(name: str) -> bool:
    return not Path(name).anchor and ".." not in Path(name).parts


def _is_contained(directory: Path, name: str) -> bool:
    """Return whether `name` stays inside `directory`. Stored names are not trusted."""
    return _is_relative(name) and _find_link(directory, name) is None


def _get_file_id(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _reject_inputs(paths: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Raise `InputError` if one of the existing `paths` is one of `inputs`, or is inside one."""
    inputs_by_id = {_get_file_id(path): path for path in inputs if path.exists()}
    for path in (path for path in paths if path.exists()):
        for candidate in (path, *path.resolve().parents):
            if input_path := inputs_by_id.get(_get_file_id(candidate)):
                raise InputError(f"writing {path} would overwrite the input {input_path}; choose another path")


def _reject_read_only_directory(directory: Path) -> None:
    """Raise `InputError` unless files can be created in `directory`, or in its nearest existing ancestor."""
    existing_path = next(path for path in (directory, *directory.parents) if os.path.lexists(path))
    try:
        tempfile.TemporaryFile(dir=existing_path).close()
    except OSError as error:
        raise InputError(f"cannot write to {directory}: {error.strerror}") from None


def validate_output_file(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Raise `InputError` if the file `path` is read-only, or if writing it would overwrite one of `inputs`."""
    _reject_inputs([path], inputs)
    if path.exists() and not os.access(path, os.W_OK):
        raise InputError(f"cannot write to {path}: the file is read-only")


def validate_replacement(directory: Path, names: Iterable[str], inputs: Iterable[Path] = ()) -> None:
    """Raise `InputError` unless the files `names` in `directory` can be replaced.

    They must be in writable directories, must not be reached through a link, and must not be among `inputs`.
    """
    paths = []
    for name in names:
        if link := _find_link(directory, name):
            raise InputError(
                f"{link} is a symbolic link, which is neither followed nor replaced; "
                "remove the link or choose another output directory"
            )
        paths.append(directory / name)
    _reject_inputs(paths, inputs)
    for parent in {directory, *(path.parent for path in paths)}:
        _reject_read_only_directory(parent)


def _make_partial_path(parent: Path) -> Path:
    return parent / f"{_PARTIAL_PREFIX}{uuid.uuid4().hex}"


def is_partial_directory(path: Path) -> bool:
    """Return whether `path` is a directory from `create_temporary_directory`, or a 0.3.0 staging directory."""
    if path.is_symlink() or not path.is_dir() or not path.name.startswith(_PARTIAL_PREFIX):
        return False
    suffix = path.name.removeprefix(_PARTIAL_PREFIX)
    return bool(re.fullmatch("[0-9a-f]{32}", suffix)) or (len(suffix) == 8 and (path / "entry").is_dir())


def delete_partial_directory(path: Path) -> None:
    """Delete the directory `path` with its content if `is_partial_directory` is true for it."""
    if is_partial_directory(path):
        shutil.rmtree(path)


@contextmanager
def create_temporary_directory(parent: Path | None = None) -> Iterator[Path]:
    """Yield a new private directory in `parent` or in the system's temporary directory, then delete it."""
    directory = _make_partial_path(parent or Path(tempfile.gettempdir()))
    try:
        with wrap_write_errors(directory.parent):
            directory.mkdir(0o700, parents=True)
        yield directory
    finally:
        with suppress(OSError):
            delete_partial_directory(directory)


@contextmanager
def stage_file(path: Path) -> Iterator[Path]:
    """Yield a staging path that replaces the file `path`, with the same mode, if the context succeeds.

    Missing directories are created. A link is kept, and its target is replaced. A device or a named pipe
    cannot be replaced, so it is yielded itself.
    """
    with wrap_write_errors(path):
        if path.exists() and not path.is_file():
            yield path
            return
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        staging_path = _make_partial_path(target.parent)
        try:
            if target.exists():
                staging_path.touch(0o600)
            yield staging_path
            _copy_mode(target, staging_path)
            staging_path.replace(target)
        finally:
            staging_path.unlink(missing_ok=True)


def write_file(path: Path, content: bytes) -> None:
    """Create or replace the file `path` with `content`, as `stage_file` describes."""
    with stage_file(path) as staging_path:
        staging_path.write_bytes(content)


def _copy_mode(old_path: Path, new_path: Path) -> None:
    with suppress(FileNotFoundError):
        shutil.copymode(old_path, new_path)


@contextmanager
def create_atomically(path: Path) -> Iterator[Path]:
    """Yield a staging path for a file or a directory, which is renamed to `path` if the context succeeds.

    Raise `InputError` if `path` exists, also as a dangling link.
    """
    with create_temporary_directory(path.parent) as temporary_directory, wrap_write_errors(path):
        yield temporary_directory / path.name
        if os.path.lexists(path):
            raise InputError(f"output path {path} exists already")
        (temporary_directory / path.name).rename(path)


@contextmanager
def stage_entry(directory: Path, is_valid: Callable[[], object]) -> Iterator[Path]:
    """Yield a staging directory that becomes the cache entry `directory` if the context succeeds.

    An existing entry is kept if `is_valid()` is true, because another process committed first. Otherwise its
    files are overwritten one by one; readers verify an entry's digests, so they reject a partial update.
    """
    with create_temporary_directory(directory.parent) as temporary_directory:
        staging_directory = temporary_directory / "entry"
        with wrap_write_errors(directory):
            staging_directory.mkdir()
        yield staging_directory
        with wrap_write_errors(directory):
            try:
                staging_directory.rename(directory)
            except NotADirectoryError:
                directory.unlink()
                staging_directory.rename(directory)
            except OSError:
                if not is_valid():
                    _move_files(staging_directory, directory, list_files(staging_directory))


def update_modification_time(path: Path) -> None:
    """Set the modification time of `path` to the current time, unless `path` is read-only."""
    with suppress(OSError):
        os.utime(path)


def _move_files(source_directory: Path, directory: Path, names: Iterable[str]) -> None:
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (source_directory / name).replace(directory / name)


def _unlink_files(directory: Path, names: Iterable[str]) -> None:
    for name in names:
        if _is_contained(directory, name) and (directory / name).is_file():
            (directory / name).unlink(missing_ok=True)


def _delete_empty_parents(directory: Path, names: Iterable[str]) -> None:
    parents = {parent for name in names for parent in Path(name).parents[:-1]}
    for parent in sorted(parents, reverse=True):
        if _is_contained(directory, parent.as_posix()):
            with suppress(OSError):
                (directory / parent).rmdir()


def delete_files(directory: Path, names: Sequence[str]) -> None:
    """Delete the regular files `names` in order, and the subdirectories of `directory` that become empty.

    A name that leaves `directory` or passes through a link is skipped.
    """
    with wrap_write_errors(directory):
        _unlink_files(directory, names)
        _delete_empty_parents(directory, names)


@contextmanager
def replace_files(
    directory: Path, list_old_files: Callable[[Path], Sequence[str]], marker: str, inputs: Iterable[Path] = ()
) -> Iterator[Path]:
    """Yield a staging directory whose files replace the old output in `directory` if the context succeeds.

    Other files, and the modes of directories and replaced files, are kept. One rename commits the replacement:
    before it the old output is intact, and after it `recover_directory` can complete the new output.

    Args:
        directory: The output directory. It is created if it is missing.
        list_old_files: Returns the names of the old output's files in a directory, or raises `InputError`.
        marker: The file by which readers recognize an output. It is absent while the output is incomplete.
        inputs: Files and directories that must not be overwritten.
    """
    with wrap_write_errors(directory):
        directory = directory.resolve()
        is_new = not directory.exists()
        directory.mkdir(parents=True, exist_ok=True)
        try:
            with _lock_directory(directory):
                _complete_replacement(directory)
                old_names = [name for name in list_old_files(directory) if _is_relative(name)]
                staging_directory = directory / _STAGING_DIRECTORY / _NEW_FILES_DIRECTORY
                try:
                    staging_directory.mkdir(parents=True)
                    yield staging_directory
                    _commit_replacement(directory, old_names, marker, inputs)
                    _complete_replacement(directory)
                except BaseException:
                    _complete_replacement(directory)
                    raise
        finally:
            if is_new:
                with suppress(OSError):  # It succeeds only if nothing was written.
                    directory.rmdir()


def recover_directory(directory: Path) -> None:
    """Complete a `replace_files` in `directory` that was killed, or wait for one that is in progress.

    Call this before reading `directory`.
    """
    if os.path.lexists(directory / _COMMITTED_DIRECTORY):
        with wrap_write_errors(directory), _lock_directory(directory):
            _complete_replacement(directory)


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    with FileLock(directory / _LOCK_FILE):
        try:
            yield
        finally:
            with suppress(OSError):  # A waiting process detects the deletion and creates a new lock file.
                (directory / _LOCK_FILE).unlink()


def _commit_replacement(directory: Path, old_names: Sequence[str], marker: str, inputs: Iterable[Path]) -> None:
    """Validate the staged files, write the journal, and rename the staging directory."""
    staging_directory = directory / _STAGING_DIRECTORY / _NEW_FILES_DIRECTORY
    new_names = sorted(list_files(staging_directory), key=lambda name: name == marker)
    validate_replacement(directory, [*old_names, *new_names], inputs)
    for name in new_names:
        if (path := directory / name).exists() and not (name in old_names and path.is_file()):
            raise InputError(f"{path} is not part of the previous output; move it or choose another directory")
        _copy_mode(path, staging_directory / name)
    journal = {"old": [marker, *old_names], "new": new_names}
    (staging_directory.parent / _JOURNAL_FILE).write_text(json.dumps(journal))
    staging_directory.parent.rename(directory / _COMMITTED_DIRECTORY)


def _complete_replacement(directory: Path) -> None:
    """Apply the committed journal of `directory`, if any, and delete the staging directory. It is idempotent.

    All old files are deleted before the first new file is moved, so `directory` never contains both.
    """
    staging_directory, committed_directory = directory / _STAGING_DIRECTORY, directory / _COMMITTED_DIRECTORY
    if committed_directory.is_dir():
        try:
            journal = json.loads((committed_directory / _JOURNAL_FILE).read_bytes())
            old_names, new_names = journal["old"], journal["new"]
        except ValueError, KeyError, TypeError:
            raise OSError(f"{committed_directory / _JOURNAL_FILE} is damaged") from None
        prefix = f"{_COMMITTED_DIRECTORY}/{_NEW_FILES_DIRECTORY}"
        for name in new_names:
            if not (_is_contained(directory, name) and _is_contained(directory, f"{prefix}/{name}")):
                raise OSError(f"the journal in {committed_directory} names {name}, which is outside it")
        pending_names = [name for name in new_names if (directory / prefix / name).exists()]
        if pending_names == new_names:
            _unlink_files(directory, old_names)
        _move_files(directory / prefix, directory, pending_names)
        _delete_empty_parents(directory, old_names)
        committed_directory.rename(staging_directory)
    if staging_directory.exists():
        shutil.rmtree(staging_directory)
