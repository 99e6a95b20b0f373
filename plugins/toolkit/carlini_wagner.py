"""The Carlini-Wagner L2 attack in one batched run, as an ART attack.

It minimizes `|d|^2 - c * margin(x + d)` by proximal gradient steps, `d <- (1 - a) d + b v + c g`, where v is
the previous step. The original searches for c by repeating the whole optimization. Here each step solves, per
image, for the smallest c at which the new image, clipped and rounded as in evaluation, satisfies the linearized
margin. That c is also the step size. The constants below are dimensionless, so none depends on the scale of the
data.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

import bench

from .tensor_attack import TensorAttack

_SHRINK = (0.45, 0.01)
"""The coefficient `a` at the first and at the last step."""
_INERTIA = (0.7, 0.0)
"""The coefficient `b` at the first and at the last step. It applies near the decision boundary, along which the
image then moves.
"""
_TRUST_RATIO = (0.6, 0.05)
"""The maximum step size as a fraction of the perturbation norm, at the first and at the last step."""
_FIRST_STEP_FRACTION = 0.8
"""The first step size as a fraction of the linearized distance to the decision boundary."""
_MOMENTUM, _STALLED_MOMENTUM = 0.4, 0.85
"""Gradient momentum, used only while the boundary is more than one step away, where gradients oscillate."""
_RESTART_STEP_SCALE = 0.3
"""Step scale of the restart. The search diverges for images where the network's curvature is too high for full
steps.
"""
_TEMPERATURE_FRACTION = 0.12
"""The initial softmax temperature as a fraction of the initial margin; it decays. Classes whose logits are
within it are suppressed jointly instead of alternately.
"""
_UNVERIFIED_FRACTION = 0.85
"""Fraction of the steps whose successes are not verified in float32, since later successes supersede them."""
_BISECTION_STEPS = 10
_RELATIVE_TOLERANCE = 3e-5
"""Fraction of the logit magnitude by which a success must clear the boundary, to hold at any batch size."""


class BatchedCarliniWagner(TensorAttack):
    """Finds the minimum-norm adversarial image for each image, and returns the last iterate if there is none.

    `exact_model` verifies successes in float32 if `estimator` has lower precision.
    """

    def __init__(
        self,
        estimator: Any,
        goal: bench.Goal,
        batch_size: int,
        steps: int,
        rounded: bool,
        exact_model: nn.Module | None = None,
    ) -> None:
        super().__init__(estimator, goal.kind == "targeted", batch_size)
        self.goal, self.steps, self.rounded, self.exact_model = goal, steps, rounded, exact_model

    def _attack_batch(self, images: Tensor, classes: Tensor) -> Tensor:
        adversarial_images, norms, needs_restart = _Search(self, images, classes, is_restart=False).run()
        if len(indices := needs_restart.nonzero()[:, 0]):
            restart = _Search(self, images[indices], classes[indices], is_restart=True)
            restart_images, restart_norms, _ = restart.run()
            is_better = (restart_norms <= norms[indices])[:, None]
            adversarial_images[indices] = torch.where(is_better, restart_images, adversarial_images[indices])
        return adversarial_images.view(images.shape)


class _Search:
    """One search on a batch of flattened images. A restart takes twice as many, smaller steps.

    Each step updates the state in place and never synchronizes with the host, so that it can be captured.
    """

    def __init__(self, attack: BatchedCarliniWagner, images: Tensor, classes: Tensor, is_restart: bool) -> None:
        self.attack, self.classes, self.image_shape = attack, classes, images.shape[1:]
        self.is_restart = is_restart
        self.steps: int = 2 * attack.steps if is_restart else attack.steps
        self.step_scale = _RESTART_STEP_SCALE if is_restart else 1.0
        self.clean_images = images.flatten(1)
        self.position, self.quantized, self.best_images, self.max_margin_images = (
            self.clean_images.clone() for _ in range(4)
        )
        self.direction, self.velocity = (torch.zeros_like(self.clean_images) for _ in range(2))
        self.norm, self.target_margin = (images.new_zeros(len(images)) for _ in range(2))
        self.best_norm, self.max_margin = self.norm + math.inf, self.norm - math.inf
        self.is_capped = torch.ones_like(self.norm, dtype=torch.bool)
        self.margin, self.gradient = self._linearize_margin(torch.ones_like(self.norm))
        self.initial_margin = self.margin.abs() + 1e-6

    def run(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the adversarial images, their perturbation norms (infinite for failures), and a mask of the
        images that failed or had no success after half of the steps.
        """
        exact_model, device = self.attack.exact_model, self.position.device
        schedule = torch.tensor([self._get_coefficients(step) for step in range(self.steps)], device=device)
        take_step = bench.CapturedStep(self._take_step, device)
        for step in range(self.steps + 1):
            is_verified = exact_model is None or step >= _UNVERIFIED_FRACTION * self.steps
            if exact_model is not None and is_verified:
                self.margin.copy_(self._compute_margin(exact_model(self._unflatten(self.quantized))))
            if is_verified:
                self._update_best(self.quantized, self.norm, self.margin)
            is_higher = (self.margin > self.max_margin)[:, None]
            torch.where(is_higher, self.quantized, self.max_margin_images, out=self.max_margin_images)
            torch.maximum(self.margin, self.max_margin, out=self.max_margin)
            if step == self.steps // 2:
                is_late = self.max_margin <= 0
            if step < self.steps:
                take_step(schedule[step])
        # An image whose successes all preceded the verified steps falls back to the one with the widest margin.
        if exact_model is not None and (self.best_norm.isinf() & (self.max_margin > 0)).any():
            fallback = self.max_margin_images
            margin = self._compute_margin(exact_model(self._unflatten(fallback)))
            is_late |= self.best_norm.isinf()
            self._update_best(fallback, (fallback - self.clean_images).norm(dim=1), margin)
        has_failed = self.best_norm.isinf()
        return torch.where(has_failed[:, None], self.quantized, self.best_images), self.best_norm, is_late

    def _update_best(self, images: Tensor, norm: Tensor, margin: Tensor) -> None:
        is_better = (norm < self.best_norm) & (margin > 0)
        torch.where(is_better[:, None], images, self.best_images, out=self.best_images)
        torch.where(is_better, norm, self.best_norm, out=self.best_norm)

    def _get_coefficients(self, step: int) -> list[float]:
        """Return the values of `_take_step` that depend on the index `step`."""
        decay = math.cos(math.pi / 2 * step / self.steps) ** 1.5
        shrink, inertia, trust_ratio = (b + (a - b) * decay for a, b in (_SHRINK, _INERTIA, _TRUST_RATIO))
        # An image without a success after a third of the restart is no longer shrunk towards the clean image.
        stall_scale = min(1, 3 * step / self.steps) * self.is_restart
        return [shrink, inertia, self.step_scale * trust_ratio, stall_scale, max(1 - step / self.steps, 0.01)]

    def _take_step(self, coefficients: Tensor) -> None:
        """Move every image once, and linearize the margin at its new position."""
        shrink, inertia, trust_ratio, stall_scale, temperature_scale = coefficients
        margin, gradient, target_margin = self.margin, self.gradient, self.target_margin
        # The network deviates from its linearization, so the target margin grows by the recent shortfall.
        target_margin.add_(torch.where(self.is_capped, 0, target_margin - margin).clamp(min=0)).div_(2)
        is_far = (self.is_capped & (margin < 0))[:, None]
        stall_weight = ((self.max_margin <= 0) * stall_scale)[:, None]
        shrink = torch.where(is_far, shrink / 2, shrink) * (1 - stall_weight) * self.step_scale
        start = self.position.lerp(self.clean_images, shrink)
        projected_gradient = gradient * torch.where(gradient > 0, start < 1, start > 0)
        start.addcmul_(self.velocity, inertia * ~is_far)
        gradient_norm = projected_gradient.norm(dim=1).clamp(min=1e-20)
        momentum = torch.maximum(is_far * _MOMENTUM, stall_weight * _STALLED_MOMENTUM)
        self.direction.copy_((projected_gradient / gradient_norm[:, None]).lerp(self.direction, momentum))
        max_initial_radius = 0.05 * math.sqrt(start.shape[1])
        initial_radius = (_FIRST_STEP_FRACTION * margin.abs() / gradient_norm).clamp(max=max_initial_radius)
        radius = torch.where(self.norm > 0, trust_ratio * self.norm, initial_radius)
        position = self._search_line(start, radius, target_margin - margin)
        torch.sub(position, self.position, out=self.velocity)
        self.position.copy_(position)
        self.quantized.copy_(bench.as_judged(position, self.attack.rounded))
        self.norm.copy_((self.quantized - self.clean_images).norm(dim=1))
        temperature = _TEMPERATURE_FRACTION * self.initial_margin * temperature_scale
        if self.attack.goal.posterior is not None:
            temperature = torch.ones_like(temperature)
        for state, value in zip((margin, gradient), self._linearize_margin(temperature), strict=True):
            state.copy_(value)

    def _search_line(self, start: Tensor, radius: Tensor, margin_gain: Tensor) -> Tensor:
        """Return `start` moved along `direction` by the smallest step that adds `margin_gain` to first order.

        The gain is relative to `quantized`. Set `is_capped` where `radius` limits the step.
        """
        direction = self.direction / self.direction.norm(dim=1, keepdim=True).clamp(min=1e-20)
        level_step = 1 / 255 / direction.abs().amax(dim=1).clamp(min=1e-3)
        low, high = torch.zeros_like(radius), radius + level_step
        for _ in range(_BISECTION_STEPS):
            middle = (low + high) / 2
            position = bench.as_judged(torch.addcmul(start, middle[:, None], direction), self.attack.rounded)
            is_sufficient = position.sub_(self.quantized).mul_(self.gradient).sum(dim=1) > margin_gain
            low, high = torch.where(is_sufficient, low, middle), torch.where(is_sufficient, middle, high)
        self.is_capped.copy_(high == radius + level_step)
        return torch.addcmul(start, high[:, None], direction).clamp_(0, 1)

    def _linearize_margin(self, temperature: Tensor) -> tuple[Tensor, Tensor]:
        """Return the margins of `quantized`, and the flat log-odds gradient at `temperature`."""
        images = self._unflatten(self.quantized)
        logits, gradient = self.attack.compute_gradient(images, self.classes, temperature)
        return self._compute_margin(logits), gradient.flatten(1)

    def _compute_margin(self, logits: Tensor) -> Tensor:
        """Return the goal's margin of `logits`, minus the tolerance."""
        margin = self.attack.goal.compute_margin(logits, self.classes, self.classes)
        return margin - _RELATIVE_TOLERANCE * logits.abs().amax(dim=1)

    def _unflatten(self, images: Tensor) -> Tensor:
        return images.unflatten(1, self.image_shape)
