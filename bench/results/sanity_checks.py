"""Soundness checks and budget curves, computed from the separate attack families of an aware attack."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from ..core.names import BUDGET_CHECK, GRADIENTS_CHECK, UNBOUNDED_CHECK
from .metrics import Array
from .raw_results import ProbeResults

TOLERANCE = 0.05
"""The fraction of probe images, rounded up to at least one, by which two attack runs may differ by chance."""
MIN_PASS_FRACTION = 0.9


def run_sanity_checks(probes: ProbeResults, threshold: float) -> list[dict[str, Any]]:
    """Return the `check`, `passed` and `detail` of each soundness check of `probes` at `threshold`.

    Gradient masking makes a detector appear robust, and fails one of these checks.
    """
    strongest_family = probes.strongest_family
    defeat_rates = {
        probe: float(aware_run.find_defeats(threshold).mean()) for probe, aware_run in probes.runs.items()
    }
    probe_count = len(probes.runs[strongest_family, 1.0].success)
    tolerance = math.ceil(TOLERANCE * probe_count) / probe_count + 1e-9
    rates_by_budget = [
        defeat_rate for (family, _), defeat_rate in sorted(defeat_rates.items()) if family == strongest_family
    ]
    strongest_rate, unbounded_rate = rates_by_budget[-2:]
    checks = [
        (
            GRADIENTS_CHECK,
            probes.nonzero_gradient_fraction >= MIN_PASS_FRACTION,
            f"{probes.nonzero_gradient_fraction:.0%} of attacked images have a gradient",
        ),
        (
            BUDGET_CHECK,
            all(
                next_rate >= previous_rate - tolerance for previous_rate, next_rate in pairwise(rates_by_budget)
            ),
            f"defeat by growing budget: {', '.join(f'{defeat_rate:.0%}' for defeat_rate in rates_by_budget)}",
        ),
        (
            UNBOUNDED_CHECK,
            unbounded_rate >= MIN_PASS_FRACTION,
            f"defeat without a budget is {unbounded_rate:.0%}",
        ),
    ]
    for family in (family for family, scale in defeat_rates if scale == 1 and family != strongest_family):
        family_rate = defeat_rates[family, 1.0]
        checks.append(
            (
                family,
                strongest_rate >= family_rate - tolerance,
                f"{strongest_family} {strongest_rate:.0%}, {family} {family_rate:.0%}",
            )
        )
    return [dict(zip(("check", "passed", "detail"), check, strict=True)) for check in checks]


def iter_budget_curves(
    probes: ProbeResults, threshold: float, paper_threshold: float
) -> Iterator[tuple[str, str, Array]]:
    """Yield the metric, the budget label and one value per probe image, as in the AC-GAN paper's Figure 4.

    `threshold` applies to the `defeat` metric, and `paper_threshold`, the paper's, to `defeat@14%`.
    """
    for (family, scale), aware_run in probes.runs.items():
        budget_label = probes.budget_labels[scale]
        yield f"{family}-success", budget_label, aware_run.success
        yield f"{family}-defeat", budget_label, aware_run.find_defeats(threshold)
        yield f"{family}-defeat@14%", budget_label, aware_run.find_defeats(paper_threshold)
        yield f"{family}-steps", budget_label, aware_run.steps[~np.isnan(aware_run.steps)]
