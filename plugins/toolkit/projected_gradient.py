"""L-infinity projected gradient descent, as an ART attack whose steps never synchronize with the host."""

from typing import Any

import torch
from torch import Tensor

import bench

from .tensor_attack import TensorAttack


class BatchedProjectedGradient(TensorAttack):
    """`steps` gradient sign steps of size `2.5 * budget / steps`, as in ART's `ProjectedGradientDescent`.

    The search starts at a random point within the budget if `seed` is set, and at the clean image otherwise.
    `momentum` is ART's `decay`.
    """

    def __init__(
        self,
        estimator: Any,
        targeted: bool,
        batch_size: int,
        budget: float,
        steps: int,
        seed: int | None = None,
        momentum: float = 0.0,
    ) -> None:
        super().__init__(estimator, targeted, batch_size)
        self.budget, self.steps, self.seed, self.momentum = budget, steps, seed, momentum

    def _attack_batch(self, images: Tensor, classes: Tensor) -> Tensor:
        start = images if self.seed is None else images + self.budget * sample_uniform_noise(images, self.seed)
        lower, upper, position = (
            values.clamp(0, 1).contiguous(memory_format=torch.channels_last)
            for values in (images - self.budget, images + self.budget, start)
        )
        velocity, temperature = torch.zeros_like(position), images.new_ones(len(images))

        def take_step() -> None:
            _, direction = self.compute_gradient(position, classes, temperature)
            if self.momentum:
                direction = direction / (direction.abs().sum(dim=(1, 2, 3), keepdim=True) + 1e-7)
                direction = velocity.mul_(self.momentum).add_(direction.nan_to_num_())
            position.add_(direction.sign(), alpha=2.5 * self.budget / self.steps).clamp_(lower, upper)

        step = bench.CapturedStep(take_step, images.device)
        for _ in range(self.steps):
            step()
        return position


def sample_uniform_noise(images: Tensor, seed: int) -> Tensor:
    """Return uniform noise in [-1, 1] for each of `images`, which depends only on `seed` and on its pixels.

    Each image reads a window of one random sequence, so the host draws as little for a batch as for two images.
    """
    size = images[0].numel()
    sequence = 2 * torch.rand(2 * size, generator=torch.Generator().manual_seed(seed)).to(images.device) - 1
    offsets = (images * 255).round_().sum(dim=(1, 2, 3), dtype=torch.int64) % size
    return sequence.unfold(0, size, 1)[offsets].view(images.shape)
