"""The leaderboard's detail tables: missed attacks, costs, training seeds and grid searches."""

from ..results.metrics import OPERATING_FPR_NAME, format_rate_metric
from ..results.ranking import find_missing_attacks
from ..results.raw_results import WORST_CASE
from ..results.run_result import GRID_CURVE, SEED_CURVE
from .result_index import MISSING_VALUE, Cell, ResultIndex, Table, format_number, make_estimate_cell


def _get_format_spec(metric: object) -> str:
    return ".4f" if metric == "pauc" else ".1%"


def build_missed_attack_table(result_index: ResultIndex) -> Table:
    """Return the table of each detector's false-negative rate per attack, and its worst-case defeat rate."""
    attacks = result_index.exclude_controls(result_index.attacks)
    defeat_rates = result_index.get_estimates("detector", "defeat", attacks + result_index.aware_attacks)
    missing_attacks = find_missing_attacks(defeat_rates, {})
    has_stopped_attacks = bool(result_index.exclude_controls(result_index.stopped_attacks))
    rows = []
    for label in result_index.list_methods("detector") if attacks else []:
        tpr_estimates = (
            result_index.estimates.get(
                ("detector", label, attack, format_rate_metric("tpr")), [float("nan")] * 3
            )
            for attack in attacks
        )
        cells = [make_estimate_cell(1 - row[0], 1 - row[2], 1 - row[1], ".1%") for row in tpr_estimates]
        worst_cell = result_index.make_metric_cell(("detector", label, WORST_CASE, "defeat"))
        if (missing_attacks[label] or has_stopped_attacks) and worst_cell.text != MISSING_VALUE:
            worst_cell = Cell(f"at least {worst_cell.text}")
        rows.append([result_index.make_name_cell("detector", label), *cells, worst_cell])
    caption = (
        f"The share of each attack's successes that pass at {OPERATING_FPR_NAME} false alarms. {WORST_CASE} "
        "is the share of sources on which any attack, aware ones included, defeats the detector; "
        "it is a lower bound for a detector that was not measured on every attack."
    )
    return Table("Missed attacks", ["detector", *attacks, WORST_CASE], rows, caption, show_in_terminal=False)


def build_cost_table(result_index: ResultIndex) -> Table:
    """Return the table of each method's fitting time and scoring throughput."""
    rows = []
    for kind, methods in result_index.record.seconds.items():
        for label, cost in methods.items():
            texts = {"fit": f"{cost.fit:,.1f}", "image": f"{1 / cost.image:,.0f}"}
            rows.append(
                [
                    Cell(kind),
                    Cell(label),
                    *(Cell(text + "*" * (name in cost.cached)) for name, text in texts.items()),
                ]
            )
    caption = (
        "A fit includes its shared parts, and scoring includes the classifier's pass. * was not measured "
        "in this run, but when the result was first cached."
    )
    return Table(
        "Cost", ["kind", "method", "seconds to fit", "images per second"], rows, caption, text_column_count=2
    )


def build_seed_table(result_index: ResultIndex) -> Table:
    """Return the table of each metric's values, mean and range over training seeds."""
    seed_rows, rows = result_index.curves[result_index.curves.curve == SEED_CURVE], []
    for key, group in seed_rows.groupby(["kind", "method", "attack", "metric"], sort=False):
        format_spec = _get_format_spec(key[3])
        values = " ".join(format_number(value, format_spec) for value in group.value)
        mean_and_range = (
            format_number(value, format_spec)
            for value in (group.value.mean(), group.value.max() - group.value.min())
        )
        rows.append([Cell(str(text)) for text in (*key, values, *mean_and_range)])
    header = ["kind", "method", "attack", "metric", "seeds", "mean", "range"]
    caption = "The table of models shows the means; the other tables show the run's own seed."
    return Table("Spread over training seeds", header, rows, caption, text_column_count=4)


def build_grid_table(result_index: ResultIndex) -> Table:
    """Return the table of each grid point's results on the tuning images."""
    grid_rows, rows = result_index.curves[result_index.curves.curve == GRID_CURVE], []
    for key, group in grid_rows.groupby(["kind", "method", "x"], sort=False):
        text_by_attack = {
            attack: format_number(value, _get_format_spec(metric))
            for attack, metric, value in group[["attack", "metric", "value"]].to_numpy()
        }
        rows.append(
            [
                Cell(str(text))
                for text in (*key, *(text_by_attack.get(attack, "-") for attack in result_index.attacks))
            ]
        )
    caption = (
        "pAUC, or a corrector's accuracy, on tuning images. The point with the best worst attack was chosen."
    )
    return Table(
        "Grids", ["kind", "method", "options", *result_index.attacks], rows, caption, text_column_count=3
    )
