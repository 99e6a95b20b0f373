"""Implements `bench scan` and `bench recalibrate`, which apply a guard to image files."""

import csv
import io
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..core import storage
from ..core.csv_escaping import escape_cell
from ..core.errors import InputError, PluginError, format_exception
from ..core.task import Task
from ..data.decoding import Decoder
from ..data.image_folder import list_image_files
from ..data.raw_dataset import Pixels
from ..data.transforms import ImageFormat
from .runtime import Guard

COLUMNS = ("file", "label", "class", "score", "flag", "error")
"""The header of a scan's CSV output."""


class ScanInput(NamedTuple):
    """A file to scan, or a directory whose files cannot be listed."""

    path: Path
    name: str
    """The path relative to the scanned directory, with bytes that are not UTF-8 escaped."""
    error: str = ""
    """The reason why the directory `path` cannot be listed."""


class ScanRow(NamedTuple):
    """The values of `COLUMNS` for one file. The defaults are those of a file that has no score."""

    file: str
    label: int | None = None
    class_name: str | None = None
    score: float | None = None
    flag: bool = True
    """True also if the file has no score, so that a reader that ignores `error` does not accept the file."""
    error: str = ""


def list_scan_inputs(root: Path, output_file: Path | None = None) -> list[ScanInput]:
    """Return every file under the directory `root`, or `root` itself if it is not a directory.

    Links are followed. A previous scan at `output_file` is omitted, because this scan replaces it.
    """

    def make_input(path: Path, error: str = "") -> ScanInput:
        name = path.name or "." if path == root else path.relative_to(root).as_posix()
        return ScanInput(path, os.fsencode(name).decode(errors="backslashreplace"), error)

    if not os.path.lexists(root):
        raise InputError(f"{root}: no such file or directory")
    previous_scan = output_file.resolve() if output_file and _is_scan_output(output_file) else None
    inputs, stack = [], [(root, frozenset[Path]())]
    while stack:
        path, ancestors = stack.pop()
        if not path.is_dir():
            if path == root or not previous_scan or path.parent.resolve() / path.name != previous_scan:
                inputs.append(make_input(path))
        elif (directory := path.resolve()) in ancestors:
            inputs.append(make_input(path, "is a link to a directory that contains it"))
        else:
            try:
                children = sorted(path.iterdir(), key=lambda child: (child.stem, child.name), reverse=True)
            except OSError as error:
                inputs.append(make_input(path, f"is not a readable directory: {error.strerror}"))
            else:
                ancestors |= {directory, *directory.parents}
                stack += [(child, ancestors) for child in children]
    if not inputs:
        raise InputError(f"{root} contains no files")
    return inputs


def list_calibration_files(path: Path) -> list[Path]:
    """Return the image files under the directory `path`, or `[path]` if it is a file."""
    if not path.exists():
        raise InputError(f"{path}: no such file or directory")
    try:
        files = list_image_files(path) if path.is_dir() else [path]
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    if not files:
        raise InputError(f"{path} contains no image files")
    return files


def _load_image(guard: Guard, file: Path, source_name: str) -> Pixels:
    channels, height, width = guard.facts.shape
    image = Decoder(channels == 1).decode(file, source_name)
    return ImageFormat((height, width), channels).resize_and_crop(image[None])[0]


def _split_into_batches[T](guard: Guard, items: Iterable[T]) -> Iterator[Sequence[T]]:
    return batched(items, Task(shape=guard.facts.shape, classes=2).batch_size, strict=False)


def load_batches(guard: Guard, files: Sequence[Path]) -> Iterator[Pixels]:
    """Return an iterator over batches of `files`, resized and cropped to the image shape of `guard`."""
    return (
        np.stack([_load_image(guard, file, str(file)) for file in batch_files])
        for batch_files in _split_into_batches(guard, files)
    )


def scan_files(guard: Guard, inputs: Sequence[ScanInput]) -> tuple[list[ScanRow], list[str]]:
    """Apply `guard` to `inputs`. Return one row for each, and the distinct messages of the guard's failures."""
    rows: dict[ScanInput, ScanRow] = {}
    failures: list[str] = []

    def score_images(images: dict[ScanInput, Pixels]) -> None:
        try:
            guard_output = guard(np.stack(list(images.values())))
        except PluginError as error:
            if len(images) > 1:  # Retry each image, so that only those that cause the failure lose their score.
                for scan_input, image in images.items():
                    score_images({scan_input: image})
                return
            # The row omits the plugin's message, which can contain private paths.
            (scan_input,) = images
            cause = type(error.__cause__ or error).__name__
            rows[scan_input] = ScanRow(scan_input.name, error=f"the guard failed on {scan_input.name}: {cause}")
            failures.append(format_exception(error))
            return
        columns = (column.tolist() for column in guard_output)
        for scan_input, label, score, flag in zip(images, *columns, strict=True):
            rows[scan_input] = ScanRow(scan_input.name, label, guard.facts.class_names[label], score, flag)

    for batch_inputs in _split_into_batches(guard, inputs):
        images = {}
        for scan_input in batch_inputs:
            try:
                if scan_input.error:
                    raise InputError(f"{scan_input.name} {scan_input.error}")
                images[scan_input] = _load_image(guard, scan_input.path, scan_input.name)
            except InputError as error:
                rows[scan_input] = ScanRow(scan_input.name, error=str(error))
        if images:
            score_images(images)
    return [rows[scan_input] for scan_input in inputs], list(dict.fromkeys(failures))


def format_csv(rows: Iterable[ScanRow]) -> bytes:
    """Return `rows` with a header as UTF-8 CSV."""
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows([COLUMNS, *(map(escape_cell, row) for row in rows)])
    return buffer.getvalue().encode(errors="backslashreplace")


def check_destination(file: Path, inputs: Iterable[Path]) -> None:
    """Raise `InputError` unless `file` is new, empty or a previous scan's output, and is not one of `inputs`.

    Call this before scanning, so that an invalid path fails early.
    """
    if not file.parent.is_dir():
        raise InputError(f"--out {file}: no such directory {file.parent}")
    storage.validate_output_file(file, inputs)
    if file.is_dir() or (file.is_file() and file.stat().st_size and not _is_scan_output(file)):
        raise InputError(f"--out {file} exists and is not the output of a scan; choose another file")


def _is_scan_output(file: Path) -> bool:
    if not file.is_file() or not os.access(file, os.R_OK):
        return False
    with file.open("rb") as stream:
        return stream.readline(1000) == format_csv([])
