"""Adapters from a classifier to ART. Importing ART takes a second, so plugins import this module lazily."""

from collections.abc import Sequence
from typing import Any

import torch
from art.estimators.classification import PyTorchClassifier
from torch import Tensor, nn
from torch.nn import functional

import bench


class _LogOddsLoss(nn.CrossEntropyLoss):
    """A loss whose per-image gradient is parallel to cross-entropy's, but survives softmax saturation."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return -bench.log_odds(input, target if target.ndim == 1 else target.argmax(dim=1)).sum()


def _create_art_classifier(network: nn.Module, device: torch.device, **arguments: Any) -> Any:
    """Return an ART `PyTorchClassifier` for `network` on `device`, constructed with `arguments`."""
    with torch.cuda.device(device.index if device.type == "cuda" and device.index is not None else -1):
        device_type = "gpu" if device.type == "cuda" else "cpu"
        return PyTorchClassifier(network, preprocessing=None, device_type=device_type, **arguments)


def wrap_network(network: nn.Module, task: bench.Task, device: torch.device) -> Any:
    """Return an ART estimator on `device` for the frozen `network`, from images of `task` to logits."""
    shape_kwargs = {"input_shape": task.shape, "nb_classes": task.classes}
    return _create_art_classifier(network, device, loss=_LogOddsLoss(), clip_values=(0.0, 1.0), **shape_kwargs)


def estimator(classifier: bench.Classifier, exact: bool = True) -> Any:
    """Return an ART estimator for `classifier.prepared(exact)`; precision may be reduced unless `exact`."""
    return wrap_network(classifier.prepared(exact), classifier.task, classifier.device)


def create_trainable_estimator(network: nn.Module, shape: Sequence[int], device: torch.device) -> Any:
    """Return an ART estimator that trains `network`, from inputs of `shape` to two logits, on `device`."""
    training_kwargs = {"loss": nn.CrossEntropyLoss(), "optimizer": torch.optim.Adam(network.parameters(), 3e-3)}
    return _create_art_classifier(network, device, input_shape=tuple(shape), nb_classes=2, **training_kwargs)


def generate(attack: Any, images: Tensor, classes: Tensor, **arguments: Any) -> Tensor:
    """Run the ART `attack` on `images`, and return the adversarial images.

    `classes` holds the target classes or, for an untargeted attack, the labels.
    """
    one_hot = functional.one_hot(classes, attack.estimator.nb_classes).float().cpu().numpy()
    return torch.from_numpy(attack.generate(images.cpu().numpy(), one_hot, **arguments)).to(images)
