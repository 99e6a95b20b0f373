"""Tests whether a method's output for an image depends on the batch. Runs and `bench check` both use it."""

from contextlib import suppress

import torch
from torch import Tensor

from ..api.inference import Method, apply_method
from ..core.errors import PluginError
from ..data.split import Split
from ..models.classifier import Classifier
from .probing import load_probe_images

_SUBSET_SIZES = (1, 2, 5)
_ROUNDING_NOISE = 1e-5
"""The standard deviation of the pixel noise that measures how a method amplifies rounding errors."""
_NOISE_TRIAL_COUNT, _NOISE_FACTOR = 3, 4


def check_batch_independence(method: Method, split: Split, classifier: Classifier) -> None:
    """Raise `PluginError` if the scores of images from `split` change with the size or order of their batch.

    A difference is tolerated on a single image, which may lie on a discontinuity, and if reseeding the global
    generators and adding rounding errors cause one of similar size. A batch that `method` rejects is omitted.
    """
    generator = torch.Generator().manual_seed(0)

    def compute_scores(batch: Tensor, seed: int | None = None) -> Tensor:
        return apply_method(method, batch, classifier, seed=seed)["scores"].reshape(len(batch), -1).cpu()

    image_count = len(images := load_probe_images(split))
    full_batch = torch.cat([images, split[image_count : split.task.batch_size].load()[0]])
    try:
        expected = compute_scores(full_batch)[:image_count]
    except Exception:
        return
    permutation = torch.randperm(image_count, generator=generator)
    differences = torch.zeros_like(expected)
    for indices in (permutation, *permutation.tensor_split(torch.tensor(_SUBSET_SIZES).cumsum(0))):
        with suppress(Exception):
            difference = (compute_scores(images[indices]) - expected[indices]).abs()
            differences[indices] = differences[indices].maximum(difference)

    def exceeds_tolerance(noise: float) -> bool:
        tolerance = 1e-5 * expected.abs() + 1e-3 * expected.std(correction=0) + _NOISE_FACTOR * noise
        return int((differences > tolerance).any(dim=1).sum()) > 1

    for trial in range(_NOISE_TRIAL_COUNT):
        if not exceeds_tolerance(0):
            return
        pixel_noise = _ROUNDING_NOISE * torch.randn(full_batch.shape, generator=generator).to(full_batch)
        with suppress(Exception):
            scores = compute_scores((full_batch + pixel_noise).clamp(0, 1), trial)[:image_count]
            if not exceeds_tolerance(float((scores - expected).abs().max())):
                return
    raise PluginError(
        f"scores differ by up to {float(differences.max()):.3g} after the batch is permuted and split; an "
        "image's score must not depend on the size, the order or the other images of the batch"
    )
