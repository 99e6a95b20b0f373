"""The `shift-gap` detector."""

from types import SimpleNamespace

import pytest
import torch

from bench_plugins.detectors.shift_gap import ShiftGap


class TuningImages:
    def __init__(self, images):
        self.images = images

    def __getitem__(self, index):
        return TuningImages(self.images[index])

    def batches(self):
        return ((batch, None) for batch in self.images.split(16))


def fit_detector(classifier, images, **options):
    """Fit the detector with a context that has no training images."""
    detector = ShiftGap(**options)
    detector.fit(SimpleNamespace(classifier=classifier, tuning=TuningImages(images)))
    return detector


def compare_halves(images, dimension):
    """Return two logits: the brightness of each half of `images` along `dimension`."""
    return torch.stack([half.mean(dim=(1, 2, 3)) for half in images.chunk(2, dim=dimension)], dim=1)


@pytest.mark.parametrize(("dimension", "expected"), [(2, True), (3, False)], ids=["symmetric", "asymmetric"])
def test_views_are_flipped_only_if_classes_are_mirror_symmetric(dimension, expected):
    images = torch.rand(64, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    assert fit_detector(lambda values: compare_halves(values, dimension), images).flips_views is expected


def test_score_is_log_odds_lost_on_shifted_views():
    def read_center_pixel(images):
        return torch.stack([10 * images[:, 0, 4, 4], torch.ones(len(images))], dim=1)

    images = torch.full((2, 1, 9, 9), 0.2)
    images[1, 0, 4, 4] = 0.9
    scores = fit_detector(read_center_pixel, images, flip=False).score(images, read_center_pixel)
    assert scores.tolist() == pytest.approx([0, (9 - 1) - (2 - 1)])
