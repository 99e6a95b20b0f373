"""Shares one forward pass of the classifier among all methods that score a batch."""

import time
from collections.abc import Sequence

import torch
from torch import Tensor

from .classifier import Classifier, ForwardOutput


class ForwardCache:
    """The output of one forward pass over the current batch. Plugins receive copies, so none can modify it."""

    def __init__(self, classifier: Classifier) -> None:
        self._classifier = classifier
        self._layers: set[str] = set()
        self.set_batch(torch.empty(0))

    def set_batch(self, images: Tensor, forced_predictions: Tensor | None = None) -> None:
        """Make `images` the current batch, and reset the cached output and the counters.

        With `forced_predictions`, the pass provides an attack's gradient: it runs in reduced precision, and
        `get_cached_output` raises the logits of those classes to make them the predictions.
        """
        self._images, self._forced_predictions = images, forced_predictions
        self._output: ForwardOutput | None = None
        self.seconds = 0.0
        """The duration of the latest forward pass over the current batch."""
        self.total_seconds = 0.0
        """The duration of all passes over the batch, including those superseded by a request for more layers.
        """
        self.hit_count = 0
        """The number of cache hits for the current batch."""

    def get_logits(self) -> Tensor:
        """Return the logits of the current batch, unaffected by `forced_predictions`."""
        return self._get_or_compute([])[0]

    def get_cached_output(self, images: Tensor, layers: Sequence[str]) -> ForwardOutput | None:
        """Return copies of the logits and the features at `layers`, or None unless `images` is the current
        batch.
        """
        if images is not self._images and (
            torch.is_grad_enabled() or images.shape != self._images.shape or not images.equal(self._images)
        ):
            return None
        logits, features = self._get_or_compute(layers)
        self.hit_count += 1
        if self._forced_predictions is not None:
            index = self._forced_predictions[:, None]
            logit_gap = (logits.amax(dim=1, keepdim=True) - logits.gather(1, index)).detach()
            logits = logits.scatter_add(1, index, 1.01 * logit_gap)
        return logits.clone(), {layer: features[layer].clone() for layer in layers}

    def _get_or_compute(self, layers: Sequence[str]) -> ForwardOutput:
        if self._output is None or not self._layers.issuperset(layers):
            start_time = time.perf_counter()
            # A layer that was requested once is also read for every later batch.
            with self._classifier.use_precision(exact=self._forced_predictions is None):
                self._output = self._classifier.read(self._images, sorted({*self._layers, *layers}))
            self._layers.update(layers)
            self.seconds = time.perf_counter() - start_time
            self.total_seconds += self.seconds
        return self._output
