"""Records a method's scores of synthetic images, which a guard must reproduce on loading."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core import seeding
from ..core.file_io import write_tensors
from ..models.classifier import Classifier
from .inference import Method, apply_method
from .plugin_loading import build_plugin

REFERENCE_FILE = "reference.safetensors"
_IMAGE_COUNT = 8
_MAX_MISMATCH_COUNT = 2
"""The number of images that may mismatch, since rounding can change a prediction or a search's minimum."""
_PERTURBATION, _PERTURBATION_COUNT = 1e-4, 3
_SENSITIVITY_FACTOR, _RELATIVE_TOLERANCE = 5, 2e-4


class ReferenceScores(NamedTuple):
    """The contents of `REFERENCE_FILE`."""

    scores: Tensor
    """The method's scores of `make_reference_images`."""
    tolerances: Tensor
    """The maximum absolute error of each score."""
    uses_global_generators: Tensor
    """A boolean scalar: whether the method draws from a global random number generator."""

    def count_mismatches(self, scores: Tensor) -> int:
        """Return the number of images whose `scores` exceed the tolerance, or 0 if rounding can explain it."""
        is_mismatch = (scores.cpu() - self.scores).abs() > self.tolerances
        mismatch_count = int(is_mismatch.reshape(len(scores), -1).any(dim=1).sum())
        return mismatch_count if mismatch_count > _MAX_MISMATCH_COUNT else 0


def make_reference_images(shape: tuple[int, int, int], device: torch.device) -> Tensor:
    """Return images of `shape` that vary in brightness, contrast and spatial frequency, on `device`.

    Their values must be identical in every version and on every machine, so they use integer arithmetic.
    """
    generator, (channels, height, width) = np.random.RandomState(0), shape
    images = np.zeros((_IMAGE_COUNT, *shape), np.int64)
    for index, image in enumerate(images):
        image += 128 if index % 2 else 16 * index
        for side in (3, 7, 15, max(height, width))[: 1 + index // 2]:
            amplitude = (160, 60, 100)[index % 3] * 3 // side + 2
            blocks = generator.randint(-amplitude, amplitude + 1, (channels, side, side), np.int64)
            image += blocks[:, np.arange(height)[:, None] * side // height, np.arange(width) * side // width]
    return torch.from_numpy(images.clip(0, 255)).to(device) / 255


def apply_and_detect_draws(method: Method, images: Tensor, classifier: Classifier) -> tuple[Tensor, bool]:
    """Return the scores of `images`, and whether `method` drew from a global generator."""
    with seeding.use_seed(method.seed):
        initial_digest = seeding.hash_generator_states()
        scores = apply_method(method, images, classifier, seeded=False)["scores"]
        return scores, seeding.hash_generator_states() != initial_digest


def _detect_build_draws(method: Method, classifier: Classifier) -> bool:
    """Return whether building `method` or a part makes a draw that `use_private_generators` cannot redirect."""
    with seeding.use_seed(method.seed), seeding.use_private_generators():
        initial_digest, stack = seeding.hash_generator_states(), [method]
        while stack:
            plugin = stack.pop()
            unfitted_parts = plugin.clone(plugin.seed).get_parts()
            parts = unfitted_parts | plugin.get_parts()
            build_plugin(plugin.clone(plugin.seed), plugin.seed, classifier.task, parts, classifier.device)
            stack += plugin.get_parts().values()
        return seeding.hash_generator_states() != initial_digest


def write_reference_scores(method: Method, classifier: Classifier, directory: Path) -> None:
    """Write `REFERENCE_FILE` for the fitted `method` to `directory`, unless it fails on synthetic images.

    The tolerances follow from the change of the scores under other seeds and under perturbations that exceed
    the rounding errors of any device, so they are wide only for a chaotic or random method.
    """
    images = make_reference_images(classifier.task.shape, classifier.device)
    generator, deviations = torch.Generator().manual_seed(0), []
    try:
        scores, has_draws = apply_and_detect_draws(method, images, classifier)
        has_draws |= _detect_build_draws(method, classifier)
        for seed in range(_PERTURBATION_COUNT):
            noise = _PERTURBATION * torch.randn(images.shape, generator=generator).to(images.device)
            outputs = apply_method(method, (images + noise).clamp(0, 1), classifier, seed=seed)
            deviations.append((outputs["scores"] - scores).abs())
    except Exception, SystemExit:  # A method is only required to accept images like those of its dataset.
        return
    errors = _SENSITIVITY_FACTOR * torch.stack(deviations).amax(dim=0) + _RELATIVE_TOLERANCE * scores.abs()
    reference = ReferenceScores(scores, errors.clamp(min=errors.median()), torch.tensor(has_draws))
    write_tensors(directory / REFERENCE_FILE, reference._asdict())
