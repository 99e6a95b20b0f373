"""Selects option values by a grid search on the tuning split."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import product
from math import isnan, prod
from typing import Any

import numpy as np

from ..config.plan import Plan, PluginFailure
from ..config.suite import nest_settings
from ..core.errors import InputError
from ..core.mappings import merge_mappings
from ..core.names import base_name
from ..results.estimates import MetricTable
from ..results.ranking import compute_worst_samples
from ..results.raw_results import CLEAN, RawResults
from ..results.run_result import GRID_CURVE

MAX_POINTS = 256


def _iter_options(options: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted name and the value of each leaf of the nested `options`."""
    for name, value in options.items():
        if isinstance(value, dict):
            yield from _iter_options(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _read_axes(plan: Plan, kind: str, label: str) -> dict[str, list[Any]]:
    """Return the values to search for the method `kind` and `label` of `plan`, by dotted option name."""
    axes = dict(_iter_options(plan.suite.grid[kind][label]))
    overridden_names = dict(_iter_options(plan.collect_overrides(kind, label)))
    for name, values in axes.items():
        key = f"{kind}.{label}.{name}"
        if not (isinstance(values, list) and values):
            raise InputError(f"the grid of {key} must be a list of values, such as [1, 2]; got {values!r}")
        if any(
            f"{name}.".startswith(f"{other_name}.") or other_name.startswith(f"{name}.")
            for other_name in overridden_names
        ):
            raise InputError(
                f"{key} has both a grid and a value from --set; remove one of them, "
                f"or replace the grid with --grid '{key}=[VALUE]'"
            )
    return axes


class GridSearch:
    """Expands the grids of a plan into `search_plan`, which has one variant per grid point."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._points: dict[tuple[str, str], dict[str, dict[str, Any]]] = {}
        variant_labels: dict[str, list[str]] = {"detector": [], "corrector": []}
        methods_by_kind: dict[str, Mapping[str, Any]] = {
            "detector": plan.detectors,
            "corrector": plan.correctors,
        }
        selected_options = {}
        for kind, label in ((kind, label) for kind, labels in plan.suite.grid.items() for label in labels):
            methods = methods_by_kind.get(kind, {})
            if label not in methods:
                raise InputError(
                    "a grid key must name one of this run's detectors or correctors; "
                    f"{kind}.{label} is none of them"
                )
            axes = _read_axes(plan, kind, label)
            if (point_count := prod(map(len, axes.values()))) > MAX_POINTS:
                raise InputError(
                    f"the grid of {kind}.{label} has {point_count} points; the limit is {MAX_POINTS}"
                )
            points = self._points[kind, label] = {}
            for values in product(*axes.values()):
                variant = f"{base_name(label)}@grid-{len(variant_labels[kind])}"
                points[variant] = dict(zip(axes, values, strict=True))
                selected_options[kind, variant] = merge_mappings(
                    methods[label].get_options(), _nest_options(points[variant])
                )
                variant_labels[kind].append(variant)
        changes: dict[str, Any] = {"tune": True, "attacks": list(plan.attacks), "defended": [], "seeds": []}
        changes |= {"detectors": variant_labels["detector"], "correctors": variant_labels["corrector"]}
        self.search_plan = Plan(
            plan.suite.model_copy(update=changes), plan.registry, plan.overrides, selected_options
        )

    def relabel_failures(self, failures: Iterable[PluginFailure]) -> list[PluginFailure]:
        """Return the `failures` of a run of `search_plan` as failures of kind "grid" that name their point."""
        point_names = {
            (kind, variant): f"of {kind} {label} at {_format_point(point)}"
            for (kind, label), points in self._points.items()
            for variant, point in points.items()
        }
        return [
            replace(
                failure,
                kind="grid",
                method=point_names.get((failure.kind, failure.method), f"with {failure.kind} {failure.method}"),
            )
            for failure in failures
            if failure not in self._plan.failures
        ]

    def select_best_points(self, raw_results: RawResults) -> tuple[Plan, list[tuple[Any, ...]], list[str]]:
        """Return the plan with the best points in `raw_results`, their grids' `curves.csv` rows, and notes."""
        metric_table = MetricTable(raw_results, self._plan.suite.seed, None)
        selected_options, rows, notes = {}, [], []
        for (kind, label), points in self._points.items():
            scores = {
                variant: score
                for variant in points
                if not isnan(score := _get_selection_score(metric_table, raw_results, kind, variant))
            }
            if not scores:
                raise InputError(
                    f"no point of the grid of {kind}.{label} has a selection score: the method failed, or no "
                    "attack succeeded on at least 30 tuning images"
                )
            best_point = points[max(scores, key=scores.__getitem__)]
            selected_options[kind, label] = _nest_options(best_point)
            notes.append(
                f"{kind} {label}: {_format_point(best_point)} was chosen from a grid, "
                "with attacks on tuning images."
            )
            rows += [
                (GRID_CURVE, kind, label, *key[2:], _format_point(points[key[1]]), *values)
                for key, values in metric_table.rows.items()
                if key[0] == kind and key[1] in points and key[3] in ("pauc", "accuracy")
            ]
        return Plan(self._plan.suite, self._plan.registry, self._plan.overrides, selected_options), rows, notes


def _get_selection_score(metric_table: MetricTable, raw_results: RawResults, kind: str, variant: str) -> float:
    """Return the ranking metric of `variant`: its minimum over the attacks, or NaN if it has none."""
    if kind == "detector":
        return next(
            (row["worst"] for row in metric_table.compute_ranking() if row["method"] == variant), float("nan")
        )
    accuracies = {
        name: np.array(metric_table.rows[key][:1])
        for name in raw_results.correctors.get(variant, {})
        if name != CLEAN and (key := (kind, variant, name, "accuracy")) not in metric_table.empty_row_reasons
    }
    worst_samples = compute_worst_samples({variant: accuracies}, {})
    return float(worst_samples[variant][0]) if worst_samples else float("nan")


def _nest_options(point: Mapping[str, Any]) -> dict[str, Any]:
    return nest_settings({f"kind.name.{key}": value for key, value in point.items()})["kind"]["name"]


def _format_point(point: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={json.dumps(value)}" for key, value in point.items())
