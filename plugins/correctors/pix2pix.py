"""pix2pix as a denoiser: `min_G max_D log D(x + v, x) + log(1 - D(x + v, G(x + v))) + w |x - G(x + v)|^2`.

The noise v is uniform, and is a proxy for unknown attacks.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

import bench

from .. import citations
from ..toolkit.layers import build_conv_block
from ..toolkit.size_limit import MaxImageSizeMixin


class _UNet(nn.Module):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.down1, self.down2 = (
            build_conv_block(channels, width, 5, 2),
            build_conv_block(width, 2 * width, 3, 2),
        )
        self.middle = build_conv_block(2 * width, 2 * width)
        self.up2 = nn.Sequential(nn.ConvTranspose2d(2 * width, width, 4, 2, 1), nn.ReLU())
        self.up1 = nn.Sequential(nn.Conv2d(2 * width, 4 * channels, 3, 1, 1), nn.PixelShuffle(2))

    def forward(self, images: Tensor) -> Tensor:
        skip_features = self.down1(2 * images - 1)
        upsampled = self.up2(self.middle(self.down2(skip_features)))[
            :, :, : skip_features.shape[2], : skip_features.shape[3]
        ]
        output: Tensor = self.up1(torch.cat([skip_features, upsampled], dim=1))
        return output[:, :, : images.shape[2], : images.shape[3]].float().sigmoid()


class Denoiser(MaxImageSizeMixin, bench.Part):
    """A U-Net that removes uniform noise, trained against a patch discriminator."""

    name = "pix2pix"
    paper = "Isola et al. (2017), Image-to-Image Translation with Conditional Adversarial Networks"
    needs_classifier = False

    width: int = bench.option(32, "Number of channels in the first stage", ge=1)
    variance: float = bench.option(0.05, "Variance of the training noise", ge=0)
    weight: float = bench.option(
        1000.0, "Weight of the mean squared error relative to the adversarial loss", ge=0
    )
    epochs: float = bench.option(2.0, "Number of training epochs", gt=0)
    batch_size: int = bench.option(32, "Number of images per training step", ge=2)
    rate: float = bench.option(4e-3, "Peak learning rate of Adam", gt=0)

    generator: _UNet = bench.fitted()

    def build(self, task: bench.Task) -> None:
        self.generator = _UNet(task.shape[0], self.width)

    def fit(self, context: bench.Context) -> None:
        self.check_image_size(context.task)
        discriminator = nn.Sequential(
            nn.Conv2d(2 * context.task.shape[0], self.width, 5, 2, 2),
            nn.LeakyReLU(0.2),
            nn.Conv2d(self.width, self.width, 3, 2, 1),
            nn.LeakyReLU(0.2),
            nn.Conv2d(self.width, 1, 3, 1, 1),
        ).to(context.device)
        discriminator_optimizer, generator_optimizer = (
            torch.optim.Adam(module.parameters(), self.rate, (0.5, 0.99), fused=True)
            for module in (discriminator, self.generator)
        )

        def compute_patch_logits(noisy: Tensor, candidates: Tensor) -> Tensor:
            logits: Tensor = discriminator(torch.cat([noisy, candidates], dim=1))
            return logits.float()

        def train_step(images: Tensor, labels: Tensor) -> bench.Updates:
            noisy = (images + math.sqrt(3 * self.variance) * (2 * torch.rand_like(images) - 1)).clamp(0, 1)
            reconstruction = self.generator(noisy)
            real_logits, fake_logits = compute_patch_logits(
                noisy.repeat(2, 1, 1, 1), torch.cat([images, reconstruction.detach()])
            ).chunk(2)
            yield (
                (functional.softplus(-real_logits) + functional.softplus(fake_logits)).mean(),
                [discriminator_optimizer],
            )
            adversarial_loss = functional.softplus(-compute_patch_logits(noisy, reconstruction)).mean()
            yield (
                adversarial_loss + self.weight * functional.mse_loss(reconstruction, images),
                [generator_optimizer],
            )

        context.train(
            [discriminator, self.generator],
            [discriminator_optimizer, generator_optimizer],
            train_step,
            epochs=self.epochs,
            batch_size=self.batch_size,
        )


class Pix2Pix(bench.Corrector):
    """The predicted class of the image's reconstruction by a pix2pix denoiser."""

    name = "pix2pix"
    paper = citations.AC_GAN

    denoiser: Denoiser = bench.shared()

    def reconstruct(self, images: Tensor, classifier: bench.Classifier) -> Tensor:
        reconstruction: Tensor = self.denoiser.generator(images)
        return reconstruction
