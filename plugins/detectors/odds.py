"""The Odds are Odd: noise moves an adversarial image's logits back towards its true class.

For the prediction d and each other class z, the mean change of `F_z - F_d` under input noise is standardized by
its mean and standard deviation for that pair on clean images. The score is the maximum over z.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import bench


class Odds(bench.Detector):
    """The largest standardized increase of another class's log-odds under input noise."""

    name = "odds"
    paper = "Roth, Kilcher and Hofmann (2019), The Odds are Odd"

    draws: int = bench.option(32, "Number of noisy copies of each image; the authors use 256", ge=1)
    noise: float | None = bench.option(
        None, "Standard deviation of the noise; by default derived from `share`", gt=0
    )
    share: float = bench.option(
        0.15, "Fraction of the noise standard deviation that changes 10% of the tuning predictions", gt=0
    )
    images: int = bench.option(
        1000, "Maximum number of training images from which the clean statistics are estimated", ge=2
    )

    deviation: float = bench.fitted()
    means: Tensor = bench.fitted()
    spreads: Tensor = bench.fitted()
    has_seed_per_draw: bool = bench.fitted()
    """Whether each noisy copy has its own random generator, as in state version 1."""

    state_version = 2

    def migrate_state(self, state: dict[str, Any], version: int) -> dict[str, Any]:
        return state | {"has_seed_per_draw": True}

    def _sample_noise(self, images: Tensor, chunk_size: int) -> Iterator[Tensor]:
        """Yield `draws` standard normal samples for each of `images`, stacked in chunks of `chunk_size`.

        The samples of an image are successive windows of one random sequence, times a random sign per pixel.
        They are uncorrelated even after a shift, and cost the host as much as two independent samples.
        """
        if self.has_seed_per_draw:
            for draw_index in range(self.draws):
                yield bench.image_noise(images, self.seed + draw_index, images.shape[1:])[None]
            return
        size = math.prod(images.shape[1:])
        sequence, signs = bench.image_noise(images, self.seed, (2, size + self.draws - 1)).unbind(dim=1)
        signs = signs[:, :size].sign()
        for windows in sequence.unfold(1, size, 1).transpose(0, 1).split(chunk_size):
            yield (windows * signs).unflatten(2, images.shape[1:])

    def _compute_logit_changes(self, images: Tensor, classifier: bench.Classifier) -> tuple[Tensor, Tensor]:
        """Return the mean change of `F_z - F_d` under noise for `images`, and the predictions d."""
        logits, network = classifier(images), classifier.prepared()
        noisy_logits = [
            bench.map_batches(
                network,
                (images + self.deviation * noise).clamp(0, 1).flatten(0, 1),
                batch_size=classifier.batch_size,
            )
            for noise in self._sample_noise(images, max(1, classifier.batch_size // len(images)))
        ]
        mean_logits = torch.cat(noisy_logits).unflatten(0, (self.draws, len(images))).mean(dim=0)
        change, predictions = (mean_logits - logits).double(), logits.argmax(dim=1)
        return change - change.gather(1, predictions[:, None]), predictions

    def _find_max_noise_std(self, context: bench.Context) -> float:
        """Return the largest noise standard deviation that preserves 90% of the tuning predictions."""
        images, network = context.tuning[:512].load()[0], context.classifier.prepared()

        def predict_classes(values: Tensor) -> Tensor:
            return torch.cat([network(batch).argmax(dim=1) for batch in values.split(context.task.batch_size)])

        predictions, low, high = predict_classes(images), 1 / 255, 1.0
        noise = bench.image_noise(images, self.seed, images.shape[1:])
        for _ in range(7):
            middle = math.sqrt(low * high)
            noisy_predictions = predict_classes((images + middle * noise).clamp(0, 1))
            is_stable = (noisy_predictions == predictions).float().mean() >= 0.9
            low, high = (middle, high) if is_stable else (low, middle)
        return low

    @torch.no_grad()
    def fit(self, context: bench.Context) -> None:
        self.has_seed_per_draw = False
        self.deviation = self.noise or self.share * self._find_max_noise_std(context)
        batch_results = [
            self._compute_logit_changes(images, context.classifier)
            for images, _ in context.training[: self.images].batches()
        ]
        changes, predictions = (torch.cat(column) for column in zip(*batch_results, strict=True))
        # The global statistics act as one extra image per pair, which regularizes rarely predicted classes.
        class_mask = torch.nn.functional.one_hot(predictions, context.task.classes).T.double()
        counts = class_mask.sum(dim=1, keepdim=True) + 1
        self.means = (class_mask @ changes + changes.mean()) / counts
        squared_sums = class_mask @ (changes - self.means[predictions]).square()
        self.spreads = ((squared_sums + changes.var()) / counts).sqrt() + 1e-12

    def score(self, images: Tensor, classifier: bench.Classifier) -> Tensor:
        changes, predictions = self._compute_logit_changes(images, classifier)
        z_scores = (changes - self.means[predictions]) / self.spreads[predictions]
        return z_scores.scatter(1, predictions[:, None], -math.inf).amax(dim=1)
