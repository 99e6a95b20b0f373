"""The training procedure that all standard classifiers share."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer

import bench

from .layers import Standardize
from .muon import create_muon_and_adam

Transform = Callable[[Tensor], Tensor]
STATISTICS_SAMPLE_SIZE = 2048
"""The number of training images from which the mean and the standard deviation are estimated."""


def should_flip(flip: bool | None, channels: int) -> bool:
    """Return `flip` or, if it is None, whether `channels` exceeds 1, since grayscale images often show text."""
    return channels > 1 if flip is None else flip


def augment_images(images: Tensor, flip: bool | None, crop: bool = False) -> Tensor:
    """Return `images` randomly shifted by up to 1/14 of the side or, if `crop`, cropped to 3/4 of each side.

    Each image is flipped horizontally with probability 0.5 if `should_flip(flip, channels)`.
    """
    image_count, channels, height, width = images.shape
    pad = 0 if crop else min(height, width) // 14
    rows, columns = (
        torch.randint(side + 2 * pad - output_side + 1, (image_count, 1), device=images.device)
        + torch.arange(output_side, device=images.device)
        for side in (height, width)
        for output_side in [side - side // 4 * crop]
    )
    if should_flip(flip, channels):
        columns = torch.where(torch.rand(image_count, 1, device=images.device) < 0.5, columns, columns.flip(1))
    padded = functional.pad(images, (pad,) * 4, mode="replicate").permute(0, 2, 3, 1)
    batch_indices = torch.arange(image_count, device=images.device)[:, None, None]
    return padded[batch_indices, rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)


def _apply_identity(images: Tensor) -> Tensor:
    return images


def fit_standardization(
    network: nn.Module, context: bench.Context, transform: Transform = _apply_identity
) -> None:
    """Fit the `Standardize` layer of `network` to the training images of `context` after `transform`."""
    layer = next(module for module in network.modules() if isinstance(module, Standardize))
    layer.fit(transform(images) for images, _ in context.training[:STATISTICS_SAMPLE_SIZE].batches())


class ClassifierTrainingMixin:
    """Options for training a classifier."""

    epochs: float = bench.option(8.0, "Number of training epochs", gt=0)
    batch_size: int = bench.option(128, "Number of images per training step", ge=2)
    rate: float = bench.option(0.03, "Peak learning rate of Muon", gt=0)
    flip: bool | None = bench.option(None, "Augment with horizontal flips; by default only for color images")
    cropped: float = bench.option(
        0.0, "Initial fraction of training that runs on crops, to save time", ge=0, le=1
    )

    def create_optimizers(self, network: nn.Module) -> list[Optimizer]:
        """Return the optimizers that train `network`."""
        return create_muon_and_adam(network, self.rate)

    def perturb_batch(self, network: nn.Module, images: Tensor, labels: Tensor, task: bench.Task) -> Tensor:
        """Return the batch `images` perturbed for training, after augmentation. The default is the identity."""
        return images

    def train_classifier(
        self,
        context: bench.Context,
        network: nn.Module,
        input_transform: Transform = _apply_identity,
        preprocess: Transform = _apply_identity,
    ) -> None:
        """Train `network` on `preprocess(images)` for the training images of `context`.

        `input_transform` is the function that `network` itself applies before its `Standardize` layer.
        """
        fit_standardization(network, context, lambda images: input_transform(preprocess(images)))
        optimizers = self.create_optimizers(network)
        use_crops = False

        def compute_rate_multiplier(progress: float) -> float:
            nonlocal use_crops
            use_crops = progress < self.cropped
            return bench.warm_decay(progress)

        def train_step(images: Tensor, labels: Tensor) -> bench.Updates:
            augmented = augment_images(preprocess(images), self.flip, crop=use_crops)
            logits = network(self.perturb_batch(network, augmented, labels, context.task))
            yield functional.cross_entropy(logits.float(), labels), optimizers

        context.train(
            [network],
            optimizers,
            train_step,
            epochs=self.epochs,
            batch_size=self.batch_size,
            schedule=compute_rate_multiplier,
            capturable=not self.cropped,
        )
