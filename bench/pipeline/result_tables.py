"""Builds the curve and score tables of a run, and adds the empty rows of the methods that have no result."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..config.plan import PluginFailure
from ..config.suite import Curve
from ..results.estimates import MetricTable
from ..results.raw_results import CLEAN, WORST_CASE, RawResults
from ..results.run_result import BUDGET_CURVE, SEED_CURVE

_PRIMARY_METRICS = {"detector": "pauc", "corrector": "accuracy", "model": "accuracy"}


def add_failure_rows(
    metric_table: MetricTable, failures: Sequence[PluginFailure], attack_labels: Collection[str]
) -> None:
    """Add the empty rows of `failures` to `metric_table`. A method has one for each of `attack_labels`."""
    for failure in failures:
        reason = f"{failure.status}: {failure.reason}"
        if failure.kind == "attack":
            metric_table.add_empty_row(("attack", failure.method, failure.method, "success"), reason)
        elif failure.kind in _PRIMARY_METRICS:
            for attack in attack_labels:
                metric_table.add_empty_row(
                    (failure.kind, failure.method, attack, _PRIMARY_METRICS[failure.kind]), reason
                )


def add_missing_aware_rows(
    metric_table: MetricTable,
    raw_results: RawResults,
    aware_labels: Collection[str],
    attacked_methods: Sequence[tuple[str, str]],
) -> None:
    """Add an empty row for each of `aware_labels` on each of `attacked_methods` that `raw_results` lacks."""
    for attack in aware_labels:
        if ("attack", attack, attack, "success") not in metric_table.rows:
            metric_table.add_empty_row(("attack", attack, attack, "success"), "it was run against no method")
        for kind, label in attacked_methods:
            if (kind, label, attack) not in raw_results.aware_attacks:
                metric_table.add_empty_row(
                    (kind, label, attack, "defeat"), "the method or the attack on it stopped"
                )


def clear_partial_worst_cases(
    metric_table: MetricTable,
    failures: Sequence[PluginFailure],
    detector_labels: Collection[str],
    control_labels: Collection[str],
    aware_labels: Collection[str],
) -> None:
    """Empty the worst-case row of each detector on which an attack failed, because it would be too low."""
    failed_methods = [(failure.kind, failure.method) for failure in failures if failure.status == "failed"]
    for label in detector_labels:
        failed_attacks = [
            name for kind, name in failed_methods if kind == "attack" and name not in control_labels
        ]
        failed_attacks += [
            name for name in aware_labels if ("duel", f"of {name} with detector {label}") in failed_methods
        ]
        if failed_attacks and (key := ("detector", label, WORST_CASE, "defeat")) in metric_table.rows:
            metric_table.add_empty_row(key, f"it depends on {', '.join(failed_attacks)}, which failed")


def iter_curve_rows(
    curves: Sequence[Curve], metric_table: MetricTable, raw_results: RawResults, run_seed: int, gate: str | None
) -> Iterator[tuple[Any, ...]]:
    """Yield the rows of `curves`, of aware attack metrics by budget, and of metrics by seed."""
    for curve in curves:
        for method, x in curve.points.items():
            for key, values in metric_table.rows.items():
                if key[:2] == (curve.kind, method) and key[3] in curve.metrics:
                    yield curve.title, *key, x, *values
    yield from ((BUDGET_CURVE, *row) for row in metric_table.budget_rows)
    tables_by_seed = {
        seed: MetricTable(results, run_seed, gate) for seed, results in raw_results.results_by_seed.items()
    }
    for seed, table in sorted((tables_by_seed | {run_seed: metric_table}).items()) if tables_by_seed else []:
        for key, values in table.rows.items():
            if key[0] != "model" and key[2] != CLEAN and key[3] == _PRIMARY_METRICS.get(key[0]):
                yield SEED_CURVE, *key, str(seed), *values
    for names, runs in raw_results.models.items():
        for seed, is_correct in enumerate(runs if len(runs) > 1 else [], run_seed):
            yield SEED_CURVE, "model", *names, str(seed), is_correct.mean(), np.nan, np.nan, len(is_correct)


def build_score_table(raw_results: RawResults) -> pd.DataFrame:
    """Return each detector's score for each source image and each adversarial image of `raw_results`."""
    source_indices = raw_results.source_indices
    ids = raw_results.ids[source_indices]
    empty_columns = {
        "method": pd.Series(dtype=str),
        "attack": pd.Series(dtype=str),
        "image": ids[:0],
        "score": np.empty(0),
    }
    frames = []
    for method, scores in raw_results.detectors.items():
        scores_by_set = {CLEAN: (ids, scores[CLEAN][source_indices])}
        scores_by_set |= {
            name: (ids[result.source_indices[result.success]], scores[name])
            for name, result in raw_results.attacks.items()
        }
        frames += [
            pd.DataFrame({"method": method, "attack": name, "image": image_ids, "score": values})
            for name, (image_ids, values) in scores_by_set.items()
            if len(image_ids)
        ]
    return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(empty_columns)
