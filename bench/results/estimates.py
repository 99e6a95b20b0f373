"""Computation of the rows of `results.csv` from `RawResults`."""

import math
from functools import cache, partial
from typing import Any

import numpy as np

from ..core.errors import InputError
from . import sanity_checks
from .metrics import (
    OPERATING_FPR_NAME,
    PAUC_MAX_FPR,
    REPORTED_FPRS,
    Array,
    Bootstrap,
    compute_confidence_interval,
    compute_threshold,
    format_rate_metric,
)
from .ranking import rank_detectors
from .raw_results import CALIBRATION, CLEAN, PAPER_FPR, WORST_CASE, AttackResult, ProbeResults, RawResults

COLUMNS = ["kind", "method", "attack", "metric", "value", "low", "high", "n"]
MIN_POSITIVES = 30
METRICS_BY_KIND = {
    "model": ("accuracy", "accuracy-transfer"),
    "attack": ("success", "l2", "seconds"),
    "detector": ("pauc", "auroc", "tpr@1%", "tpr@5%", "fpr", "fpr@1%", "defeat", "success"),
    "corrector": ("accuracy", "accuracy-excluding", "mse", "defeat", "success"),
}
"""The values of the `metric` column that a method of each kind can have."""
MetricKey = tuple[str, str, str, str]


class MetricTable:
    """The metrics of one run, each with its confidence interval and sample count."""

    def __init__(self, raw_results: RawResults, seed: int, gate: str | None) -> None:
        """Compute every metric of `raw_results`, with bootstrap resamples drawn from `seed`.

        `gate` is the detector whose flags select the images that the correctors receive.
        """
        self.rows: dict[MetricKey, tuple[float, float, float, int]] = {}
        self.empty_row_reasons: dict[MetricKey, str] = {}
        """The reason why each empty row has no value."""
        self.thresholds: dict[str, dict[str, float]] = {}
        self.sanity_check_results: list[dict[str, Any]] = []
        self.budget_rows: list[tuple[Any, ...]] = []
        self.paired_detectors: dict[str, str | None] = {}
        """The detector that each corrector was attacked together with."""
        self._raw_results, self._source_indices = raw_results, raw_results.source_indices
        self._get_bootstrap = cache(partial(Bootstrap, seed=seed))
        self._source_bootstrap = self._get_bootstrap(len(self._source_indices))
        self._pauc_samples: dict[str, dict[str, Array]] = {}
        for (model, attack, metric), correct_by_seed in raw_results.models.items():
            self._add_population_mean(("model", model, attack, metric), np.mean(correct_by_seed, axis=0))
        for label, attack_result in raw_results.attacks.items():
            self._add_attack_rows(label, attack_result)
        for label, scores in raw_results.detectors.items():
            self._add_detector_rows(label, scores)
        self.gate = gate if OPERATING_FPR_NAME in self.thresholds.get(gate or "", {}) else None
        for label, outputs in raw_results.correctors.items():
            self._add_corrector_rows(label, outputs)
        for attack in dict.fromkeys(key[2] for key in raw_results.aware_attacks):
            self._add_aware_attack_rows(attack)

    def add_empty_row(self, key: MetricKey, reason: str, count: int = 0) -> None:
        """Add a NaN row for `key` with the sample count `count`, and record `reason` in `gaps`."""
        self.rows[key], self.empty_row_reasons[key] = (math.nan, math.nan, math.nan, count), reason

    def _add_estimate(self, key: MetricKey, count: int, values: Array, min_count: int = MIN_POSITIVES) -> None:
        """Add the estimate from the bootstrap `values`, or an empty row if `count` is below `min_count`."""
        if count < min_count:
            self.add_empty_row(key, f"only {count} attacked images, and a figure needs {min_count}", count)
        else:
            self.rows[key] = (*compute_confidence_interval(values), count)

    def _add_population_mean(self, key: MetricKey, values: Array) -> None:
        """Add the mean of `values`, one per image, for a population other than the source images."""
        self._add_estimate(
            key,
            len(values),
            self._get_bootstrap(len(values)).compute_mean(values, np.arange(len(values))),
            min_count=1,
        )

    def _add_paired_mean(
        self, key: MetricKey, values: Array, source_indices: Array, min_count: int = MIN_POSITIVES
    ) -> None:
        self._add_estimate(
            key, len(values), self._source_bootstrap.compute_mean(values, source_indices), min_count
        )

    def _add_attack_rows(self, label: str, attack_result: AttackResult) -> None:
        key, is_adversarial = ("attack", label, label), attack_result.success
        self._add_paired_mean((*key, "success"), is_adversarial, attack_result.source_indices, min_count=1)
        medians = (
            self._source_bootstrap.compute_median(
                attack_result.l2[is_adversarial], attack_result.source_indices[is_adversarial]
            )
            if is_adversarial.any()
            else np.empty(0)
        )
        self._add_estimate((*key, "l2"), int(is_adversarial.sum()), medians)
        self.rows[*key, "seconds"] = (attack_result.seconds, math.nan, math.nan, len(is_adversarial))

    def _add_detector_rows(self, label: str, scores: dict[str, Array]) -> None:
        attacks = self._raw_results.attacks
        self._pauc_samples[label], self.thresholds[label] = {}, {}
        for attack, attack_result in attacks.items():
            key, source_indices = (
                ("detector", label, attack),
                attack_result.source_indices[attack_result.success],
            )
            clean_scores = scores[CLEAN][self._source_indices]
            pauc, auroc = self._source_bootstrap.compute_partial_auc(
                clean_scores, scores[attack], source_indices, [PAUC_MAX_FPR, 1.0]
            )
            self._add_estimate((*key, "pauc"), len(source_indices), pauc)
            self._add_estimate((*key, "auroc"), len(source_indices), auroc)
            if len(source_indices) >= MIN_POSITIVES:
                self._pauc_samples[label][attack] = pauc
        for fpr_name, target_fpr in REPORTED_FPRS.items():
            fpr_key = ("detector", label, CLEAN, format_rate_metric("fpr", fpr_name))
            try:
                threshold = self.thresholds[label][fpr_name] = compute_threshold(
                    scores[CALIBRATION], target_fpr
                )
            except InputError as error:
                for empty_key in [
                    fpr_key,
                    *(("detector", label, attack, format_rate_metric("tpr", fpr_name)) for attack in attacks),
                ]:
                    self.add_empty_row(empty_key, str(error))
                continue
            self._add_population_mean(fpr_key, scores[CLEAN] > threshold)
            for attack, attack_result in attacks.items():
                key, is_flagged = ("detector", label, attack), scores[attack] > threshold
                self._add_paired_mean(
                    (*key, format_rate_metric("tpr", fpr_name)),
                    is_flagged,
                    attack_result.source_indices[attack_result.success],
                )
                if fpr_name == OPERATING_FPR_NAME and not attack_result.harmless:
                    self._add_paired_mean(
                        (*key, "defeat"),
                        _find_defeats(attack_result, scores[attack], threshold),
                        attack_result.source_indices,
                    )
            if fpr_name == OPERATING_FPR_NAME:
                self._add_worst_case_row(label, threshold)

    def _add_corrector_rows(self, label: str, outputs: dict[str, dict[str, Array]]) -> None:
        raw_results = self._raw_results
        for image_set, output in outputs.items():
            key = ("corrector", label, image_set)
            if not output:
                for metric in ("accuracy", "accuracy-excluding"):
                    self.add_empty_row((*key, metric), "the attack never succeeded")
                continue
            is_flagged = np.ones(len(output["scores"]), bool)
            if self.gate:
                is_flagged = (
                    raw_results.detectors[self.gate][image_set] > self.thresholds[self.gate][OPERATING_FPR_NAME]
                )
            if image_set == CLEAN:
                for metric, corrected_classes in _select_classes(
                    output["scores"], raw_results.predictions
                ).items():
                    self._add_population_mean(
                        (*key, metric),
                        np.where(is_flagged, corrected_classes, raw_results.predictions) == raw_results.labels,
                    )
                if "mse" in output:
                    self._add_population_mean((*key, "mse"), output["mse"])
                continue
            attack_result = raw_results.attacks[image_set]
            source_indices = attack_result.source_indices[attack_result.success][is_flagged]
            true_labels = raw_results.labels[self._source_indices][source_indices]
            for metric, corrected_classes in _select_classes(
                output["scores"], attack_result.predictions[attack_result.success]
            ).items():
                self._add_paired_mean(
                    (*key, metric), corrected_classes[is_flagged] == true_labels, source_indices
                )
            if "mse" in output:
                self._add_paired_mean((*key, "mse"), output["mse"][is_flagged], source_indices)

    def _add_worst_case_row(self, label: str, threshold: float) -> None:
        """Add the fraction of source images on which any attack defeats detector `label` at `threshold`.

        Only the source images that every attack was run on are counted.
        """
        raw_results, defeat_masks = self._raw_results, []
        for attack, attack_result in raw_results.attacks.items():
            if not attack_result.control and not attack_result.harmless:
                attacked_source_count = attack_result.source_indices.max() + 1
                defeat_masks.append(
                    _find_defeats(attack_result, raw_results.detectors[label][attack], threshold)[
                        :attacked_source_count
                    ]
                )
        aware_results = (
            aware_result
            for key, aware_result in raw_results.aware_attacks.items()
            if key[:2] == ("detector", label)
        )
        defeat_masks += [aware_result.merged.find_defeats(threshold) for aware_result in aware_results]
        if len(defeat_masks) > 1:
            source_count = min(map(len, defeat_masks))
            self._add_per_source_mean(
                ("detector", label, WORST_CASE, "defeat"),
                np.any([mask[:source_count] for mask in defeat_masks], axis=0),
            )

    def _add_per_source_mean(self, key: MetricKey, values: Array) -> None:
        """Add the mean of `values`, which has one element for each of the first source images."""
        self._add_paired_mean(key, values, np.arange(len(values)))

    def _add_aware_attack_rows(self, attack: str) -> None:
        aware_results = {
            key[:2]: aware_result
            for key, aware_result in self._raw_results.aware_attacks.items()
            if key[2] == attack
        }
        aware_runs = [aware_result.merged for aware_result in aware_results.values()]
        source_indices = np.concatenate([np.arange(len(aware_run.success)) for aware_run in aware_runs])
        success, l2 = (
            np.concatenate([getattr(aware_run, name) for aware_run in aware_runs]) for name in ("success", "l2")
        )
        self._add_attack_rows(
            attack,
            AttackResult(
                source_indices,
                success,
                l2,
                source_indices,
                sum(aware_run.seconds for aware_run in aware_runs),
                False,
                False,
            ),
        )
        for (kind, label), aware_result in aware_results.items():
            aware_run = aware_result.merged
            self._add_per_source_mean((kind, label, attack, "success"), aware_run.success)
            if kind == "detector":
                self._add_per_source_mean(
                    (kind, label, attack, "defeat"),
                    aware_run.find_defeats(self.thresholds[label][OPERATING_FPR_NAME]),
                )
                if aware_result.probes:
                    self._add_probe_results(label, attack, aware_result.probes)
                continue
            # The output is the wrong class if the detector does not flag it, or the corrector predicts it too.
            is_defeated = aware_run.success & (aware_run.scores.argmax(axis=1) == aware_run.predictions)
            paired_detector = self.paired_detectors[label] = next(
                (detector for detector in (label, self.gate) if ("detector", detector) in aware_results), None
            )
            if paired_detector:
                is_defeated |= aware_results["detector", paired_detector].merged.find_defeats(
                    self.thresholds[paired_detector][OPERATING_FPR_NAME]
                )
            self._add_per_source_mean((kind, label, attack, "defeat"), is_defeated)

    def _add_probe_results(self, label: str, attack: str, probes: ProbeResults) -> None:
        threshold = self.thresholds[label][OPERATING_FPR_NAME]
        self.sanity_check_results += [
            {"method": label, "attack": attack, **check}
            for check in sanity_checks.run_sanity_checks(probes, threshold)
        ]
        paper_threshold = compute_threshold(self._raw_results.detectors[label][CALIBRATION], PAPER_FPR)
        for metric, budget, values in sanity_checks.iter_budget_curves(probes, threshold, paper_threshold):
            if count := len(values):
                estimate = compute_confidence_interval(
                    self._get_bootstrap(count).compute_mean(values, np.arange(count))
                )
                self.budget_rows.append(("detector", label, attack, metric, budget, *estimate, count))

    def compute_ranking(self) -> list[dict[str, Any]]:
        """Return the detectors' ranking rows, ordered by worst-case pAUC over the non-control attacks."""
        controls = [
            label for label, attack_result in self._raw_results.attacks.items() if attack_result.control
        ]
        return rank_detectors(self._pauc_samples, self._raw_results.supervised, controls)


def _find_defeats(attack_result: AttackResult, scores: Array, threshold: float) -> Array:
    is_defeated = attack_result.success.copy()
    is_defeated[attack_result.success] = scores <= threshold
    return is_defeated


def _select_classes(scores: Array, predictions: Array) -> dict[str, Array]:
    """Return the argmax of a corrector's `scores` by metric: including, and excluding, `predictions`."""
    masked_scores = np.where(np.arange(scores.shape[1]) == predictions[:, None], -np.inf, scores)
    return {"accuracy": scores.argmax(axis=1), "accuracy-excluding": masked_scores.argmax(axis=1)}
