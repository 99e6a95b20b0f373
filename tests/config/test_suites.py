"""Tests of the built-in suites, their reference results and their plots."""

import html.parser
import io
from pathlib import Path

import numpy as np
import pytest
import pywt
import torch
from conftest import get_result_row
from PIL import Image
from sklearn.metrics import roc_auc_score
from synthetic_data import make_dataset

import bench
from bench import runner
from bench.config.suite import list_built_in_suites, load_suite
from bench.report import render_report
from bench.results.reference_results import load_reference_results
from bench.results.run_result import RunResult
from bench_plugins.detectors.sid import Wavelet

RESULTS_DIRECTORY = Path(__file__).parents[2] / "baselines" / "results"
PAPER_SUITES = [name for name in list_built_in_suites() if load_suite(name).published]


@pytest.mark.parametrize(
    "name", [*list_built_in_suites(), *sorted(RESULTS_DIRECTORY.with_name("experiments").iterdir())], ids=str
)
def test_suite_settings_resolve_without_failures(name, tmp_path):
    assert runner.prepare_experiment(name, cache=tmp_path, quiet=True).plan.failures == []


@pytest.mark.parametrize("name", PAPER_SUITES)
def test_reference_table_rows_and_columns_exist_in_suite(name):
    suite = load_suite(name)
    labels_by_kind = {
        "model": [suite.model, *suite.defended],
        "detector": suite.detectors,
        "corrector": suite.correctors,
    }
    for table in load_reference_results(suite.published)["tables"]:
        missing_labels = set(table["rows"]) - set(labels_by_kind[table["kind"]])
        assert missing_labels <= {"resnet18", "fine-tuned"} - {suite.model}
        assert all(len(values) == len(table["columns"]) for values in table["rows"].values())
        assert set(table["columns"]) <= {*suite.attacks, "clean", "fit", "image"}


@pytest.mark.parametrize(
    ("name", "shape"),
    [("mnist-paper", (1, 28, 28)), ("cifar10-paper", (3, 32, 32)), ("tiny-imagenet-paper", (3, 64, 64))],
)
def test_published_architectures_complete_short_training(tmp_path, name, shape):
    images, labels = make_dataset(40, 0, shape, class_count=2)
    np.savez(
        tmp_path / "data.npz", x_train=images[:8], y_train=labels[:8], x_test=images[8:], y_test=labels[8:]
    )
    detectors = [label for label in ("d-ad", "d-ad-l1") if label in load_suite(name).detectors]
    trained_plugins = ["model.resnet18", "part.ac-gan", "part.feature-ac-gan"][: 1 + len(detectors)]
    settings = {
        f"{prefix}.{option}": value
        for prefix in trained_plugins
        for option, value in {"epochs": 0.5, "batch_size": 2}.items()
    }
    arguments = {"attacks": [], "correctors": [], "images": 2, "quiet": True, "min_accuracy": 0}
    run = bench.run(
        name, data=tmp_path / "data.npz", detectors=detectors, settings=settings, cache=tmp_path, **arguments
    )
    assert run.record["suite"]["set"]["detector"]["d-ad"]["gan"]["published"]
    assert set(run.scores.method) == set(detectors)


def test_published_generator_is_trained_against_discriminator_with_dropout(cold_cache_environment):
    modes = []

    def record_mode(module, inputs):
        if isinstance(module, torch.nn.Dropout) and inputs[0].requires_grad and module.p == 0.5:
            modes.append(module.training)

    options = {"published": "convolutional", "epochs": 0.01, "batch_size": 4}
    settings = {f"part.ac-gan.{name}": value for name, value in options.items()}
    with torch.nn.modules.module.register_module_forward_pre_hook(record_mode):
        cold_cache_environment.run(detectors=["d-ad"], attacks=[], settings=settings)
    assert set(modes) == {True}


@pytest.mark.parametrize("name", ["invariance", "invariance-paper"])
def test_invariance_suite_reports_transfer_accuracy_per_seed(warm_cache_environment, name):
    settings = {
        "part.invariant-cnn.width": 4,
        "part.invariant-cnn.epochs": 2,
        "part.invariant-cnn.batch_size": 50,
    }
    arguments = {
        "data": warm_cache_environment.input_directory / "data.npz",
        "cache": warm_cache_environment.cache,
        "images": 30,
        "quiet": True,
    }
    run = bench.run(name, attacks=["fgsm"], min_accuracy=0, settings=settings, **arguments)
    key = "model", "encoder-discriminator", "fgsm", "accuracy-transfer"
    curves = run.curves.set_index(["kind", "method", "attack", "metric"]).sort_index().loc[key]
    seed_rows = curves[curves.curve == "seed"]
    assert seed_rows.x.tolist() == ["0", "1", "2"]
    assert seed_rows.value.nunique() > 1
    assert get_result_row(run, *key).value == pytest.approx(seed_rows.value.mean())
    assert f"| encoder-discriminator | {get_result_row(run, *key).value:.2%} (62.14%) |" in render_report(
        run, "markdown"
    )
    assert "conv5 activations" in render_report(run, "html")
    assert "<polyline" in render_report(run, "html")


def test_html_report_embeds_all_plots_as_data_urls(warm_cache_environment):
    run = warm_cache_environment.run(
        detectors=["d-ad", "g-ad"], correctors=["pix2pix", "defense-gan"], attacks=["cw-lc", "noise"]
    )
    false_negative_plots = [plot for plot in run.pictures if plot["of"] == "missed"]
    assert [(plot["of"], plot["type"]) for plot in run.pictures if plot not in false_negative_plots] == [
        ("attack", "grid"),
        ("detector d-ad", "scatter"),
        ("detector d-ad", "scatter"),
        ("detector g-ad", "grid"),
        ("corrector pix2pix", "grid"),
        ("corrector defense-gan", "grid"),
    ]
    links = []

    class LinkCollector(html.parser.HTMLParser):
        def handle_starttag(self, tag, attributes):
            links.extend(value for name, value in attributes if name in ("src", "href"))

    LinkCollector().feed(render_report(run, "html"))
    assert len(links) == 8 * (3 + 3 * 4) + sum(len(plot["rows"][0]["images"]) for plot in false_negative_plots)
    assert all(link.startswith("data:image/png") for link in links)


def test_tiny_imagenet_loads_from_native_directory_layout(tmp_path):
    images, _ = make_dataset(44, 0, (3, 8, 8))
    root, class_ids = tmp_path / "tiny", ["n02", "n01"]

    def save_jpeg(path, image):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path, "JPEG")

    for index, image in enumerate(images[:20]):
        save_jpeg(
            root / "train" / class_ids[index % 2] / "images" / f"{index}.JPEG",
            image if index else image[..., 0],
        )
    for index, image in enumerate(images[20:]):
        save_jpeg(root / "val" / "images" / f"val_{index:02}.JPEG", image)
    annotation_lines = [
        f"val_{index:02}.JPEG\t{[*class_ids, 'n99'][index % 3]}\t0\t0\t7\t7" for index in range(24)
    ]
    (root / "val" / "val_annotations.txt").write_text("\r\n".join(annotation_lines))
    (root / "wnids.txt").write_text("n02\nn01\n")
    (root / "words.txt").write_text("n00\tentity\nn01\tgoldfish, Carassius auratus\nn02\tstork\n")
    model_settings = {"model.resnet18.width": 2, "model.resnet18.epochs": 1}
    empty_selections = dict.fromkeys(["attacks", "detectors", "correctors", "defended"], ())
    experiment = runner.prepare_experiment(
        data=root, cache=tmp_path, settings=model_settings, quiet=True, min_accuracy=0, **empty_selections
    )
    experiment.run()
    data = experiment.data
    assert (data.class_names, data.task.shape, len(data.training)) == (["goldfish", "stork"], (3, 8, 8), 20)
    assert data.evaluation.labels.tolist() == (1 - data.evaluation.ids % 2).tolist()
    expected_image = Image.open(io.BytesIO((root / "val" / "images" / "val_00.JPEG").read_bytes()))
    loaded_images = torch.cat(
        [split[split.ids == 0].load()[0] for split in (data.tuning, data.calibration, data.evaluation)]
    )
    assert np.array_equal((loaded_images[0] * 255).round().permute(1, 2, 0), expected_image)


def test_sid_wavelet_transform_matches_pywavelets():
    images = torch.rand(2, 3, 9, 12)
    approximation, (horizontal, vertical, diagonal) = pywt.dwt2(images.numpy(), "sym17", mode="periodization")
    expected = np.stack([approximation, vertical, horizontal, diagonal], axis=2).reshape(2, 12, 5, 6)
    np.testing.assert_allclose(Wavelet(9, 12)(images), expected, atol=1e-5)


def test_sid_option_both_sorts_logit_vectors_by_classifier_logits(warm_cache_environment):
    experiment = warm_cache_environment.run_experiment(detectors=["sid"], settings={"detector.sid.both": True})
    sid, images = (
        experiment.fitted_plugins["detector", "sid"].load(torch.device("cpu")),
        experiment.evaluation_set.clean.load()[0],
    )
    logits, dual_logits = experiment.target_model.reference_classifier(images), sid.dual.network(images)
    inputs = sid._compute_head_inputs(images, experiment.target_model.reference_classifier)
    assert torch.equal(inputs[:, :3], logits.sort().values)
    assert torch.equal(inputs[:, -1], dual_logits[range(len(images)), logits.argmax(dim=1)])
    assert len(sid.score(images, experiment.target_model.reference_classifier)) == len(images)


def test_odds_score_is_maximum_standardized_log_odds_change(warm_cache_environment):
    experiment = warm_cache_environment.run_experiment(
        detectors=["odds"], settings={"detector.odds.images": 400}
    )
    odds, classifier = (
        experiment.fitted_plugins["detector", "odds"].load(torch.device("cpu")),
        experiment.target_model.reference_classifier,
    )
    images = experiment.data.training.load()[0]
    logits = classifier(images).numpy()
    noises = next(odds._sample_noise(images, odds.draws))
    logit_changes = np.mean(
        [classifier((images + odds.deviation * noise).clamp(0, 1)).numpy() - logits for noise in noises], axis=0
    )
    is_predicted_class_0 = logits.argmax(axis=1) == 0
    log_odds_changes = (logit_changes[:, 1:] - logit_changes[:, :1])[is_predicted_class_0]
    expected = ((log_odds_changes - log_odds_changes.mean(axis=0)) / log_odds_changes.std(axis=0)).max(axis=1)
    np.testing.assert_allclose(
        odds.score(images[is_predicted_class_0], classifier), expected, rtol=0.03, atol=0.03
    )


@pytest.mark.parametrize(
    "run_directory", sorted(RESULTS_DIRECTORY.iterdir()), ids=lambda run_directory: run_directory.name
)
def test_stored_baseline_pauc_matches_stored_scores(run_directory):
    run = RunResult.load(run_directory)
    assert ("Published figures" in render_report(run, "html")) == bool(load_suite(run_directory.name).published)
    for (method, attack), rows in run.scores[run.scores.attack != "clean"].groupby(["method", "attack"]):
        clean_scores = run.scores.score[(run.scores.method == method) & (run.scores.attack == "clean")]
        standardized_pauc = roc_auc_score(
            [0] * len(clean_scores) + [1] * len(rows), [*clean_scores, *rows.score], max_fpr=0.2
        )
        assert get_result_row(run, "detector", method, attack, "pauc").value == pytest.approx(
            0.36 * standardized_pauc - 0.16
        )
