import math

import numpy as np
import pytest
import torch
from conftest import get_result_row
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize
from torch import nn

import bench
from bench.core.norms import get_norm
from bench.models.introspection import inspect_model
from bench_plugins.attacks.cw import CarliniWagnerL2, CarliniWagnerL2HighConfidence
from bench_plugins.attacks.gradient_sign import Fgsm


def make_linear_classifier(classes, scale, side=8):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Flatten(), nn.Linear(3 * side * side, classes)).eval().requires_grad_(False)
    network[1].weight.normal_(0, scale)
    network[1].bias.copy_(-network[1].weight.sum(dim=1) / 2)
    images = ((0.5 + 0.1 * torch.randn(6, 3, side, side)) * 255).round() / 255
    model_info = inspect_model(network, images, bench.Task(shape=(3, side, side), classes=classes))
    classifier = bench.Classifier(lambda: network, model_info, torch.device("cpu"))
    return classifier, images, network(images).argmax(dim=1)


def compute_optimal_norm(layer, image, target, goal):
    """Return the minimum L2 norm that meets `goal` for `image`, by a convex solver in the weights' span."""
    weight, logits = layer.weight.double().numpy(), layer(image.flatten()).double().numpy()
    scale = np.abs(weight).mean()
    basis = np.linalg.qr(weight.T)[0]

    def compute_margins(coordinates):
        perturbed_logits = logits + weight @ basis @ coordinates
        other_logits = np.delete(perturbed_logits, target)
        if goal.posterior:
            return (perturbed_logits[target] - np.logaddexp.reduce(other_logits) - math.log(9)) / scale
        return (perturbed_logits[target] - other_logits) / scale

    solution = minimize(
        lambda c: c @ c, np.zeros(len(weight)), constraints={"type": "ineq", "fun": compute_margins}
    )
    assert solution.success
    assert np.abs(image.flatten().numpy() + basis @ solution.x - 0.5).max() < 0.5
    return math.sqrt(solution.fun)


@pytest.mark.parametrize("rounded", [False, True])
@pytest.mark.parametrize(
    "attack", [CarliniWagnerL2(), CarliniWagnerL2HighConfidence()], ids=lambda attack: attack.name
)
@pytest.mark.parametrize(("classes", "scale"), [(2, 1.0), (10, 1.0), (10, 100.0), (10, 0.4)])
def test_cw_norm_is_within_5_percent_of_optimum_on_linear_model(classes, scale, attack, rounded):
    classifier, images, labels = make_linear_classifier(classes, scale)
    targets = (labels + 1) % classes
    adversarial_images = attack.generate(
        images,
        labels,
        targets,
        bench.AttackContext(classifier, 0, attack.create_threat(classifier.task, rounded)),
    )
    assert (attack.goal.compute_margin(classifier(adversarial_images), labels, targets) > 0).all()
    layer = classifier.module[1]
    optimal_norms = np.array(
        [compute_optimal_norm(layer, x, int(t), attack.goal) for x, t in zip(images, targets, strict=True)]
    )
    norms = get_norm("l2").measure_perturbation(adversarial_images - images).numpy()
    # 8-bit quantization adds a variance of 1/12 of a squared level to each pixel.
    max_norms = np.sqrt(optimal_norms**2 + rounded * images[0].numel() / 12 / 255**2)
    assert (norms >= 0.999 * optimal_norms).all()
    assert (norms <= 1.05 * max_norms).all()


class IllConditionedModel(nn.Module):
    """A model whose class 1 region is so narrow that large steps oscillate across it."""

    def forward(self, images):
        linear_inputs, quadratic_inputs = (images.flatten(1) - 0.5).chunk(2, dim=1)
        margin = linear_inputs.sum(dim=1) / 10 - 1 - 100 * quadratic_inputs.square().sum(dim=1)
        return torch.stack([0 * margin, margin], dim=1)


def test_cw_restart_with_smaller_step_reduces_l2_norm(monkeypatch):
    torch.manual_seed(0)
    images, labels = 0.5 + 0.01 * torch.randn(16, 3, 8, 8), torch.zeros(16, dtype=torch.long)
    model_info = inspect_model(IllConditionedModel(), images, bench.Task(shape=(3, 8, 8), classes=2))
    context = bench.AttackContext(
        bench.Classifier(IllConditionedModel, model_info, images.device), 0, bench.Threat("l2", rounded=False)
    )
    adversarial_images = CarliniWagnerL2().generate(images, labels, labels + 1, context)
    monkeypatch.setattr("bench_plugins.toolkit.carlini_wagner._RESTART_STEP_SCALE", 1)
    full_step_images = CarliniWagnerL2().generate(images, labels, labels + 1, context)
    assert IllConditionedModel()(adversarial_images).argmax(dim=1).all()
    assert (
        get_norm("l2").measure_perturbation(adversarial_images - images).max()
        < 0.8 * get_norm("l2").measure_perturbation(full_step_images - images).max()
    )


def test_fgsm_follows_cross_entropy_gradient_when_softmax_saturates():
    classifier, images, labels = make_linear_classifier(3, 1000.0)
    context = bench.AttackContext(classifier, 0, bench.Threat(budget=4 / 255))
    adversarial_images = Fgsm(targeted=False).generate(images, labels, labels, context)
    weight, second_best_classes = classifier.module[1].weight, classifier(images).topk(2).indices[:, 1]
    torch.testing.assert_close(
        (adversarial_images - images).flatten(1),
        4 / 255 * (weight[second_best_classes] - weight[labels]).sign(),
    )


@given(seed=st.integers(0, 999), norm=st.sampled_from(["linf", "l2"]), budget=st.floats(0.002, 0.5))
def test_quantization_stays_within_budget(seed, norm, budget):
    generator = torch.Generator().manual_seed(seed)
    clean_images = torch.randint(256, (5, 3, 4, 4), generator=generator) / 255
    perturbation = torch.randn(clean_images.shape, generator=generator)
    adversarial_images = (
        clean_images
        + budget * perturbation / get_norm(norm).measure_perturbation(perturbation)[:, None, None, None]
    ).clamp(0, 1)
    images, is_within_budget = bench.Threat(norm, budget).enforce_limits(clean_images, adversarial_images)
    assert is_within_budget.all()
    assert torch.equal(images, (images * 255).round().clamp(0, 255) / 255)
    assert (get_norm(norm).measure_perturbation(images - clean_images) <= budget + 1e-5).all()
    assert (images - adversarial_images).abs().max() <= 1 / 255 + 1e-6


@pytest.mark.parametrize("kind", ["targeted", "untargeted", "harmless"])
def test_no_op_attack_has_zero_success_rate(warm_cache_environment, kind):
    plugin = warm_cache_environment.write_plugin(f"""
        class NoOpAttack(bench.Attack):
            name, goal = "no-op", bench.Goal("{kind}")
            def generate(self, images, labels, targets, context):
                return images + 0.001 * (images < 1)
    """)
    run = warm_cache_environment.run(
        plugins=[plugin], attacks=["no-op"], detectors=["random"], correctors=["runner-up"]
    )
    assert get_result_row(run, "attack", "no-op", "no-op", "success").value == 0
    assert get_result_row(run, "detector", "random", "no-op", "pauc").n == 0
    assert run.record["failures"] == []


@pytest.mark.parametrize("budget", ["8", "8.0", "1"])
def test_budget_in_8_bit_levels_is_rejected(cold_cache_environment, budget):
    result = cold_cache_environment.invoke_cli("--attacks", "pgd", "--set", f"attack.pgd.budget={budget}")
    assert result.exit_code == 2
    assert f"write {budget[0]}/255" in result.stderr
    assert not cold_cache_environment.list_cache_entries()


def test_budget_accepts_fraction_string():
    assert Fgsm(budget="8/255").budget == 8 / 255
