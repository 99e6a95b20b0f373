"""Tests of the other detectors against independent computations, and of the jury's design."""

import numpy as np
import pytest
import torch
from art.defences.detector.evasion import SubsetScanningDetector
from art.estimators.classification import PyTorchClassifier
from conftest import get_result_row
from scipy.ndimage import median_filter
from scipy.spatial.distance import cdist

from bench_plugins.detectors.feature_squeezing import apply_median_filter, apply_non_local_means
from bench_plugins.toolkit.tail_probability import compute_negative_log_p, fit_tails

CPU = torch.device("cpu")


def test_subset_scanning_matches_art_scores(warm_cache_environment):
    experiment = warm_cache_environment.run_experiment(
        detectors=["subset-scanning"], settings={"detector.subset-scanning.layer": "3"}, attacks=[]
    )
    network = torch.nn.Sequential(*experiment.target_model.create_classifier().module[:4], torch.nn.Flatten())
    model = PyTorchClassifier(network, torch.nn.CrossEntropyLoss(), (3, 10, 12), 160, device_type="cpu")
    reference_detector = SubsetScanningDetector(
        model, experiment.data.training.load()[0].numpy(), 4, verbose=False
    )
    expected = reference_detector.detect(experiment.evaluation_set.clean.load()[0].numpy())[0]["scores"]
    np.testing.assert_allclose(
        experiment.raw_results.detectors["subset-scanning"]["clean"], expected, rtol=0.02
    )


def test_median_filter_matches_scipy_and_non_local_means_reduces_noise():
    images = torch.rand(2, 3, 5, 7, generator=torch.Generator().manual_seed(0))
    np.testing.assert_array_equal(apply_median_filter(images), median_filter(images, size=(1, 1, 2, 2)))
    edge = (torch.arange(8) > 3).float().expand(1, 3, 8, 8)
    noisy = edge + 0.01 * torch.randn(edge.shape, generator=torch.Generator().manual_seed(0))
    assert (apply_non_local_means(noisy, 2, 0.05) - edge).std() < 0.6 * (noisy - edge).std()


def test_lid_matches_maximum_likelihood_estimate(warm_cache_environment):
    experiment = warm_cache_environment.run_experiment(
        detectors=["lid"], settings={"detector.lid.layers": ["penultimate"]}
    )
    lid, images = (
        experiment.fitted_plugins["detector", "lid"].load(CPU),
        experiment.evaluation_set.clean.load()[0],
    )
    distances = np.sort(
        cdist(experiment.target_model.reference_classifier.features(images), lid.banks["penultimate"])
    )[:, :20]
    expected = -20 / np.log(distances / distances[:, -1:]).sum(axis=1)
    np.testing.assert_allclose(
        experiment.raw_results.detectors["lid"]["clean"], np.log(expected) * float(lid.weights), atol=1e-3
    )


def test_negative_log_p_matches_exponential_distribution():
    clean = 3 + 5 * torch.from_numpy(np.random.default_rng(0).exponential(size=(20_000, 1)))
    assert float(compute_negative_log_p(fit_tails(clean), torch.tensor([3 + 5 * 9.0]))) == pytest.approx(
        9, rel=0.05
    )


def test_jury_is_unsupervised_and_variants_share_parts(cold_cache_environment):
    settings = {"detector.jury@noise.members": ["noise"], "detector.jury@robust.members": ["robust"]}
    run = cold_cache_environment.run(
        detectors=["jury", "jury@noise", "jury@robust"],
        correctors=["jury"],
        attacks=["cw-lc", "pgd"],
        settings=settings,
    )
    assert run.record["supervised"] == {}
    assert len(cold_cache_environment.list_cache_entries("part")) == 3
    noise_aurocs = [
        get_result_row(run, "detector", "jury@noise", attack, "auroc").value for attack in ("cw-lc", "pgd")
    ]
    assert noise_aurocs[1] > max(0.9, noise_aurocs[0])


def test_method_is_skipped_when_image_exceeds_max_side(warm_cache_environment):
    run = warm_cache_environment.run(detectors=["d-ad", "kd"], settings={"part.ac-gan.max_side": 8})
    assert "image size 10x12 exceeds max_side=8 of part ac-gan" in run.record["skips"][0]["reason"]
    assert not run.record["failures"]
