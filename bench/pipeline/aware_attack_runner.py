"""Runs an aware attack against one fitted method, and scores the adversarial images with that method."""

import math
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..api.attack import Attack, CheckedAttack
from ..api.attack_family import Family
from ..api.defence import CORRECTOR_CALIBRATION, Defence, ScoreCalibration
from ..core.errors import InputError, Skip
from ..core.hashing import hash_values
from ..data.split import Split
from ..results.metrics import OPERATING_FPR, Array, compute_threshold
from ..results.raw_results import PAPER_FPR, AwareAttackResult, AwareAttackRun, ProbeResults
from .attack_batch import AttackBatch, concatenate_outputs, sum_metadata
from .attack_runner import AttackConfig, AttackRunner
from .execution_context import Step
from .fitting import FittedPlugin
from .probing import list_user_classes, load_probe_images, probe_gradient, resolve_behavior
from .scoring import Scorer, ScoringJob, concatenate_entries
from .task_graph import Stage, gather_results, request_entry


def _compute_score_calibration(calibration_scores: Array, fpr: float) -> ScoreCalibration:
    """Return the threshold at `fpr` and the scale of `calibration_scores`. Raise `Skip` if they are too few."""
    try:
        threshold = compute_threshold(calibration_scores, fpr)
    except InputError as error:
        raise Skip(str(error)) from None
    return ScoreCalibration(
        threshold, float(threshold - np.median(calibration_scores)) or float(calibration_scores.std()) or 1.0
    )


def _list_probes(attack: CheckedAttack, strongest_family: Family) -> list[tuple[Family, float]]:
    """Return the family and the budget multiplier of each separate run of one of the families of `attack`."""
    curve_families = [family for family in attack.families if family.strongest or not family.aware]
    return [
        *((family, scale) for scale in sorted(attack.scales) for family in curve_families),
        *((family, 1.0) for family in attack.families),
        (strongest_family, math.inf),
    ]


class AwareAttackRunner:
    """Runs one aware attack against one fitted detector or corrector."""

    def __init__(
        self,
        scorer: Scorer,
        attack_runner: AttackRunner,
        fitted: FittedPlugin[Any],
        calibration_scores: Array | None,
    ) -> None:
        """Create a runner for `fitted`. `calibration_scores` is None if that is a corrector."""
        self._execution_context, self._target_model, self._attack_runner = (
            scorer.execution_context,
            scorer.target_model,
            attack_runner,
        )
        self._fitted, self._calibration_scores = fitted, calibration_scores
        self._scoring_job = ScoringJob(scorer, fitted)
        self._load_method = cache(partial(fitted.load, scorer.execution_context.device))
        self._attack_behavior_key = self._defence_behavior_key = ""

    def run_attack(self, label: str, attack: Attack, source_split: Split) -> Stage[AwareAttackResult]:
        """Run `attack` on `source_split`, with the soundness probes of a `CheckedAttack` on a detector."""
        source_split = source_split[: attack.images]
        self._defence_behavior_key = yield from self._resolve_defence_behavior()
        self._attack_behavior_key = yield from self._attack_runner.resolve_attack_behavior(
            label, self._make_config(OPERATING_FPR)
        )
        merged_stage = self._run_and_score(label, source_split, self._make_config(OPERATING_FPR))
        if not isinstance(attack, CheckedAttack) or self._calibration_scores is None:
            return AwareAttackResult((yield from merged_stage))
        strongest_family = next(family for family in attack.families if family.strongest)
        probes, probe_split = _list_probes(attack, strongest_family), source_split[: attack.probes]
        # The probes attack the stricter threshold of PAPER_FPR, so one run gives metrics for both thresholds.
        probe_stages = [
            self._run_and_score(label, probe_split, self._make_config(PAPER_FPR, *probe)) for probe in probes
        ]
        merged_run, *probe_runs = yield from gather_results([merged_stage, *probe_stages])
        # The gradients are measured on images that were not optimized against the detector, if there are any.
        sample_family = next((family for family in attack.families if not family.aware), strongest_family)
        sample_batches = yield from self._attack_runner.attack_split(
            label, probe_split, self._make_config(PAPER_FPR, sample_family)
        )
        return AwareAttackResult(
            merged_run,
            ProbeResults(
                {(family.name, scale): run for (family, scale), run in zip(probes, probe_runs, strict=True)},
                strongest_family.name,
                {
                    scale: self._attack_runner.create_threat(attack, scale).format_budget()
                    for _, scale in probes
                },
                (yield from self._compute_nonzero_gradient_fraction(attack, sample_batches)),
            ),
        )

    def _resolve_defence_behavior(self) -> Stage[str]:
        """Return the behavior of the surrogate scores and their gradient, or "" if the method is built in."""
        execution_context, plugin = self._execution_context, self._fitted.unfitted_plugin
        if not (user_classes := list_user_classes(plugin)):
            return ""

        def run_probe() -> dict[str, Any]:
            method, images = (
                self._fitted.load(execution_context.device),
                load_probe_images(self._target_model.probe_split, 4),
            )
            defence = Defence(method, self._target_model.create_classifier, CORRECTOR_CALIBRATION)
            classes = defence.judge(images)[0].argmax(dim=1)
            with torch.enable_grad():
                scores = defence.probe(images.clone().requires_grad_(), classes)[1]
            return {
                "scores": scores,
                "gradient": probe_gradient(lambda inputs: defence.probe(inputs, classes)[1], images),
            }

        key = execution_context.compute_key(AwareAttackRunner, self._fitted.cache_key)
        return (
            yield from resolve_behavior(
                execution_context, key, f"the surrogate of {plugin.title}", run_probe, user_classes
            )
        )

    def _make_config(self, fpr: float, family: Family | None = None, budget_scale: float = 1.0) -> AttackConfig:
        config = AttackConfig(
            budget_scale=budget_scale,
            family=family.name if family else None,
            title_suffix=f" on {self._fitted.unfitted_plugin.title}",
            behavior_key=self._attack_behavior_key,
        )
        if family and not family.aware:
            return config
        score_calibration = self._calibrate_scores(fpr)
        return replace(
            config,
            behavior_key=self._attack_behavior_key or self._defence_behavior_key,
            defence_digest=self._execution_context.compute_key(
                AwareAttackRunner, self._fitted.cache_key, score_calibration
            ),
            create_defence=partial(self._create_defence, score_calibration),
        )

    def _calibrate_scores(self, fpr: float) -> ScoreCalibration:
        if self._calibration_scores is None:
            return CORRECTOR_CALIBRATION
        return _compute_score_calibration(self._calibration_scores, fpr)

    def _create_defence(self, score_calibration: ScoreCalibration, attack: Attack) -> Defence:
        defence = Defence(self._load_method(), self._target_model.create_classifier, score_calibration)
        surrogate = attack.create_surrogate(defence)
        return defence if surrogate is None else defence.replace_surrogate(surrogate)

    def _run_and_score(self, label: str, source_split: Split, config: AttackConfig) -> Stage[AwareAttackRun]:
        batches = yield from self._attack_runner.attack_split(label, source_split, config)
        entries = yield from self._scoring_job.score_batches([batch.select_all() for batch in batches])
        success, l2, predictions, step_counts = concatenate_outputs(
            batches, "success", "l2", "predictions", "steps"
        )
        scores, seconds = concatenate_entries(entries)["scores"], sum_metadata(batches, "seconds")
        return AwareAttackRun(success, scores, l2, predictions, step_counts, seconds)

    def _compute_nonzero_gradient_fraction(self, attack: Attack, batches: list[AttackBatch]) -> Stage[float]:
        """Return the fraction of the images in `batches` at which `attack` has a finite, nonzero gradient."""
        score_calibration = self._calibrate_scores(PAPER_FPR)
        parts = yield from self._attack_runner.fit_parts(attack)

        def write_entry(directory: Path) -> dict[str, Any]:
            defence = self._create_defence(
                score_calibration, self._attack_runner.load_attack(attack, parts, self._execution_context.seed)
            )
            gradient_masks = [
                defence.has_nonzero_gradient(
                    batch.load_images(), batch.predictions.to(self._execution_context.device)
                )
                for batch in batches
            ]
            return {"moving": float(torch.cat(gradient_masks).float().mean())}

        input_digest = hash_values(
            self._fitted.cache_key,
            self._target_model.cache_key,
            self._attack_behavior_key,
            self._defence_behavior_key,
            attack.compute_cache_key(),
            score_calibration,
            [batch.digest for batch in batches],
        )
        key = self._execution_context.compute_key(AwareAttackRunner, input_digest)
        entry = yield from request_entry(Step("gradients", key, write_entry, "measure gradients"))
        return float(entry.info["moving"])
