"""Tests of KD, Mahalanobis and ADA against independent float64 computations."""

import numpy as np
import pytest
import torch
from conftest import get_result_row
from scipy.spatial.distance import mahalanobis
from scipy.special import logsumexp, rel_entr, softmax
from scipy.stats import multivariate_normal
from sklearn.covariance import LedoitWolf
from sklearn.neighbors import KernelDensity
from sklearn.preprocessing import normalize
from synthetic_data import make_dataset

from bench.results.raw_results import CLEAN
from bench_plugins.detectors.ada import Ada

CPU = torch.device("cpu")


@torch.no_grad()
def compute_network_outputs(experiment, split):
    """Return the penultimate features, logits and labels of `split`, computed directly by the network."""
    images, labels = split.load()
    network = experiment.target_model.reference_classifier.module
    return network[:-1](images).double().numpy(), network(images).double().numpy(), labels.numpy()


def test_kd_matches_sklearn_kernel_density(warm_cache_environment):
    experiment = warm_cache_environment.run_experiment(detectors=["kd"])
    training_features, _, labels = compute_network_outputs(experiment, experiment.data.training)

    def compute_log_density(split, bandwidth):
        features, logits, _ = compute_network_outputs(experiment, split)
        models = [
            KernelDensity(bandwidth=bandwidth, leaf_size=1000).fit(training_features[labels == c])
            for c in range(3)
        ]
        return np.array([models[z.argmax()].score(f[None]) for f, z in zip(features, logits, strict=True)])

    selected_bandwidth = experiment.fitted_plugins["detector", "kd"].load(CPU).deviation
    np.testing.assert_allclose(
        experiment.raw_results.detectors["kd"][CLEAN],
        -compute_log_density(experiment.evaluation_set.clean, selected_bandwidth),
        atol=2e-3,
    )
    narrow, best, wide = (
        compute_log_density(experiment.data.tuning, selected_bandwidth * factor).sum()
        for factor in (0.8, 1, 1.25)
    )
    assert best > max(narrow, wide)


@pytest.mark.parametrize(("normalized", "shrinkage"), [(False, 0), (True, 0.5)])
def test_mahalanobis_matches_scipy_distance(warm_cache_environment, normalized, shrinkage):
    settings = {"detector.mahalanobis.normalize": normalized, "detector.mahalanobis.shrinkage": shrinkage}
    experiment = warm_cache_environment.run_experiment(detectors=["mahalanobis"], settings=settings)
    (training_features, _, labels), (features, logits, _) = (
        compute_network_outputs(experiment, experiment.data.training),
        compute_network_outputs(experiment, experiment.evaluation_set.clean),
    )
    if normalized:
        training_features, features = normalize(training_features), normalize(features)
    means = np.stack([training_features[labels == c].mean(axis=0) for c in range(3)])
    covariance = LedoitWolf(assume_centered=True).fit(training_features - means[labels]).covariance_
    scaled_identity = np.eye(len(covariance)) * covariance.diagonal().mean()
    precision = np.linalg.inv((1 - shrinkage) * covariance + shrinkage * scaled_identity)
    expected = [
        mahalanobis(f, means[z.argmax()], precision) ** 2 for f, z in zip(features, logits, strict=True)
    ]
    np.testing.assert_allclose(experiment.raw_results.detectors["mahalanobis"][CLEAN], expected, rtol=1e-3)


@pytest.mark.parametrize("weighted", [True, False])
def test_ada_matches_reference_kl_divergence(warm_cache_environment, weighted):
    experiment = warm_cache_environment.run_experiment(
        detectors=["ada"], settings={"detector.ada.weighted": weighted}
    )
    ada = experiment.fitted_plugins["detector", "ada"].load(CPU)
    _, tuning_logits, tuning_labels = compute_network_outputs(experiment, experiment.data.tuning)
    counts = np.zeros((3, 3))
    np.add.at(counts, (tuning_labels, tuning_logits.argmax(axis=1)), 1)
    confusion = np.maximum(counts, 1) / np.maximum(counts, 1).sum(axis=1, keepdims=True)
    logits, latents = ada.codes.compute_logits_and_latents(
        experiment.evaluation_set.clean.load()[0], experiment.target_model.reference_classifier
    )
    assert len(latents) == 2

    def compute_log_density(layer, latent, label):
        mixtures = {name: values.numpy() for name, values in ada.mixtures[layer].items()}
        terms, weights = [], []
        for k in np.flatnonzero(mixtures["owners"] == label):
            factor = mixtures["factors"][k]
            gaussian = multivariate_normal(mixtures["means"][k], np.linalg.inv(factor @ factor.T))
            weights.append(np.exp(mixtures["offsets"][k] - gaussian.logpdf(gaussian.mean)))
            terms.append(gaussian.logpdf(latent))
        assert sum(weights) == pytest.approx(1)
        return logsumexp(terms, b=weights)

    for image_index, z in enumerate(logits.numpy()[:15]):
        d, other_classes, layer_scores = z.argmax(), np.delete(np.arange(3), z.argmax()), []
        for layer, latent in latents.items():
            f = np.array([compute_log_density(layer, latent[image_index].numpy(), c) for c in range(3)])
            kl = np.array([rel_entr(softmax(f[[d, c]]), softmax(z[[d, c]])).sum() for c in other_classes])
            weighted_kl = (softmax(f[other_classes]) * kl / confusion[other_classes, d]).sum()
            layer_scores.append(weighted_kl if weighted else kl[f[other_classes].argmax()])
        assert experiment.raw_results.detectors["ada"][CLEAN][image_index] == pytest.approx(
            max(layer_scores), rel=1e-3, abs=1e-7
        )


@pytest.mark.parametrize("component_count", [1, 2, 3])
def test_ada_selects_component_count_by_bic(component_count):
    generator = np.random.default_rng(0)
    latents = generator.normal(size=(600, 2)) + 12 * generator.integers(component_count, size=(600, 1))
    assert Ada()._select_mixture_by_bic(torch.from_numpy(latents), 1e-6).n_components == component_count


def test_density_detectors_fit_with_constant_features_and_fewer_images_than_features(cold_cache_environment):
    (x, y), (x_test, y_test) = make_dataset(24, 0), make_dataset(200, 1)
    np.savez(
        cold_cache_environment.temporary_directory / "small_training_set.npz",
        x_train=x,
        y_train=y,
        x_test=x_test,
        y_test=y_test,
    )
    model = cold_cache_environment.write_plugin(
        f"""
        from safetensors.torch import load_file
        from torch import nn
        from bench.cache.module_loading import import_file
        from pathlib import Path

        def build_network():
            base = import_file(Path("{cold_cache_environment.input_directory}/model.py")).net()
            base.load_state_dict(load_file("{cold_cache_environment.input_directory}/weights.safetensors"))
            head = nn.Linear(200, 3)
            head.weight.data, head.bias = nn.functional.pad(base[-1].weight.data, (0, 188)), base[-1].bias
            return nn.Sequential(*base[:-1], nn.ConstantPad1d((0, 188), 0.0), head)
        """
    )
    names = ["kd", "mahalanobis", "ada"]
    run = cold_cache_environment.run(
        data=cold_cache_environment.temporary_directory / "small_training_set.npz",
        model=f"{model}:build_network",
        detectors=names,
    )
    assert run.record["failures"] == run.record["skips"] == []
    assert get_result_row(run, "detector", "mahalanobis", "cw-lc", "auroc").value > 0.8


def test_class_without_training_images_skips_detector_with_reason(cold_cache_environment):
    (x, y), (x_test, y_test) = make_dataset(60, 0), make_dataset(100, 1)
    np.savez(
        cold_cache_environment.temporary_directory / "missing_class.npz",
        x_train=x[y != 1],
        y_train=y[y != 1],
        x_test=x_test,
        y_test=y_test,
    )
    result = cold_cache_environment.invoke_cli(
        "--data", cold_cache_environment.temporary_directory / "missing_class.npz", "--detectors", "kd,random"
    )
    assert result.exit_code == 0
    assert "detector kd skipped: class 1 has 0 training images" in result.stdout
