"""Metrics with bootstrap confidence intervals.

Each `Bootstrap` method returns one value per column of `counts`: first for the original sample, then for each
resample.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ..core.errors import InputError

Array = NDArray[Any]
RESAMPLE_COUNT = 1000
PAUC_MAX_FPR = 0.2
OPERATING_FPR = 0.05
"""The false-positive rate of the threshold for `fpr`, `defeat`, the gate and aware attacks."""
STRICT_FPR = 0.01
"""The second reported false-positive rate, which is also a guard's default."""
REPORTED_FPRS = {f"{fpr:.0%}": fpr for fpr in (STRICT_FPR, OPERATING_FPR)}
"""The reported rates, by their names in metrics and in the thresholds of `run.json`."""
STRICT_FPR_NAME, OPERATING_FPR_NAME = REPORTED_FPRS
_MIN_FPR = 1e-9
"""A lower rate needs more than a billion calibration images."""


def format_rate_metric(rate: Literal["tpr", "fpr"], fpr_name: str = OPERATING_FPR_NAME) -> str:
    """Return the name of the metric for `rate` at the threshold `fpr_name`, a key of `REPORTED_FPRS`."""
    return rate if (rate, fpr_name) == ("fpr", OPERATING_FPR_NAME) else f"{rate}@{fpr_name}"


class Bootstrap:
    """Resamples of `image_count` images, each stored as a column of `counts`.

    Metrics that are computed with the same instance are paired.
    """

    def __init__(self, image_count: int, seed: int, resample_count: int = RESAMPLE_COUNT) -> None:
        generator = np.random.default_rng(seed)
        self.counts = np.ones((image_count, 1 + resample_count), np.uint8)
        for column in self.counts.T[1:]:
            column[:] = np.bincount(generator.integers(image_count, size=image_count), minlength=image_count)

    def _split_counts(self, row_count: int) -> list[Array]:
        """Split `counts` into blocks of columns, to bound the memory of a metric over `row_count` rows."""
        column_count = self.counts.shape[1]
        return np.array_split(self.counts, min(column_count, 1 + column_count * row_count // 2_000_000), axis=1)

    def compute_mean(self, values: Array, image_indices: Array) -> Array:
        """Return the mean of `values` for each column of `counts`.

        `image_indices` holds the image of each value; one image may have several values.
        """
        weights = self.counts[image_indices]
        return _divide_or_nan(
            np.einsum("i,ir->r", values.astype(float), weights), weights.sum(axis=0, dtype=np.int32)
        )

    def compute_median(self, values: Array, image_indices: Array) -> Array:
        """Return the median of `values`, from the images `image_indices`, for each column of `counts`."""
        order = np.argsort(values)
        medians = []
        for counts in self._split_counts(len(values)):
            cumulative_counts = counts[image_indices[order]].cumsum(axis=0, dtype=np.int32)
            half_count = cumulative_counts[-1] / 2
            middle_sum = (
                values[order][(cumulative_counts >= half_count).argmax(axis=0)]
                + values[order][(cumulative_counts > half_count).argmax(axis=0)]
            )
            medians.append(np.where(half_count > 0, middle_sum / 2, np.nan))
        return np.concatenate(medians)

    def compute_partial_auc(
        self, clean_scores: Array, attacked_scores: Array, image_indices: Array, max_fprs: Sequence[float]
    ) -> Array:
        """Return the unnormalized area under the ROC curve up to each of `max_fprs`, one row for each.

        `clean_scores` has one score per image, and `image_indices` holds the image of each of
        `attacked_scores`.
        """
        order, clean_count = np.argsort(-clean_scores, kind="stable"), len(clean_scores)
        greater_counts, greater_equal_counts = (
            np.searchsorted(-clean_scores[order], -attacked_scores, side) for side in ("left", "right")
        )
        tie_indices, block_areas = np.flatnonzero(greater_counts < greater_equal_counts), []
        for counts in self._split_counts(clean_count + len(attacked_scores)):
            false_positives = np.zeros((clean_count + 1, counts.shape[1]), np.int32)
            np.cumsum(counts[order], axis=0, out=false_positives[1:])
            min_false_positives, max_false_positives, weights, areas = (
                false_positives[greater_counts],
                false_positives[greater_equal_counts[tie_indices]],
                counts[image_indices],
                [],
            )
            for max_fpr in max_fprs:
                # An attacked image is detected from some false-positive count onward, and contributes the
                # remaining width up to max_fpr. If its score ties with clean scores, that count is uniform
                # between min_false_positives and max_false_positives.
                width = np.maximum(max_fpr * clean_count - min_false_positives, 0)
                tie_width, tie_span = width[tie_indices], max_false_positives - min_false_positives[tie_indices]
                area = (tie_width**2 - np.maximum(max_fpr * clean_count - max_false_positives, 0) ** 2) / 2
                width[tie_indices] = np.divide(area, tie_span, out=tie_width, where=tie_span > 0)
                weighted_width = np.einsum("ir,ir->r", weights, width) / clean_count
                areas.append(
                    np.minimum(_divide_or_nan(weighted_width, weights.sum(axis=0, dtype=np.int32)), max_fpr)
                )
            block_areas.append(areas)
        return np.concatenate(block_areas, axis=1)


def _divide_or_nan(numerator: Array, denominator: Array) -> Array:
    return np.divide(numerator, denominator, out=np.full(len(numerator), np.nan), where=denominator > 0)


def compute_confidence_interval(values: Array) -> tuple[float, float, float]:
    """Return the point estimate `values[0]` and the 95% percentile interval of `values[1:]`."""
    low, high = np.percentile(values[1:][~np.isnan(values[1:])], [2.5, 97.5])
    return float(values[0]), float(low), float(high)


def compute_threshold(calibration_scores: Array, fpr: float) -> float:
    """Return the score that a new clean image exceeds with a probability of at most `fpr`.

    Raise `InputError` if `fpr` is outside (0, 1) or there are too few `calibration_scores`.
    """
    if not _MIN_FPR <= fpr < 1:
        raise InputError(f"fpr must be a fraction from {_MIN_FPR:g} to below 1, such as 0.01; got {fpr:g}")
    rank = math.floor((len(calibration_scores) + 1) * fpr + 1e-9)
    if rank < 1:
        raise InputError(
            f"a false-alarm rate of {100 * fpr:g}% needs {math.ceil(1 / fpr - 1e-9) - 1} calibration images, "
            f"and there are {len(calibration_scores)}"
        )
    return float(np.sort(calibration_scores)[-rank])
