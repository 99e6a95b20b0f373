"""Reader for the ImageFolder layout: `ROOT/CLASS/IMAGE`, or the same under `ROOT/train` and `ROOT/test`."""

import os
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..core.errors import InputError
from ..core.hashing import hash_file, hash_values
from .decoding import Decoder, find_most_common_size
from .raw_dataset import RawDataset, Stream

LabeledPaths = Sequence[tuple[Path, int]]
# HEIC and HEIF are listed so that such files raise an error if Pillow has no plugin for them.
_IMAGE_SUFFIXES = frozenset(
    f".{name}"
    for name in "png jpg jpeg jpe jfif bmp gif tif tiff webp avif ppm pgm pbm heic heif".split()  # noqa: SIM905
)
_TRAIN_NAMES, _TEST_NAMES = ("train", "training"), ("test", "testing", "val", "valid", "validation")


def _normalize_name(path: Path) -> str:
    """Return the name of `path` in Unicode NFC, because macOS stores accented characters decomposed."""
    return unicodedata.normalize("NFC", os.fsencode(path.name).decode(errors="replace"))


def _list_visible_entries(directory: Path) -> list[Path]:
    """Return the entries of `directory`, except hidden and metadata entries, sorted by stem and then name."""
    entries = (
        path for path in directory.iterdir() if path.name[0] != "." and path.name not in ("__MACOSX", "@eaDir")
    )
    return sorted(entries, key=lambda path: (_normalize_name(Path(path.stem)), _normalize_name(path)))


def _has_subdirectory(directory: Path) -> bool:
    return any(path.is_dir() for path in _list_visible_entries(directory))


def list_image_files(directory: Path, ancestors: frozenset[Path] = frozenset()) -> list[Path]:
    """Return the image files at any depth under `directory`, in an order independent of their extensions.

    Subdirectories that resolve to one of `ancestors` are skipped, because symbolic links can form cycles.
    """
    image_paths: list[Path] = []
    for path in _list_visible_entries(directory):
        if path.is_dir():
            if path.resolve() not in ancestors:
                image_paths += list_image_files(path, ancestors | {directory.resolve()})
        elif path.suffix.lower() in _IMAGE_SUFFIXES:
            if path.exists() and not path.is_file():
                raise InputError(f"image {path} is not a regular file")
            image_paths.append(path)
    return image_paths


@dataclass(frozen=True)
class ImageFiles:
    """A dataset of labeled image files that have not been decoded."""

    train: LabeledPaths
    test: LabeledPaths | None
    class_names: Sequence[str]
    class_ids: Sequence[str]

    def compute_digest(self) -> str:
        """Return the digest of the file contents, labels, class names and class IDs."""
        labeled_digests = [
            [(hash_file(path), label) for path, label in split or ()] for split in (self.train, self.test)
        ]
        return hash_values(labeled_digests, self.class_names, self.class_ids)

    def read_dataset(self) -> RawDataset:
        """Return a `RawDataset` that decodes the files during iteration."""
        files = [(path, str(path)) for path, _ in (*self.train, *(self.test or ()))]
        decoder = Decoder.infer_color_mode(files)

        def stream_images(split: LabeledPaths) -> Stream:
            return ((decoder.decode(path, str(path))[None], np.array([label])) for path, label in split)

        train = stream_images(self.train)
        test = None if self.test is None else stream_images(self.test)
        return RawDataset(train, test, self.class_names, self.class_ids, lambda: find_most_common_size(files))


def _list_images_by_class(directory: Path) -> dict[str, list[Path]]:
    """Return the image files in each subdirectory of `directory`, by class name."""
    entries = _list_visible_entries(directory)
    images_by_class = {_normalize_name(path): list_image_files(path) for path in entries if path.is_dir()}
    for name in (name for name, images in images_by_class.items() if not images):
        raise InputError(f"class directory {directory / name} contains no images")
    if not images_by_class:
        raise InputError(
            f"--data {directory}: expected one subdirectory per class, Parquet files or Tiny-ImageNet files"
        )
    for path in (path for path in entries if path.is_file() and path.suffix.lower() in _IMAGE_SUFFIXES):
        raise InputError(f"image {path} is outside the class directories, so it has no label")
    return images_by_class


def read_image_folder(root: Path) -> ImageFiles:
    """Return the labeled image files under `root`.

    Class indices follow the sorted class names, as in torchvision's `ImageFolder`.
    """
    subdirectories = {path.name.lower(): path for path in _list_visible_entries(root) if path.is_dir()}
    train_directory = next((subdirectories[name] for name in _TRAIN_NAMES if name in subdirectories), None)
    test_candidates = [subdirectories[name] for name in _TEST_NAMES if name in subdirectories]
    # "train" can also be a class name, so that directory is a split only if it has subdirectories.
    if train_directory is None or not _has_subdirectory(train_directory):
        if (
            test_candidates
            and len(test_candidates) == len(subdirectories)
            and all(path.is_dir() for path in _list_visible_entries(test_candidates[0]))
        ):
            raise InputError(
                f"{root} has no train directory; to split its test images, pass --data {test_candidates[0]}"
            )
        train_directory, test_candidates = root, []
    # A labeled validation directory takes precedence over an unlabeled test directory, common in competitions.
    test_directory = next(
        filter(_has_subdirectory, test_candidates), test_candidates[0] if test_candidates else None
    )
    train_images = _list_images_by_class(train_directory)
    class_indices = {name: index for index, name in enumerate(sorted(train_images))}
    if len(class_indices) < 2:
        raise InputError(
            f"{train_directory} must contain at least 2 class directories, got only {next(iter(class_indices))}"
        )
    test_images = _list_images_by_class(test_directory) if test_directory else {}
    for name in sorted(test_images.keys() - class_indices.keys()):
        raise InputError(f"class {name} is in {test_directory} but not in {train_directory}")
    train, test = (
        [(path, class_indices[name]) for name in sorted(split) for path in split[name]]
        for split in (train_images, test_images)
    )
    return ImageFiles(train, test or None, list(class_indices), list(class_indices))
