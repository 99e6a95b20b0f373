"""The interface through which an aware attack queries a fitted detector or corrector."""

from collections.abc import Callable
from copy import copy
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..core.seeding import derive_seed, use_seed
from ..core.threat import Goal
from ..models.classifier import Classifier
from ..models.forward_cache import ForwardCache
from .inference import compute_scores
from .interfaces import Corrector, Detector

Surrogate = Callable[[Tensor, Classifier], Tensor]
"""Maps images and the classifier to one differentiable score per image, on the scale of the threshold."""


class ScoreCalibration(NamedTuple):
    """The threshold and the scale of a method's scores."""

    threshold: float
    """The maximum score that is not flagged."""
    spread: float
    """The approximate distance of clean scores below `threshold`."""


CORRECTOR_CALIBRATION = ScoreCalibration(-1e-9, 1.0)
"""The calibration of every corrector.

A corrector's score is its margin against the classifier's prediction, so an adversarial image passes if both
predict the same wrong class.
"""


class Defence:
    """A fitted detector or corrector with its classifier, as an aware attack queries them."""

    def __init__(
        self,
        method: Detector | Corrector,
        create_classifier: Callable[[ForwardCache | None], Classifier],
        calibration: ScoreCalibration,
    ) -> None:
        """Wrap `method` with its `calibration`.

        `create_classifier` returns a new classifier that uses the `ForwardCache` passed to it, if any.
        """
        self.method = method
        """The fitted detector or corrector."""
        self.threshold = calibration.threshold
        """The maximum score that is not flagged."""
        self.spread = calibration.spread
        """The approximate distance of clean scores below `threshold`."""
        self._seed = method.seed
        self._surrogate: Surrogate | None = method.surrogate if isinstance(method, Detector) else None
        self._is_differentiable: bool | None = None
        self._forward_cache = ForwardCache(create_classifier(None))
        self._classifier = create_classifier(self._forward_cache)

    def replace_surrogate(self, surrogate: Surrogate) -> Self:
        """Return a copy whose `probe` differentiates `surrogate`. `method` and `judge` are unaffected."""
        defence = copy(self)
        defence._surrogate, defence._is_differentiable = surrogate, None
        return defence

    @torch.no_grad()
    def judge(self, images: Tensor, draw: int = 0) -> tuple[Tensor, Tensor]:
        """Return the logits and the exact scores of `images`. A nonzero `draw` reseeds the method."""
        self._forward_cache.set_batch(images)
        return self._forward_cache.get_logits(), self._compute_scores(images.clone(), draw, exact=True)

    def probe(self, images: Tensor, classes: Tensor, draw: int = 0) -> tuple[Tensor, Tensor]:
        """Return differentiable logits and surrogate scores of `images`. A nonzero `draw` reseeds the method.

        The method receives logits in which `classes` are the predictions. Otherwise, the gradient of a score
        that depends on the prediction would point towards the true class until the attack succeeds. The scores
        of a non-differentiable method have a zero gradient.
        """
        self._forward_cache.set_batch(inputs := images.clone(), classes)
        logits = self._forward_cache.get_logits()
        scores = None
        if self._is_differentiable is not False:
            try:
                scores = self._compute_scores(inputs, draw, exact=False)
                if self._is_differentiable is None and scores.requires_grad:
                    torch.autograd.grad(scores.sum(), images, retain_graph=True, allow_unused=True)
                    self._is_differentiable = True
            except RuntimeError:  # e.g. numpy() or an in-place operation; other errors recur in judge()
                scores, self._is_differentiable = None, False
        if scores is None:
            scores = self.judge(images.detach(), draw)[1]
        return logits, scores + 0 * images.flatten(1)[:, 0]

    def has_nonzero_gradient(self, images: Tensor, classes: Tensor) -> Tensor:
        """Return a mask of the `images` at which the score gradient for `classes` is finite and nonzero."""
        with torch.enable_grad():
            scores = self.probe(images := images.detach().requires_grad_(), classes)[1]
            gradient_norms = torch.autograd.grad(scores.sum(), images)[0].flatten(1).abs().amax(dim=1)
        return gradient_norms.isfinite() & (gradient_norms > 0)

    def is_random(self, images: Tensor) -> bool:
        """Return whether the scores of `images` change when the method is reseeded."""
        return not torch.equal(self.judge(images)[1], self.judge(images, 1)[1])

    def _compute_scores(self, images: Tensor, draw: int, exact: bool) -> Tensor:
        method, classifier = self.method, self._classifier
        method.seed = derive_seed(self._seed, draw) if draw else self._seed
        try:
            with use_seed(method.seed), classifier.use_precision(exact=exact):
                if self._surrogate and not exact:
                    return self._surrogate(images, classifier).double()
                if isinstance(method, Detector):
                    return compute_scores(method, images, classifier).double()
                predictions = classifier(images).argmax(dim=1)
                class_scores = compute_scores(method, images, classifier).double()
                return -Goal("targeted").compute_margin(class_scores, predictions, predictions)
        finally:
            method.seed = self._seed  # the defence of the next batch wraps the same instance
