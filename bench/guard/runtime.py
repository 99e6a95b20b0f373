"""Loads and applies a guard, which requires no cache, training data or ART."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from ..api.inference import Method, apply_method
from ..api.interfaces import Corrector, Detector
from ..api.method_io import read_method, read_method_files
from ..api.reference_scores import (
    REFERENCE_FILE,
    ReferenceScores,
    apply_and_detect_draws,
    make_reference_images,
)
from ..api.registry import Registry
from ..core import precision
from ..core.errors import InputError, PluginError, format_exception
from ..core.float32_mode import use_float32
from ..core.seeding import use_private_generators
from ..core.task import Task
from ..core.threat import to_uint8
from ..core.user_paths import expand_user_path
from ..data.training_digests import TRAINING_DIGESTS_FILE
from ..models.classifier import Classifier
from ..models.forward_cache import ForwardCache
from ..models.introspection import ModelInfo, hash_weights, inspect_model, make_probe_images
from ..models.user_model import copy_frozen_model
from .calibration import SCORES_FILE, CalibrationSet
from .guard_io import GuardMetadata, read_guard_metadata, write_guard
lazy from .art_detector import ArtDetector

_global_generator_lock = threading.RLock()
"""Serializes, across all guards, the methods that draw from the global random number generators."""


class GuardOutput(NamedTuple):
    """The result of a guard for a batch, with one element per image in each tensor."""

    labels: Tensor
    """The classifier's predictions or, for flagged images, the corrector's if the guard has one."""
    scores: Tensor
    """The detector's scores."""
    flags: Tensor
    """A boolean mask of the images whose score exceeds the threshold."""


class Guard:
    """A classifier with a detector, a threshold and an optional corrector. `bench.load` creates it."""

    def __init__(
        self,
        metadata: GuardMetadata,
        files: dict[str, bytes],
        methods: dict[str, Any],
        network: nn.Module,
        model_info: ModelInfo,
    ) -> None:
        """Combine `network`, which `model_info` describes, with the `methods` that `metadata` names.

        `files` holds the guard's file contents by relative path. Raise `InputError` unless the methods
        reproduce the reference scores in them.
        """
        self.facts = metadata
        """The guard's metadata, such as `shape`, `class_names` and `fpr`."""
        self._files, self._task = files, model_info.task
        self.detector: Detector = methods[metadata.detector]
        """The fitted detector."""
        self.corrector: Corrector | None = methods.get(metadata.corrector or "")
        """The fitted corrector, or None."""
        self.device = _get_device(network)
        """The device on which the guard runs."""
        self._uncached_classifier = Classifier(lambda: network, model_info, self.device)
        self._forward_cache = ForwardCache(self._uncached_classifier)
        self._classifier = Classifier(
            partial(copy_frozen_model, network), model_info, self.device, self._forward_cache.get_cached_output
        )
        self._lock = threading.Lock()  # prevents threads from reading each other's cached forward pass
        self._is_seeded: dict[str, bool] = {}
        for method_path, reference in _read_references(metadata, files).items():
            method = methods[method_path]
            self._is_seeded[method.kind] = (
                bool(reference.uses_global_generators) if reference else self._detect_draws(method)
            )
            if reference:
                self._verify_method(method, reference)

    @property
    def threshold(self) -> float:
        """The maximum score that is not flagged."""
        return self.facts.threshold

    @torch.no_grad()
    def __call__(self, images: Any) -> GuardOutput:
        """Return the labels, scores and flags of `images`, which are NCHW, and uint8 or float in [0, 1]."""
        with use_float32(self.device):
            outputs = map(self._evaluate_batch, self._iter_batches(self._convert_to_tensor(images)))
            return GuardOutput(*(torch.cat(column) for column in zip(*outputs, strict=True)))

    def score(self, images: Any) -> Tensor:
        """Return the detector's scores of `images`. They are differentiable if gradients are enabled."""
        images = self._convert_to_tensor(images)
        if not torch.is_grad_enabled() or torch.is_inference_mode_enabled() or not len(images):
            return self(images).scores
        with use_float32(self.device), self._lock:
            batches = self._iter_batches(images)
            return torch.cat(
                [self._apply_method(self.detector, batch, differentiable=True) for batch in batches]
            )

    def recalibrate(self, images: Any, fpr: float | None = None) -> Self:
        """Set the threshold for the false positive rate `fpr` from clean `images`, and return this guard.

        `images` is one array or an iterable of batches. `fpr` defaults to the current `facts.fpr`. A few
        copies and training images are ignored. Raise `InputError`, and keep the threshold, if there are many,
        or if the images appear to include attacked ones.
        """
        is_single_batch = isinstance(images, Tensor | np.ndarray | str) or not np.iterable(images)
        batches = [images] if is_single_batch else images
        calibration_set, target_fpr = CalibrationSet(), self.facts.fpr if fpr is None else fpr
        for item in batches:
            inputs = item[0] if isinstance(item, tuple | list) and item else item
            with use_float32(self.device), torch.no_grad():
                for batch in self._iter_batches(self._convert_to_tensor(inputs)):
                    pixels = to_uint8(batch).cpu().numpy()
                    calibration_set.add_batch(pixels, self._evaluate_batch(batch).scores.tolist())
        threshold, stored_scores = calibration_set.calibrate(target_fpr, self._files)
        scores = stored_scores.recalibration
        fpr_fields = {"fpr_reached": float((scores > threshold).mean()), "fpr_images": len(scores)}
        with self._lock:
            self.facts = self.facts.model_copy(update={"threshold": threshold, "fpr": target_fpr, **fpr_fields})
            self._files = self._files | stored_scores.encode()
        return self

    def save(self, output_directory: str | Path, inputs: Iterable[Path] = ()) -> None:
        """Write the guard to `output_directory`, which must be absent, empty or an existing guard.

        Other files in an existing guard are kept. Raise `InputError` if one of `inputs` would be overwritten.
        """
        write_guard(Path(output_directory), self.facts, self._files, inputs)

    def as_art(self) -> Any:
        """Return the guard as an ART `EvasionDetector`."""
        return ArtDetector(self)

    def _convert_to_tensor(self, inputs: Any) -> Tensor:
        expected_shape = f"(N, {str(self.facts.shape)[1:]}"
        try:
            images = inputs if isinstance(inputs, Tensor) else torch.from_numpy(np.array(inputs))
        except (TypeError, ValueError, RuntimeError) as error:
            hint = "; use `bench scan` for image files" if isinstance(inputs, str | Path) else ""
            raise InputError(
                f"images must be a numeric tensor or array of shape {expected_shape}, "
                f"got a {type(inputs).__name__} that cannot be converted to one{hint}"
            ) from error
        if images.shape[1:] != self.facts.shape:
            raise InputError(f"images must have shape {expected_shape}, got {tuple(images.shape)}")
        return images

    def _iter_batches(self, images: Tensor) -> Iterator[Tensor]:
        for batch in images.split(self._task.batch_size):
            batch = batch.to(self.device) / 255 if batch.dtype == torch.uint8 else batch.to(self.device).float()
            if not ((batch >= -1e-5) & (batch <= 1 + 1e-5)).all():
                raise InputError(
                    "images must be uint8, or float in [0, 1] before normalization; "
                    f"got {images.dtype} in [{batch.min().item():g}, {batch.max().item():g}]"
                )
            yield batch

    def _evaluate_batch(self, images: Tensor) -> GuardOutput:
        if not len(images):
            return GuardOutput(
                *(images.new_empty(0, dtype=dtype) for dtype in (torch.long, torch.double, torch.bool))
            )
        with self._lock:
            self._forward_cache.set_batch(images.clone())  # the caller may reuse its tensor
            scores = self._apply_method(self.detector, images)
            labels, flags = self._forward_cache.get_logits().argmax(dim=1), scores > self.threshold
            if self.corrector and flags.any():
                labels[flags] = self._apply_method(self.corrector, images[flags]).argmax(dim=1)
        return GuardOutput(labels, scores, flags)

    def _apply_method(self, method: Method, images: Tensor, differentiable: bool = False) -> Tensor:
        is_seeded = self._is_seeded[method.kind]
        try:
            with _global_generator_lock if is_seeded else nullcontext():
                return apply_method(
                    method, images, self._classifier, seeded=is_seeded, differentiable=differentiable
                )["scores"]
        except (Exception, SystemExit) as error:
            raise PluginError(f"{method.kind} {method.name} failed: {format_exception(error)}") from error

    def _detect_draws(self, method: Method) -> bool:
        """Return whether `method` may draw from a global generator."""
        images = make_reference_images(self.facts.shape, self.device)[-2:]
        try:
            with _global_generator_lock:
                return apply_and_detect_draws(method, images, self._classifier)[1]
        except Exception, SystemExit:  # A method need not accept synthetic images.
            return True

    def _verify_method(self, method: Method, reference: ReferenceScores) -> None:
        advice = (
            "Its code or a file that it reads has changed, so the threshold is invalid. Restore it, or repeat "
            "`bench run` and then `bench export`; exporting the previous run again is not sufficient"
        )
        try:
            scores = self._apply_method(method, make_reference_images(self.facts.shape, self.device))
        except PluginError as error:
            raise InputError(f"{error}, on synthetic images that it scored in its run. {advice}") from error
        if mismatch_count := reference.count_mismatches(scores):
            raise InputError(
                f"{method.title} does not reproduce the scores that it was exported with, on {mismatch_count} "
                f"of {len(scores)} synthetic images. {advice}"
            )


def _read_references(metadata: GuardMetadata, files: dict[str, bytes]) -> dict[str, ReferenceScores | None]:
    """Return the reference scores of the detector and the corrector by path, or None where none are stored."""
    contents = {
        path: files.get(f"{path}/{REFERENCE_FILE}") for path in (metadata.detector, metadata.corrector) if path
    }
    return {
        path: ReferenceScores(**safetensors.torch.load(content)) if content else None
        for path, content in contents.items()
    }


def _get_device(network: nn.Module) -> torch.device:
    return next((tensor.device for tensor in network.state_dict().values()), torch.device("cpu"))


def inspect_model_without_data(
    network: nn.Module, shape: tuple[int, int, int], class_count: int, adapter: Any
) -> ModelInfo:
    """Inspect `network` on synthetic images of `shape`, and return its `ModelInfo`.

    `class_count` is the number of classes, and `adapter` is a `ModelAdapter` or None.
    """
    return inspect_model(
        network, make_probe_images(shape, _get_device(network)), Task(shape=shape, classes=class_count), adapter
    )


def load(
    guard: str | Path, model: nn.Module | None = None, plugins: Iterable[Any] = (), device: str | None = None
) -> Guard:
    """Load the guard in the directory `guard` with a copy of `model`, and return it.

    `model` may be omitted if the suite trained the classifier. `plugins` are the files or the classes of
    methods that are not installed. `device` defaults to the device of `model`.
    """
    guard_directory = expand_user_path(guard)
    metadata, registry = read_guard_metadata(guard_directory), Registry(plugins)
    registry.raise_load_errors()
    if model is None and metadata.model is None:
        raise InputError(f"model is required, because guard {guard_directory} does not contain its classifier")
    if not isinstance(model, nn.Module | None):
        raise InputError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    target_device = precision.resolve_device(device) if device else _get_device(model or nn.Identity())
    with use_float32(target_device):
        files, methods = _read_methods(guard_directory, metadata, registry, target_device)
        network = copy_frozen_model(methods[metadata.model or ""].module() if model is None else model)
        model_info = _verify_network(network.to(target_device), metadata, guard_directory)
        return Guard(metadata, files, methods, network, model_info)


def _read_methods(
    guard_directory: Path, metadata: GuardMetadata, registry: Registry, device: torch.device
) -> tuple[dict[str, bytes], dict[str, Any]]:
    """Return the contents of the guard's files, and its methods on `device`, both by relative path."""
    method_paths = [
        method_path for method_path in (metadata.detector, metadata.corrector, metadata.model) if method_path
    ]
    try:
        files = {
            name: content
            for method_path in method_paths
            for name, content in read_method_files(guard_directory, method_path).items()
        }
        for name in (SCORES_FILE, TRAINING_DIGESTS_FILE):
            if (guard_directory / name).is_file():
                files[name] = (guard_directory / name).read_bytes()
        references = _read_references(metadata, files).values()
        may_draw = any(reference is None or reference.uses_global_generators for reference in references)
        with _global_generator_lock if may_draw else use_private_generators():
            return files, {path: read_method(guard_directory, path, registry, device) for path in method_paths}
    except InputError:
        raise
    except (Exception, SystemExit) as error:  # Loading runs the plugins' `build` methods.
        raise InputError(
            f"guard {guard_directory} is incompatible with the current plugins: {format_exception(error)}"
        ) from error


def _verify_network(network: nn.Module, metadata: GuardMetadata, guard_directory: Path) -> ModelInfo:
    """Return the `ModelInfo` of `network`. Raise `InputError` unless it is the guard's classifier."""
    if (actual_digest := hash_weights(network)) != metadata.classifier_digest:
        raise InputError(
            f"model weights do not match guard {guard_directory}: "
            f"expected digest {metadata.classifier_digest}, got {actual_digest}"
        )
    model_info = inspect_model_without_data(
        network, metadata.shape, len(metadata.class_names), metadata.adapter
    )
    expected_signature = np.array(metadata.signature)
    if not np.allclose(
        model_info.signature, expected_signature, rtol=0, atol=0.01 * np.abs(expected_signature).max() + 1e-4
    ):
        raise InputError(
            f"model logits do not match guard {guard_directory}, although the weights do: "
            f"they differ by up to {np.abs(model_info.signature - expected_signature).max():g}"
        )
    return model_info
