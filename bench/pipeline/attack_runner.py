"""Runs attacks, and evaluates the images that they return."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..api.attack import Attack, AttackContext
from ..api.defence import Defence
from ..api.interfaces import Fittable
from ..core.batching import MAX_DEVICE_BATCH_FACTOR, map_batches
from ..core.errors import PluginError
from ..core.file_io import TENSORS_FILE, write_tensors
from ..core.hashing import hash_values
from ..core.seeding import derive_seed, use_seed
from ..core.threat import Threat, sample_target_classes, to_uint8
from ..data.split import Split
from ..models.classifier import Classifier
from .attack_batch import AttackBatch, split_attack_entry
from .execution_context import ExecutionContext, Step
from .probing import list_user_classes, resolve_behavior
from .target_model import TargetModel
from .task_graph import Stage, gather_results, request_entries

_PROBE_SOURCE_COUNT = 4


@dataclass(frozen=True)
class AttackConfig:
    """The parameters in which one run of an attack differs from the default run."""

    attempt: int = 0
    target_class: int | None = None
    """If set, the target class of every image, instead of a random one."""
    budget_scale: float = 1.0
    """The multiplier of the budget, which may be infinite."""
    family: str | None = None
    """If set, the only search family that an aware attack runs; passed as `AttackContext.only`."""
    defence_digest: str | None = None
    """The digest of the defence that `create_defence` returns."""
    create_defence: Callable[[Attack], Defence] | None = None
    """Returns the defence for the attack passed to it."""
    title_suffix: str = ""
    """The text after the attack's label in progress bars and log lines."""
    behavior_key: str = ""
    """The behavior of an aware attack and its defence, if either has users' code."""

    @property
    def digest(self) -> str:
        return hash_values(
            self.attempt,
            self.target_class,
            self.budget_scale,
            self.family,
            self.defence_digest,
            self.behavior_key,
        )


def get_shards_per_step(device: torch.device) -> int:
    """Return the number of shards that a batch-independent attack receives in one call on `device`."""
    return 1 if device.type == "cpu" else MAX_DEVICE_BATCH_FACTOR


class AttackRunner:
    """Runs attacks against one target model, and caches the results."""

    def __init__(
        self,
        execution_context: ExecutionContext,
        target_model: TargetModel,
        get_attack: Callable[[str], Attack],
        attack_labels: Sequence[str],
        rounded: bool,
        fit_part: Callable[[Fittable], Stage[Any]],
    ) -> None:
        """Create a runner for `target_model`. If `rounded`, adversarial images are quantized to 8 bits.

        `get_attack` returns an attack by label, `attack_labels` lists the ranked attacks,
        and `fit_part` fits an attack's part.
        """
        self._fit_part = fit_part
        self._execution_context, self._target_model, self._get_attack = (
            execution_context,
            target_model,
            get_attack,
        )
        self._attack_labels, self._rounded = attack_labels, rounded
        self._last_classifier: dict[str, Classifier] = {}
        """The classifier of the last step, by attack label. Consecutive steps of one attack reuse it."""

    def resolve_cache_key(self, label: str) -> Stage[str]:
        """Return the cache key of attack `label`, which covers its behavior and the attack that it follows."""
        return hash_values(*(yield from self._resolve_keys(label)))

    def _resolve_keys(self, label: str) -> Stage[tuple[str, str]]:
        """Return the key of attack `label`, and its behavior, which is empty if it is built in or aware."""
        key = yield from self._compute_base_key(label)
        is_aware = self._get_attack(label).role == "aware"
        return key, "" if is_aware else (yield from self.resolve_attack_behavior(label, AttackConfig()))

    def resolve_attack_behavior(self, label: str, config: AttackConfig) -> Stage[str]:
        """Return the behavior of attack `label` from a probe with `config`, or "" if the attack is built in."""
        attack = self._get_attack(label)
        if not (user_classes := list_user_classes(attack)):
            return ""
        sources, parts = (
            self._target_model.probe_split[:_PROBE_SOURCE_COUNT],
            (yield from self.fit_parts(attack)),
        )
        reference = None
        if followed_label := attack.follows(self._attack_labels):
            (reference,) = yield from self.attack_split(followed_label, sources)

        def run_probe() -> dict[str, Any]:
            outputs, _ = self._generate_outputs(label, parts, sources, reference, config)
            return outputs | {"threat": repr(self.create_threat(attack))}

        part_keys = {name: part.cache_key for name, part in parts.items()}
        key = hash_values((yield from self._compute_base_key(label)), part_keys, sources.digest, config.digest)
        title = f"attack {label}{config.title_suffix}"
        return (yield from resolve_behavior(self._execution_context, key, title, run_probe, user_classes))

    def _compute_base_key(self, label: str) -> Stage[str]:
        attack = self._get_attack(label)
        followed_label = attack.follows(self._attack_labels)
        inputs = (
            attack.compute_cache_key(),
            followed_label and (yield from self.resolve_cache_key(followed_label)),
            self._target_model.cache_key,
        )
        return self._execution_context.compute_key(
            AttackRunner, *inputs, self._execution_context.seed, self._rounded
        )

    def run_attack(self, label: str, source_split: Split) -> Stage[list[AttackBatch]]:
        """Run attack `label` on `source_split`, and retry with new targets until it has `min_successes`."""
        attack = self._get_attack(label)
        batches: list[AttackBatch] = []
        for attempt in range(self._target_model.task.classes - 1 if attack.goal.kind == "targeted" else 1):
            batches += yield from self.attack_split(label, source_split[: attack.images], AttackConfig(attempt))
            if sum(int(batch.success.sum()) for batch in batches) >= attack.min_successes:
                break
        return batches

    def attack_split(
        self, label: str, split: Split, config: AttackConfig | None = None
    ) -> Stage[list[AttackBatch]]:
        """Run attack `label` once on `split` with `config`, and return one batch per shard."""
        attack, config, device = (
            self._get_attack(label),
            config or AttackConfig(),
            self._execution_context.device,
        )
        followed_label = attack.follows(self._attack_labels)
        if not len(split):
            return []
        attack_key, behavior_key = yield from self._resolve_keys(label)
        parts = yield from self.fit_parts(attack)
        # A defence and `context.reference` are limited to one shard.
        is_grouped = attack.batch_independent and attack.role != "aware" and not followed_label
        groups = split.split_into_shards(
            split.task.batch_size * (get_shards_per_step(device) if is_grouped else 1)
        )
        references: Sequence[AttackBatch | None] = [None] * len(groups)
        if followed_label:
            followed_config = AttackConfig(config.attempt, config.target_class)
            references = yield from self.attack_split(followed_label, split, followed_config)
        entries = yield from request_entries(
            Step(
                "attack",
                hash_values(attack_key, behavior_key, group.digest, config.digest),
                partial(self._generate_entry, label, parts, group, reference, config),
                f"attack {label}{config.title_suffix}",
                behavior_key=behavior_key or config.behavior_key,
            )
            for group, reference in zip(groups, references, strict=True)
        )
        return [
            batch
            for entry, group in zip(entries, groups, strict=True)
            for batch in split_attack_entry(entry, group, device)
        ]

    def create_threat(self, attack: Attack, budget_scale: float = 1.0) -> Threat:
        """Return the threat of `attack` on the target model, with its budget multiplied by `budget_scale`."""
        return attack.create_threat(self._target_model.task, self._rounded).scale_budget(budget_scale)

    def fit_parts(self, attack: Attack) -> Stage[dict[str, Any]]:
        """Fit the parts of `attack`, and return them by field name."""
        parts = attack.get_parts()
        return dict(zip(parts, (yield from gather_results(map(self._fit_part, parts.values()))), strict=True))

    def load_attack(self, unfitted_plugin: Attack, parts: dict[str, Any], seed: int) -> Attack:
        """Return a copy of `unfitted_plugin` that has `seed` and the fitted `parts`."""
        attack = unfitted_plugin.clone(seed)
        for name, part in parts.items():
            vars(attack)[name] = part.load(self._execution_context.device)
        return attack

    def _generate_entry(
        self,
        label: str,
        parts: dict[str, Any],
        sources: Split,
        reference: AttackBatch | None,
        config: AttackConfig,
        directory: Path,
    ) -> dict[str, Any]:
        """Attack `sources`, write the outputs to `directory`, and return the cache entry's metadata."""
        outputs, metadata = self._generate_outputs(label, parts, sources, reference, config)
        write_tensors(directory / TENSORS_FILE, outputs)
        return metadata

    def _generate_outputs(
        self,
        label: str,
        parts: dict[str, Any],
        sources: Split,
        reference: AttackBatch | None,
        config: AttackConfig,
    ) -> tuple[dict[str, Tensor], dict[str, Any]]:
        unfitted_plugin = self._get_attack(label)
        if unfitted_plugin.role == "aware" and config.create_defence is None and config.family is None:
            raise PluginError(
                f"aware attack {unfitted_plugin.name} needs a fitted detector, but none was provided"
            )
        classifier = self._last_classifier.get(label) or self._target_model.create_classifier()
        self._last_classifier = {}  # An attack that raises may have modified its classifier.
        clean_images, labels = sources.load()
        targets = sample_target_classes(
            labels, sources.ids, self._target_model.task.classes, self._execution_context.seed, config.attempt
        )
        if config.target_class is not None:
            targets.fill_(config.target_class)
        first_image_ids = [] if unfitted_plugin.batch_independent else [int(sources.ids[0])]
        seed = derive_seed(self._execution_context.seed, unfitted_plugin.name, config.attempt, *first_image_ids)
        attack = self.load_attack(unfitted_plugin, parts, seed)
        threat = self.create_threat(unfitted_plugin, config.budget_scale)
        step_counts = torch.full((len(clean_images),), math.nan, device=clean_images.device)
        context = AttackContext(
            classifier,
            seed,
            threat,
            reference=reference.load_attacked() if reference else None,
            defence=config.create_defence(attack) if config.create_defence else None,
            only=config.family,
            steps=step_counts,
        )
        start_time = time.perf_counter()
        with use_seed(seed), torch.enable_grad():
            adversarial_images = attack.generate(clean_images.clone(), labels.clone(), targets.clone(), context)
        seconds = time.perf_counter() - start_time
        classifier.check_unchanged()
        self._last_classifier = {label: classifier}
        if not isinstance(adversarial_images, Tensor) or adversarial_images.shape != clean_images.shape:
            actual = (
                tuple(adversarial_images.shape)
                if isinstance(adversarial_images, Tensor)
                else type(adversarial_images).__name__
            )
            raise PluginError(
                f"{attack.name}.generate() must return a tensor of shape {tuple(clean_images.shape)}, "
                f"got {actual}"
            )
        if count := int((~adversarial_images.isfinite()).sum()):
            raise PluginError(f"{attack.name}.generate() returned {count} NaN or infinite values")
        with torch.no_grad():
            images, is_valid = threat.enforce_limits(clean_images, adversarial_images.to(clean_images))
            logits = map_batches(
                self._target_model.reference_classifier, images, batch_size=classifier.batch_size
            )
        l2 = torch.linalg.vector_norm((images - clean_images).flatten(1), dim=1)
        success = threat.evaluate_success(clean_images, images, logits, labels, targets)
        stored_images = to_uint8(images) if self._rounded else images
        outputs = {"success": success, "l2": l2, "predictions": logits.argmax(dim=1), "steps": step_counts}
        return {"images": stored_images, **outputs}, {"seconds": seconds, "illegal": int((~is_valid).sum())}
