"""The search algorithms of an adaptive attack. They share the best adversarial image of each clean image."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

import bench

DirectionFunction = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""Maps images and their batch indices to the step direction and a mask of likely successes to evaluate now."""
_EVALUATION_INTERVAL = 5
_RELATIVE_TOLERANCE = 1e-4
"""Fraction of the logit or score scale by which a success must clear the decision boundary and the threshold,
so that it holds at any batch size.
"""


def normalize_l2(values: Tensor) -> Tensor:
    """Return `values` scaled to unit L2 norm per image. NaN and infinite elements are replaced by zero."""
    values = values.nan_to_num(0, 0, 0)
    values = values / values.abs().amax(dim=(1, 2, 3), keepdim=True).clamp(min=1e-37)
    return values / values.square().sum(dim=(1, 2, 3), keepdim=True).sqrt().clamp(min=1)


class AwareSearch:
    """The state of a search for images that are adversarial and that the defence, if any, does not flag."""

    def __init__(
        self, clean_images: Tensor, labels: Tensor, targets: Tensor, context: bench.AttackContext
    ) -> None:
        self.clean_images, self.labels, self.targets = clean_images, labels, targets
        self.threat, self._defence, self._classifier = context.threat, context.defence, context.classifier
        self.budget = 1.0 if self.threat.usable_budget is None else self.threat.usable_budget
        """The scale of the steps: the usable budget or, without one, the pixel range."""
        self.best_images = clean_images.clone()
        self.best_scores = torch.full(
            (len(clean_images),), math.inf, dtype=torch.float64, device=clean_images.device
        )
        """The true (not surrogate) score of the best adversarial image so far."""
        self.step_counts = torch.zeros(len(clean_images), device=clean_images.device)
        """The number of steps up to the first success."""
        self.is_success = torch.zeros_like(self.step_counts, dtype=torch.bool)
        self.score_threshold = (
            self._defence.threshold - _RELATIVE_TOLERANCE * self._defence.spread if self._defence else math.inf
        )

    def get_active_indices(self) -> Tensor:
        """Return the indices of the images still to attack. Without a defence, no image stops early."""
        return (~self.is_success if self._defence else torch.ones_like(self.is_success)).nonzero()[:, 0]

    def compute_margin(self, logits: Tensor, indices: Tensor) -> Tensor:
        """Return the goal's margin of `logits` for the images at `indices`, minus the tolerance."""
        margin = self.threat.goal.compute_margin(logits, self.labels[indices], self.targets[indices])
        return margin - _RELATIVE_TOLERANCE * logits.abs().amax(dim=1)

    def compute_log_odds(self, logits: Tensor, indices: Tensor) -> Tensor:
        """Return the goal's log-odds of `logits` for the images at `indices`, a smooth form of the margin."""
        if self.threat.goal.kind == "targeted":
            return bench.log_odds(logits, self.targets[indices])
        return -bench.log_odds(logits, self.labels[indices])

    @torch.no_grad()
    def update_best(self, images: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Evaluate `images` with the true classifier and detector, and return their margins and scores.

        Each image that improves on the best result at its entry of `indices` replaces that result.
        """
        if self._defence:
            logits, scores = self._defence.judge(images)
        else:
            logits = self._classifier(images)
            scores = -logits.new_ones(len(indices), dtype=torch.float64) * self.compute_log_odds(
                logits, indices
            )
        margin = self.compute_margin(logits, indices)
        is_better = (margin > 0) & (scores < self.best_scores[indices])
        self.best_images[indices[is_better]], self.best_scores[indices[is_better]] = (
            images[is_better],
            scores[is_better],
        )
        self.is_success[indices[is_better & (scores <= self.score_threshold)]] = True
        return margin, scores

    def run_gradient_search(
        self,
        compute_direction: DirectionFunction,
        steps: int,
        initial_step_size: float,
        start: Tensor | None = None,
        sparse: bool = False,
    ) -> None:
        """Run `steps` Adam steps along `compute_direction` from `start`, with cosine decay from
        `initial_step_size`.

        Adam equals a sign method where the gradient keeps its sign. If `sparse`, pixels move in proportion to
        their gradient, so those with a small gradient stay almost unchanged.
        """
        indices = self.get_active_indices()
        position = (self.clean_images if start is None else start)[indices]
        exp_avg, exp_avg_sq = torch.zeros_like(position), torch.zeros_like(position)
        for step in range(steps + 1):
            if not len(indices):
                return
            clean_images = self.clean_images[indices]
            quantized = self.threat.quantize_images(clean_images, position)
            if step == steps:
                self.update_best(quantized, indices)
                return
            with torch.enable_grad():
                direction, should_evaluate = compute_direction(quantized.clone().requires_grad_(), indices)
            should_evaluate = should_evaluate & ~self.is_success[indices] | (
                step % _EVALUATION_INTERVAL == _EVALUATION_INTERVAL - 1 and self._defence is not None
            )
            if should_evaluate.any():
                self.update_best(quantized[should_evaluate], indices[should_evaluate])
            self.step_counts[indices] += ~self.is_success[indices]
            direction = normalize_l2(direction)
            exp_avg.lerp_(direction, max(0.35, 1 / (step + 1)))
            squared_direction = (
                direction.square().mean(dim=(1, 2, 3), keepdim=True) if sparse else direction.square()
            )
            exp_avg_sq.lerp_(squared_direction.expand_as(exp_avg_sq), max(0.15, 1 / (step + 1)))
            step_size = initial_step_size * (0.03 + 0.97 * (1 + math.cos(math.pi * step / steps)) / 2)
            position = self.threat.project_images(
                clean_images, position + step_size * exp_avg / (exp_avg_sq.sqrt() + 1e-12)
            )
            is_active = torch.isin(indices, self.get_active_indices())
            indices, position, exp_avg, exp_avg_sq = (
                indices[is_active],
                position[is_active],
                exp_avg[is_active],
                exp_avg_sq[is_active],
            )

    @torch.no_grad()
    def run_query_search(self, query_count: int) -> None:
        """Run `query_count` steps of Square Attack (Andriushchenko et al., 2020) on the true scores, without
        gradients.
        """
        indices = self.get_active_indices()
        current, (_, channels, height, width) = self.best_images[indices], self.clean_images.shape
        loss = torch.full_like(self.best_scores[indices], math.inf)
        is_adversarial = torch.zeros_like(loss, dtype=torch.bool)
        for step in range(query_count + 1):
            if not len(indices):
                return
            side = max(1, round(0.4 * min(height, width) * (1 - step / (query_count + 1)) ** 2)) if step else 0
            top, left = (int(torch.randint(length - side + 1, ())) for length in (height, width))
            region = (..., slice(top, top + side), slice(left, left + side))
            # A square is set to either bound of the budget, or reset to the clean image, which is less
            # detectable.
            signs = torch.randint(-1, 2, (len(indices), channels, 1, 1), device=indices.device)
            signs *= torch.rand(len(indices), 1, 1, 1, device=indices.device) < 0.7
            candidate, clean_images = current.clone(), self.clean_images[indices]
            candidate[region] = clean_images[region] + self.budget * signs
            candidate = self.threat.quantize_images(
                clean_images, self.threat.project_images(clean_images, candidate)
            )
            self.step_counts[indices] += 1
            margin, scores = self.update_best(candidate, indices)
            candidate_loss = torch.where(margin > 0, scores, -margin)
            is_better = torch.where((margin > 0) == is_adversarial, candidate_loss < loss, margin > 0)
            current[is_better], loss[is_better], is_adversarial[is_better] = (
                candidate[is_better],
                candidate_loss[is_better],
                (margin > 0)[is_better],
            )
            is_active = ~self.is_success[indices]
            indices, current, loss, is_adversarial = (
                indices[is_active],
                current[is_active],
                loss[is_active],
                is_adversarial[is_active],
            )
