"""The leaderboard's main tables."""

import math

from ..results.metrics import OPERATING_FPR_NAME, format_rate_metric
from ..results.ranking import is_training_attack
from ..results.raw_results import CLEAN
from .result_index import (
    MISSING_VALUE,
    Cell,
    ResultIndex,
    Table,
    format_number,
    make_estimate_cell,
    make_rank_cell,
)


def build_detector_table(result_index: ResultIndex, supervised: bool) -> Table:
    """Return the pAUC ranking table of the supervised detectors if `supervised`, otherwise of the others."""
    training_attacks = result_index.record.supervised
    ranking_rows = {row.method: row for row in result_index.record.ranking if row.supervised == supervised}
    ranks = {label: row.rank for label, row in ranking_rows.items()}
    unranked_labels = [
        label
        for label in result_index.list_methods("detector")
        if (label in training_attacks) == supervised and label not in ranking_rows
    ]
    rows = []
    for label in [*ranking_rows, *unranked_labels]:
        row = ranking_rows.get(label)
        worst_pauc_cell = (
            make_estimate_cell(row.worst, row.low, row.high, ".4f") if row else Cell(MISSING_VALUE)
        )
        pauc_cells = {
            attack: result_index.make_metric_cell(("detector", label, attack, "pauc"), ".4f")
            for attack in result_index.attacks
        }
        cells = [
            Cell(f"({cell.text})", cell.interval)
            if is_training_attack(attack, label, training_attacks)
            else cell
            for attack, cell in pauc_cells.items()
        ]
        rows.append(
            [
                make_rank_cell(ranks, label),
                result_index.make_name_cell("detector", label),
                worst_pauc_cell,
                *cells,
                result_index.make_metric_cell(("detector", label, CLEAN, format_rate_metric("fpr"))),
                *(
                    result_index.make_defeat_cell("detector", label, attack)
                    for attack in result_index.aware_attacks
                ),
            ]
        )
    header = ["rank", "detector", "worst", *result_index.attacks, "fpr", *result_index.aware_attacks]
    caveats = result_index.format_missing_attacks(
        "pauc", result_index.exclude_controls(result_index.attacks), unranked_labels
    )
    if stopped_attacks := result_index.exclude_controls(result_index.stopped_attacks):
        caveats += f" Incomplete: no figure covers {', '.join(stopped_attacks)}, so worst may be too high."
    if supervised:
        caption = (
            "Fitted on attacked images, and so ranked apart. Figures in brackets are on those attacks, "
            "and take no part in the rank."
        )
        return Table("Supervised detectors", header, rows, caption + caveats, text_column_count=2)
    caption = (
        "Area under the ROC curve up to 20% false alarms: 0.2 is perfect and 0.02 is chance. Ranked by the "
        "worst attack, controls aside; = marks rows that cannot be told from the first of their rank. "
        f"fpr is the false-alarm rate reached at the {OPERATING_FPR_NAME} threshold. "
    )
    if result_index.aware_attacks:
        caption += (
            f"{', '.join(result_index.aware_attacks)}: defeat, where low is good; "
            "! marks a failed soundness check."
        )
    else:
        caption += "Adaptive attacks: not evaluated."
    return Table("Detectors", header, rows, caption + caveats, text_column_count=2)


def build_corrector_table(result_index: ResultIndex) -> Table:
    """Return the table of each corrector's accuracy on attacked and clean images."""
    image_sets = result_index.exclude_controls([*result_index.attacks, CLEAN])
    rows = [
        [result_index.make_name_cell("corrector", label)]
        + [
            result_index.make_multi_metric_cell(("corrector", label, name), "accuracy", "accuracy-excluding")
            for name in image_sets
        ]
        for label in result_index.list_methods("corrector")
    ]
    gate = result_index.record.gate
    scope = (
        f"the attacked images that {gate} flags at {OPERATING_FPR_NAME} false alarms"
        if gate
        else "all attacked images"
    )
    caption = (
        f"Share of {scope} whose true class is named, with the classifier's decision included / excluded. "
        "clean is end-to-end accuracy. The images were made against the classifier alone, so these are "
        "transfer figures."
    )
    return Table("Correctors", ["corrector", *image_sets], rows, caption)


def build_attack_table(result_index: ResultIndex) -> Table:
    """Return the table of each attack's counts, success rate, median L2 norm and duration."""
    rows = []
    for label in result_index.list_methods("attack"):
        key = ("attack", label, label)
        counts = [result_index.estimates.get((*key, metric), [0])[-1] for metric in ("success", "l2")]
        metric_cells = [
            result_index.make_metric_cell((*key, metric), format_spec)
            for metric, format_spec in [("success", ".1%"), ("l2", ".3f"), ("seconds", ".1f")]
        ]
        rows.append(
            [
                result_index.make_name_cell("attack", label),
                *(Cell(str(count)) for count in counts),
                *metric_cells,
            ]
        )
    header = ["attack", "attempts", "successes", "success", "median L2", "seconds"]
    return Table("Attacks", header, rows, "Seconds are those of the run that first made the images.")


def build_model_table(result_index: ResultIndex) -> Table:
    """Return the table of each model's accuracy on clean and attacked images."""
    image_sets = [
        name
        for name in result_index.attacks
        if any(key[0] == "model" and key[2] == name for key in result_index.estimates)
    ]
    rows = [
        [
            result_index.make_name_cell("model", label),
            result_index.make_metric_cell(("model", label, CLEAN, "accuracy"), ".2%"),
        ]
        + [
            result_index.make_multi_metric_cell(("model", label, name), "accuracy", "accuracy-transfer")
            for name in image_sets
        ]
        for label in result_index.list_methods("model")
    ]
    caption = "Accuracy when attacked anew / by transfer from the first model." if image_sets else "Accuracy."
    return Table("Models", ["model", CLEAN, *image_sets], rows, caption)


def build_reference_tables(result_index: ResultIndex) -> list[Table]:
    """Return each table of the reference paper, restricted to the methods of this run."""
    paper, tables = result_index.record.published, []
    if paper is None:
        return []
    for table in paper.tables:
        kind, metric, format_spec = table.kind, table.metric, table.format
        rows = []
        for method in (method for method in table.rows if method in result_index.list_methods(kind)):
            cells = [result_index.make_name_cell(kind, method)]
            for column, reference_value in zip(table.columns, table.rows[method], strict=True):
                measured_cell = result_index.make_metric_cell((kind, method, column, metric), format_spec)
                if metric == "seconds":
                    cost = result_index.record.seconds[kind].get(method)
                    measured_cell = Cell(format_number(getattr(cost, column, math.nan), format_spec))
                cells.append(
                    Cell(MISSING_VALUE)
                    if reference_value is None
                    else Cell(f"{measured_cell.text} ({reference_value:{format_spec}})", measured_cell.interval)
                )
            rows.append(cells)
        caption = f"Measured here (published for {table.data})."
        tables.append(Table(f"{paper.short}, {table.title}", [kind, *table.columns], rows, caption))
    return tables
