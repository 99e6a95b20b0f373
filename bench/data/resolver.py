"""Resolution of the `--data` argument to a dataset reader."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..core.errors import InputError
from ..core.hashing import hash_file, hash_values
from ..core.user_paths import expand_user_path
from . import arrays, tiny_imagenet
from .image_folder import read_image_folder
from .raw_dataset import RawDataset
lazy from .parquet import read_parquet

DATASET_NAMES = (arrays.EMBEDDED_NAME, *arrays.TORCHVISION_CLASSES)


@dataclass(frozen=True)
class DatasetReference:
    """The digest of a dataset, and a function that reads it."""

    digest: str
    """The digest of the dataset's content, independent of its location."""
    read: Callable[[Path], RawDataset]
    """Returns the dataset. Its argument is a directory for temporary files."""


def resolve_dataset(data: str, download_directory: Path) -> DatasetReference:
    """Return a reference to `data`, a path or one of `DATASET_NAMES`. Downloads go to `download_directory`."""
    if data == arrays.EMBEDDED_NAME:
        return DatasetReference(hash_file(arrays.get_embedded_path()), lambda _: arrays.read_embedded())
    if data in arrays.TORCHVISION_CLASSES:  # The name is the digest: torchvision verifies fixed checksums.
        return DatasetReference(data, lambda _: arrays.read_torchvision(data, download_directory))
    path = expand_user_path(data)
    if not path.exists():
        raise InputError(f"--data {data}: no such file or directory, and not one of {', '.join(DATASET_NAMES)}")
    try:
        return _resolve_path(path)
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None


def _resolve_path(path: Path) -> DatasetReference:
    """Detect the format of the dataset at `path`, and return a reference to it."""
    if not path.is_file() and not path.is_dir():
        raise InputError(f"--data {path} is neither a regular file nor a directory")
    if path.suffix.lower() == ".npz":
        return DatasetReference(
            hash_file(path), lambda temporary_directory: arrays.read_npz(path, temporary_directory)
        )
    if path.is_file() and path.suffix.lower() != ".parquet":
        raise InputError(f"--data {path}: expected an npz file, Parquet files or a directory of images")
    is_tiny_imagenet = (path / tiny_imagenet.CLASS_INDEX_FILE).is_file()
    root = path if path.is_dir() else path.parent
    candidates: list[Path] = []
    if not is_tiny_imagenet:
        candidates = sorted(path.rglob("*.[pP][aA][rR][qQ][uU][eE][tT]")) if path.is_dir() else [path]
    files_by_name = {file.relative_to(root).as_posix(): file for file in candidates if file.is_file()}
    parquet_files = {name: file for name, file in files_by_name.items() if "/." not in f"/{name}"}
    if not parquet_files:
        image_files = tiny_imagenet.read_tiny_imagenet(path) if is_tiny_imagenet else read_image_folder(path)
        return DatasetReference(image_files.compute_digest(), lambda _: image_files.read_dataset())
    digest = hash_values({name: hash_file(file) for name, file in parquet_files.items()})
    return DatasetReference(digest, lambda _: read_parquet(parquet_files))
