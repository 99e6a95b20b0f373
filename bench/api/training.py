"""The shared training loop, which handles precision, the schedule, progress and checkpoints."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..cache import serialization
from ..cache.cache_store import CacheStore
from ..core import precision
from ..core.cuda_graphs import CapturedStep
from ..core.errors import PluginError
from ..core.progress import Progress
from ..core.seeding import derive_seed, set_seed

Updates = Iterator[tuple[Tensor, Sequence[Optimizer]]]
"""The pairs that a training step yields: a loss, and the optimizers that minimize it before the step resumes.
"""
Schedule = Callable[[float], float]
"""A function from training progress in [0, 1] to a learning-rate multiplier."""
CHECKPOINT_KIND = "checkpoint"
"""The kind of the cache entries that store training checkpoints."""
_GPU_CHECKPOINT_SECONDS = 30
"""The minimum time between checkpoints on a GPU, where writing one can take as long as an epoch."""
_LOSS_CHECK_STEPS = 50
"""The number of steps between tests for a non-finite loss, each of which synchronizes with the host."""


class BatchSource(Protocol):
    """A sized dataset that yields shuffled batches."""

    def __len__(self) -> int: ...

    def batches(self, size: int, seed: int) -> Iterator[tuple[Tensor, ...]]:
        """Yield batches of at most `size` samples, shuffled with `seed`."""
        ...


class InMemory:
    """Tensors of equal length, which replace the training split as the `data` of `Context.train`."""

    def __init__(self, *tensors: Tensor) -> None:
        """Store `tensors`, whose first dimension indexes the samples."""
        self._tensors = tensors

    def __len__(self) -> int:
        return len(self._tensors[0])

    def batches(self, size: int, seed: int) -> Iterator[tuple[Tensor, ...]]:
        """Yield tuples with at most `size` rows of each tensor, shuffled with `seed`."""
        for indices in torch.randperm(len(self), generator=torch.Generator().manual_seed(seed)).split(size):
            yield tuple(tensor[indices] for tensor in self._tensors)


def warm_decay(done: float) -> float:
    """Return the learning-rate multiplier at progress `done` in [0, 1].

    It increases linearly from 0.1 to 1 until `done` is 0.05, and then decays linearly to 0.
    """
    return min(0.1 + 18 * done, (1 - done) / 0.95)


@dataclass(frozen=True)
class Trainer:
    """A training loop that saves checkpoints at the ends of epochs, and resumes from the latest."""

    store: CacheStore
    """The cache that stores the checkpoints."""
    key: str
    """The prefix of the checkpoints' cache keys."""
    seed: int
    """The seed from which the seed of each epoch is derived."""
    device: torch.device
    """The device to train on."""
    progress: Progress
    """The reporter that displays the progress bar."""
    title: str
    """The label of the progress bar."""

    def train_modules(
        self,
        data: BatchSource,
        modules: Sequence[nn.Module],
        optimizers: Sequence[Optimizer],
        step: Callable[..., Updates],
        epochs: float,
        batch_size: int,
        schedule: Schedule,
        capturable: bool,
    ) -> None:
        """Train `modules` on `data`, and leave them in evaluation mode. `Context.train` describes the
        parameters.
        """
        batch_size = min(batch_size, len(data))
        steps_per_epoch = len(data) // batch_size
        total_steps = math.ceil(epochs * steps_per_epoch)
        epoch_count = math.ceil(total_steps / steps_per_epoch)
        base_learning_rates = [group["lr"] for optimizer in optimizers for group in optimizer.param_groups]
        for module in modules:
            precision.move_to_device(module, self.device).train()
        start_epoch = checkpoint_epoch = self._load_checkpoint(epoch_count, modules, optimizers)
        checkpoint_time = time.monotonic()
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        loss_sum = torch.zeros((), device=self.device)

        def run_step(*batch: Tensor) -> None:
            self._apply_updates(step(*batch), loss_sum)

        take_step: Callable[..., None] = run_step
        if is_captured := capturable and self.device.type == "cuda":
            take_step = CapturedStep(run_step, self.device)
            for group in groups:
                group["lr"] = torch.zeros((), device=self.device)
                if "capturable" in group:
                    group["capturable"] = True
        with (
            self.progress.show_bar(
                self.title, total_steps, min(total_steps, start_epoch * steps_per_epoch)
            ) as advance_progress,
            torch.enable_grad(),
        ):
            for epoch in range(start_epoch, epoch_count):
                # Each epoch has its own seed, so a resumed run ends with the same weights.
                set_seed(seed := derive_seed(self.seed, epoch))
                step_count = min(steps_per_epoch, total_steps - epoch * steps_per_epoch)
                batches = islice(data.batches(batch_size, seed), step_count)
                for step_index, batch in enumerate(batches, epoch * steps_per_epoch):
                    for group, base_learning_rate in zip(groups, base_learning_rates, strict=True):
                        learning_rate = base_learning_rate * schedule(step_index / total_steps)
                        group["lr"] = group["lr"].fill_(learning_rate) if is_captured else learning_rate
                    take_step(*batch)
                    if step_index % _LOSS_CHECK_STEPS == 0:
                        _check_loss(loss_sum)
                    advance_progress()
                _check_loss(loss_sum)
                if self.device.type == "cpu" or time.monotonic() - checkpoint_time > _GPU_CHECKPOINT_SECONDS:
                    self._save_checkpoint(epoch + 1, checkpoint_epoch, modules, optimizers)
                    checkpoint_epoch, checkpoint_time = epoch + 1, time.monotonic()
        set_seed(derive_seed(self.seed, "end"))
        for module in modules:
            module.eval()

    def _apply_updates(self, updates: Updates, loss_sum: Tensor) -> None:
        """Minimize each loss of `updates` with its optimizers, and add it to `loss_sum`."""
        while True:
            with precision.fast(self.device):
                update = next(updates, None)
            if update is None:
                return
            loss, optimizers = update
            loss_sum.add_(loss.detach().sum())
            parameters = [
                parameter
                for optimizer in optimizers
                for group in optimizer.param_groups
                for parameter in group["params"]
            ]
            loss.backward(inputs=[parameter for parameter in parameters if parameter.requires_grad])
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

    def _save_checkpoint(
        self, epoch: int, previous_epoch: int, modules: Sequence[nn.Module], optimizers: Sequence[Optimizer]
    ) -> None:
        checkpoint = {
            "modules": list(modules),
            "optimizers": [optimizer.state_dict() for optimizer in optimizers],
        }
        self.store.put(
            CHECKPOINT_KIND,
            f"{self.key}-{epoch:06}",
            lambda directory: serialization.save_state(directory, checkpoint),
        )
        self.store.delete_entries(CHECKPOINT_KIND, f"{self.key}-{previous_epoch:06}")

    def _load_checkpoint(
        self, epoch_count: int, modules: Sequence[nn.Module], optimizers: Sequence[Optimizer]
    ) -> int:
        """Load the latest complete checkpoint, and return its epoch count, or 0 if none exists."""
        for epoch in range(epoch_count, 0, -1):
            if entry := self.store.get(CHECKPOINT_KIND, f"{self.key}-{epoch:06}"):
                checkpoint = serialization.load_state(
                    entry.directory, {"modules": list(modules)}, torch.device("cpu")
                )
                for optimizer, optimizer_state in zip(optimizers, checkpoint["optimizers"], strict=True):
                    optimizer.load_state_dict(optimizer_state)
                    # Fused optimizers require a weight and its moments to have the same memory format.
                    for weight, moments in optimizer.state.items():
                        for name, moment in moments.items():
                            if isinstance(moment, Tensor) and moment.ndim == 4 and moment.shape == weight.shape:
                                moments[name] = torch.empty_like(weight).copy_(moment)
                return epoch
        return 0


def _check_loss(loss_sum: Tensor) -> None:
    if not loss_sum.isfinite():
        raise PluginError(f"training diverged: the loss is not finite, got {loss_sum.item()}")
