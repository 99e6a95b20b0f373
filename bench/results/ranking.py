"""Ranking of methods by their worst result over attacks."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ..core.names import base_name
from .metrics import Array, compute_confidence_interval

type SamplesByMethod = Mapping[str, Mapping[str, Array]]
"""An array for each method and attack that has a result. Element 0 is the estimate, and higher is better."""
type TrainingAttacks = Mapping[str, Sequence[str]]
"""The attacks that each supervised detector was fitted on."""


def is_training_attack(attack: str, label: str, supervised: TrainingAttacks) -> bool:
    """Return whether detector `label` was fitted on `attack`, or on another variant of it."""
    return base_name(attack) in map(base_name, supervised.get(label, []))


def find_missing_attacks(
    attacks_by_method: Mapping[str, Collection[str]], supervised: TrainingAttacks
) -> dict[str, list[str]]:
    """Return, for each method, the attacks that only other methods have, except its training attacks."""
    all_attacks = dict.fromkeys(attack for attacks in attacks_by_method.values() for attack in attacks)
    return {
        label: [
            attack
            for attack in all_attacks
            if attack not in attacks and not is_training_attack(attack, label, supervised)
        ]
        for label, attacks in attacks_by_method.items()
    }


def compute_worst_samples(samples: SamplesByMethod, supervised: TrainingAttacks) -> dict[str, Array]:
    """Return each method's element-wise minimum of `samples` over attacks, except its training attacks.

    A method that lacks an attack is omitted, because a minimum over fewer attacks is biased in its favor.
    """
    missing_attacks, worst_samples = find_missing_attacks(samples, supervised), {}
    for label, samples_by_attack in samples.items():
        held_out_samples = [
            values
            for attack, values in samples_by_attack.items()
            if not is_training_attack(attack, label, supervised)
        ]
        if held_out_samples and not missing_attacks[label]:
            worst_samples[label] = np.min(held_out_samples, axis=0)
    return worst_samples


def assign_ranks(
    worst_samples: Mapping[str, Array], is_distinguishable: Callable[[Array, Array], bool]
) -> dict[str, int]:
    """Return the rank, from 1, of each method of `worst_samples`, in descending order of the estimate.

    A method ties with the preceding rank unless `is_distinguishable(first of that rank, method)` is true.
    """
    labels = sorted(worst_samples, key=lambda label: (-worst_samples[label][0], label))
    ranks, first_tied_index = {}, 0
    for index, label in enumerate(labels):
        if is_distinguishable(worst_samples[labels[first_tied_index]], worst_samples[label]):
            first_tied_index = index
        ranks[label] = first_tied_index + 1
    return ranks


def rank_detectors(
    pauc_samples: SamplesByMethod, supervised: TrainingAttacks, controls: Collection[str]
) -> list[dict[str, Any]]:
    """Return the fields of a `RankingRow` for each detector, by its minimum pAUC over attacks.

    `pauc_samples` holds each detector's pAUC on each attack for the same resamples, so intervals are paired.
    The attacks in `controls` are excluded, and the detectors in `supervised` are ranked separately.
    """
    worst_pauc = compute_worst_samples(
        {
            label: {attack: pauc for attack, pauc in pauc_by_attack.items() if attack not in controls}
            for label, pauc_by_attack in pauc_samples.items()
        },
        supervised,
    )
    rows = []
    for is_supervised in (False, True):
        group = {label: pauc for label, pauc in worst_pauc.items() if (label in supervised) == is_supervised}
        ranks = assign_ranks(group, lambda first, other: compute_confidence_interval(first - other)[1] > 0)
        for label, rank in ranks.items():
            estimate = zip(("worst", "low", "high"), compute_confidence_interval(group[label]), strict=True)
            rows.append({"method": label, "rank": rank, "supervised": is_supervised, **dict(estimate)})
    return rows
