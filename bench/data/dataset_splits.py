"""Partitioning of a raw dataset into the protocol's four splits, and loading of those splits from the cache."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from ..cache.cache_store import CacheEntry
from ..core import storage
from ..core.errors import InputError
from ..core.file_io import TENSORS_FILE, read_json, write_json, write_tensors
from ..core.task import Task
from .near_duplicates import compute_digests, find_copies
from .raw_dataset import Stream
from .resolver import DatasetReference
from .split import Split, read_rows
from .transforms import MAX_SIDE, ImageFormat

SPLIT_NAMES = ("training", "tuning", "calibration", "evaluation")
HELD_OUT_FRACTION = 0.3
"""The fraction of images that is excluded from training if the dataset has no test split."""
MAX_CLASSES = 10_000
_METADATA_FILE = "data.json"


@dataclass(frozen=True)
class DatasetSplits:
    """The four splits of a cached dataset, with its metadata."""

    directory: Path
    digest: str
    task: Task
    class_names: list[str]
    class_ids: list[str]
    has_test: bool
    duplicate_count: int
    training: Split
    tuning: Split
    calibration: Split
    evaluation: Split

    @classmethod
    def open(cls, entry: CacheEntry, device: torch.device) -> DatasetSplits:
        """Return the splits stored in `entry`. They load their images onto `device`."""
        metadata, tensors = read_json(entry.directory / _METADATA_FILE), entry.load_tensors()
        task = Task(shape=metadata.pop("shape"), classes=len(metadata["class_names"]))
        splits = {}
        for name in SPLIT_NAMES:
            labels, ids = tensors[f"{name}.labels"], tensors[f"{name}.ids"]
            path = entry.directory / f"{name}.u8"
            splits[name] = Split(task, labels, ids, torch.arange(len(ids)), path, entry.digest + name, device)
        return cls(entry.directory, entry.digest, task, **metadata | splits)


class _SpooledStream:
    """The images of `stream`, converted to `image_format` and written to `path` for random access."""

    def __init__(
        self, stream: Stream, image_format: ImageFormat, path: Path, shape: tuple[int, ...] = ()
    ) -> None:
        self.path, self.shape = path, shape
        self.hashes: list[bytes] = []
        labels: list[int] = []
        digests = []
        with storage.stage_file(path) as staging_path, staging_path.open("wb") as file:
            for raw_images, batch_labels in stream:
                images = image_format.resize_and_crop(raw_images)
                self.shape = self.shape or images.shape[1:]
                if images.shape[1:] != self.shape:
                    raise InputError(
                        f"image {len(labels)} of the {path.name} split has shape {images.shape[1:]}, "
                        f"but previous images have shape {self.shape}; pass --size to resize all images"
                    )
                if max(self.shape) > MAX_SIDE:
                    raise InputError(
                        f"image height and width must be at most {MAX_SIDE} pixels, got shape {self.shape}; "
                        "pass --size to resize the images"
                    )
                for image in images:
                    file.write(image_bytes := image.tobytes())
                    self.hashes.append(hashlib.sha256(image_bytes).digest()[:12])
                digests.append(compute_digests(images))
                labels += batch_labels.tolist()
        if not labels:
            raise InputError(f"the {path.name} split contains no images")
        self.labels, self.digests = np.array(labels), np.concatenate(digests)
        # The permutation is independent of the run's seed, so runs with different seeds use the same images.
        self.permutation = np.random.default_rng(0).permutation(len(labels))

    def copy_rows(self, rows: NDArray[np.int64], output_path: Path) -> None:
        """Write the images at the indices `rows` to `output_path` as raw uint8."""
        batch_size = max(1, (1 << 22) // int(np.prod(self.shape)))
        with storage.stage_file(output_path) as staging_path, staging_path.open("wb") as file:
            for start in range(0, len(rows), batch_size):
                file.write(read_rows(self.path, self.shape, rows[start : start + batch_size]).data)


def split_dataset(reference: DatasetReference, image_format: ImageFormat, output_directory: Path) -> None:
    """Read the dataset `reference`, convert it to `image_format` and write its splits to `output_directory`.

    The deduplicated held-out images are divided among tuning, calibration and evaluation in the ratio 1:2:7.
    Exact and re-encoded copies of a training image or of another held-out image count as duplicates.
    """
    with storage.create_temporary_directory(output_directory.parent) as temporary_directory:
        dataset = reference.read(temporary_directory)
        if image_format.size is None and dataset.infer_size:
            image_format = image_format._replace(size=dataset.infer_size())
        train = test = _SpooledStream(dataset.train, image_format, temporary_directory / "train")
        if dataset.test is None:
            held_out_count = round(HELD_OUT_FRACTION * len(train.permutation))
            held_out_rows, training_rows = np.split(train.permutation, [held_out_count])
        else:
            test = _SpooledStream(dataset.test, image_format, temporary_directory / "test", train.shape)
            held_out_rows, training_rows = test.permutation, train.permutation
        seen_hashes = {train.hashes[row] for row in training_rows}
        is_copy = np.logical_or(*find_copies(test.digests[held_out_rows], train.digests[training_rows]))
        unique_rows = []
        for row in held_out_rows[~is_copy]:
            if test.hashes[row] not in seen_hashes:
                seen_hashes.add(test.hashes[row])
                unique_rows.append(row)
        if len(unique_rows) < 10:
            raise InputError(
                f"only {len(unique_rows)} of the {len(held_out_rows)} held-out images differ from the training "
                "images and from each other; at least 10 are required"
            )
        boundaries = [len(unique_rows) // 10, len(unique_rows) * 3 // 10]
        split_rows = [training_rows, *np.split(np.array(unique_rows), boundaries)]
        tensors = {}
        for name, stream, rows in zip(SPLIT_NAMES, (train, test, test, test), split_rows, strict=True):
            stream.copy_rows(rows, output_directory / f"{name}.u8")
            tensors[f"{name}.labels"] = torch.from_numpy(stream.labels[rows])
            tensors[f"{name}.ids"] = torch.from_numpy(rows)
    class_count = 1 + int(max(train.labels.max(), test.labels.max()))
    if not 2 <= class_count <= MAX_CLASSES:
        raise InputError(
            f"the dataset must have 2 to {MAX_CLASSES:,} classes, but its maximum label is {class_count - 1}"
        )
    class_names = list(dataset.class_names or map(str, range(class_count)))
    if len(class_names) < class_count:
        raise InputError(
            f"the maximum label is {class_count - 1}, but the dataset has only {len(class_names)} class names"
        )
    write_tensors(output_directory / TENSORS_FILE, tensors)
    metadata = {
        "shape": train.shape,
        "class_names": class_names,
        "class_ids": list(dataset.class_ids or class_names),
        "has_test": dataset.test is not None,
        "duplicate_count": len(held_out_rows) - len(unique_rows),
    }
    write_json(output_directory / _METADATA_FILE, metadata)
