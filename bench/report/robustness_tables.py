"""The leaderboard's tables of aware attacks."""

import numpy as np

from ..results.metrics import OPERATING_FPR_NAME
from ..results.ranking import assign_ranks, compute_worst_samples
from .result_index import Cell, ResultIndex, Table, make_rank_cell


def _list_attacked_methods(result_index: ResultIndex, kind: str) -> list[str]:
    """Return the methods of `kind` with a defeat rate under an aware attack, by ascending maximum rate."""
    estimates = result_index.get_estimates(kind, "defeat", result_index.aware_attacks)
    return sorted(filter(estimates.get, estimates), key=lambda label: max(estimates[label].values()))


def _rank_by_defeat_rate(result_index: ResultIndex, labels: list[str]) -> dict[str, int]:
    """Return the ranks of the detectors in `labels`. Those with overlapping intervals tie."""
    estimates = result_index.get_estimates("detector", "defeat", result_index.aware_attacks)
    # The rates are negated, so that higher is better. Index 1 is then the upper bound, and index 2 the lower.
    worst_samples = compute_worst_samples(
        {label: {attack: -np.array(row) for attack, row in rows.items()} for label, rows in estimates.items()},
        {},
    )
    return assign_ranks(
        {label: samples for label, samples in worst_samples.items() if label in labels},
        lambda first, other: first[2] > other[1],
    )


def build_detector_table(result_index: ResultIndex) -> Table:
    """Return the table of detectors, ranked by their maximum defeat rate under aware attacks."""
    labels = _list_attacked_methods(result_index, "detector")
    checked_labels = {check.method for check in result_index.record.soundness}
    ranks = _rank_by_defeat_rate(
        result_index, [label for label in checked_labels if not result_index.list_failed_checks(label)]
    )
    rows = []
    for label in dict.fromkeys([*ranks, *labels]):
        failed_checks = result_index.list_failed_checks(label)
        check_status = (
            f"failed: {', '.join(failed_checks)}"
            if failed_checks
            else "passed"
            if label in checked_labels
            else "not run"
        )
        defeat_cells = [
            result_index.make_defeat_cell("detector", label, attack) for attack in result_index.aware_attacks
        ]
        rows.append(
            [
                make_rank_cell(ranks, label),
                result_index.make_name_cell("detector", label),
                Cell(check_status),
                *defeat_cells,
            ]
        )
    caption = (
        "Defeat: the share of attempts that fool the classifier and are not flagged at "
        f"{OPERATING_FPR_NAME} false alarms. Low is good. Ranked by the highest; = marks overlapping "
        "intervals. A detector that fails a soundness check has no rank, since its figure may only show that "
        "the attack was misled."
    ) + result_index.format_missing_attacks("defeat", result_index.aware_attacks, labels)
    header = ["rank", "detector", "soundness", *result_index.aware_attacks]
    return Table("Against an attacker who knows the detector", header, rows, caption, text_column_count=3)


def build_soundness_table(result_index: ResultIndex) -> Table:
    """Return the table of soundness checks for each detector and aware attack."""
    rows = [
        [
            Cell(text)
            for text in (
                check.method,
                check.attack,
                check.check,
                "yes" if check.passed else "NO",
                check.detail,
            )
        ]
        for check in result_index.record.soundness
    ]
    caption = (
        "Before an attack's families are merged, the score must have gradients, and the strongest family's "
        "defeat must not fall as the budget grows, must reach 90% when unbounded, and must be no lower than "
        "any other family's."
    )
    header = ["detector", "attack", "check", "passed", "measured"]
    return Table("Soundness checks", header, rows, caption, text_column_count=5, show_in_terminal=False)


def build_corrector_table(result_index: ResultIndex) -> Table:
    """Return the table of defeat rates for each corrector and its paired detector."""
    rows = [
        [
            result_index.make_name_cell("corrector", label),
            Cell(result_index.record.guards.get(label) or "none"),
        ]
        + [result_index.make_defeat_cell("corrector", label, attack) for attack in result_index.aware_attacks]
        for label in _list_attacked_methods(result_index, "corrector")
    ]
    caption = "The share of attempts whose wrong class passes the detector, or is named by the corrector too."
    header = ["corrector", "detector", *result_index.aware_attacks]
    return Table(
        "Against an attacker who knows detector and corrector", header, rows, caption, text_column_count=2
    )
