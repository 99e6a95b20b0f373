"""Tests of aware attacks, their sanity checks, and their presentation in reports."""

import numpy as np
import pytest
import torch
from conftest import get_failure_reasons, get_result_row

from bench.api.defence import CORRECTOR_CALIBRATION, Defence
from bench.report import render_report
from bench.results import sanity_checks
from bench.results.raw_results import AwareAttackRun, ProbeResults
from bench_plugins.attacks.adaptive import Adaptive

FAMILIES = [family.name for family in Adaptive.families]
GRADIENT_MASKING_DETECTORS = """
from bench_plugins.detectors.mahalanobis import Mahalanobis

class DetachedDetector(Mahalanobis):
    name = "detached"
    def score(self, images, classifier):
        return torch.from_numpy(super().score(images, classifier).numpy())

class NegatedGradientDetector(Mahalanobis):
    name = "negated-gradient"
    def score(self, images, classifier):
        score = super().score(images, classifier)
        return 2 * score.detach() - score

class InPlaceDetector(Mahalanobis):
    name = "in-place"
    def score(self, images, classifier):
        return super().score(images, classifier).sqrt().mul_(2)

class DetectorWithSurrogate(DetachedDetector):
    name = "with-surrogate"
    def surrogate(self, images, classifier):
        return Mahalanobis.score(self, images, classifier)
"""


def get_failed_check_names(run, method):
    return {
        check["check"] for check in run.record["soundness"] if check["method"] == method and not check["passed"]
    }


def test_adaptive_attack_evades_detector_and_gradient_masking_fails_sanity_checks(warm_cache_environment):
    names = ["mahalanobis", "detached", "negated-gradient", "in-place", "with-surrogate"]
    run = warm_cache_environment.run(
        plugins=[warm_cache_environment.write_plugin(GRADIENT_MASKING_DETECTORS)],
        detectors=names,
        attacks=["pgd", "adaptive"],
    )
    assert not get_failure_reasons(run)
    defeat = {name: get_result_row(run, "detector", name, "adaptive", "defeat").value for name in names}
    assert defeat["mahalanobis"] > 0.9
    assert defeat["mahalanobis"] > get_result_row(run, "detector", "mahalanobis", "pgd", "defeat").value
    assert defeat["with-surrogate"] == pytest.approx(defeat["mahalanobis"], abs=0.05)
    assert not get_failed_check_names(run, "mahalanobis") | get_failed_check_names(run, "with-surrogate")
    assert "gradients" in get_failed_check_names(run, "detached") & get_failed_check_names(run, "in-place")
    assert get_failed_check_names(run, "negated-gradient") - {"gradients"}
    table = render_report(run, "markdown").partition("## Against an attacker who knows the detector")[2]
    assert "| - | detached | failed: gradients" in table
    assert "| 1= | mahalanobis | passed" in table
    assert "adaptive" not in set(run.scores.attack)
    assert get_result_row(run, "detector", "mahalanobis", "worst-case", "defeat").value >= defeat["mahalanobis"]


def test_defeat_uses_true_score_on_8_bit_images(warm_cache_environment):
    plugin = warm_cache_environment.write_plugin("""
        class DetectorWithWrongSurrogate(bench.Detector):
            name = "wrong-surrogate"
            def score(self, images, classifier):
                return -bench.log_odds(logits := classifier(images), logits.argmax(dim=1))
            def surrogate(self, images, classifier):
                return images.mean(dim=(1, 2, 3)) - 100

        class ReplayAttack(bench.Attack):
            name, aware, budget = "replay", True, 0.5
            def follows(self, attacks):
                return "cw-lc"
            def generate(self, images, labels, targets, context):
                assert context.detector.name == "wrong-surrogate" and context.threshold < 0
                return context.reference.images
    """)
    run = warm_cache_environment.run(
        plugins=[plugin], detectors=["wrong-surrogate"], attacks=["cw-lc", "replay"]
    )
    aware, unaware = (
        get_result_row(run, "detector", "wrong-surrogate", name, "defeat").value for name in ("replay", "cw-lc")
    )
    assert aware == unaware < 0.2
    assert "| - | wrong-surrogate | not run |" in render_report(run, "markdown")


def test_budget_curves_cover_both_attack_families_both_fprs_and_all_budgets(warm_cache_environment):
    run = warm_cache_environment.run(detectors=["jury"], attacks=["adaptive"])
    curves = run.curves[run.curves.curve == "budget"].set_index(["metric", "x"]).value
    assert list(curves["gradient-defeat"].index) == ["10/255", "40/255", "unbounded"]
    assert (curves["gradient-defeat@14%"] <= curves["gradient-defeat"]).all()
    assert curves["unaware-success", "40/255"] > curves["unaware-defeat", "40/255"]
    assert curves["gradient-steps", "40/255"] >= 1
    assert "Defeat against budget" in render_report(run, "html")


def test_untargeted_defeat_exceeds_targeted_defeat(warm_cache_environment):
    budgets = {f"attack.{name}.budget": "10/255" for name in ("adaptive", "adaptive-untargeted")}
    run = warm_cache_environment.run(
        detectors=["max-softmax"], attacks=["adaptive", "adaptive-untargeted"], settings=budgets
    )
    targeted, untargeted = (
        get_result_row(run, "detector", "max-softmax", a, "defeat").value for a in run.record["aware"]
    )
    assert untargeted > targeted


def test_detector_and_corrector_are_attacked_jointly(warm_cache_environment):
    run = warm_cache_environment.run(
        detectors=["d-ad"], correctors=["d-ad", "defense-gan"], attacks=["adaptive"], gate="d-ad"
    )
    detector_defeat = get_result_row(run, "detector", "d-ad", "adaptive", "defeat").value
    assert run.record["guards"] == {"d-ad": "d-ad", "defense-gan": "d-ad"}
    assert all(
        get_result_row(run, "corrector", name, "adaptive", "defeat").value >= detector_defeat
        for name in run.record["guards"]
    )


def test_spared_detector_is_evaluated_only_if_attack_is_explicit(warm_cache_environment):
    suite = warm_cache_environment.temporary_directory / "spared.toml"
    suite.write_text(
        f'extends = "{warm_cache_environment.input_directory}/small.toml"\n'
        'attacks = ["adaptive"]\nspared = ["kd"]'
    )
    warm_cache_environment.suite = suite
    assert "not evaluated" in render_report(
        warm_cache_environment.run(detectors=["kd", "max-softmax"]), "markdown"
    )
    assert "not evaluated" not in render_report(
        warm_cache_environment.run(detectors=["kd"], attacks=["adaptive"]), "markdown"
    )


def test_randomized_detector_is_reseeded_for_gradients_but_not_for_scoring(warm_cache_environment):
    experiment = warm_cache_environment.run_experiment(detectors=["odds", "kd"])
    images = experiment.evaluation_set.sources[:4].load()[0]
    odds, kd = (
        Defence(
            experiment.fitted_plugins["detector", name].load(torch.device("cpu")),
            experiment.target_model.create_classifier,
            CORRECTOR_CALIBRATION,
        )
        for name in ("odds", "kd")
    )
    initial_seed = odds.method.seed
    assert odds.is_random(images)
    assert odds.method.seed == initial_seed
    assert not kd.is_random(images)
    np.testing.assert_allclose(
        odds.judge(images)[1],
        experiment.raw_results.detectors["odds"]["clean"][experiment.raw_results.source_indices[:4]],
        atol=1e-3,
    )


@pytest.mark.parametrize(
    ("changes", "check"),
    [({("gradient", 0.5): 16}, "budget"), ({("gradient", np.inf): 17}, "unbounded")]
    + [({(family, 1.0): 12}, family) for family in FAMILIES if family != "gradient"],
)
def test_each_sanity_check_fails_independently(changes, check):
    def get_failed_checks(success_counts):
        runs = {
            probe: AwareAttackRun(np.arange(20) < success_count, np.zeros(20), *[np.ones(20)] * 3, 1)
            for probe, success_count in success_counts.items()
        }
        result = ProbeResults(runs, "gradient", {}, 1.0)
        return [row["check"] for row in sanity_checks.run_sanity_checks(result, 0) if not row["passed"]]

    passing_counts = {(family, 1.0): 10 for family in FAMILIES} | {
        ("gradient", 0.5): 11,
        ("gradient", np.inf): 18,
    }
    assert get_failed_checks(passing_counts) == []
    assert get_failed_checks(passing_counts | changes) == [check]


def test_art_attack_is_selected_by_class_name(warm_cache_environment):
    settings = {
        "attack.art@newton.attack": "NewtonFool",
        "attack.art@newton.arguments.max_iter": 20,
        "attack.art@newton.budget": None,
        "attack.art@unknown.attack": "UnknownAttack",
    }
    run = warm_cache_environment.run(attacks=["art@newton", "art@unknown"], settings=settings, images=10)
    assert get_result_row(run, "attack", "art@newton", "art@newton", "success").value > 0.5
    assert "no evasion attack 'UnknownAttack'" in get_failure_reasons(run)["art@unknown"]


def test_cw_margin_reaches_configured_logit_margin(warm_cache_environment):
    experiment = warm_cache_environment.run_experiment(attacks=["cw-margin"])
    top_logits = (
        experiment.target_model.reference_classifier(
            experiment.attack_batches["cw-margin"][0].select_successes().load()
        )
        .topk(2)
        .values
    )
    margin = top_logits[:, 0] - top_logits[:, 1]
    assert 2 < margin.min() <= margin.median() < 2.2


def test_jury_adaptive_attack_evades_jury_and_skips_other_detectors(warm_cache_environment):
    run = warm_cache_environment.run(detectors=["jury", "kd"], attacks=["jury-breaker", "pgd"], images=30)
    aware, unaware = (
        get_result_row(run, "detector", "jury", name, "defeat").value for name in ("jury-breaker", "pgd")
    )
    assert aware > unaware + 0.3
    assert [skip["method"] for skip in run.record["skips"]] == ["of jury-breaker with detector kd"]
