"""Adapts a guard to ART's detector interface. It is imported only when `Guard.as_art` is called."""

from typing import Any

import numpy as np
from art.defences.detector.evasion import EvasionDetector

from ..results.metrics import Array


class ArtDetector(EvasionDetector):  # type: ignore[misc]
    """An ART `EvasionDetector` that delegates to a guard."""

    def __init__(self, guard: Any) -> None:
        super().__init__()
        self.guard = guard
        """The wrapped guard."""

    def fit(
        self, x: Array, y: Array | None = None, batch_size: int = 128, nb_epochs: int = 20, **_: Any
    ) -> None:
        """Recalibrate the guard on the clean images in `x`.

        As in ART, `y` marks adversarial images with 1, or is one-hot. `batch_size` and `nb_epochs` are ignored.
        """
        is_adversarial = np.zeros(len(x)) if y is None else np.reshape(y, (len(x), -1))[:, -1]
        self.guard.recalibrate(x[is_adversarial == 0])

    def detect(self, x: Array, batch_size: int = 128, **_: Any) -> tuple[dict[str, Array], Array]:
        """Return a report with the `labels` and `scores` of `x`, and the flags. `batch_size` is ignored."""
        labels, scores, flags = (values.cpu().numpy() for values in self.guard(x))
        return {"labels": labels, "scores": scores}, flags
