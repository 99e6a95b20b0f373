"""An unconditional Wasserstein GAN with gradient penalty."""

import torch
from torch import Tensor, nn

import bench

from ..toolkit.layers import count_halvings
from ..toolkit.networks import Generator
from ..toolkit.size_limit import MaxImageSizeMixin


class Wgan(MaxImageSizeMixin, bench.Part):
    """An unconditional WGAN-GP on the training images."""

    name = "wgan"
    paper = "Gulrajani et al. (2017), Improved Training of Wasserstein GANs"
    needs_classifier = False

    width: int = bench.option(
        32, "Number of channels in the generator's last stage and the critic's first stage", ge=1
    )
    latent: int = bench.option(64, "Dimension of the generator's latent vector", ge=1)
    epochs: float = bench.option(4.0, "Number of training epochs", gt=0)
    batch_size: int = bench.option(64, "Number of images per training step", ge=2)
    rate: float = bench.option(6e-3, "Peak learning rate of Adam", gt=0)
    critic_steps: int = bench.option(2, "Mean number of critic updates per generator update", ge=1)

    generator: Generator = bench.fitted()
    critic: nn.Sequential = bench.fitted()

    def build(self, task: bench.Task) -> None:
        self.generator = Generator(self.latent, task.shape, self.width)
        self.critic = self.build_encoder(task, 1)

    def build_encoder(self, task: bench.Task, output_count: int) -> nn.Sequential:
        """Return strided convolutions from the images of `task` to 4x4, then a linear layer of `output_count`
        units.

        It has no batch norm, which is incompatible with the gradient penalty.
        """
        channels, height, width = task.shape
        layers: list[nn.Module] = []
        for stage in range(max(1, count_halvings(max(height, width), 4))):
            out_channels = self.width * min(8, 1 << stage)
            layers += [
                nn.Conv2d(channels, out_channels, 5 if stage == 0 else 3, 2, 2 if stage == 0 else 1),
                nn.LeakyReLU(0.2),
            ]
            channels, height, width = out_channels, (height + 1) // 2, (width + 1) // 2
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels * height * width, output_count))

    def generate_images(self, latents: Tensor) -> Tensor:
        """Return the images that the generator produces from `latents`."""
        generated: Tensor = self.generator(latents)
        return generated.float().sigmoid()

    def fit(self, context: bench.Context) -> None:
        self.check_image_size(context.task)
        critic_optimizer, generator_optimizer = (
            torch.optim.Adam(module.parameters(), self.rate, (0.5, 0.9), fused=True)
            for module in (self.critic, self.generator)
        )

        def train_step(real: Tensor, labels: Tensor) -> bench.Updates:
            fake = self.generate_images(torch.randn(len(real), self.latent, device=real.device))
            real_value, fake_value = self.critic(torch.cat([real, fake.detach()])).float().chunk(2)
            # The penalty is an expectation, so half of the batch estimates it as well at half the cost.
            half_count = (len(real) + 1) // 2
            interpolated = real[:half_count].lerp(
                fake.detach()[:half_count], torch.rand(half_count, 1, 1, 1, device=real.device)
            )
            (gradient,) = torch.autograd.grad(
                self.critic(interpolated.requires_grad_()).sum(), interpolated, create_graph=True
            )
            penalty = (gradient.flatten(1).norm(dim=1) - 1).square().mean()
            yield fake_value.mean() - real_value.mean() + 10 * penalty, [critic_optimizer]
            if torch.randint(self.critic_steps, ()) == 0:
                yield -self.critic(fake).float().mean(), [generator_optimizer]

        context.train(
            [self.critic, self.generator],
            [critic_optimizer, generator_optimizer],
            train_step,
            epochs=self.epochs,
            batch_size=self.batch_size,
        )
