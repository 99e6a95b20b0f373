"""Fits detectors and correctors, and applies them to benign and adversarial images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..api.inference import Method
from ..results.metrics import Array
from ..results.raw_results import CALIBRATION, RawResults
from .execution_context import LazyBatch
from .failure_log import FailureLog
from .fitting import FittedPlugin, Fitter
from .method_verification import verify_method
from .scoring import Scorer, ScoringJob
from .task_graph import Future, Stage

MethodId = tuple[str, str]
"""The kind and label of a method."""
type ImageSets = Mapping[str, Sequence[LazyBatch]]


@dataclass(frozen=True)
class MethodResult:
    """A fitted method with its outputs, by set name and output name, and its cost."""

    fitted: FittedPlugin[Any]
    outputs: dict[str, dict[str, Array]]
    cost: dict[str, Any]


class MethodEvaluation:
    """The three stages of each method for one seed. A stage's result is None if the method has failed."""

    def __init__(
        self,
        methods: Mapping[MethodId, Method],
        fitter: Fitter,
        scorer: Scorer,
        benign_sets: ImageSets,
        attacked_sets: Future[Mapping[str, ImageSets]],
        failure_log: FailureLog,
        label_suffix: str = "",
    ) -> None:
        """Create the stages of `methods`. `attacked_sets` gives the adversarial images by method kind.

        `label_suffix` is appended to the label of a method that fails.
        """
        self._fitter, self._scorer = fitter, scorer
        self._benign_sets, self._attacked_sets = benign_sets, attacked_sets

        def isolate_stage[T](method_id: MethodId, stage: Stage[T]) -> Future[T | None]:
            return failure_log.isolate_stage(method_id[0], method_id[1] + label_suffix, stage)

        self._fitted_jobs = {name: isolate_stage(name, self._fit_method(methods[name])) for name in methods}
        self.calibrated_jobs = {name: isolate_stage(name, self._score_benign_sets(name)) for name in methods}
        """The jobs that have scored the benign images."""
        self.results = {name: isolate_stage(name, self._score_attacked_sets(name)) for name in methods}

    def collect_results(self) -> Stage[dict[MethodId, MethodResult]]:
        """Return the result of each method that did not fail."""
        # All methods are fitted first, so that they share the forward pass on each batch.
        yield [*self._fitted_jobs.values(), *self.calibrated_jobs.values(), *self.results.values()]
        return {name: future.value for name, future in self.results.items() if future.value}

    def _fit_method(self, method: Method) -> Stage[ScoringJob]:
        scorer, fitted = self._scorer, (yield from self._fitter.fit(method))
        return ScoringJob(
            scorer, (yield from verify_method(scorer.execution_context, scorer.target_model, fitted))
        )

    def _score_benign_sets(self, method_id: MethodId) -> Stage[ScoringJob | None]:
        if job := (yield from self._fitted_jobs[method_id].wait_for_result()):
            yield from job.score_sets(
                {
                    name: batches
                    for name, batches in self._benign_sets.items()
                    if name != CALIBRATION or method_id[0] == "detector"
                }
            )
        return job

    def _score_attacked_sets(self, method_id: MethodId) -> Stage[MethodResult | None]:
        if not (job := (yield from self.calibrated_jobs[method_id].wait_for_result())):
            return None
        yield from job.score_sets((yield from self._attacked_sets.wait_for_result())[method_id[0]])
        return MethodResult(
            job.fitted, {name: job.load_outputs(name) for name in job.entries}, job.compute_cost()
        )


def add_method_outputs(raw_results: RawResults, results: Mapping[MethodId, MethodResult]) -> None:
    """Add the outputs in `results` to `raw_results`."""
    for (kind, label), result in results.items():
        if kind == "corrector":
            raw_results.correctors[label] = result.outputs
            continue
        raw_results.detectors[label] = {
            name: outputs.get("scores", np.empty(0)) for name, outputs in result.outputs.items()
        }
        if result.fitted.supervised:
            raw_results.supervised[label] = sorted(result.fitted.supervised)
