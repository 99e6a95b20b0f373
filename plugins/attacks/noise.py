"""A control attack that distinguishes detection of attacks from detection of any perturbation."""

from collections.abc import Sequence

import torch
from torch import Tensor

import bench


class Noise(bench.Attack):
    """Gaussian noise with the L2 norm of another attack's perturbation, which keeps the prediction correct."""

    name = "noise"
    norm = "l2"
    role = "control"

    like: str | None = bench.option(
        None, "Attack whose perturbation norm is matched; by default cw-lc, or else the run's first"
    )

    def check(self) -> None:
        if self.like is not None and bench.base_name(self.like) == self.name:
            raise bench.InputError(f"attack.noise.like must name another attack, got {self.like!r}")

    @property
    def goal(self) -> bench.Goal:
        return bench.Goal("harmless")

    def follows(self, attacks: Sequence[str]) -> str:
        return self.like or ("cw-lc" if "cw-lc" in attacks or not attacks else attacks[0])

    @torch.no_grad()
    def generate(self, images: Tensor, labels: Tensor, targets: Tensor, context: bench.AttackContext) -> Tensor:
        assert context.reference is not None
        threat = context.threat
        target_norm = threat.measure_perturbation(images, context.reference.images)
        noise = bench.image_noise(images, context.seed, images.shape[1:])

        def add_noise(scale: Tensor) -> Tensor:
            return threat.quantize_images(images, images + scale[:, None, None, None] * noise)

        # Clipping and rounding change the norm, so the scale is found by bisection.
        low, high = torch.zeros_like(target_norm), torch.full_like(target_norm, 2.0)
        for _ in range(24):
            middle = (low + high) / 2
            is_too_small = threat.measure_perturbation(images, add_noise(middle)) < target_norm
            low, high = torch.where(is_too_small, middle, low), torch.where(is_too_small, high, middle)
        return add_noise(high)
