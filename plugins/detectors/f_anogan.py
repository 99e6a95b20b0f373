"""f-AnoGAN: `mse(x, G(E(x))) + mse(f(x), f(G(E(x))))`, for a WGAN's generator G and critic features f.

The encoder E is trained on the same quantity, with the GAN fixed.
"""

import torch
from torch import Tensor, nn

import bench

from ..parts.wgan import Wgan


class FAnoGan(bench.Detector):
    """The reconstruction error of the image under an unconditional GAN and its encoder."""

    name = "f-anogan"
    paper = "Schlegl et al. (2019), f-AnoGAN"
    needs_classifier = False

    weight: float = bench.option(1.0, "Weight of the critic feature error", ge=0)
    epochs: float = bench.option(1.0, "Number of training epochs of the encoder", gt=0)
    batch_size: int = bench.option(32, "Number of images per training step", ge=1)
    gan: Wgan = bench.shared()

    encoder: nn.Sequential = bench.fitted()

    def build(self, task: bench.Task) -> None:
        self.encoder = self.gan.build_encoder(task, self.gan.latent)

    def _compute_error(self, images: Tensor) -> Tensor:
        # As in the original, latents are bounded to the region that holds nearly all of the prior's mass.
        reconstruction = self.gan.generate_images(2 * self.encoder(images).tanh())
        feature_extractor = self.gan.critic[:-1]
        feature_error = (
            (feature_extractor(images) - feature_extractor(reconstruction)).float().square().mean(dim=1)
        )
        return (images - reconstruction).square().mean(dim=(1, 2, 3)) + self.weight * feature_error

    def fit(self, context: bench.Context) -> None:
        optimizer = torch.optim.Adam(self.encoder.parameters(), 3e-3, fused=True)

        def train_step(images: Tensor, labels: Tensor) -> bench.Updates:
            yield self._compute_error(images).mean(), [optimizer]

        context.train(
            [self.encoder],
            [optimizer],
            train_step,
            epochs=self.epochs,
            batch_size=self.batch_size,
            capturable=True,
        )

    def score(self, images: Tensor, classifier: bench.Classifier) -> Tensor:
        return self._compute_error(images)
