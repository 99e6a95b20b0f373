"""Creates the report's plots: attack examples, reconstructions, and the plugins' own plots."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..api.context import Attacked
from ..api.inference import compute_reconstruction_error
from ..api.interfaces import Fittable, has_reconstruct
from ..api.visualization import ConfusedClassPair, Grid, Plot, Samples
from ..core.errors import InputError
from ..core.file_io import read_json, write_json
from ..core.hashing import hash_values
from ..core.seeding import use_seed
from ..data.split import Split
from ..models.classifier import Classifier
from ..results.metrics import OPERATING_FPR, Array, compute_threshold
from ..results.raw_results import CALIBRATION
from .attack_batch import AttackBatch
from .attack_runner import AttackConfig, AttackRunner
from .execution_context import ExecutionContext, Step, make_lazy_batches
from .fitting import FittedPlugin
from .local_executor import run_stage
from .target_model import TargetModel
from .task_graph import Stage, request_entry

_EXAMPLE_COUNT, _IMAGES_PER_CLASS = 8, 64
_PLOTS_FILE = "pictures.json"


class PlotBuilder:
    """Creates and caches plots, and returns them as JSON-compatible dicts."""

    def __init__(
        self,
        execution_context: ExecutionContext,
        target_model: TargetModel,
        attack_runner: AttackRunner,
        split: Split,
        class_names: Sequence[str],
        attack_batches: Mapping[str, Sequence[AttackBatch]],
        targeted_label: str | None,
    ) -> None:
        """Create a builder. `targeted_label` names the attack that moves one class of `split` into another."""
        self._execution_context, self._target_model, self._attack_runner = (
            execution_context,
            target_model,
            attack_runner,
        )
        self._split, self._class_names, self._targeted_label = split, class_names, targeted_label
        self._attack_batches = attack_batches
        self._first_batches = {
            label: batches[0] for label, batches in attack_batches.items() if batches[0].success.any()
        }

    def plot_attacks(self) -> Stage[list[dict[str, Any]]]:
        """Return a grid of clean images, adversarial images and perturbations for each successful attack."""
        return self._request_plots(None, self._iter_attack_plots)

    def plot_method(self, fitted: FittedPlugin[Any]) -> Stage[list[dict[str, Any]]]:
        """Return the reconstructions of `fitted`, if it has any, and the plots of its `illustrate`."""
        if (
            not has_reconstruct(fitted.unfitted_plugin)
            and type(fitted.unfitted_plugin).illustrate is Fittable.illustrate
        ):
            return []

        def create_plots() -> Iterator[Plot]:
            plugin, classifier = (
                fitted.load(self._execution_context.device),
                self._target_model.create_classifier(),
            )
            if has_reconstruct(plugin):
                yield from self._iter_reconstruction_plots(plugin, classifier)
            yield from plugin.illustrate(
                Samples(self._load_examples(), lambda: self._confused_class_pair), classifier
            )

        return (yield from self._request_plots(fitted.cache_key, create_plots, fitted.behavior_key))

    def plot_missed_attacks(self, scores: Mapping[str, Array]) -> Stage[list[dict[str, Any]]]:
        """Return a grid of a detector's false negatives with the lowest `scores`."""
        try:
            threshold = compute_threshold(scores[CALIBRATION], OPERATING_FPR)
        except InputError:
            return []
        false_negatives = [
            (score, label, index)
            for label in self._attack_batches
            for index, score in enumerate(scores[label].tolist())
            if score <= threshold
        ]
        lowest_scoring = [(label, index) for _, label, index in sorted(false_negatives)[:_EXAMPLE_COUNT]]
        if not lowest_scoring:
            return []

        def create_plots() -> Iterator[Plot]:
            images = torch.stack([self._load_successful_image(*key) for key in lowest_scoring])
            yield Grid("", {"attacked": images}, {"attacked": [label for label, _ in lowest_scoring]})

        digests = [batch.digest for batches in self._attack_batches.values() for batch in batches]
        return (yield from self._request_plots(hash_values(lowest_scoring, digests), create_plots))

    def _load_successful_image(self, label: str, index: int) -> Tensor:
        for batch in self._attack_batches[label]:
            if index < (success_count := int(batch.success.sum())):
                break
            index -= success_count
        return batch.select_successes().load()[index]

    def _request_plots(
        self, content_digest: str | None, create_plots: Callable[[], Iterable[Plot]], behavior_key: str = ""
    ) -> Stage[list[dict[str, Any]]]:
        def write_entry(directory: Path) -> None:
            with use_seed(self._execution_context.seed), torch.no_grad():
                write_json(directory / _PLOTS_FILE, [plot.to_json() for plot in create_plots()])

        example_digests = [(label, batch.digest) for label, batch in self._first_batches.items()]
        attack_key = self._targeted_label and (
            yield from self._attack_runner.resolve_cache_key(self._targeted_label)
        )
        key = self._execution_context.compute_key(
            PlotBuilder,
            content_digest,
            example_digests,
            attack_key,
            self._target_model.cache_key,
            self._split.digest,
        )
        entry = yield from request_entry(Step("pictures", key, write_entry, "plot", behavior_key=behavior_key))
        return list(read_json(entry.directory / _PLOTS_FILE))

    def _load_examples(self) -> dict[str, Attacked]:
        attacked_by_label = {label: batch.load_attacked() for label, batch in self._first_batches.items()}
        return {
            label: Attacked(*(tensor[attacked.success][:_EXAMPLE_COUNT] for tensor in attacked))
            for label, attacked in attacked_by_label.items()
        }

    def _format_predictions(self, images: Tensor) -> list[str]:
        posteriors, classes = self._target_model.reference_classifier(images).softmax(dim=1).max(dim=1)
        return [
            f"{self._class_names[class_index]}, {probability:.0%}"
            for class_index, probability in zip(classes.tolist(), posteriors.tolist(), strict=True)
        ]

    def _iter_attack_plots(self) -> Iterator[Plot]:
        for label, (clean_images, images, _, _) in self._load_examples().items():
            perturbation = images - clean_images
            rescaled = 0.5 + perturbation / (2 * perturbation.abs().amax(dim=(1, 2, 3), keepdim=True))
            captions = {
                "source": self._format_predictions(clean_images),
                "attacked": self._format_predictions(images),
                "change, stretched": [f"L2 {norm:.2f}" for norm in perturbation.flatten(1).norm(dim=1)],
            }
            yield Grid(label, dict(zip(captions, (clean_images, images, rescaled), strict=True)), captions)

    def _iter_reconstruction_plots(self, plugin: Any, classifier: Classifier) -> Iterator[Plot]:
        for label, attacked in list(self._load_examples().items())[:1]:
            rows, captions = dict[str, Tensor](), {}
            for name, images in (("source", attacked.sources), (label, attacked.images)):
                reconstruction = plugin.reconstruct(images.clone(), classifier)
                rows |= {name: images, f"{name}, rebuilt": reconstruction}
                captions[f"{name}, rebuilt"] = [
                    f"{error:.4f}" for error in compute_reconstruction_error(images, reconstruction)
                ]
            yield Grid("reconstructions, with their mean squared errors", rows, captions)

    @cached_property
    def _confused_class_pair(self) -> ConfusedClassPair | None:
        labels, class_count = self._split.labels, len(self._class_names)
        predictions = run_stage(
            self._execution_context, self._target_model.predict_classes(make_lazy_batches(self._split))
        )
        is_correct = predictions == labels
        # Select the most frequent confusion among classes that have correctly classified images.
        has_correct_image = labels[is_correct].bincount(minlength=class_count) > 0
        confusion_counts = 1 + (labels * class_count + predictions).bincount(minlength=class_count**2).view(
            class_count, class_count
        )
        source, target = divmod(
            int((confusion_counts * has_correct_image * has_correct_image[:, None]).fill_diagonal_(0).argmax()),
            class_count,
        )
        if self._targeted_label is None or source == target:
            return None
        source_split, target_split = (
            self._split[is_correct & (labels == label)][:_IMAGES_PER_CLASS] for label in (source, target)
        )
        batches = run_stage(
            self._execution_context,
            self._attack_runner.attack_split(
                self._targeted_label, source_split, AttackConfig(target_class=target)
            ),
        )
        attacked = torch.cat([batch.select_successes().load() for batch in batches])
        class_names = self._class_names[source], self._class_names[target]
        return (
            ConfusedClassPair(class_names, source_split.load()[0], target_split.load()[0], attacked)
            if len(attacked)
            else None
        )
