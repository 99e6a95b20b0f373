"""Conversion of statistics to a common scale: the negative log of their tail probability on clean images.

Unlike an empirical tail, an exponential tail is differentiable and has no ties above the largest clean value.
"""

import math

from torch import Tensor

import bench

TailParameters = tuple[Tensor, Tensor]
"""For each statistic, the threshold at which its tail starts and the mean excess over that threshold."""
_TAIL_FRACTION, _MIN_IMAGE_COUNT = 0.15, 7


def fit_tails(clean_statistics: Tensor) -> TailParameters:
    """Return the exponential tail parameters of `clean_statistics`, of shape (images, statistics)."""
    if len(clean_statistics) < _MIN_IMAGE_COUNT:
        raise bench.Skip(
            f"tail fitting requires at least {_MIN_IMAGE_COUNT} clean tuning images, "
            f"got {len(clean_statistics)}"
        )
    threshold = clean_statistics.quantile(1 - _TAIL_FRACTION, dim=0)
    # The standard deviation acts as one extra observation, which regularizes a tail with few images.
    mean_excess = ((clean_statistics - threshold).clamp(min=0).sum(dim=0) + clean_statistics.std(dim=0) / 2) / (
        _TAIL_FRACTION * len(clean_statistics) + 1
    )
    return threshold, mean_excess + 1e-12


def compute_negative_log_p(tails: TailParameters, statistics: Tensor) -> Tensor:
    """Return `-log p` of `statistics` under the exponential `tails`."""
    threshold, mean_excess = tails
    return (statistics - threshold) / mean_excess - math.log(_TAIL_FRACTION)
