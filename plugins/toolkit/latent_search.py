"""The search of a generator's latent space that G-AD and Defense-GAN share."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

import bench

GeneratorFunction = Callable[[Tensor, Tensor], Tensor]
"""Maps latent vectors and their classes to images."""


class LatentSearchMixin:
    """Options for finding the generated image that is closest to an input image."""

    steps: int = bench.option(60, "Number of Adam steps per starting point", ge=1)
    starts: int = bench.option(
        1, "Number of starting points per image, taken from the nearest candidates", ge=1
    )
    candidates: int = bench.option(
        64, "Number of random latent vectors per class from which starting points are selected", ge=1
    )
    rate: float = bench.option(0.3, "Initial learning rate of Adam, which decays to zero", gt=0)
    radius: float = bench.option(
        1.5, "Maximum latent norm, as a multiple of the typical norm under the prior", gt=0
    )

    @torch.no_grad()
    def find_closest_images(
        self, generate_images: GeneratorFunction, latent_size: int, images: Tensor, classes: Tensor, seed: int
    ) -> Tensor:
        """Return the outputs of `generate_images` for `classes` that are closest to `images`, without gradient.

        `seed` determines the candidates. All images and starting points are optimized in one batch.
        """
        images = images.detach()
        latents = self._select_initial_latents(generate_images, latent_size, images, classes, seed)
        target_images, classes = (values.repeat_interleave(self.starts, dim=0) for values in (images, classes))
        best_images, best_errors = (
            torch.zeros_like(target_images),
            torch.full((len(target_images),), math.inf, device=images.device),
        )
        exp_avg, exp_avg_sq = torch.zeros_like(latents), torch.zeros_like(latents[:, :1])

        def evaluate_latents() -> Tensor:
            """Update the best images with the current latents, and return the total error."""
            reconstruction = generate_images(latents, classes)
            errors = (reconstruction - target_images).square().sum(dim=(1, 2, 3))
            is_better = errors < best_errors
            torch.where(is_better[:, None, None, None], reconstruction.detach(), best_images, out=best_images)
            torch.where(is_better, errors.detach(), best_errors, out=best_errors)
            return errors.sum()

        def update_latents(step_size: Tensor) -> None:
            with torch.enable_grad():
                (gradient,) = torch.autograd.grad(evaluate_latents(), latents)
            exp_avg.lerp_(gradient, 0.3)
            exp_avg_sq.lerp_(gradient.square().mean(dim=1, keepdim=True), 0.1)
            # Latents stay near the prior, because the generator's outputs far from it are out of distribution.
            updated_latents = latents - step_size * exp_avg / (exp_avg_sq.sqrt() + 1e-12)
            latents.copy_(updated_latents.renorm(2, 0, self.radius * math.sqrt(latent_size)))

        step_sizes = [
            self.rate * (1 - (step - 1) / self.steps) * math.sqrt(1 - 0.9**step) / (1 - 0.7**step)
            for step in range(1, self.steps + 1)
        ]
        latents.requires_grad_()
        take_step = bench.CapturedStep(update_latents, images.device)
        for step_size in torch.tensor(step_sizes, device=images.device):
            take_step(step_size)
        evaluate_latents()
        best_indices = best_errors.view(-1, self.starts).argmin(dim=1)
        return best_images.unflatten(0, (-1, self.starts))[torch.arange(len(images)), best_indices]

    def _select_initial_latents(
        self, generate_images: GeneratorFunction, latent_size: int, images: Tensor, classes: Tensor, seed: int
    ) -> Tensor:
        """Return, for each of `images`, the `starts` candidate latents whose generated images are nearest."""
        candidate_count = max(self.candidates, self.starts)
        candidate_latents = torch.randn(
            candidate_count, latent_size, generator=torch.Generator().manual_seed(seed)
        ).to(images.device)
        latents = candidate_latents.new_empty(len(images), self.starts, latent_size)
        for label in classes.unique():
            generated = generate_images(candidate_latents, label.expand(candidate_count)).flatten(1)
            distances = torch.cdist(images[classes == label].flatten(1).double(), generated.double())
            latents[classes == label] = candidate_latents[distances.topk(self.starts, largest=False).indices]
        return latents.flatten(0, 1)
