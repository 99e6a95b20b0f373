"""Applies a detector or a corrector to a batch. Runs, aware attacks, checks and guards all use this module."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from ..core.errors import PluginError
from ..core.seeding import use_seed
from ..models.classifier import Classifier
from .interfaces import Corrector, Detector, classifies_reconstructions, has_reconstruct

Method = Detector | Corrector
"""A detector or a corrector."""


def validate_output(values: object, shape: Sequence[int], method_name: str) -> Tensor:
    """Return `values` if it is a finite tensor of `shape` whose dtype is not a 16-bit float.

    Otherwise, raise a `PluginError` that names `method_name`.
    """
    if not isinstance(values, Tensor) or values.shape != tuple(shape):
        actual = f"shape {tuple(values.shape)}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
        raise PluginError(f"{method_name}() returned {actual}; expected a tensor of shape {tuple(shape)}")
    if values.dtype in (torch.bfloat16, torch.float16):
        raise PluginError(f"{method_name}() returned {values.dtype}, whose ties bias the metrics; use float32")
    if non_finite_count := int((~values.isfinite()).sum()):
        raise PluginError(f"{method_name}() returned {non_finite_count} values that are not finite")
    return values


def compute_reconstruction_error(images: Tensor, reconstruction: Tensor) -> Tensor:
    """Return the mean squared error between each of `images` and its entry in `reconstruction`."""
    return (reconstruction - images).square().mean(dim=(1, 2, 3))


def compute_scores(
    method: Method, images: Tensor, classifier: Classifier, reconstruction: Tensor | None = None
) -> Tensor:
    """Return a detector's scores or a corrector's class scores of `images`, without seeding or validation.

    `method` receives `images` itself, and may modify it. `reconstruction`, if set, is the output of
    `method.reconstruct` for `images`, which is then not computed again.
    """
    if isinstance(method, Detector):
        return method.score(images, classifier)
    if not classifies_reconstructions(method):
        return method.correct(images, classifier)
    if reconstruction is None:
        reconstruction = method.reconstruct(images, classifier)
        if not reconstruction.requires_grad:
            # Backpropagate through a non-differentiable reconstruction as the identity
            # (BPDA; Athalye et al., 2018).
            reconstruction = reconstruction + (images - images.detach())
    return classifier(reconstruction)


def apply_method(
    method: Method,
    images: Tensor,
    classifier: Classifier,
    *,
    seed: int | None = None,
    seeded: bool = True,
    differentiable: bool = False,
) -> dict[str, Tensor]:
    """Apply `method` to a copy of `images` with `classifier`, and return its validated outputs by name.

    `scores` holds a detector's scores or a corrector's class scores. For a corrector that defines
    `reconstruct`, `mse` holds the mean squared reconstruction error of each image. If `seeded`, the global
    generators are seeded with `seed`, by default `method.seed`. Gradients are enabled only if `differentiable`.
    """
    outputs, reconstruction = {}, None
    seed_context = use_seed(method.seed if seed is None else seed) if seeded else nullcontext()
    with seed_context, torch.set_grad_enabled(differentiable):
        if isinstance(method, Corrector) and has_reconstruct(method):
            reconstruction = validate_output(
                method.reconstruct(images.clone(), classifier), images.shape, "reconstruct"
            )
            outputs["mse"] = compute_reconstruction_error(images, reconstruction)
        scores = compute_scores(method, images.clone(), classifier, reconstruction)
        if isinstance(method, Detector):
            scores = validate_output(scores, [len(images)], "score")
        else:
            scores = validate_output(scores, [len(images), classifier.task.classes], "correct")
        return outputs | {"scores": scores.double()}
