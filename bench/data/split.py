"""A dataset split that is stored on disk and read in batches."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..core.hashing import hash_values
from ..core.task import Task

_TRANSFER_BYTES = 1 << 22


def read_rows(path: Path, shape: tuple[int, ...], rows: NDArray[np.int64]) -> NDArray[np.uint8]:
    """Return the images of `shape` at the indices `rows` in the raw uint8 file at `path`.

    The memory map is released immediately, so memory usage is independent of the file size.
    """
    return np.array(np.memmap(path, np.uint8, "r").reshape(-1, *shape)[rows])


@dataclass(frozen=True, eq=False)
class Split:
    """A sequence of labeled images in a fixed random order."""

    task: Task
    """The image shape and the class count."""
    labels: Tensor
    """The class index of each image."""
    ids: Tensor
    """The index of each image in the original dataset."""
    _rows: Tensor
    _path: Path
    _parent_digest: str
    _device: torch.device

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: slice | Tensor) -> Self:
        """Return the subset at `index`. The order is random, so `split[:n]` is a random sample."""
        labels, ids, rows = (values[index].clone() for values in (self.labels, self.ids, self._rows))
        return replace(self, labels=labels, ids=ids, _rows=rows)

    @property
    def digest(self) -> str:
        """The digest of the parent split and the selected rows."""
        return hash_values(self._parent_digest, self._rows.tolist())

    def load(self) -> tuple[Tensor, Tensor]:
        """Return all images as one float32 tensor in [0, 1], and their labels."""
        pixels, labels = self._load_pixels()
        return pixels / 255, labels

    def _load_pixels(self) -> tuple[Tensor, Tensor]:
        pixels = torch.from_numpy(read_rows(self._path, self.task.shape, self._rows.numpy()))
        return pixels.to(self._device), self.labels.to(self._device, copy=True)

    def split_into_shards(self, shard_size: int | None = None) -> list[Self]:
        """Return consecutive subsets of at most `shard_size` images (default: `task.batch_size`)."""
        shard_size = shard_size or self.task.batch_size
        return [self[start : start + shard_size] for start in range(0, len(self), shard_size)]

    def batches(self, size: int | None = None, seed: int | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """Return an iterator over (images, labels) batches of at most `size`, shuffled if `seed` is set."""
        split = self
        if seed is not None:
            split = self[torch.randperm(len(self), generator=torch.Generator().manual_seed(seed))]
        size = size or self.task.batch_size
        # Each transfer to a device synchronizes with the host, so one transfer holds many batches.
        batches_per_transfer = max(1, _TRANSFER_BYTES // (size * prod(self.task.shape)))
        for shard in split.split_into_shards(size * batches_per_transfer):
            for pixels, labels in zip(*(values.split(size) for values in shard._load_pixels()), strict=True):
                yield pixels / 255, labels.clone()
