"""Tests of the threat object, and of the norms, goals, roles and families that an attack declares."""

import pytest
import torch
from conftest import get_failure_reasons, get_result_row

import bench
from bench.core import norms
from bench.results.estimates import METRICS_BY_KIND


class L1Norm(norms.Norm):
    name, order = "l1", 1

    def measure_perturbation(self, perturbation):
        return perturbation.flatten(1).abs().sum(dim=1)


@pytest.fixture
def l1_norm(monkeypatch):
    monkeypatch.setitem(norms.NORMS, "l1", L1Norm())


@pytest.mark.usefixtures("l1_norm")
@pytest.mark.parametrize(("norm", "budget"), [("linf", 8.6 / 255), ("l2", 0.03), ("l1", 0.15)])
def test_projected_and_quantized_images_use_the_budget_and_pass_the_harness_unchanged(norm, budget):
    generator, threat = torch.Generator().manual_seed(0), bench.Threat(norm, budget)
    clean_images = torch.randint(64, 192, (64, 3, 4, 4), generator=generator) / 255
    images = clean_images + 0.2 * torch.randn(clean_images.shape, generator=generator)
    assert not threat.enforce_limits(clean_images, images)[1].any()
    projected_images = threat.project_images(clean_images, images)
    distances = torch.linalg.vector_norm((projected_images - clean_images).flatten(1), threat.norm_order, dim=1)
    assert distances.tolist() == pytest.approx([8 / 255 if norm == "linf" else budget] * 64, rel=1e-3)
    quantized_images = threat.quantize_images(clean_images, projected_images)
    evaluated_images, is_valid = threat.enforce_limits(clean_images, quantized_images)
    assert is_valid.all()
    assert evaluated_images.equal(quantized_images)


def test_success_requires_a_change_within_the_budget_that_meets_the_goal():
    clean_images, labels = torch.zeros(4, 1, 2, 2), torch.zeros(4, dtype=torch.long)
    images = clean_images + torch.tensor([0.1, 0, 0.3, 0.1])[:, None, None, None]
    logits = torch.tensor([[0.0, 1], [0, 1], [0, 1], [1, 0]])
    success = bench.Threat(budget=0.2).evaluate_success(clean_images, images, logits, labels, labels + 1)
    assert success.tolist() == [True, False, False, False]


@pytest.mark.usefixtures("l1_norm")
def test_new_norm_bounds_a_run_and_the_built_in_aware_search(warm_cache_environment):
    plugin = warm_cache_environment.write_plugin("""
        from bench_plugins.attacks.adaptive import Adaptive

        class ShiftAttack(bench.Attack):
            name, norm, goal = "shift", "l1", bench.Goal("harmless")
            def generate(self, images, labels, targets, context):
                return (images + 1 / 255).clamp(0, 1)

        class L1Adaptive(Adaptive):
            name, norm, budget = "l1-adaptive", "l1", 60.0
            steps, weights, queries, probes, scales = 5, [5], 2, 4, [0.5]
    """)
    run = warm_cache_environment.run(
        plugins=[plugin],
        attacks=["shift@small", "shift@large", "l1-adaptive"],
        detectors=["max-softmax"],
        settings={"attack.shift@small.budget": 0.5, "attack.shift@large.budget": 50},
        images=10,
    )
    small, large, adaptive = (
        get_result_row(run, "attack", label, label, "success").value
        for label in ("shift@small", "shift@large", "l1-adaptive")
    )
    assert small == 0  # the shift is below 0.5 in L2 and in L-infinity
    assert large > 0.8
    assert adaptive > 0
    assert set(run.curves.x) == {"30", "60", "unbounded"}


def create_attack(base=bench.Attack, **attributes):
    return type("CustomAttack", (base,), {"name": "custom", "generate": None, **attributes})()


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"norm": "l0"}, "unknown norm 'l0'"),
        ({"norm": "Linf"}, "Did you mean 'linf'"),
        ({"goal": property(lambda self: bench.Goal("non-targeted"))}, "unknown goal kind 'non-targeted'"),
        ({"goal": property(lambda self: bench.Goal("targeted", posterior=90))}, "posterior must be"),
        ({"goal": "untargeted"}, "goal must be a bench.Goal"),
        ({"role": "harmless"}, "unknown role"),
        ({"role": "control", "aware": True}, "contradicts"),
        ({"role": "ranked", "goal": bench.Goal("harmless")}, "contradicts"),
        ({"base": bench.CheckedAttack, "families": ["a"]}, "sequence of bench.Family"),
        ({"base": bench.CheckedAttack, "families": [bench.Family("a")]}, "exactly one"),
        ({"base": bench.CheckedAttack, "families": [bench.Family("a")] * 2}, "distinct"),
        ({"base": bench.CheckedAttack, "families": [bench.Family("budget", strongest=True)]}, "none of"),
    ],
)
def test_invalid_declaration_is_refused(attributes, message):
    with pytest.raises(bench.InputError, match=f"attack custom: .*{message}"):
        create_attack(**attributes)


@pytest.mark.parametrize(
    ("attributes", "role"),
    [
        ({}, "ranked"),
        ({"role": "aware"}, "aware"),
        ({"aware": True}, "aware"),
        ({"role": "control"}, "control"),
        ({"control": True}, "control"),
        ({"goal": bench.Goal("harmless")}, "control"),
    ],
)
def test_role_is_declared_or_implied(attributes, role):
    attack = create_attack(**attributes)
    assert (attack.role, attack.aware, attack.control) == (role, role == "aware", role == "control")


def test_outside_control_takes_no_part_in_the_rank(warm_cache_environment):
    plugin = warm_cache_environment.write_plugin("""
        class ShiftAttack(bench.Attack):
            name, goal = "shift", bench.Goal("harmless")
            def generate(self, images, labels, targets, context):
                return (images + 1 / 255).clamp(0, 1)
    """)
    run = warm_cache_environment.run(plugins=[plugin], attacks=["cw-lc", "shift"], detectors=["max-softmax"])
    ranked, control = (
        get_result_row(run, "detector", "max-softmax", a, "pauc").value for a in ("cw-lc", "shift")
    )
    assert run.record["ranking"][0]["worst"] == ranked > control


def test_outside_aware_attack_declares_its_own_families_and_surrogate(warm_cache_environment):
    plugin = warm_cache_environment.write_plugin("""
        def compute_uncertainty(images, classifier):
            return -bench.log_odds(logits := classifier(images), logits.argmax(dim=1))

        class DetachedDetector(bench.Detector):
            name = "detached"
            def score(self, images, classifier):
                return compute_uncertainty(images, classifier).detach()

        class OutsideAttack(bench.CheckedAttack):
            name, budget, probes, scales = "outside", 40 / 255, 20, [0.5]
            families = (
                bench.Family("descent", strongest=True),
                bench.Family("blind", aware=False),
                bench.Family("idle"),
            )
            def generate(self, images, labels, targets, context):
                assert (context.defence is None) == (context.only == "blind")
                assert context.detector is None or "surrogate" not in vars(context.detector)
                threat, position = context.threat, images
                for _ in range(0 if context.only == "idle" else 10):
                    position = position.detach().requires_grad_()
                    if context.defence:
                        objective = -context.defence.probe(position, targets)[1]
                    else:
                        objective = bench.log_odds(context.classifier(position), targets)
                    (gradient,) = torch.autograd.grad(objective.sum(), position)
                    position = threat.project_images(images, position + threat.budget / 4 * gradient.sign())
                context.steps[:] = 10
                return threat.quantize_images(images, position.detach())

        class OutsideAttackWithSurrogate(OutsideAttack):
            name = "with-surrogate"
            def create_surrogate(self, defence):
                return compute_uncertainty
    """)
    run = warm_cache_environment.run(
        plugins=[plugin], attacks=["with-surrogate", "outside"], detectors=["detached"], images=30
    )
    assert not get_failure_reasons(run)
    checks = {(check["attack"], check["check"]): check for check in run.record["soundness"]}
    assert [name for attack, name in checks if attack == "outside"] == [
        "gradients",
        "budget",
        "unbounded",
        "blind",
        "idle",
    ]
    assert checks["with-surrogate", "gradients"]["passed"]
    assert not checks["outside", "gradients"]["passed"]
    assert checks["with-surrogate", "blind"]["passed"]
    assert not checks["outside", "blind"]["passed"]
    assert checks["outside", "idle"]["detail"] == "descent 0%, idle 0%"
    curves = run.curves[run.curves.attack == "with-surrogate"].groupby("metric").x.agg(list)
    assert curves["descent-steps"] == ["20/255", "40/255", "unbounded"]
    assert curves["blind-defeat"] == ["20/255", "40/255"]
    assert curves["idle-defeat"] == ["40/255"]
    assert all(row.metric in METRICS_BY_KIND[row.kind] for row in run.results.itertuples())
