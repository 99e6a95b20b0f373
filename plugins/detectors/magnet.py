"""MagNet: an autoencoder's error, and the Jensen-Shannon divergence of the posteriors before and after it.

The original flags an image if any of its detectors does, each at its own threshold. One score is needed
here, so it is the maximum of their negative log tail probabilities on clean tuning images.
"""

import math

import torch
from torch import Tensor

import bench

from .. import citations
from ..parts.reformer import Reformer
from ..toolkit.tail_probability import TailParameters, compute_negative_log_p, fit_tails


class MagNet(bench.Detector):
    """The change that a denoising autoencoder causes in the image or in the classifier's posterior."""

    name = "magnet"
    paper = citations.MAGNET

    temperatures: list[float] = bench.option(
        [10.0, 40.0], "Softmax temperatures, each of which gives one divergence statistic"
    )
    reformer: Reformer = bench.shared()

    tails: TailParameters = bench.fitted()

    def _compute_statistics(self, images: Tensor, classifier: bench.Classifier) -> Tensor:
        reconstruction = self.reformer.reconstruct_images(images)
        residual, logits = (
            (reconstruction - images).flatten(1),
            torch.stack([classifier(images), classifier(reconstruction)]),
        )
        columns = [residual.abs().mean(dim=1).double(), residual.square().mean(dim=1).double()]
        for temperature in self.temperatures:
            log_probs = (logits.double() / temperature).log_softmax(dim=2)
            mixture_log_probs = log_probs.logsumexp(dim=0) - math.log(2)
            columns.append((log_probs.exp() * (log_probs - mixture_log_probs)).sum(dim=2).mean(dim=0))
        return torch.stack(columns, dim=1)

    @torch.no_grad()
    def fit(self, context: bench.Context) -> None:
        self.tails = fit_tails(
            torch.cat([self._compute_statistics(x, context.classifier) for x, _ in context.tuning.batches()])
        )

    def score(self, images: Tensor, classifier: bench.Classifier) -> Tensor:
        return compute_negative_log_p(self.tails, self._compute_statistics(images, classifier)).amax(dim=1)
