"""Computes a guard's threshold, and rejects a calibration for which the false positive rate cannot hold."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import safetensors.numpy
lazy from scipy import stats

from ..core.errors import InputError
from ..data.near_duplicates import Digests, compute_digests, find_copies
from ..data.raw_dataset import Pixels
from ..data.training_digests import TRAINING_DIGESTS_FILE, hash_images
from ..results.metrics import Array, compute_threshold

SCORES_FILE = "scores.safetensors"
_MAX_DEPENDENT_FRACTION = 0.25
"""The maximum fraction of copies and training images. It admits a whole test split, with its tuning images."""
_MAX_CLEAN_FPR = 0.75
"""The maximum fraction of the run's clean images that a new threshold may flag."""
_TAIL_FRACTIONS = (0.05, 0.02, 0.01, 0.0)
_TAIL_SIGNIFICANCE, _BULK_SIGNIFICANCE = 0.003, 0.01
_BULK_QUANTILE, _MIN_BULK_FRACTION = 0.9, 0.4
_MIN_DETECTION_LOSS = 0.15


@dataclass(frozen=True)
class StoredScores:
    """The contents of `SCORES_FILE`: the detector's scores with which a recalibration is compared."""

    clean: Array
    """The scores of the run's clean images."""
    recalibration: Array
    """The scores of the latest recalibration's images."""
    attacks: dict[str, Array]
    """The scores of each attack of the run."""

    @classmethod
    def decode(cls, files: Mapping[str, bytes]) -> Self:
        """Return the scores in a guard's `files`. They are empty if the guard does not store them."""
        arrays = safetensors.numpy.load(files[SCORES_FILE]) if SCORES_FILE in files else {}
        clean, recalibration = (arrays.pop(name, np.empty(0)) for name in ("clean", "recalibration"))
        return cls(clean, recalibration, {name.partition("/")[2]: values for name, values in arrays.items()})

    def encode(self) -> dict[str, bytes]:
        """Return `SCORES_FILE` with its content."""
        arrays = {f"attack/{name}": values for name, values in self.attacks.items()}
        arrays |= {"clean": self.clean, "recalibration": self.recalibration}
        return {SCORES_FILE: safetensors.numpy.save({name: np.sort(values) for name, values in arrays.items()})}

    def is_above_attacks(self, threshold: float) -> bool:
        """Return whether no stored attack score exceeds `threshold`."""
        return all(scores.max() <= threshold for scores in self.attacks.values())


def check_attack_detection(threshold: float, stored: StoredScores) -> None:
    """Raise `InputError` if the run has attacks and `threshold` flags none of their images."""
    if stored.attacks and stored.is_above_attacks(threshold):
        raise InputError(
            f"the guard cannot fire: its threshold is {threshold:.6g}, and the maximum score of the run's "
            f"attacks is {max(scores.max() for scores in stored.attacks.values()):.6g}; "
            "use a higher fpr, or a detector with continuous scores that detects these attacks"
        )


def check_saturation(threshold: float, scores: Array, stored: StoredScores) -> None:
    """Raise `InputError` if several of the clean `scores` equal `threshold`, and no known score exceeds it."""
    tie_count = int((scores == threshold).sum())
    # Without attack scores, a constant score can also be the detector's minimum.
    may_be_minimum = not stored.attacks and threshold <= stored.clean.min(initial=scores.min())
    is_maximum = threshold == scores.max() and stored.is_above_attacks(threshold)
    if tie_count > 1 and is_maximum and not may_be_minimum:
        raise InputError(
            f"the guard cannot fire: its threshold {threshold:.6g} is the maximum known score, which "
            f"{tie_count} of {len(scores)} clean images have; use a higher fpr or continuous scores"
        )


class CalibrationSet:
    """The scores and digests of the images of one recalibration, collected batch by batch."""

    def __init__(self) -> None:
        self._scores: list[float] = []
        self._digests: list[Digests] = []
        self._hashes: list[Array] = []

    def add_batch(self, images: Pixels, scores: Sequence[float]) -> None:
        """Append the NCHW `images` with their `scores`."""
        self._scores += scores
        self._digests.append(compute_digests(images))
        self._hashes.append(hash_images(images))

    def calibrate(self, fpr: float, files: Mapping[str, bytes]) -> tuple[float, StoredScores]:
        """Return the threshold for `fpr`, and the scores in the guard's `files` with this recalibration's.

        Raise `InputError` if the images are too few, not independent, or appear to include attacked images.
        """
        compute_threshold(np.array(self._scores), fpr)  # validates `fpr` and the image count
        scores, stored = self._select_independent_scores(fpr, files), StoredScores.decode(files)
        threshold = compute_threshold(scores, fpr)
        for clean_scores in (stored.clean, stored.recalibration):
            if len(clean_scores):
                _check_contamination(scores, threshold, clean_scores, stored.attacks)
        if len(stored.clean) and (flagged := (stored.clean > threshold).mean()) > max(_MAX_CLEAN_FPR, 2 * fpr):
            raise InputError(
                f"cannot recalibrate: the new threshold would flag {flagged:.0%} of the run's clean images, "
                "which indicates re-encoded training images; pass clean images that are new"
            )
        check_saturation(threshold, scores, stored)
        return threshold, replace(stored, recalibration=scores)

    def _select_independent_scores(self, fpr: float, files: Mapping[str, bytes]) -> Array:
        """Return the scores of the images that are copies neither of a training image nor of each other."""
        digests, hashes = np.concatenate(self._digests), np.concatenate(self._hashes)
        is_training, coverage = np.zeros(len(hashes), bool), 1.0
        if TRAINING_DIGESTS_FILE in files:
            arrays = safetensors.numpy.load(files[TRAINING_DIGESTS_FILE])
            is_training, coverage = np.isin(hashes, arrays["digests"]), arrays["coverage"].item()
        _, is_copy = find_copies(digests, digests[:0])
        is_repeated = np.ones(len(hashes), bool)
        is_repeated[np.unique(hashes, return_index=True)[1]] = False
        is_copy = (is_copy | is_repeated) & ~is_training
        scores = np.array(self._scores)[~(is_training | is_copy)]
        problem = (
            f"of the {len(digests)} images, {is_training.sum()} match training or tuning images of the run and "
            f"{is_copy.sum()} are copies or near-copies of each other"
        )
        if is_training.mean() / coverage + is_copy.mean() > _MAX_DEPENDENT_FRACTION:
            raise InputError(f"cannot recalibrate: {problem}; pass distinct clean images that are new")
        try:
            compute_threshold(scores, fpr)
        except InputError as error:
            raise InputError(f"cannot recalibrate: {problem}; {error}") from None
        return scores


def _check_contamination(
    scores: Array, threshold: float, clean_scores: Array, attacks: Mapping[str, Array]
) -> None:
    """Raise `InputError` if `scores` are distributed as a mixture of `clean_scores` and attack scores.

    A shifted source changes the whole distribution. Attacked images leave its lower part unchanged, and add an
    upper tail that raises `threshold` into the scores of `attacks`.
    """
    bulk_limit = np.quantile(clean_scores, _BULK_QUANTILE)
    bulk, clean_bulk = scores[scores <= bulk_limit], clean_scores[clean_scores <= bulk_limit]
    if len(bulk) < _MIN_BULK_FRACTION * len(scores):
        return
    clean_threshold = np.quantile(clean_scores, (scores <= threshold).mean(), method="higher")
    losses = [((values > clean_threshold) & (values <= threshold)).mean() for values in attacks.values()]
    if max(losses, default=float(threshold > clean_scores.max())) < _MIN_DETECTION_LOSS:
        return
    if stats.mannwhitneyu(bulk, clean_bulk, alternative="greater").pvalue < _BULK_SIGNIFICANCE:
        return
    for tail_fraction in _TAIL_FRACTIONS:
        limit = np.quantile(clean_scores, 1 - tail_fraction)
        table = [[(values > limit).sum(), (values <= limit).sum()] for values in (scores, clean_scores)]
        if stats.fisher_exact(table, alternative="greater").pvalue < _TAIL_SIGNIFICANCE:
            raise InputError(
                f"cannot recalibrate: the images appear to include attacked ones. {table[0][0]} of "
                f"{len(scores)} score above {limit:.6g}, against {table[1][0]} of {len(clean_scores)} known "
                "clean images, while the other scores have not shifted; pass only verified clean images"
            )
