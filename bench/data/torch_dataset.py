"""Reader for a torch `Dataset` of (image, label) items, or a (train, test) pair of such datasets."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from ..core.errors import InputError
from ..core.hashing import hash_values
from ..core.seeding import use_seed
from . import arrays
from .decoding import Decoder, is_grayscale
from .raw_dataset import RawDataset, Stream
from .resolver import DatasetReference


def _iter_items(dataset: Any) -> Iterator[Any]:
    with use_seed(0):  # Random transforms must reproduce the images that were hashed.
        yield from (
            dataset if isinstance(dataset, IterableDataset) else (dataset[i] for i in range(len(dataset)))
        )


def _stream_dataset(dataset: Any, split_name: str) -> Stream:
    for index, item in enumerate(_iter_items(dataset)):
        source_name = f"item {index} of the {split_name} Dataset"
        if not isinstance(item, tuple | list) or len(item) < 2:
            raise InputError(f"{source_name} is a {type(item).__name__}; expected an image and a label")
        image, label = (
            value.detach().cpu().numpy() if isinstance(value, Tensor) else value for value in item[:2]
        )
        if isinstance(image, Image.Image):
            image = Decoder(is_grayscale(image)).convert_image(image)
        yield from arrays.stream_arrays(np.asarray(image)[None], np.asarray(label)[None], source_name)


def resolve_torch_dataset(data: Any) -> DatasetReference:
    """Return a reference to `data`, a `Dataset` or a (train, test) pair. Every item is read for the digest."""
    datasets = list(data) if isinstance(data, tuple | list) else [data]
    if not 1 <= len(datasets) <= 2 or not all(isinstance(dataset, Dataset) for dataset in datasets):
        hint = (
            "; pass the loader's .dataset"
            if any(isinstance(dataset, DataLoader) for dataset in datasets)
            else ""
        )
        type_names = ", ".join(type(dataset).__name__ for dataset in datasets)
        raise InputError(
            "data must be a name, a path, a torch Dataset, or a (train, test) pair of Datasets; "
            f"got ({type_names}){hint}"
        )
    classes = getattr(datasets[0], "classes", None)
    class_names = None if classes is None else [str(name) for name in classes]

    def create_streams() -> list[Stream]:
        return [
            _stream_dataset(dataset, name)
            for dataset, name in zip(datasets, ("training", "test"), strict=False)
        ]

    digests = []
    for stream in create_streams():
        hasher = hashlib.sha256()
        for images, labels in stream:
            hasher.update(f"{images.shape} {labels}".encode() + images.tobytes())
        digests.append(hasher.hexdigest())

    def read_dataset(_: object) -> RawDataset:
        train, *test = create_streams()
        return RawDataset(train, test[0] if test else None, class_names)

    return DatasetReference(hash_values(digests, class_names), read_dataset)
