"""MagNet's autoencoder."""

import torch
from torch import Tensor, nn
from torch.nn import functional

import bench

from .. import citations
from ..toolkit.size_limit import MaxImageSizeMixin


class Reformer(MaxImageSizeMixin, bench.Part):
    """Three convolutions that are trained to remove Gaussian noise."""

    name = "reformer"
    paper = citations.MAGNET
    needs_classifier = False

    width: int = bench.option(16, "Number of channels in the hidden layers; the original has 3", ge=1)
    noise: float | None = bench.option(
        None, "Standard deviation of the noise; by default 0.1 for grayscale and 0.025 for color", ge=0
    )
    epochs: float = bench.option(2.0, "Number of training epochs", gt=0)
    batch_size: int = bench.option(32, "Number of images per training step", ge=1)

    network: nn.Sequential = bench.fitted()

    def build(self, task: bench.Task) -> None:
        channels, width = task.shape[0], self.width
        first, second, third = (
            nn.Conv2d(*sizes, 3, padding=1) for sizes in ((channels, width), (width, width), (width, channels))
        )
        self.network = nn.Sequential(first, nn.SiLU(), second, nn.SiLU(), third)

    def reconstruct_images(self, images: Tensor) -> Tensor:
        """Return the autoencoder's reconstruction of `images`, clipped to [0, 1]."""
        return (0.5 + self.network(4 * images - 2).float() / 4).clamp(0, 1)

    def fit(self, context: bench.Context) -> None:
        self.check_image_size(context.task)
        optimizer = torch.optim.Adam(self.network.parameters(), 1e-2, fused=True)
        noise_std = (0.1 if context.task.grey else 0.025) if self.noise is None else self.noise

        def train_step(images: Tensor, labels: Tensor) -> bench.Updates:
            noisy = (images + noise_std * torch.randn_like(images)).clamp(0, 1)
            yield functional.mse_loss(self.network(4 * noisy - 2).float(), 4 * images - 2), [optimizer]

        context.train(
            [self.network],
            [optimizer],
            train_step,
            epochs=self.epochs,
            batch_size=self.batch_size,
            capturable=True,
        )
