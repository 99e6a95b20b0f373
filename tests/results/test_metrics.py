"""Tests that compare the metrics with scikit-learn and numpy on explicitly expanded resamples."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from bench.core.errors import InputError
from bench.results.metrics import Bootstrap, compute_confidence_interval, compute_threshold


@given(seed=st.integers(0, 999), level_count=st.sampled_from([1, 3, 10, 10**6]), size=st.integers(20, 60))
def test_bootstrap_metrics_match_sklearn_and_numpy(seed, level_count, size):
    generator = np.random.default_rng(seed)
    image_indices = generator.integers(size, size=2 * size)
    clean_scores = generator.integers(level_count, size=size).astype(float)
    attacked_scores = generator.integers(level_count, size=2 * size) + float(level_count // 3)
    bootstrap = Bootstrap(size, seed, resample_count=3)
    actual = np.stack(
        [
            *bootstrap.compute_partial_auc(clean_scores, attacked_scores, image_indices, [0.2, 1.0]),
            bootstrap.compute_mean(attacked_scores, image_indices),
            bootstrap.compute_median(attacked_scores, image_indices),
        ]
    )
    for column, counts in enumerate(bootstrap.counts.T):
        negatives, positives = clean_scores.repeat(counts), attacked_scores.repeat(counts[image_indices])
        labels, scores = [0] * len(negatives) + [1] * len(positives), [*negatives, *positives]
        pauc = 0.36 * roc_auc_score(labels, scores, max_fpr=0.2) - 0.16
        expected = [pauc, roc_auc_score(labels, scores), positives.mean(), np.median(positives)]
        np.testing.assert_allclose(actual[:, column], expected, atol=1e-12)


def test_confidence_interval_of_proportion_has_binomial_width():
    value, low, high = compute_confidence_interval(
        Bootstrap(2500, 0).compute_mean(np.arange(2500) % 2, np.arange(2500))
    )
    assert value == 0.5
    assert (low, high) == pytest.approx((0.5 - 0.0196, 0.5 + 0.0196), abs=0.002)


@given(size=st.integers(1, 400), fpr=st.sampled_from([0.01, 0.05, 0.14]))
def test_threshold_is_minimal_for_target_fpr(size, fpr):
    scores = np.random.default_rng(size).permutation(size).astype(float)
    if (size + 1) * fpr < 1:
        with pytest.raises(InputError, match="calibration images"):
            compute_threshold(scores, fpr)
        return
    # A new score is equally likely to fall in each of the size + 1 intervals that the scores define.
    intervals_above = (scores >= compute_threshold(scores, fpr)).sum()
    assert intervals_above / (size + 1) <= fpr + 1e-12 < (intervals_above + 1) / (size + 1)
