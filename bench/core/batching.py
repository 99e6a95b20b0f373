"""Batch sizes that keep a device busy and fit in its memory."""

from collections.abc import Callable

import torch
from torch import Tensor

from .task import Task

MAX_DEVICE_BATCH_FACTOR = 16
"""The largest batch on a GPU, as a multiple of `Task.batch_size`."""


def get_device_batch_size(task: Task, device: torch.device) -> int:
    """Return the number of images per pass on `device`: `task.batch_size` for each GiB of GPU memory."""
    if device.type != "cuda":
        return task.batch_size
    memory_gibibytes = torch.cuda.get_device_properties(device).total_memory >> 30
    return task.batch_size * max(1, min(MAX_DEVICE_BATCH_FACTOR, memory_gibibytes))


def map_batches(function: Callable[..., Tensor], *tensors: Tensor, batch_size: int) -> Tensor:
    """Return the concatenation of `function(*batch)` for consecutive batches of `tensors`.

    `batch_size` is halved whenever the device runs out of memory, so the result for a row must not depend on
    the other rows of its batch.
    """
    results: list[Tensor] = []
    start = 0
    while not results or start < len(tensors[0]):
        batch = [tensor[start : start + batch_size] for tensor in tensors]
        try:
            results.append(function(*batch))
            start += batch_size
        except torch.OutOfMemoryError:
            if len(batch[0]) <= 1:
                raise
            batch_size = len(batch[0]) // 2
    return torch.cat(results)
