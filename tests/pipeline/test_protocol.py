"""Tests the rules of docs/protocol.md, by rule number."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import get_failure_reasons, get_result_row
from sklearn.metrics import roc_auc_score
from synthetic_data import make_dataset

from bench.api.registry import Registry
from bench.config.suite import list_built_in_suites, load_suite
from bench.core.task import Task
from bench.core.threat import Goal, sample_target_classes
from bench.report import render_report
from bench.results.estimates import MetricTable
from bench.results.raw_results import CALIBRATION, CLEAN, AttackResult, RawResults

SPLITS = ("training", "tuning", "calibration", "evaluation")


def load_attacked_batches(experiment, attack):
    return [shard.load_attacked() for shard in experiment.attack_batches[attack]]


def test_rule_1_splits_are_disjoint_with_ratio_1_2_7(warm_cache_environment):
    data = warm_cache_environment.run_experiment(attacks=[]).data
    images = [{image.numpy().tobytes() for image in getattr(data, name).load()[0]} for name in SPLITS]
    assert [len(split) for split in images] == [400, 40, 80, 280]
    assert len(set.union(*images)) == 800


def test_rule_1_test_duplicates_of_training_images_are_dropped(cold_cache_environment):
    (x, y), (new_images, labels) = make_dataset(100, 0), make_dataset(100, 1)
    test = {"x_test": np.concatenate([x[:30], new_images]), "y_test": np.concatenate([y[:30], labels])}
    np.savez(cold_cache_environment.temporary_directory / "duplicates.npz", x_train=x, y_train=y, **test)
    record = cold_cache_environment.run(
        data=cold_cache_environment.temporary_directory / "duplicates.npz", attacks=[]
    ).record
    assert sum(record["data"]["images"][name] for name in SPLITS[1:]) == 100
    assert any(note.startswith("30 held-out images repeat") for note in record["notes"])


def test_rule_1_fit_context_excludes_calibration_and_evaluation_images(warm_cache_environment):
    plugin = warm_cache_environment.write_plugin("""
        class MemorizingDetector(bench.Detector):
            name = "memorizing"
            def fit(self, context):
                splits = [value for value in vars(context).values() if isinstance(value, bench.Split)]
                self.fit_images = torch.cat([images for split in splits for images, _ in split.batches()])
            def score(self, images, classifier):
                return torch.cdist(images.flatten(1), self.fit_images.flatten(1)).amin(dim=1)
    """)
    experiment = warm_cache_environment.run_experiment(plugins=[plugin], detectors=["memorizing"])
    assert len(experiment.fitted_plugins["detector", "memorizing"].load(torch.device("cpu")).fit_images) == 440
    scores = experiment.raw_results.detectors["memorizing"]
    assert min(scores[CALIBRATION].min(), scores[CLEAN].min()) > 1


def test_rule_1_tuning_run_uses_and_reports_tuning_split(warm_cache_environment):
    run = warm_cache_environment.run(detectors=["random"], tune=True)
    assert set(run.scores.image) <= set(
        warm_cache_environment.run_experiment(attacks=[]).data.tuning.ids.tolist()
    )
    assert "on tuning images" in render_report(run, "markdown")
    assert "The classifier was supplied" in render_report(run, "markdown")


def test_rule_2_sources_are_correctly_classified_images(warm_cache_environment):
    run, experiment = warm_cache_environment.run(detectors=["random"]), warm_cache_environment.run_experiment()
    images, labels = experiment.evaluation_set.clean.load()
    is_correct = experiment.target_model.reference_classifier(images).argmax(dim=1) == labels
    assert not is_correct.all()
    assert (
        run.scores[run.scores.attack == "clean"].image.tolist()
        == experiment.evaluation_set.clean.ids[is_correct].tolist()
    )
    assert int(is_correct.sum()) == 60


def test_rule_2_targets_are_seeded_and_differ_from_label_and_between_attempts():
    labels, ids = torch.arange(900) % 10, torch.arange(900)
    targets_by_attempt = torch.stack(
        [sample_target_classes(labels, ids, 10, 0, attempt) for attempt in range(9)] + [labels]
    )
    assert torch.equal(targets_by_attempt.sort(dim=0).values, torch.arange(10)[:, None].expand(10, 900))
    assert torch.equal(sample_target_classes(labels[5:9], ids[5:9], 10, 0, 0), targets_by_attempt[0, 5:9])
    assert not torch.equal(sample_target_classes(labels, ids, 10, 1, 0), targets_by_attempt[0])
    assert ((targets_by_attempt[0] - labels) % 10).bincount()[1:].min() > 70


def test_rule_2_attacks_share_target_classes(warm_cache_environment):
    attacks = warm_cache_environment.run_experiment(attacks=["cw-lc", "pgd"]).raw_results.attacks
    both_succeeded = attacks["cw-lc"].success & attacks["pgd"].success
    assert both_succeeded.sum() > 30
    assert (attacks["cw-lc"].predictions == attacks["pgd"].predictions)[both_succeeded].all()


def test_rule_3_adversarial_images_are_8_bit_and_within_budget(warm_cache_environment):
    (attacked,) = load_attacked_batches(
        warm_cache_environment.run_experiment(attacks=["pgd"], settings={"attack.pgd.budget": 0.03}), "pgd"
    )
    levels = (attacked.images - attacked.sources) * 255
    torch.testing.assert_close(levels, levels.round(), atol=1e-3, rtol=0)
    assert levels.round().abs().max() == 7  # 0.03 is 7.65 levels


def test_rule_3_float_mode_does_not_quantize(warm_cache_environment):
    (attacked,) = load_attacked_batches(warm_cache_environment.run_experiment(rounded=False), "cw-lc")
    assert attacked.success.all()
    assert (attacked.images * 255 - (attacked.images * 255).round()).abs().max() > 0.4


def test_rule_3_harness_verifies_budget_and_success(warm_cache_environment):
    plugin = warm_cache_environment.write_plugin("""
        from bench_plugins.attacks.cw import CarliniWagnerL2

        class OverBudgetAttack(CarliniWagnerL2):
            name, budget, steps = "over-budget", 0.001, 15
    """)
    run = warm_cache_environment.run(plugins=[plugin], attacks=["over-budget", "cw-lc"], detectors=["random"])
    assert get_result_row(run, "attack", "cw-lc", "cw-lc", "success").value == 1
    assert get_result_row(run, "attack", "over-budget", "over-budget", "success").tolist() == [0, 0, 0, 60]
    assert "over-budget" not in set(run.scores.attack)
    assert any("60 attempts of over-budget broke its budget" in note for note in run.record["notes"])


def test_rule_4_goal_margin_is_positive_only_when_goal_is_met():
    logits, label, target = torch.tensor([[0.0, 1.0, 0.5], [0.0, 3.0, 0.0], [1.0, 1.0, 0.0]]), 0, 1
    arguments = logits, torch.full((3,), label), torch.full((3,), target)
    assert (Goal("targeted").compute_margin(*arguments) > 0).tolist() == [True, True, False]
    assert (Goal("targeted", 0.9).compute_margin(*arguments) > 0).tolist() == (
        logits.softmax(1)[:, 1] > 0.9
    ).tolist()
    assert Goal("targeted", 0.9).compute_margin(*arguments)[1] == pytest.approx(3 - math.log(2) - math.log(9))


def test_rule_4_cw_stops_at_goal_confidence(warm_cache_environment):
    experiment = warm_cache_environment.run_experiment(attacks=["cw-lc", "cw-hc"])
    (low_confidence,), (high_confidence,) = (
        load_attacked_batches(experiment, "cw-lc"),
        load_attacked_batches(experiment, "cw-hc"),
    )
    confidences = [
        experiment.target_model.reference_classifier(attacked.images[attacked.success]).softmax(1).amax(dim=1)
        for attacked in (low_confidence, high_confidence)
    ]
    assert confidences[0].median() < 0.55
    assert 0.9 < confidences[1].min() <= confidences[1].median() < 0.92


@pytest.mark.parametrize(("name", "grayscale_levels", "color_levels"), [("fgsm", 51, 13), ("pgd", 76, 8)])
def test_rule_4_default_budget_depends_on_channel_count(name, grayscale_levels, color_levels):
    attack = Registry().get_plugin("attack", name)()
    budgets = [attack.default_budget(Task(shape=(channels, 8, 8), classes=2)) for channels in (1, 3)]
    assert budgets == [grayscale_levels / 255, color_levels / 255]
    assert (attack.goal.kind, attack.norm) == ("targeted", "linf")


def test_rule_4_fgsm_retries_with_new_targets_below_min_successes(warm_cache_environment):
    run = warm_cache_environment.run(attacks=["fgsm"], settings={"attack.fgsm.min_successes": 61})
    assert get_result_row(run, "attack", "fgsm", "fgsm", "success").n == 120


def test_rule_5_pauc_is_unnormalized_area_of_reported_scores(warm_cache_environment):
    run = warm_cache_environment.run(detectors=["kd", "random"], attacks=["cw-lc", "pgd"])
    for (method, attack), rows in run.scores[run.scores.attack != "clean"].groupby(["method", "attack"]):
        combined_rows = pd.concat(
            [rows, run.scores[(run.scores.method == method) & (run.scores.attack == "clean")]]
        )
        rescaled = roc_auc_score(combined_rows.attack != "clean", combined_rows.score, max_fpr=0.2)
        assert get_result_row(run, "detector", method, attack, "pauc").value == pytest.approx(
            0.36 * rescaled - 0.16
        )
        assert get_result_row(run, "detector", method, attack, "pauc").n == len(rows)


def test_rule_6_thresholds_use_all_calibration_images(warm_cache_environment):
    run, experiment = (
        warm_cache_environment.run(detectors=["max-softmax"]),
        warm_cache_environment.run_experiment(detectors=["max-softmax"]),
    )
    scores = experiment.raw_results.detectors["max-softmax"]
    threshold = run.record["thresholds"]["max-softmax"]["5%"]
    assert len(scores[CALIBRATION]) == 80
    assert threshold == np.sort(scores[CALIBRATION])[-4]
    assert (
        get_result_row(run, "detector", "max-softmax", "clean", "fpr").value
        == (scores[CLEAN] > threshold).mean()
    )
    assert math.isnan(get_result_row(run, "detector", "max-softmax", "cw-lc", "tpr@1%").value)
    assert "needs 99 calibration images, and there are 80" in render_report(run, "markdown")


def make_raw_results(detectors, success_count=100, **attacks):
    """Return results with 100 sources of class 0, calibration scores 0 to 99, and attacks to class 1."""
    attack_results = {
        name: AttackResult(
            np.arange(100),
            np.arange(100) < success_count,
            np.ones(100),
            np.ones(100, int),
            1,
            is_control,
            is_control,
        )
        for name, is_control in (attacks or {"a": False}).items()
    }
    clean_scores = {CALIBRATION: np.arange(100.0), CLEAN: np.arange(100.0)}
    scores = {name: clean_scores | attack_scores for name, attack_scores in detectors.items()}
    return RawResults(np.arange(100), np.zeros(100, int), np.zeros(100, int), attack_results, scores)


def test_rule_6_score_equal_to_threshold_is_not_flagged():
    rows = MetricTable(make_raw_results({"d": {"a": np.repeat([95.0, 95.5], 50)}}), 0, None).rows
    assert rows["detector", "d", "a", "tpr@5%"][0] == 0.5
    assert rows["detector", "d", CLEAN, "fpr"][0] == 0.04


def test_rule_7_confidence_intervals_are_paired():
    scores = np.random.default_rng(0).uniform(70, 100, 100)
    metric_table = MetricTable(
        make_raw_results({"d": {"a": scores}, "duplicate": {"a": scores}, "lower": {"a": scores - 1}}), 0, None
    )
    base_row, duplicate_row, lower_row = (
        metric_table.rows["detector", name, "a", "pauc"] for name in ("d", "duplicate", "lower")
    )
    assert base_row == duplicate_row
    assert (
        base_row[1] < lower_row[0] < base_row[0] < lower_row[2]
    )  # the intervals overlap, but the paired difference is significant
    assert [(row["method"], row["rank"]) for row in metric_table.compute_ranking()] == [
        ("d", 1),
        ("duplicate", 1),
        ("lower", 3),
    ]


@pytest.mark.parametrize(("success_count", "is_empty"), [(29, True), (30, False)])
def test_rule_7_metric_requires_30_positives(success_count, is_empty):
    metric_table = MetricTable(make_raw_results({"d": {"a": np.ones(success_count)}}, success_count), 0, None)
    assert math.isnan(metric_table.rows["detector", "d", "a", "pauc"][0]) == is_empty
    assert ("only 29" in metric_table.empty_row_reasons.get(("detector", "d", "a", "pauc"), "")) == is_empty


def test_rule_8_9_rank_uses_worst_attack_excluding_noise_and_training_attack():
    high_scores, low_scores, medium_scores = np.full(100, 200.0), np.full(100, -1.0), np.full(100, 89.5)
    detectors = {
        "inconsistent": {"a": high_scores, "b": low_scores, "noise": high_scores},
        "consistent": {"a": medium_scores, "b": medium_scores, "noise": low_scores},
        "supervised": {"a": low_scores, "b": high_scores, "noise": low_scores},
    }
    raw_results = make_raw_results(detectors, a=False, b=False, noise=True)
    raw_results.supervised = {"supervised": ["a"]}
    ranking = [tuple(row.values())[:4] for row in MetricTable(raw_results, 0, None).compute_ranking()]
    assert ranking == [
        ("consistent", 1, False, pytest.approx(0.1)),
        ("inconsistent", 2, False, 0),
        ("supervised", 1, True, pytest.approx(0.2)),
    ]


def test_rule_8_fitting_on_adversarial_images_marks_detector_supervised(warm_cache_environment):
    plugin = warm_cache_environment.write_plugin("""
        class SupervisedDetector(bench.Detector):
            name = "supervised"
            def fit(self, context):
                self.mean = next(context.attacked("pgd", context.tuning)).images.mean(dim=0)
            def score(self, images, classifier):
                return (images - self.mean).flatten(1).norm(dim=1)
    """)
    run = warm_cache_environment.run(plugins=[plugin], detectors=["supervised", "kd"], attacks=["cw-lc", "pgd"])
    assert run.record["supervised"] == {"supervised": ["pgd"]}
    assert (
        run.record["ranking"][1]["worst"]
        == get_result_row(run, "detector", "supervised", "cw-lc", "pauc").value
    )
    assert "## Supervised detectors" in render_report(run, "markdown")
    changed_budget_run = warm_cache_environment.run(
        plugins=[plugin], detectors=["supervised"], attacks=["pgd"], settings={"attack.pgd.budget": "2/255"}
    )
    assert changed_budget_run.scores.score[0] != run.scores.score[0]


@pytest.mark.parametrize("name", [name for name in list_built_in_suites() if load_suite(name).correctors])
def test_rule_9_every_leaderboard_includes_controls(name):
    suite = load_suite(name)
    assert {"random", "max-softmax", "second-opinion"} <= set(suite.detectors)
    assert "noise" in suite.attacks
    assert "runner-up" in suite.correctors


def test_rule_9_noise_matches_cw_norm_and_preserves_correct_prediction(warm_cache_environment):
    raw_results = warm_cache_environment.run_experiment(attacks=["pgd", "cw-lc", "noise"]).raw_results
    noise = raw_results.attacks["noise"]
    np.testing.assert_allclose(noise.l2, raw_results.attacks["cw-lc"].l2, rtol=0.02)
    assert noise.success.sum() > 50
    assert (noise.predictions == raw_results.labels[raw_results.source_indices])[noise.success].all()


def test_rule_10_correctors_are_scored_on_flagged_images_with_and_without_predicted_class():
    raw_results = make_raw_results({"gate": {"a": np.where(np.arange(100) < 40, 200.0, 0.0)}})
    attacked = np.tile([0.0, 2.0, 1.0], (100, 1))  # incorrect with or without the predicted class
    # The first 10 are correct; the next 20 are correct only if the predicted class is excluded.
    attacked[:10], attacked[10:30] = [2, 1, 0], [1, 2, 0]
    raw_results.correctors["c"] = {"a": {"scores": attacked}, CLEAN: {"scores": np.tile([2.0, 1, 0], (100, 1))}}

    def get_accuracies(gate):
        rows = MetricTable(raw_results, 0, gate).rows
        return [
            rows["corrector", "c", attack, metric][0]
            for attack in ("a", CLEAN)
            for metric in ("accuracy", "accuracy-excluding")
        ]

    assert get_accuracies("gate") == [10 / 40, 30 / 40, 1, 0.96]
    assert get_accuracies(None) == [0.1, 0.3, 1, 0]


def test_rule_11_defeat_rate_includes_all_attempts():
    raw_results = make_raw_results({"d": {"a": np.repeat([0.0, 200.0], [10, 40])}}, success_count=50)
    assert MetricTable(raw_results, 0, None).rows["detector", "d", "a", "defeat"][::3] == (0.1, 100)


def test_rule_11_defended_model_is_attacked_directly_and_transfer_is_labeled(warm_cache_environment):
    run = warm_cache_environment.run(defended=["resnet18"], detectors=["random"])
    direct_accuracy, transfer_accuracy = (
        get_result_row(run, "model", "resnet18", "cw-lc", metric).value
        for metric in ("accuracy", "accuracy-transfer")
    )
    assert direct_accuracy == 0
    assert transfer_accuracy > 0.3
    assert "by transfer" in render_report(run, "markdown")
    assert "Adaptive attacks: not evaluated" in render_report(run, "markdown")


def test_rule_12_in_place_mutation_does_not_affect_other_plugins(warm_cache_environment):
    plugin = warm_cache_environment.write_plugin("""
        class MutatingDetector(bench.Detector):
            name = "mutating"
            def score(self, images, classifier):
                classifier(images).zero_()
                classifier.features(images).zero_()
                return images.zero_().sum(dim=(1, 2, 3))
    """)
    expected = warm_cache_environment.run(detectors=["kd", "max-softmax"]).scores
    actual = warm_cache_environment.run(
        plugins=[plugin],
        detectors=["mutating", "kd", "max-softmax"],
        cache=warm_cache_environment.temporary_directory / "new",
    ).scores
    pd.testing.assert_frame_equal(actual[actual.method != "mutating"].reset_index(drop=True), expected)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("scores[0] = float('nan')", "1 values that are not finite"),
        ("scores[0] = float('inf')", "not finite"),
        ("raise KeyError('injected')", "KeyError: 'injected'"),
        ("raise SystemExit(3)", "SystemExit"),
        ("scores = scores[:, None]", "expected a tensor of shape (80,)"),
    ],
)
def test_rule_13_plugin_failure_is_isolated_and_not_cached(warm_cache_environment, body, reason):
    plugin = warm_cache_environment.write_plugin(f"""
        class FailingDetector(bench.Detector):
            name = "failing"
            def score(self, images, classifier):
                scores = images.mean(dim=(1, 2, 3))
                {body}
                return scores
    """)
    warm_cache_environment.run(detectors=["kd"])
    initial_entries = warm_cache_environment.list_cache_entries("scores")
    run = warm_cache_environment.run(plugins=[plugin], detectors=["failing", "kd"])
    assert reason in get_failure_reasons(run)["failing"]
    assert math.isnan(get_result_row(run, "detector", "failing", "cw-lc", "pauc").value)
    assert get_result_row(run, "detector", "kd", "cw-lc", "pauc").value > 0.02
    assert warm_cache_environment.list_cache_entries("scores") == initial_entries


def test_rule_14_results_are_independent_of_other_detectors(cold_cache_environment):
    def compute_results(cache, detectors, seed=0):
        arguments = {"model": "resnet18", "attacks": ["pgd", "noise"], "seed": seed}
        results = cold_cache_environment.run(
            cache=cold_cache_environment.temporary_directory / cache, detectors=detectors, **arguments
        ).results
        is_compared = (results.metric != "seconds") & (results.method != "random")
        return results[is_compared].sort_values(["kind", "method", "attack", "metric"], ignore_index=True)

    first_results = compute_results("one", ["d-ad", "ada"])
    pd.testing.assert_frame_equal(
        first_results, compute_results("two", ["random", "ada", "d-ad"]), check_exact=True
    )
    assert not first_results.equals(compute_results("three", ["d-ad", "ada"], seed=1))
