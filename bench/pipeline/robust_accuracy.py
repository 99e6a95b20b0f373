"""Computes a classifier's accuracy on adversarial images."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..data.split import Split
from ..results.metrics import Array
from ..results.raw_results import CLEAN
from .attack_batch import AttackBatch
from .attack_runner import AttackRunner
from .execution_context import make_lazy_batches
from .target_model import TargetModel
from .task_graph import Stage, gather_results

type CorrectMasks = dict[tuple[str, str], Array]


class RobustAccuracyEvaluator:
    """Attacks every image once, including those that the run's classifier misclassifies."""

    def __init__(
        self, split: Split, groups: Sequence[Split], attack_labels: Sequence[str], original_runner: AttackRunner
    ) -> None:
        """Create an evaluator of clean accuracy on `split`, and of accuracy under `attack_labels`.

        `groups` holds the images to attack, in the shards that `original_runner` may already have cached.
        """
        self._split, self._groups, self._attack_labels, self._original_runner = (
            split,
            groups,
            attack_labels,
            original_runner,
        )

    def compute_accuracies(self, target_model: TargetModel, attack_runner: AttackRunner) -> Stage[CorrectMasks]:
        """Return, by attack and metric, a mask of the images that `target_model` classifies correctly."""

        def evaluate_clean_images() -> Stage[CorrectMasks]:
            predictions = yield from target_model.predict_classes(make_lazy_batches(self._split))
            return {(CLEAN, "accuracy"): (predictions == self._split.labels).numpy()}

        def evaluate_attack(label: str) -> Stage[CorrectMasks]:
            batches = yield from self._attack_groups(attack_runner, label)
            masks = {
                (label, "accuracy"): self._compare_with_labels(
                    torch.cat([batch.predictions for batch in batches])
                )
            }
            if attack_runner is not self._original_runner:
                batches = yield from self._attack_groups(self._original_runner, label)
                predictions = yield from target_model.predict_classes([batch.select_all() for batch in batches])
                masks[label, "accuracy-transfer"] = self._compare_with_labels(predictions)
            return masks

        results = yield from gather_results(
            [evaluate_clean_images(), *map(evaluate_attack, self._attack_labels)]
        )
        return {key: mask for masks in results for key, mask in masks.items()}

    def _attack_groups(self, attack_runner: AttackRunner, label: str) -> Stage[list[AttackBatch]]:
        results = yield from gather_results(attack_runner.attack_split(label, group) for group in self._groups)
        return [batch for batches in results for batch in batches]

    def _compare_with_labels(self, predictions: Tensor) -> Array:
        return (predictions == torch.cat([group.labels for group in self._groups])).numpy()
