"""SVG coordinates for the HTML report's charts, in a view box of height 100 whose y axis points down."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from ..results.metrics import OPERATING_FPR_NAME, PAUC_MAX_FPR, Array
from ..results.raw_results import CLEAN, PAPER_FPR
from ..results.run_result import BUDGET_CURVE, RunResult

Line = tuple[Any, Any]
"""The x and y coordinates of a series, each in [0, 1]."""
_PERCENT_TICKS = {f"{fraction:.0%}": fraction for fraction in (0, 0.25, 0.5, 0.75, 1)}


class Chart:
    """A chart whose ticks, `lines` and vertical marker are scaled from [0, 1] to SVG coordinates."""

    def __init__(
        self,
        title: str,
        x_label: str,
        x_ticks: Mapping[str, float],
        y_ticks: Mapping[str, float],
        lines: Mapping[str, Line],
        width: int = 130,
        marker_x: float | None = None,
    ) -> None:
        self.title, self.x_label, self.width = title, x_label, width
        self.marker_x = None if marker_x is None else round(width * marker_x, 1)
        self.x_ticks = {text: round(width * x, 1) for text, x in x_ticks.items()}
        self.y_ticks = {text: round(100 - 100 * y, 1) for text, y in y_ticks.items()}
        self.series = {
            name: np.column_stack([width * np.asarray(x), 100 - 100 * np.asarray(y)]).round(1).tolist()
            for name, (x, y) in lines.items()
        }

    @property
    def label_positions(self) -> dict[str, float]:
        """Return the y coordinate of each single-point series' label, shifted down until none overlap."""
        positions: dict[str, tuple[float, float]] = {}
        for name, ((x, y),) in sorted(self.series.items(), key=lambda item: item[1][0][1]):
            while any(
                abs(x - other_x) < 26 and abs(y - other_y) < 3.5 for other_x, other_y in positions.values()
            ):
                y += 1
            positions[name] = x, y
        return {name: y + 1 for name, (_, y) in positions.items()}


@dataclass
class Section:
    """A titled group of charts, with a common legend if `has_lines` is true."""

    title: str
    caption: str
    charts: list[Chart]
    has_lines: bool = True
    legend_names: list[str] = field(init=False)

    def __post_init__(self) -> None:
        self.legend_names = list(
            dict.fromkeys(name for chart in self.charts for name in chart.series if self.has_lines)
        )


def build_sections(run: RunResult) -> list[Section]:
    """Return the sections of `run` that have at least one chart."""
    scores: Any = {
        key: rows.to_numpy() for key, rows in run.scores.groupby(["method", "attack"], sort=False).score
    }
    sections = [
        _build_roc_section(scores),
        _build_histogram_section(run, scores),
        *_build_budget_sections(run),
        _build_cost_section(run),
        *_build_suite_sections(run),
    ]
    return [section for section in sections if section.charts]


def scale_scatter_points(groups: dict[str, list[list[float]]]) -> dict[str, list[list[float]]]:
    """Return the points of `groups`, scaled together to a 100 x 100 view box."""
    all_points = np.concatenate([np.reshape(points, (-1, 2)) for points in groups.values()])
    low, span = all_points.min(axis=0), np.ptp(all_points, axis=0) + 1e-12
    scaled_groups = {
        name: (np.reshape(points, (-1, 2)) - low) / span * [100, -100] + [0, 100]
        for name, points in groups.items()
    }
    return {name: points.round(1).tolist() for name, points in scaled_groups.items()}


def _make_ticks(y_max: float) -> dict[str, float]:
    return {f"{y_max * fraction:g}": fraction for fraction in _PERCENT_TICKS.values()}


def _build_roc_section(scores: dict[tuple[str, str], Array]) -> Section:
    x_positions = np.linspace(0, 1, 61)
    fprs, lines = 1000 ** (x_positions - 1), dict[str, dict[str, Line]]()
    for (method, attack), attacked_scores in scores.items():
        if attack != CLEAN:
            clean_scores = np.append(np.sort(scores[method, CLEAN])[::-1], -math.inf)
            thresholds = clean_scores[(fprs * (len(clean_scores) - 1)).astype(int)]
            lines.setdefault(attack, {})[method] = (
                x_positions,
                (attacked_scores > thresholds[:, None]).mean(axis=1),
            )
    ticks = {"0.1%": 0, "1%": 1 / 3, "10%": 2 / 3, "100%": 1}
    pauc_limit_x = 1 + math.log(PAUC_MAX_FPR, 1000)
    charts = [
        Chart(attack, "false alarms", ticks, _PERCENT_TICKS, attack_lines, marker_x=pauc_limit_x)
        for attack, attack_lines in lines.items()
    ]
    return Section(
        "ROC curves", "The share of successes that are flagged. pAUC ends at the dotted line.", charts
    )


def _build_histogram_section(run: RunResult, scores: dict[tuple[str, str], Array]) -> Section:
    charts = []
    for method in dict.fromkeys(method for method, _ in scores):
        method_scores = {attack: values for (name, attack), values in scores.items() if name == method}
        to_position, to_score = _make_arcsinh_transforms(
            method_scores[CLEAN], np.concatenate(list(method_scores.values()))
        )
        counts = {
            name: np.histogram(to_position(values), 30, (0, 1))[0] for name, values in method_scores.items()
        }
        edges = np.linspace(0, 1, 31).repeat(2)[1:-1]
        lines = {
            name: (edges, (bin_counts / bin_counts.max()).repeat(2)) for name, bin_counts in counts.items()
        }
        threshold = run.metadata.thresholds.get(method, {}).get(OPERATING_FPR_NAME)
        ticks = {f"{to_score(x):.3g}": x for x in (0, 1 / 3, 2 / 3, 1)}
        charts.append(
            Chart(
                method,
                "score",
                ticks,
                {"": 0},
                lines,
                marker_x=None if threshold is None else to_position(threshold),
            )
        )
    caption = (
        "Each is scaled to its peak, on an axis that shortens the tails. "
        f"The dotted line is the {OPERATING_FPR_NAME} threshold."
    )
    return Section("Score histograms", caption, charts)


def _make_arcsinh_transforms(
    clean_scores: Array, all_scores: Array
) -> tuple[Callable[[Any], Any], Callable[[float], float]]:
    """Return a function from scores to positions in [0, 1], and its inverse.

    The scale is linear in the range of `clean_scores` and logarithmic outside it.
    """
    center = np.median(clean_scores)
    scale = float(np.ptp(np.percentile(clean_scores, [10, 90]))) or float(np.ptp(all_scores)) or 1.0
    low, high = np.arcsinh((np.percentile(all_scores, [0.2, 99.8]) - center) / scale) + np.array([-1e-6, 1e-6])
    return (
        lambda scores: np.clip((np.arcsinh((scores - center) / scale) - low) / (high - low), 0, 1),
        lambda x: center + scale * math.sinh(low + x * (high - low)),
    )


def _build_category_chart(
    title: str, x_label: str, rows: pd.DataFrame, categories: Sequence[str], y_max: float, width: int = 130
) -> Chart:
    """Return a chart over `categories` with one line for each value of the column `line` of `rows`."""
    x_ticks = {x: index / max(1, len(categories) - 1) for index, x in enumerate(categories)}
    lines = {
        str(name): (line.x.map(x_ticks), line.value / y_max) for name, line in rows.groupby("line", sort=False)
    }
    return Chart(title, x_label, x_ticks, _PERCENT_TICKS if y_max == 1 else _make_ticks(y_max), lines, width)


def _build_budget_sections(run: RunResult) -> Iterator[Section]:
    rows = run.curves[run.curves.curve == BUDGET_CURVE]
    # A family that ran at one budget only has no curve.
    families = rows.metric.str.replace(r"-[^-]*$", "", regex=True)
    rows = rows[rows.groupby([rows.kind, rows.method, rows.attack, families]).x.transform("nunique") > 1]
    rows = rows.assign(line=rows.metric.str.replace(r"-(?=[^-]*$)", " ", regex=True))
    defeat_caption = (
        "Each line is one family of the attack alone. "
        f"Defeat is at {OPERATING_FPR_NAME} false alarms, or at {PAPER_FPR:.0%}."
    )
    steps_caption = (
        f"Mean steps to fool the classifier, and for an aware family to pass at {PAPER_FPR:.0%} too, "
        "where that happened."
    )
    for is_step_chart, title, caption in [
        (False, "Defeat against budget", defeat_caption),
        (True, "Steps against budget", steps_caption),
    ]:
        charts = []
        for (method, attack), method_rows in rows.groupby(["method", "attack"], sort=False):
            if len(plotted_rows := method_rows[method_rows.metric.str.endswith("steps") == is_step_chart]):
                y_max = 4 * math.ceil(plotted_rows.value.max() / 4) or 4 if is_step_chart else 1
                charts.append(
                    _build_category_chart(
                        f"{method}, {attack}", "budget", plotted_rows, list(method_rows.x.unique()), y_max
                    )
                )
        yield Section(title, caption, charts)


def _build_cost_section(run: RunResult) -> Section:
    costs = run.metadata.seconds["detector"]
    points = {row.method: (-math.log10(costs[row.method].image), row.worst) for row in run.metadata.ranking}
    charts = []
    if points:
        log_throughputs = [log_throughput for log_throughput, _ in points.values()]
        low, high = math.floor(min(log_throughputs)), math.floor(max(log_throughputs)) + 1
        ticks = {f"{10.0**exponent:,g}": (exponent - low) / (high - low) for exponent in range(low, high + 1)}
        series = {name: ([(x - low) / (high - low)], [y / PAUC_MAX_FPR]) for name, (x, y) in points.items()}
        charts.append(
            Chart("worst pAUC", "images per second", ticks, _make_ticks(PAUC_MAX_FPR), series, width=260)
        )
    return Section("Detection against cost", "Up and to the right is better.", charts, has_lines=False)


def _build_suite_sections(run: RunResult) -> Iterator[Section]:
    for curve in run.metadata.suite.curves:
        rows = run.curves[(run.curves.curve == curve.title) & run.curves.value.notna()]
        if len(categories := [x for x in curve.points.values() if x in set(rows.x)]) > 1:
            y_max = PAUC_MAX_FPR if set(rows.metric) == {"pauc"} else math.ceil(rows.value.max() * 5) / 5 or 1
            labeled_rows = rows.assign(line=rows.attack + ", " + rows.metric)
            yield Section(
                curve.title, "", [_build_category_chart("", "", labeled_rows, categories, y_max, width=200)]
            )
