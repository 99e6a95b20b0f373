"""Format-independent tables, and the lookup of a run's results for their cells."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..results.ranking import find_missing_attacks
from ..results.run_result import RunResult

MISSING_VALUE = "-"
type Estimate = tuple[float, float, float]
"""A value, and the lower and upper bounds of its confidence interval."""


@dataclass(frozen=True)
class Cell:
    """The text of a table cell, with an optional formatted confidence interval."""

    text: str
    interval: str = ""


@dataclass
class Table:
    """A table of `Cell` rows that is independent of the output format."""

    title: str
    header: list[str]
    rows: list[list[Cell]]
    caption: str = ""
    text_column_count: int = 1
    """The number of leading columns that hold text instead of numbers."""
    show_in_terminal: bool = True
    """Whether the terminal output includes this table."""


def format_number(value: float, format_spec: str) -> str:
    """Return `value` formatted with `format_spec`, or `MISSING_VALUE` if it is NaN."""
    return MISSING_VALUE if math.isnan(value) else format(value, format_spec)


def make_estimate_cell(value: float, low: float, high: float, format_spec: str) -> Cell:
    """Return a cell with `value` and the interval from `low` to `high`, formatted with `format_spec`."""
    return Cell(
        format_number(value, format_spec),
        "" if math.isnan(low) else f"{low:{format_spec}} to {high:{format_spec}}",
    )


def make_rank_cell(ranks: Mapping[str, int], label: str) -> Cell:
    """Return a cell with the rank of `label` in `ranks`, followed by `=` if it is tied."""
    if label not in ranks:
        return Cell(MISSING_VALUE)
    return Cell(f"{ranks[label]}{'=' * (list(ranks.values()).count(ranks[label]) > 1)}")


class ResultIndex:
    """An index of the results of `run` by kind, method, attack and metric."""

    def __init__(self, run: RunResult) -> None:
        self.record, self.curves = run.metadata, run.curves
        self.estimates = {tuple(row[:4]): row[4:] for row in run.results.itertuples(index=False)}
        self.controls = {(method.kind, method.method) for method in run.metadata.methods if method.control}
        self.failures = {
            (failure.kind, failure.method): failure for failure in run.metadata.skips + run.metadata.failures
        }
        self._measured_methods = {key[:2] for key, row in self.estimates.items() if not math.isnan(row[0])}
        stopped_methods = self.failures.keys() - self._measured_methods
        attacks = [label for label in self.list_methods("attack") if ("attack", label) not in stopped_methods]
        self.stopped_attacks = [
            label for kind, label in self.failures if kind == "attack" and label not in attacks
        ]
        """The attacks that failed or were skipped, and have no results."""
        self.attacks = [label for label in attacks if label not in run.metadata.aware]
        self.aware_attacks = [label for label in attacks if label in run.metadata.aware]

    def list_methods(self, kind: str) -> list[str]:
        """Return the labels of the methods of `kind`, including failed and skipped ones."""
        labels = [key[1] for key in self.estimates if key[0] == kind] + [
            label for failure_kind, label in self.failures if failure_kind == kind
        ]
        return list(dict.fromkeys(labels))

    def get_estimates(self, kind: str, metric: str, attacks: Sequence[str]) -> dict[str, dict[str, Estimate]]:
        """Return the non-empty estimates of `metric` on `attacks`, by method of `kind` and by attack."""
        return {
            label: {
                attack: row[:3]
                for attack in attacks
                if (row := self.estimates.get((kind, label, attack, metric))) and not math.isnan(row[0])
            }
            for label in self.list_methods(kind)
        }

    def format_missing_attacks(self, metric: str, attacks: Sequence[str], labels: Sequence[str]) -> str:
        """Return a sentence for each detector in `labels` that lacks `metric` on one of `attacks`."""
        supervised = self.record.supervised if metric == "pauc" else {}
        missing_attacks = find_missing_attacks(self.get_estimates("detector", metric, attacks), supervised)
        return "".join(
            f" {label} has no rank, because it has no figure for {', '.join(missing_attacks[label])}."
            for label in labels
            if missing_attacks[label] and ("detector", label) in self._measured_methods
        )

    def exclude_controls(self, attacks: Sequence[str]) -> list[str]:
        """Return the `attacks` that are not controls."""
        return [attack for attack in attacks if ("attack", attack) not in self.controls]

    def make_name_cell(self, kind: str, label: str) -> Cell:
        """Return a cell with `label`, and its status if it failed, was skipped or is a control."""
        failure = self.failures.get((kind, label))
        status: str = failure.status if failure else "control" if (kind, label) in self.controls else ""
        if failure and (kind, label) in self._measured_methods:
            status = f"partly {status}"
        return Cell(f"{label} ({status})" if status else label)

    def make_metric_cell(self, key: tuple[str, str, str, str], format_spec: str = ".1%") -> Cell:
        """Return a cell with the estimate for `key`, formatted with `format_spec`."""
        value, low, high, _ = self.estimates.get(key, (math.nan,) * 4)
        return make_estimate_cell(value, low, high, format_spec)

    def make_multi_metric_cell(self, key: tuple[str, str, str], *metrics: str) -> Cell:
        """Return one cell with the estimates of all `metrics` for `key`, separated by slashes."""
        cells = [self.make_metric_cell((*key, metric)) for metric in metrics]
        intervals = [cell.interval for cell in cells if cell.interval]
        return Cell(
            " / ".join(cell.text for cell in cells) if intervals else MISSING_VALUE, "\n".join(intervals)
        )

    def list_failed_checks(self, label: str) -> list[str]:
        """Return the names of the soundness checks that detector `label` failed."""
        failed_checks = (
            check.check for check in self.record.soundness if check.method == label and not check.passed
        )
        return list(dict.fromkeys(failed_checks))

    def make_defeat_cell(self, kind: str, label: str, attack: str) -> Cell:
        """Return a cell with the defeat rate of `label` under `attack`; `!` marks a failed soundness check."""
        if (key := (kind, label, attack, "defeat")) not in self.estimates:
            return Cell("not evaluated")
        cell = self.make_metric_cell(key)
        return (
            Cell(f"{cell.text}!", cell.interval)
            if kind == "detector" and self.list_failed_checks(label)
            else cell
        )
