"""The cached output of an attack, divided into batches of at most `Task.batch_size` images."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import safetensors
import torch
from torch import Tensor

from ..api.context import Attacked
from ..cache.cache_store import CacheEntry
from ..core.file_io import TENSORS_FILE
from ..core.hashing import hash_values
from ..data.split import Split
from ..results.metrics import Array
from .execution_context import LazyBatch


@dataclass(frozen=True)
class AttackBatch:
    """The cached result of one attack attempt on each image of a shard."""

    shard: Split
    entry: CacheEntry
    offset: int
    """The index of the shard's first image in `entry`, which may hold several shards."""
    device: torch.device
    success: Tensor
    l2: Tensor
    predictions: Tensor
    steps: Tensor

    @property
    def digest(self) -> str:
        return hash_values(self.entry.digest, self.offset)

    def load_images(self) -> Tensor:
        """Return the adversarial images as floats in [0, 1], on `device`. Only the shard's rows are read."""
        with safetensors.safe_open(self.entry.directory / TENSORS_FILE, "pt") as file:
            rows = file.get_slice("images")[self.offset : self.offset + len(self.shard)]
            images: Tensor = rows.to(self.device, copy=True)
        return images / 255 if images.dtype == torch.uint8 else images

    def load_attacked(self) -> Attacked:
        """Return the clean images, adversarial images, labels and success mask."""
        clean_images, labels = self.shard.load()
        return Attacked(clean_images, self.load_images(), labels, self.success.to(self.device, copy=True))

    def select_all(self) -> LazyBatch:
        """Return a lazy batch of all adversarial images."""
        return LazyBatch(self.digest, self.load_images)

    def select_successes(self) -> LazyBatch:
        """Return a lazy batch of the images on which the attack succeeded."""
        return LazyBatch(hash_values(self.digest, "successes"), lambda: self.load_images()[self.success])


def split_attack_entry(entry: CacheEntry, sources: Split, device: torch.device) -> list[AttackBatch]:
    """Return one batch per shard of `sources`, whose attack results are in `entry`."""
    outputs, batch_size = entry.load_tensors(exclude="images"), sources.task.batch_size
    batches = []
    for offset in range(0, len(sources), batch_size):
        rows = slice(offset, offset + batch_size)
        shard_outputs = {name: values[rows] for name, values in outputs.items()}
        batches.append(AttackBatch(sources[rows], entry, offset, device, **shard_outputs))
    return batches


def concatenate_outputs(batches: Sequence[AttackBatch], *names: str) -> list[Array]:
    """Return the values for all images of `batches`, for each of the tensor fields `names`."""
    return [torch.cat([getattr(batch, name) for batch in batches]).numpy() for name in names]


def sum_metadata(batches: Sequence[AttackBatch], name: str) -> Any:
    """Return the sum of the metadata value `name` over the cache entries of `batches`."""
    return sum(batch.entry.info[name] for batch in batches if batch.offset == 0)
