"""The plugin contract, implemented as checks that raise `PluginError`. `bench.testing` is the public API."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..api.attack import Attack
from ..api.defence import CORRECTOR_CALIBRATION, Defence
from ..api.inference import apply_method
from ..api.interfaces import Detector
from ..api.plugin_loading import restore_state
from ..cache import serialization
from ..cache.module_loading import import_file, is_imported_file
from ..core import precision, storage
from ..core.errors import PluginError, Skip
from ..models.classifier import Classifier
from ..pipeline.batch_independence import check_batch_independence
from ..pipeline.experiment import Experiment
from ..results.metrics import Array
from .uncached import attack_uncached, fit_uncached


@dataclass(frozen=True)
class Check:
    """A named contract check. Calling it calls `run`, which raises an exception on a violation."""

    name: str
    run: Callable[[], object]
    essential: bool = False
    """Whether the subsequent checks depend on this one, and are uninformative if it fails."""

    def __call__(self) -> None:
        self.run()

    def __str__(self) -> str:
        return self.name


def _require_condition(condition: object, message: str) -> None:
    """Raise `PluginError` with `message` if `condition` is false."""
    if not condition:
        raise PluginError(message)


def _are_scores_close(expected: Tensor, actual: Tensor) -> bool:
    """Return whether the scores are equal within a tolerance that scales with `expected.std()`."""
    return torch.allclose(expected, actual, rtol=2e-3, atol=1e-4 + 1e-3 * float(expected.std()))


def _format_max_difference(expected: Tensor, actual: Tensor) -> str:
    """Return the maximum absolute difference of `expected` and `actual`, formatted for an error message."""
    return f"{float((expected - actual).abs().max()):.3g}"


class MethodContractChecks:
    """The contract checks of a detector or corrector.

    `get_experiment` returns the completed experiment that provides the classifier, data and attacked images.
    """

    def __init__(self, unfitted_plugin: Any, get_experiment: Callable[[], Experiment]) -> None:
        self.unfitted_plugin, self._get_experiment = unfitted_plugin, get_experiment

    def list_checks(self) -> list[Check]:
        """Return the checks in execution order. Gradient and sign apply only to non-control detectors."""
        checks = [
            Check("fitting", lambda: self._fitted_and_reloaded_plugins, essential=True),
            Check("shape and finiteness", self._check_shape, essential=True),
            Check("repeatability", self._check_repeatability),
            Check("batch independence", self._check_batch_independence),
            Check("saving and loading", self._check_serialization),
            Check("untouched model", self._check_model_unmodified),
        ]
        if isinstance(self.unfitted_plugin, Detector) and not self.unfitted_plugin.control:
            checks += [Check("usable gradient", self._check_gradient), Check("sign", self._check_sign)]
        return checks

    @cached_property
    def _fitted_and_reloaded_plugins(self) -> tuple[Any, Any]:
        """The instance on which `fit` ran, and one restored from its saved state as in a new process."""
        experiment, unfitted_plugin = self._get_experiment(), self.unfitted_plugin
        with storage.create_temporary_directory() as state_directory:
            fitted_plugin, build_instance = fit_uncached(experiment, unfitted_plugin, state_directory)
            for module in serialization.iter_modules(fitted_plugin.get_state()):
                precision.freeze_module(module)
            plugin_module = sys.modules[type(unfitted_plugin).__module__]
            if is_imported_file(plugin_module):
                # Reimport the file to discard any state that `fit` stored in module globals.
                reimported_module = import_file(Path(str(plugin_module.__file__)))
                plugin_class = getattr(reimported_module, type(unfitted_plugin).__name__)
                unfitted_plugin = plugin_class(**unfitted_plugin.get_options())
            return fitted_plugin, restore_state(
                build_instance(unfitted_plugin), state_directory, experiment.execution_context.device
            )

    @cached_property
    def _images(self) -> Tensor:
        return self._get_experiment().evaluation_set.sources[:9].load()[0]

    def _compute_scores(
        self, images: Tensor, seed: int = 0, reloaded: bool = False, classifier: Classifier | None = None
    ) -> Tensor:
        """Return the scores of `images` under the global `seed`, from the restored instance if `reloaded`."""
        return apply_method(
            self._fitted_and_reloaded_plugins[reloaded],
            images,
            classifier or self._get_experiment().target_model.create_classifier(),
            seed=seed,
        )["scores"]

    def _check_shape(self) -> None:
        self._compute_scores(self._images[:1])
        _require_condition(
            len(self._compute_scores(self._images).unique(dim=0)) > 1,
            f"scores must depend on the input, but all {len(self._images)} images have the same score",
        )

    def _check_repeatability(self) -> None:
        expected, actual = self._compute_scores(self._images), self._compute_scores(self._images, seed=1)
        _require_condition(
            expected.equal(actual),
            f"scores differ by up to {_format_max_difference(expected, actual)} between two calls on the same "
            "images; sample noise with bench.image_noise(images, self.seed, shape)",
        )

    def _check_batch_independence(self) -> None:
        target_model = self._get_experiment().target_model
        check_batch_independence(
            self._fitted_and_reloaded_plugins[0], target_model.probe_split, target_model.create_classifier()
        )

    def _check_serialization(self) -> None:
        expected = self._compute_scores(self._images)
        actual = self._compute_scores(self._images, reloaded=True)
        _require_condition(
            _are_scores_close(expected, actual),
            f"scores differ by up to {_format_max_difference(expected, actual)} after save and load; store "
            "fitted state in attributes of self, and module state in parameters or buffers",
        )

    def _check_model_unmodified(self) -> None:
        def count_hooks() -> int:
            return sum(
                len(module._forward_hooks) + len(module._forward_pre_hooks)
                for module in classifier.module.modules()
            )

        classifier = self._get_experiment().target_model.create_classifier()
        initial_hook_count = count_hooks()
        self._compute_scores(self._images, classifier=classifier)
        classifier.check_unchanged()
        final_hook_count = count_hooks()
        _require_condition(
            final_hook_count == initial_hook_count,
            f"scoring changed the classifier's forward hook count from {initial_hook_count} to "
            f"{final_hook_count}; read layer outputs with classifier.features()",
        )

    def _load_adversarial_images(self) -> list[Tensor]:
        """Return the first batch of successes of each ranked attack. Raise `Skip` if no attack has any."""
        experiment = self._get_experiment()
        first_batches = [
            next((batch for batch in batches if batch.success.any()), None)
            for label, batches in experiment.attack_batches.items()
            if experiment.plan.attacks[label].role == "ranked"
        ]
        if not any(first_batches):
            raise Skip(
                "the check requires adversarial images, but none of the attacks "
                f"{list(experiment.plan.attacks)} produced any"
            )
        return [batch.select_successes().load() for batch in first_batches if batch]

    def _check_gradient(self) -> None:
        defence = Defence(
            self._fitted_and_reloaded_plugins[0],
            self._get_experiment().target_model.create_classifier,
            CORRECTOR_CALIBRATION,
        )
        images = self._load_adversarial_images()[0][:16]
        has_gradient = defence.has_nonzero_gradient(images, defence.judge(images)[0].argmax(dim=1))
        _require_condition(
            has_gradient.float().mean() >= 0.9,
            f"the gradient is zero or not finite on {int((~has_gradient).sum())} of {len(has_gradient)} "
            "images, so adaptive attacks cannot use it; make score() differentiable, or define surrogate()",
        )

    def _check_sign(self) -> None:
        clean_scores = self._compute_scores(self._get_experiment().evaluation_set.sources.load()[0])
        max_auroc = max(
            float((self._compute_scores(images)[:, None] - clean_scores).sign().mean() + 1) / 2
            for images in self._load_adversarial_images()
        )
        _require_condition(
            max_auroc > 0.4,
            "the sign of score() appears reversed: it must be higher for adversarial than for clean images, "
            f"but the maximum AUROC over all attacks is {max_auroc:.2f} (expected above 0.4)",
        )


class AttackContractChecks:
    """The contract checks of an attack.

    `get_experiment` returns the completed experiment that provides the classifier, data and detectors.
    """

    def __init__(self, unfitted_plugin: Attack, get_experiment: Callable[[], Experiment]) -> None:
        self.unfitted_plugin, self._get_experiment = unfitted_plugin, get_experiment

    def list_checks(self) -> list[Check]:
        """Return the checks in execution order."""
        return [
            Check("shape, finiteness and an untouched model", lambda: self._first_result, essential=True),
            Check("success within budget", self._check_success),
            Check("repeatability", self._check_repeatability),
        ]

    @cached_property
    def _first_result(self) -> tuple[Array, Array]:
        return self._run_attack()

    def _run_attack(self) -> tuple[Array, Array]:
        """Attack 16 clean images, and return the success mask and the L2 perturbation norms."""
        experiment = self._get_experiment()
        return attack_uncached(experiment, self.unfitted_plugin, experiment.evaluation_set.sources[:16])

    def _check_success(self) -> None:
        is_adversarial, _ = self._first_result
        _require_condition(
            is_adversarial.any(),
            f"the attack succeeded within the budget and the range [0, 1] on 0 of {len(is_adversarial)} images",
        )

    def _check_repeatability(self) -> None:
        _require_condition(
            np.array_equal(self._run_attack(), self._first_result),
            "the success mask or the L2 norms differ between two runs with the same images and seed",
        )
