"""Fitting and attack functions that bypass the cache, for the contract checks and the timing benchmarks."""

import uuid
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..api.attack import Attack
from ..api.interfaces import Fittable
from ..api.plugin_loading import build_plugin
from ..api.training import CHECKPOINT_KIND
from ..cache.cache_store import CacheStore
from ..core import storage
from ..core.errors import Skip
from ..data.split import Split
from ..pipeline.attack_runner import AttackRunner
from ..pipeline.aware_attack_runner import AwareAttackRunner
from ..pipeline.execution_context import CacheIndex
from ..pipeline.experiment import Experiment
from ..pipeline.local_executor import run_stage
from ..pipeline.scoring import Scorer
from ..pipeline.task_graph import Stage
from ..results.metrics import Array
from ..results.raw_results import CALIBRATION


def fit_uncached(
    experiment: Experiment, unfitted_plugin: Fittable, state_directory: Path
) -> tuple[Any, Callable[[Any], Any]]:
    """Fit a copy of `unfitted_plugin` on the data of `experiment`, and save its state in `state_directory`.

    Return the instance on which `fit` ran, and a function that builds an unfitted instance into which the
    state can be restored. The plugin's parts are still read from the cache.
    """
    fitter, device = experiment.create_fitter(0), experiment.execution_context.device
    cache_key = uuid.uuid4().hex * 2
    fitted_parts = run_stage(experiment.execution_context, fitter.fit_parts(unfitted_plugin))
    parts = {name: part.load(device) for name, part in fitted_parts.items()}
    task = experiment.target_model.task if unfitted_plugin.needs_classifier else experiment.data.task

    def build_instance(prototype: Any) -> Any:
        return build_plugin(prototype, 0, task, parts, device)

    fitter.fit_and_save(plugin := build_instance(unfitted_plugin), task, cache_key, state_directory)
    experiment.execution_context.store.delete_entries(CHECKPOINT_KIND, cache_key)
    return plugin, build_instance


def attack_uncached(experiment: Experiment, attack: Attack, clean_split: Split) -> tuple[Array, Array]:
    """Run `attack` on `clean_split`, which must fit in one batch, and return the success mask and L2 norms.

    An aware attack runs against the first detector of `experiment` for which it does not raise `Skip`.
    """

    def create_attack(label: str) -> Attack:
        return attack if label == attack.name else experiment.plan.create_plugin("attack", label)

    def fit_cached_part(part: Fittable) -> Stage[Any]:
        yield []  # The part's steps run in a separate graph, which uses the cache of `experiment`.
        return run_stage(experiment.execution_context, experiment.create_fitter(0).fit(part))

    with storage.create_temporary_directory() as temporary_directory:
        execution_context = replace(
            experiment.execution_context, store=CacheStore(temporary_directory), cache_index=CacheIndex()
        )
        attack_runner = AttackRunner(
            execution_context,
            experiment.target_model,
            create_attack,
            list(experiment.attack_batches),
            True,
            fit_cached_part,
        )
        if attack.role != "aware":
            (batch,) = run_stage(execution_context, attack_runner.attack_split(attack.name, clean_split))
            return batch.success.numpy(), batch.l2.numpy()
        last_skip = Skip(f"aware attack {attack.name} requires a detector, but the experiment has none")
        for label, scores in experiment.raw_results.detectors.items():
            detector, calibration_scores = experiment.fitted_plugins["detector", label], scores[CALIBRATION]
            try:
                stage = AwareAttackRunner(
                    Scorer(execution_context, experiment.target_model),
                    attack_runner,
                    detector,
                    calibration_scores,
                ).run_attack(attack.name, attack, clean_split)
                result = run_stage(execution_context, stage)
                return result.merged.success, result.merged.l2
            except Skip as skip:
                last_skip = skip
        raise last_skip
