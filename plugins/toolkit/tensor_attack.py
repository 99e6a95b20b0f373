"""The base class of ART attacks that keep their images on the device."""

from abc import abstractmethod
from typing import Any

import numpy as np
import torch
from art.attacks import EvasionAttack
from art.estimators import BaseEstimator
from art.estimators.classification import ClassifierMixin
from numpy.typing import NDArray
from torch import Tensor

import bench


class TensorAttack(EvasionAttack):  # type: ignore[misc]
    """An ART attack on a PyTorch estimator, which attacks at most `batch_size` images at once."""

    _estimator_requirements = (BaseEstimator, ClassifierMixin)

    def __init__(self, estimator: Any, targeted: bool, batch_size: int) -> None:
        super().__init__(estimator=estimator)
        self.targeted, self.batch_size = targeted, batch_size

    def generate(self, x: NDArray[np.float32], y: NDArray[np.float32], **kwargs: Any) -> NDArray[np.float32]:
        """Call `generate_tensors` through ART's interface, in which the classes `y` are one-hot."""
        images, classes = (torch.from_numpy(array).to(self.estimator.device) for array in (x, y.argmax(axis=1)))
        return self.generate_tensors(images, classes).cpu().numpy()

    @torch.no_grad()
    def generate_tensors(self, images: Tensor, classes: Tensor) -> Tensor:
        """Return an adversarial image for each of `images`, given the target classes or else the labels."""
        return bench.map_batches(self._attack_batch, images, classes, batch_size=self.batch_size).contiguous()

    @abstractmethod
    def _attack_batch(self, images: Tensor, classes: Tensor) -> Tensor:
        """Return the adversarial images of one batch."""

    def compute_gradient(self, images: Tensor, classes: Tensor, temperature: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits of `images`, and the gradient that moves them to or away from `classes`.

        It is the gradient of the log-odds at the per-image softmax `temperature`, which never saturate.
        """
        with torch.enable_grad():
            logits = self.estimator.model(images := images.detach().requires_grad_())
            log_odds = (temperature * bench.log_odds(logits / temperature[:, None], classes)).sum()
            (gradient,) = torch.autograd.grad(log_odds if self.targeted else -log_odds, images)
        return logits.detach(), gradient
