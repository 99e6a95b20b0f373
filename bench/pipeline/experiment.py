"""Composes the stages of a plan: data, classifier, attacks, methods, aware attacks, other models, plots."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from ..api.attack import Attack
from ..api.inference import Method
from ..api.interfaces import Fittable, Model
from ..config.inputs import RunInputs
from ..config.plan import Plan, PluginFailure
from ..core.errors import InputError, StorageError, format_exception
from ..core.precision import freeze_module
from ..results.raw_results import CALIBRATION, CLEAN, AttackResult, AwareAttackResult, RawResults
from .attack_batch import AttackBatch, concatenate_outputs, sum_metadata
from .attack_runner import AttackRunner
from .aware_attack_runner import AwareAttackRunner
from .execution_context import ExecutionContext, make_lazy_batches
from .failure_log import FailureLog
from .fitting import FittedPlugin, Fitter
from .local_executor import execute_locally
from .method_evaluation import ImageSets, MethodEvaluation, MethodId, MethodResult, add_method_outputs
from .robust_accuracy import CorrectMasks, RobustAccuracyEvaluator
from .sample_selection import check_accuracy, decode_dataset, select_sources
from .scoring import Scorer, ScoringJob
from .target_model import TargetModel, create_target_model
from .task_graph import Future, Stage, TaskGraph, gather_results
from .visualization import PlotBuilder

type _ModelRun = tuple[FittedPlugin[Model] | None, CorrectMasks]
"""A defended model, or None for the target model, and the images that it classifies correctly."""


class Experiment:
    """Reads a plan, passes its values to the stages, and stores their results in the order of the plan."""

    def __init__(
        self,
        plan: Plan,
        execution_context: ExecutionContext,
        get_inputs: Callable[[], RunInputs],
        earlier_failures: Iterable[PluginFailure] = (),
    ) -> None:
        self.plan, self.execution_context, self.get_inputs = plan, execution_context, get_inputs
        self._failure_log = FailureLog(execution_context.progress, [*plan.failures, *earlier_failures])
        self._futures_by_method: dict[MethodId, list[Future[Any]]] = {}
        self.attack_batches: dict[str, list[AttackBatch]] = {}
        self.fitted_plugins: dict[MethodId, FittedPlugin[Any]] = {}
        self.costs: dict[str, dict[str, dict[str, Any]]] = {"detector": {}, "corrector": {}}
        self.plots: list[dict[str, Any]] = []
        self.notes: list[str] = []

    @property
    def failures(self) -> list[PluginFailure]:
        return self._failure_log.list_failures()

    def has_results(self, kind: str, label: str) -> bool:
        """Return whether every stage of the method `kind` and `label` is done and has succeeded."""
        futures = self._futures_by_method.get((kind, label))
        return futures is not None and all(future.is_done and future.value for future in futures)

    def create_graph(self, create_plots: bool = True) -> TaskGraph[RawResults]:
        """Return the task graph of the plan, advanced as far as the cache allows. Call it only once."""
        return TaskGraph(self.execution_context, self._run_stages(create_plots))

    def run(self, create_plots: bool = True) -> RawResults:
        """Run every stage in this process. Plots are created only if `create_plots` is true."""
        return execute_locally(self.create_graph(create_plots))

    def create_fitter(self, seed: int) -> Fitter:
        """Return a fitter for the target model that uses `seed`."""
        return Fitter(
            replace(self.execution_context, seed=seed), self.data, self.target_model, self.attack_runner
        )

    def _run_stages(self, create_plots: bool) -> Stage[RawResults]:
        self.data = yield from decode_dataset(self.execution_context, self.get_inputs())
        # An aware attack may have no method to attack, in which case its parts are not needed.
        plugins = [
            plugin for _, plugin in self.plan.list_plugins() if plugin not in self.plan.aware_attacks.values()
        ]
        parts = [part for plugin in plugins for part in plugin.get_parts().values()]
        yield from gather_results(
            [self._evaluate_plan(), *(self._prefit_part(part) for part in parts if not part.needs_classifier)]
        )
        if create_plots:
            yield from self._create_plots()
        return self.raw_results

    def _prefit_part(self, part: Fittable) -> Stage[None]:
        """Fit `part` without waiting for the classifier. The plugin that owns it reports its failure."""
        with suppress(Exception, SystemExit):
            yield from Fitter(self.execution_context, self.data).fit(part)

    def _evaluate_plan(self) -> Stage[None]:
        plan, seed = self.plan, self.execution_context.seed
        self.target_model = yield from self._prepare_target_model()
        yield from self._select_sources()
        self.attack_runner = self._create_attack_runner(self.target_model)
        self._scorer = Scorer(self.execution_context, self.target_model)
        self._attacked_sets = Future(
            self._collect_attacks({label: self._create_attack_future(label) for label in plan.attacks})
        )
        evaluation = self._create_method_evaluation(seed)
        self._futures_by_method |= {name: [future] for name, future in evaluation.results.items()}
        method_results = Future(evaluation.collect_results())
        aware_results = self._create_aware_futures(evaluation.calibrated_jobs)
        seed_results = {
            other_seed: Future(self._evaluate_seed(other_seed, method_results))
            for other_seed in plan.suite.seeds
            if other_seed != seed
        }
        model_results = self._create_model_futures() if plan.defended else {}
        yield [
            self._attacked_sets,
            method_results,
            *aware_results.values(),
            *seed_results.values(),
            *model_results.values(),
        ]

        add_method_outputs(self.raw_results, method_results.value)
        for (kind, label), result in method_results.value.items():
            self.fitted_plugins[kind, label], self.costs[kind][label] = result.fitted, result.cost
        self.raw_results.aware_attacks = {
            key: future.value
            for key, future in aware_results.items()
            if future.value and key[:2] in method_results.value
        }
        self.raw_results.results_by_seed = {
            other_seed: future.value for other_seed, future in seed_results.items()
        }
        for label, future in model_results.items():
            if runs := future.value:
                self.raw_results.models |= {
                    (label, *key): [masks[key] for _, masks in runs] for key in runs[0][1]
                }
                if fitted := runs[0][0]:
                    self.fitted_plugins["model", label] = fitted

    def _isolate_method[T](self, kind: str, label: str, stage: Stage[T]) -> Future[T | None]:
        """Return the isolated future of `stage`, which evaluates the method `kind` and `label`."""
        future = self._failure_log.isolate_stage(kind, label, stage)
        self._futures_by_method[kind, label] = [future]
        return future

    def _prepare_target_model(self) -> Stage[TargetModel]:
        execution_context, label = self.execution_context, self.plan.suite.model
        if user_model := self.get_inputs().user_model:
            return (
                yield from create_target_model(
                    execution_context,
                    lambda: user_model.network,
                    user_model.digest,
                    self.data,
                    user_model.adapter,
                    user_model.digest if user_model.has_user_code else None,
                )
            )
        assert self.plan.model is not None
        try:
            fitted, target_model = yield from self._train_model(
                Fitter(execution_context, self.data), self.plan.model
            )
        except StorageError:
            raise
        except Exception as error:
            raise InputError(f"the model {label} cannot be trained: {format_exception(error)}") from error
        self.fitted_plugins["model", label] = fitted
        return target_model

    def _train_model(self, fitter: Fitter, model: Model) -> Stage[tuple[FittedPlugin[Model], TargetModel]]:
        fitted, device = (yield from fitter.fit(model)), self.execution_context.device
        target_model = yield from create_target_model(
            self.execution_context,
            lambda: freeze_module(fitted.load(device).module()),
            fitted.digest,
            self.data,
            probe_key=fitted.cache_key if fitted.behavior_key else None,
        )
        return fitted, target_model

    def _select_sources(self) -> Stage[None]:
        suite = self.plan.suite
        split = self.data.tuning if suite.tune else self.data.evaluation
        predictions = yield from self.target_model.predict_classes(make_lazy_batches(split))
        is_user_model = self.get_inputs().user_model is not None
        check_accuracy(self.data, split.labels, predictions, suite.min_accuracy, is_user_model)
        self.evaluation_set = evaluation_set = select_sources(split, predictions, suite.images)
        self.raw_results = RawResults(
            evaluation_set.clean.ids.numpy(),
            evaluation_set.clean.labels.numpy(),
            evaluation_set.predictions.numpy(),
        )
        self.raw_results.models[suite.model_label, CLEAN, "accuracy"] = [evaluation_set.is_correct.numpy()]
        self._futures_by_method["model", suite.model_label] = []

    def _list_ranked_attacks(self, labels: Iterable[str]) -> list[str]:
        return [label for label in labels if self.plan.attacks[label].role == "ranked"]

    def _create_attack_runner(self, target_model: TargetModel) -> AttackRunner:
        return AttackRunner(
            self.execution_context,
            target_model,
            cache(partial(self.plan.create_plugin, "attack")),
            self._list_ranked_attacks(self.plan.attacks),
            self.plan.suite.rounded,
            Fitter(self.execution_context, self.data, target_model).fit,
        )

    def _create_attack_future(self, label: str) -> Future[list[AttackBatch] | None]:
        def run_attack() -> Stage[list[AttackBatch]]:
            return (yield from self.attack_runner.run_attack(label, self.evaluation_set.sources))

        return self._isolate_method("attack", label, run_attack())

    def _collect_attacks(
        self, futures: Mapping[str, Future[list[AttackBatch] | None]]
    ) -> Stage[Mapping[str, ImageSets]]:
        """Store the results of the attacks `futures`, and return the images to score, by method kind."""
        yield list(futures.values())
        self.attack_batches = {label: future.value for label, future in futures.items() if future.value}
        for label, batches in self.attack_batches.items():
            self._record_attack(label, batches)
        image_sets = {
            label: [batch.select_successes() for batch in batches if batch.success.any()]
            for label, batches in self.attack_batches.items()
        }
        harmful_sets = {
            label: image_sets[label]
            for label, result in self.raw_results.attacks.items()
            if not result.harmless
        }
        return {"detector": image_sets, "corrector": harmful_sets}

    def _record_attack(self, label: str, batches: list[AttackBatch]) -> None:
        attack = self.plan.attacks[label]
        success, l2, predictions = concatenate_outputs(batches, "success", "l2", "predictions")
        source_indices = np.arange(len(success)) % len(self.evaluation_set.sources[: attack.images])
        self.raw_results.attacks[label] = AttackResult(
            source_indices,
            success,
            l2,
            predictions,
            sum_metadata(batches, "seconds"),
            attack.goal.kind == "harmless",
            attack.role == "control",
        )
        if violation_count := sum_metadata(batches, "illegal"):
            self.notes.append(
                f"{violation_count} attempts of {label} broke its budget or the pixel range, "
                "and count as failures."
            )

    def _create_method_evaluation(
        self, seed: int, method_ids: Iterable[MethodId] | None = None
    ) -> MethodEvaluation:
        """Return the stages for `seed` of `method_ids`, or of all detectors and correctors if that is None."""
        methods: dict[MethodId, Method] = {
            ("detector", label): method for label, method in self.plan.detectors.items()
        }
        methods |= {("corrector", label): method for label, method in self.plan.correctors.items()}
        return MethodEvaluation(
            methods if method_ids is None else {name: methods[name] for name in method_ids},
            self.create_fitter(seed),
            self._scorer,
            {
                CALIBRATION: make_lazy_batches(self.data.calibration),
                CLEAN: make_lazy_batches(self.evaluation_set.clean),
            },
            self._attacked_sets,
            self._failure_log,
            "" if seed == self.execution_context.seed else f", seed {seed}",
        )

    def _evaluate_seed(
        self, seed: int, primary_results: Future[dict[MethodId, MethodResult]]
    ) -> Stage[RawResults]:
        """Return the results for the training seed `seed` of the methods that have `primary_results`."""
        evaluation = self._create_method_evaluation(seed, (yield from primary_results.wait_for_result()))
        raw_results = self.raw_results.copy_without_methods()
        add_method_outputs(raw_results, (yield from evaluation.collect_results()))
        return raw_results

    def _create_aware_futures(
        self, jobs: Mapping[MethodId, Future[ScoringJob | None]]
    ) -> dict[tuple[str, str, str], Future[AwareAttackResult | None]]:
        """Return the future of each aware attack on each of the calibrated `jobs`, by method and attack."""

        def run_attack(label: str, attack: Attack, method_id: MethodId) -> Stage[AwareAttackResult | None]:
            if not (job := (yield from jobs[method_id].wait_for_result())):
                return None
            scores = job.load_outputs(CALIBRATION)["scores"] if method_id[0] == "detector" else None
            runner = AwareAttackRunner(self._scorer, self.attack_runner, job.fitted, scores)
            return (yield from runner.run_attack(label, attack, self.evaluation_set.sources))

        futures: dict[tuple[str, str, str], Future[AwareAttackResult | None]] = {}
        for label, attack in self.plan.aware_attacks.items():
            attack_futures = {
                (kind, name, label): self._failure_log.isolate_stage(
                    "duel", f"of {label} with {kind} {name}", run_attack(label, attack, (kind, name))
                )
                for kind, name in self.plan.get_attacked_methods()
            }
            self._futures_by_method["attack", label] = list(attack_futures.values())
            futures |= attack_futures
        return futures

    def _create_model_futures(self) -> dict[str, Future[list[_ModelRun] | None]]:
        """Return the future of each model's accuracies, with one run per training seed."""
        suite, evaluation_set = self.plan.suite, self.evaluation_set

        def evaluate_model(model: Model | None, seed: int) -> Stage[_ModelRun]:
            fitted, target_model, attack_runner = None, self.target_model, self.attack_runner
            if model:
                fitted, target_model = yield from self._train_model(self.create_fitter(seed), model)
                attack_runner = self._create_attack_runner(target_model)
            yield from self._attacked_sets.wait_for_result()
            evaluator = RobustAccuracyEvaluator(
                evaluation_set.split,
                [evaluation_set.sources, evaluation_set.misclassified],
                self._list_ranked_attacks(self.attack_batches),
                self.attack_runner,
            )
            return fitted, (yield from evaluator.compute_accuracies(target_model, attack_runner))

        label = suite.model_label
        futures = {
            label: self._failure_log.isolate_stage(
                "model", label, gather_results([evaluate_model(None, suite.seed)])
            )
        }
        for label, model in self.plan.defended.items():
            seeds = range(suite.seed, suite.seed + suite.repeats.get(label, 1))
            futures[label] = self._isolate_method(
                "model", label, gather_results([evaluate_model(model, seed) for seed in seeds])
            )
        return futures

    def _create_plots(self) -> Stage[None]:
        attack_labels = self._list_ranked_attacks(self.attack_batches)
        plot_builder = PlotBuilder(
            self.execution_context,
            self.target_model,
            self.attack_runner,
            self.evaluation_set.split,
            self.data.class_names,
            {label: self.attack_batches[label] for label in attack_labels},
            next((label for label in attack_labels if self.plan.attacks[label].goal.kind == "targeted"), None),
        )
        requests: list[tuple[dict[str, str], Future[Any]]] = [
            ({"of": "attack"}, Future(plot_builder.plot_attacks()))
        ]
        for label, scores in self.raw_results.detectors.items():
            requests.append(
                ({"of": "missed", "title": label}, Future(plot_builder.plot_missed_attacks(scores)))
            )
        for (kind, label), fitted in self.fitted_plugins.items():
            future = self._failure_log.isolate_stage(
                "picture", f"of {kind} {label}", plot_builder.plot_method(fitted)
            )
            requests.append(({"of": f"{kind} {label}"}, future))
        yield [future for _, future in requests]
        self.plots = [plot | fields for fields, future in requests for plot in future.value or []]
