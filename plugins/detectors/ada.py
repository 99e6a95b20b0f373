"""ADA: the disagreement between the classifier's posterior and the class densities of its hidden layers.

For the prediction d and each other class c, K_c is the KL divergence from the two-point distribution of the
densities (f_d, f_c) to that of the posteriors (q_d, q_c). The weighted form sums `w_c K_c / P(d | c)`, with
w_c proportional to f_c and P the confusion matrix; the basic form takes K_c of the most likely c. The score
is the maximum over layers.
"""

import math
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
lazy from sklearn.exceptions import ConvergenceWarning
lazy from sklearn.mixture import GaussianMixture

import bench

from ..parts.class_features import check_class_counts
from ..parts.layer_autoencoders import LayerAutoencoders

Mixtures = dict[str, Tensor]
"""The components of all classes: `owners` (class), `means`, precision Cholesky `factors` and log `offsets`."""


class Ada(bench.Detector):
    """KL divergence between the classifier's posterior and Gaussian mixtures of its layers' latents."""

    name = "ada"
    paper = "Miller, Wang and Kesidis (2019), When Not to Classify: Anomaly Detection of Attacks (ADA)"

    weighted: bool = bench.option(
        True, "Use a weighted sum over all other classes; if false, only the most likely one"
    )
    components: int = bench.option(8, "Maximum number of mixture components that BIC may select", ge=1)
    images: int = bench.option(
        20_000, "Maximum number of training images to which the mixtures are fitted", ge=2
    )
    codes: LayerAutoencoders = bench.shared()

    mixtures: dict[str, Mixtures] = bench.fitted()
    confusion: Tensor = bench.fitted()

    @torch.no_grad()
    def fit(self, context: bench.Context) -> None:
        sample, class_count = context.training[: self.images], context.task.classes
        check_class_counts(sample.labels, context.task, 2)
        batch_latents = [
            self.codes.compute_logits_and_latents(images, context.classifier)[1]
            for images, _ in sample.batches()
        ]
        latents = {
            layer: torch.cat([batch[layer] for batch in batch_latents]).cpu() for layer in batch_latents[0]
        }
        self.mixtures = {
            layer: self._fit_class_mixtures(layer_latents, sample.labels, class_count)
            for layer, layer_latents in latents.items()
        }
        pair_indices = [
            labels * class_count + context.classifier(x).argmax(dim=1) for x, labels in context.tuning.batches()
        ]
        counts = (
            torch.cat(pair_indices)
            .bincount(minlength=class_count**2)
            .view(class_count, class_count)
            .clamp(min=1)
            .double()
        )
        self.confusion = counts / counts.sum(dim=1, keepdim=True)

    def _fit_class_mixtures(self, latents: Tensor, labels: Tensor, class_count: int) -> Mixtures:
        """Return one Gaussian mixture per class, fitted to `latents` grouped by `labels`."""
        ridge = 1e-4 * float(latents.var(dim=0).mean()) + 1e-12
        mixtures = [
            self._select_mixture_by_bic(latents[labels == label], ridge) for label in range(class_count)
        ]
        means, factors, weights = (
            torch.cat([torch.from_numpy(getattr(mixture, name)) for mixture in mixtures])
            for name in ("means_", "precisions_cholesky_", "weights_")
        )
        log_normalizer = factors.diagonal(dim1=1, dim2=2).log().sum(dim=1) - latents.shape[1] / 2 * math.log(
            2 * math.pi
        )
        owners = torch.arange(class_count).repeat_interleave(
            torch.tensor([mixture.n_components for mixture in mixtures])
        )
        return {"owners": owners, "means": means, "factors": factors, "offsets": weights.log() + log_normalizer}

    def _select_mixture_by_bic(self, latents: Tensor, ridge: float) -> Any:
        """Return the mixture of `latents` with the lowest BIC, with `ridge` added to the covariance diagonals.

        The component count increases until two consecutive counts give no improvement.
        """
        values, mixtures, bic_values = latents.numpy(), [], []
        # A component needs more points than dimensions, or it collapses onto them.
        for component_count in range(
            1, 1 + max(1, min(self.components, len(latents) // (latents.shape[1] + 1)))
        ):
            mixture = GaussianMixture(
                component_count, reg_covar=ridge, init_params="k-means++", tol=1e-2, random_state=self.seed
            )
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                mixtures.append(mixture.fit(values))
            bic_values.append(mixture.bic(values))
            if min(bic_values) not in bic_values[-2:]:
                break
        return mixtures[bic_values.index(min(bic_values))]

    def score(self, images: Tensor, classifier: bench.Classifier) -> Tensor:
        logits, latents = self.codes.compute_logits_and_latents(images, classifier)
        predictions = logits.argmax(dim=1, keepdim=True)
        posterior_log_odds = logits.gather(1, predictions) - logits
        layer_scores = []
        for layer, layer_latents in latents.items():
            log_density = _compute_log_densities(self.mixtures[layer], layer_latents, logits.shape[1])
            divergence = _compute_two_point_kl(
                log_density.gather(1, predictions) - log_density, posterior_log_odds
            )
            other_log_density = log_density.scatter(1, predictions, -math.inf)
            if self.weighted:
                layer_scores.append(
                    (other_log_density.softmax(dim=1) * divergence / self.confusion.T[predictions[:, 0]]).sum(
                        dim=1
                    )
                )
            else:
                layer_scores.append(divergence.gather(1, other_log_density.argmax(dim=1, keepdim=True))[:, 0])
        return torch.stack(layer_scores).amax(dim=0)


def _compute_log_densities(mixtures: Mixtures, latents: Tensor, class_count: int) -> Tensor:
    """Return the log density of `latents` under `mixtures`, with one column per class."""
    whitened = (latents - mixtures["means"][:, None]) @ mixtures["factors"]
    terms = (mixtures["offsets"][:, None] - whitened.square().sum(dim=2) / 2).T
    component_counts = mixtures["owners"].bincount(minlength=class_count).tolist()
    return torch.stack(
        [class_terms.logsumexp(dim=1) for class_terms in terms.split(component_counts, dim=1)], dim=1
    )


def _compute_two_point_kl(p: Tensor, q: Tensor) -> Tensor:
    """Return the KL divergence between the two-point distributions with log-odds `p` and `q`."""
    log = functional.logsigmoid
    return p.sigmoid() * (log(p) - log(q)) + (-p).sigmoid() * (log(-p) - log(-q))
