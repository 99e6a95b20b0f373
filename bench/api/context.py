"""The context that `fit` receives, and the attacked batches that `fit` and `generate` receive.

The context exposes neither calibration nor evaluation images.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..core.errors import PluginError
from ..core.task import Task
from ..data.split import Split
from ..models.classifier import Classifier
from .training import BatchSource, Schedule, Trainer, Updates, warm_decay


class Attacked(NamedTuple):
    """A batch of adversarial images generated against the classifier."""

    sources: Tensor
    """The clean source images."""
    images: Tensor
    """The adversarial images, one per source image."""
    labels: Tensor
    """The true classes of the source images."""
    success: Tensor
    """A boolean mask of the images on which the attack succeeded."""


@dataclass(frozen=True)
class Context:
    """The data and the services that a plugin's `fit` receives."""

    task: Task
    """The image shape, the class count and the classifier's layers."""
    training: Split
    """The training split."""
    tuning: Split
    """Clean images that the classifier was not trained on, for tuning hyperparameters such as bandwidths."""
    seed: int
    """The random seed of the plugin. The Python, numpy and torch generators are already seeded."""
    device: torch.device
    """The device to compute on."""
    _classifier: Classifier | None
    _attack_split: Callable[[str, Split], Iterator[Attacked]]
    _create_trainer: Callable[[], Trainer]

    @property
    def classifier(self) -> Classifier:
        """The classifier. Accessing it raises `PluginError` if the plugin's `needs_classifier` is False."""
        if self._classifier is None:
            raise PluginError("fit() accessed context.classifier, but needs_classifier is False")
        return self._classifier

    def attacked(self, attack: str, split: Split) -> Iterator[Attacked]:
        """Return an iterator over batches with one adversarial image from `attack` per image of `split`.

        Calling this method marks the plugin's result row as supervised.
        """
        _ = self.classifier
        return self._attack_split(attack, split)

    def train(
        self,
        modules: Sequence[nn.Module],
        optimizers: Sequence[Optimizer],
        step: Callable[..., Updates],
        *,
        epochs: float,
        batch_size: int,
        schedule: Schedule | None = None,
        data: BatchSource | None = None,
        capturable: bool = False,
    ) -> None:
        """Train `modules` with `optimizers` by calling `step(images, labels)` on shuffled batches.

        Training lasts `epochs` epochs, with `batch_size` samples per batch. `schedule` maps progress in [0, 1]
        to a learning-rate multiplier, and defaults to `warm_decay`. `data` replaces the training split. An
        interrupted run resumes from its last checkpoint.

        Set `capturable` if `step` runs the same tensor operations on every call, with no Python state and no
        random numbers from the host. A GPU then replays it as a CUDA graph.
        """
        batch_source = self.training if data is None else data
        self._create_trainer().train_modules(
            batch_source, modules, optimizers, step, epochs, batch_size, schedule or warm_decay, capturable
        )
