"""Benchmarks against third-party libraries: `tox -e peers -- --data D --model M --weights W`.

Each benchmark group is one comparison. Quality metrics are printed too, because times are comparable only at
similar quality.
"""

import importlib

import numpy as np
import pytest
import torch
from benchmarks.peer_models import UnoptimizedClassifier
from sklearn.neighbors import KernelDensity
lazy from art.attacks import evasion

import bench
from bench import runner
from bench.api.inference import apply_method
from bench.core.threat import sample_target_classes
from bench.models.forward_cache import ForwardCache
from bench.pipeline.local_executor import run_stage
from bench_plugins.toolkit.budgets import get_pgd_budget
lazy from bench_plugins.toolkit import art_bridge

pytestmark = pytest.mark.peers
FEATURE_DETECTORS = ["kd", "mahalanobis", "ada", "max-softmax"]


@pytest.fixture(scope="module")
def tuning_experiment(request, input_options):
    """Return a completed experiment on the tuning split, without methods or attacks."""
    options = {name: request.config.getoption(name) for name in ("suite", "images", "cache")}
    experiment = runner.prepare_experiment(
        detectors=[], correctors=[], attacks=[], tune=True, quiet=True, **options, **input_options
    )
    experiment.run(create_plots=False)
    return experiment


def run_art_attack(experiment, class_name, images, targets, **options):
    """Run the targeted ART attack `class_name` with `options`, and return the adversarial images."""
    model = art_bridge.wrap_network(UnoptimizedClassifier(experiment), experiment.data.task, images.device)
    attack_class = getattr(evasion, class_name)
    attack = attack_class(model, targeted=True, batch_size=len(images), verbose=False, **options)
    return art_bridge.generate(attack, images, targets)


def run_art_cw(experiment, images, targets):
    """Run ART's Carlini-Wagner L2 attack with its defaults, and return the adversarial images."""
    return run_art_attack(experiment, "CarliniL2Method", images, targets)


def run_art_pgd(experiment, images, targets):
    """Run ART's PGD for 40 steps at the default budget, and return the adversarial images."""
    budget = get_pgd_budget(experiment.data.task)
    options = {"eps": budget, "eps_step": 2.5 * budget / 40, "max_iter": 40, "num_random_init": 1}
    return run_art_attack(experiment, "ProjectedGradientDescentPyTorch", images, targets, **options)


def make_built_in_attack(name, rounded=True, **options):
    """Return a function that runs the attack plugin `name` with `options`, at 8 bits if `rounded`."""

    def run_attack(experiment, images, targets):
        attack = type(experiment.plan.create_plugin("attack", name))(**options)
        context = bench.AttackContext(
            experiment.target_model.create_classifier(), 0, attack.create_threat(experiment.data.task, rounded)
        )
        return attack.generate(images, experiment.evaluation_set.sources.labels, targets, context)

    return run_attack


def run_foolbox_cw(experiment, images, targets):
    """Run Foolbox's Carlini-Wagner L2 attack, and return the adversarial images."""
    foolbox = pytest.importorskip("foolbox")
    attack = foolbox.attacks.L2CarliniWagnerAttack(binary_search_steps=5, steps=100, initial_const=0.1)
    model = foolbox.PyTorchModel(UnoptimizedClassifier(experiment), (0, 1), "cpu")
    return attack.run(model, images, foolbox.TargetedMisclassification(targets))


def make_adv_lib_attack(name, **options):
    """Return a function that runs the targeted adv-lib attack `name` with `options`."""

    def run_attack(experiment, images, targets):
        return getattr(pytest.importorskip("adv_lib.attacks"), name)(
            UnoptimizedClassifier(experiment), images, targets, True, **options
        )

    return run_attack


ATTACKS = {
    "cw, 8 bits": {
        "built-in": make_built_in_attack("cw-lc"),
        "built-in, half the steps": make_built_in_attack("cw-lc", steps=18),
        "art": run_art_cw,
        "adv-lib ddn": make_adv_lib_attack("ddn", steps=100, levels=256),
    },
    "cw, float": {
        "built-in": make_built_in_attack("cw-lc", rounded=False),
        "built-in, half the steps": make_built_in_attack("cw-lc", rounded=False, steps=18),
        "foolbox": run_foolbox_cw,
        "adv-lib": make_adv_lib_attack(
            "carlini_wagner_l2", binary_search_steps=5, max_iterations=100, initial_const=0.1
        ),
    },
    "pgd": {"built-in": make_built_in_attack("pgd", steps=40), "art": run_art_pgd},
}
SLOW_ATTACKS = {("cw, 8 bits", "art"), ("cw, float", "foolbox"), ("cw, float", "adv-lib")}
"""The (group, implementation) pairs that run long enough to be timed in a single round."""


@pytest.mark.parametrize(
    ("group", "implementation"),
    [(group, implementation) for group in ATTACKS for implementation in ATTACKS[group]],
)
def test_attack_time_and_l2_norm(benchmark, report_quality, tuning_experiment, group, implementation):
    importlib.import_module("art.attacks.evasion")  # Exclude the import time from every measurement.
    benchmark.group, clean_split = group, tuning_experiment.evaluation_set.sources
    images, labels = clean_split.load()
    targets = sample_target_classes(labels, clean_split.ids, tuning_experiment.data.task.classes, 0, 0)
    rounds = 1 if (group, implementation) in SLOW_ATTACKS else 3
    adversarial_images = benchmark.pedantic(
        ATTACKS[group][implementation], (tuning_experiment, images, targets), rounds=rounds
    ).detach()
    projected_images, _ = bench.Threat("l2", rounded=group != "cw, float").enforce_limits(
        images, adversarial_images
    )
    predictions = tuning_experiment.target_model.reference_classifier(projected_images).argmax(dim=1)
    is_adversarial = predictions == targets
    l2_norms = (projected_images - images).flatten(1).norm(dim=1)[is_adversarial]
    report_quality(
        success=float(is_adversarial.float().mean()),
        median_l2=float(l2_norms.quantile(0.5)) if is_adversarial.any() else None,
    )


def load_fitted_detector(experiment, name):
    """Fit the detector `name`, or read it from the cache, and return it on the device of `experiment`."""
    stage = experiment.create_fitter(0).fit(experiment.plan.create_plugin("detector", name))
    return run_stage(experiment.execution_context, stage).load(experiment.execution_context.device)


LATENT_SEARCH_OPTIONS = {"bounded": {}, "unbounded": {"radius": 1000, "rate": 1, "steps": 50}}
"""The paper's latents are unbounded, which lowers the reconstruction error.

By default, the built-in search bounds them near the prior, which improves detection.
"""


@pytest.mark.parametrize("implementation", ["built-in", "paper"])
@pytest.mark.parametrize("constraint", LATENT_SEARCH_OPTIONS)
def test_latent_search_time_and_error(benchmark, report_quality, tuning_experiment, constraint, implementation):
    benchmark.group = f"g-ad latent search, {constraint}"
    detector = load_fitted_detector(tuning_experiment, "g-ad")
    # A new instance has the default search options instead of the suite's.
    search = type(detector)(**LATENT_SEARCH_OPTIONS[constraint])
    images, labels = tuning_experiment.evaluation_set.sources.load()

    def search_per_image():
        errors = []
        for image, label in zip(images.split(1), labels.split(1), strict=True):
            latent, min_error = torch.randn(1, detector.gan.latent, requires_grad=True), np.inf
            optimizer = torch.optim.Adam([latent], 0.05)
            for _ in range(300):
                optimizer.zero_grad()
                (error := (detector.gan.generate_images(latent, label) - image).square().sum()).backward()
                optimizer.step()
                latent.data.renorm_(2, 0, search.radius * detector.gan.latent**0.5)
                min_error = min(min_error, error.item())
            errors.append(min_error)
        return np.mean(errors)

    def search_batch():
        reconstructions = search.find_closest_images(
            detector.gan.generate_images, detector.gan.latent, images, labels, 0
        )
        return (reconstructions - images).square().sum() / len(images)

    torch.manual_seed(0)
    if implementation == "built-in":
        mean_error = benchmark.pedantic(search_batch, rounds=3)
    else:
        mean_error = benchmark.pedantic(search_per_image)
    report_quality(error=float(mean_error))


@pytest.mark.parametrize("implementation", ["built-in", "scikit-learn", "scikit-learn, one leaf"])
def test_kernel_density_time_and_error(benchmark, report_quality, tuning_experiment, implementation):
    """Compare kernel density implementations on precomputed features.

    A single-leaf tree is included, because in high dimensions a tree rarely prunes nodes and its bounds lose
    numerical precision.
    """
    benchmark.group, detector = "kd on precomputed features", load_fitted_detector(tuning_experiment, "kd")
    images = tuning_experiment.data.tuning[:500].load()[0]
    classifier = tuning_experiment.target_model.create_classifier()
    batch_outputs = (detector.predict_with_features(batch, classifier) for batch in images.split(64))
    predictions, features = map(torch.cat, zip(*batch_outputs, strict=True))
    features_by_class = {label: detector.get_class_features(label) for label in predictions.unique().tolist()}
    estimators = {
        label: KernelDensity(
            bandwidth=detector.deviation, leaf_size=len(class_features) if "leaf" in implementation else 40
        ).fit(class_features)
        for label, class_features in features_by_class.items()
    }

    def score_with_scikit_learn():
        return sum(estimator.score(features[predictions == label]) for label, estimator in estimators.items())

    def score_with_detector():
        return detector._compute_log_density(
            features, predictions, features.new_tensor([detector.deviation])
        ).sum()

    def compute_exact_log_density(feature, label):
        kernels = torch.distributions.Normal(features_by_class[label], detector.deviation)
        log_probs = kernels.log_prob(feature).sum(dim=1)
        return log_probs.logsumexp(dim=0) - np.log(len(log_probs))

    actual = benchmark.pedantic(
        score_with_detector if implementation == "built-in" else score_with_scikit_learn, rounds=5
    )
    expected = sum(map(compute_exact_log_density, features, predictions.tolist(), strict=False))
    report_quality(log_density_error=float(abs(actual - expected)) / len(predictions))


@pytest.mark.parametrize("detector_names", [FEATURE_DETECTORS, []], ids=["four detectors", "classifier only"])
def test_forward_cache_time(benchmark, report_quality, tuning_experiment, detector_names):
    target_model, data = tuning_experiment.target_model, tuning_experiment.data
    benchmark.group, forward_cache = "one forward pass", ForwardCache(target_model.reference_classifier)
    detectors = [load_fitted_detector(tuning_experiment, name) for name in detector_names]
    cached_classifier = target_model.create_classifier(forward_cache)
    images = data.tuning[: data.task.batch_size].load()[0]
    uncached_classifier = target_model.create_classifier()

    @torch.no_grad()
    def score_batch():
        forward_cache.set_batch(images)
        outputs = [apply_method(detector, images, cached_classifier) for detector in detectors]
        return outputs or uncached_classifier(images)

    benchmark.pedantic(score_batch, rounds=7, warmup_rounds=1)
    report_quality(images=len(images))
