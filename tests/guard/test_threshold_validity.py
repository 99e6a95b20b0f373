"""A threshold that cannot hold is refused on export, on loading and on recalibration."""

import shutil
from pathlib import Path

import pytest
import torch
from synthetic_data import make_dataset

import bench
from bench.api.inference import apply_method
from bench.api.method_io import read_method
from bench.api.reference_scores import REFERENCE_FILE, ReferenceScores, make_reference_images
from bench.api.registry import Registry
from bench.core.file_io import read_tensors

FIXTURES = Path(__file__).parents[1] / "fixtures"
PLUGIN = """
from pathlib import Path

class Margin(bench.Detector):
    name = "margin"
    table: Path = Path("table.txt")

    def score(self, images, classifier):
        top = classifier(images).topk(2).values
        margins = top[:, 0] - top[:, 1] + float(self.table.read_text())
        return {}

class Fixed(bench.Corrector):
    name = "fixed"

    def correct(self, images, classifier):
        return {}classifier(images)
"""


def make_images(image_count, seed=5):
    return torch.from_numpy(make_dataset(image_count, seed)[0]).permute(0, 3, 1, 2) / 255


@pytest.fixture
def environment(warm_cache_environment, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("table.txt").write_text("0")
    return warm_cache_environment


def export_guard(environment, score="-margins", **arguments):
    plugin_file = environment.write_plugin(PLUGIN.format(score, "-"))
    environment.run(plugins=[plugin_file], detectors=["margin"], correctors=["fixed"], out="out", **arguments)
    bench.export("out", "margin", "guard", fpr=0.02, corrector="fixed")
    return bench.load("guard", environment.load_network(), [plugin_file])


def test_recalibrate_rejects_dependent_images_and_keeps_threshold(environment):
    guard, images, training = export_guard(environment), make_images(200), make_images(400, 0)
    metadata, noise = guard.facts, torch.randn(images.shape, generator=torch.Generator().manual_seed(0)) / 255
    for invalid_images, message in [
        (images[:1].expand(120, -1, -1, -1), "119 are copies"),
        ((images[:4].repeat(50, 1, 1, 1) + noise).clamp(0, 1), r"19\d are copies"),
        (training[:200].split(64), "200 match training"),
        (torch.cat([training[:200], images]), "200 match training"),
        (torch.cat([images[:45], images[:10]]), "needs 49 calibration images"),
    ]:
        with pytest.raises(bench.InputError, match=message):
            guard.recalibrate(invalid_images)
    assert guard.facts == metadata
    expected = guard.recalibrate(images).facts
    assert guard.recalibrate(torch.cat([images, images[:20], training[:20]])).facts == expected


def test_recalibrate_rejects_reencoded_training_images_of_memorizing_detector(environment):
    class NearestNeighbor(bench.Detector):
        name = "nearest-neighbor"

        def fit(self, context):
            self.bank = context.training.load()[0].flatten(1).double()

        def score(self, images, classifier):
            return torch.cdist(images.flatten(1).double(), self.bank).amin(dim=1)

    environment.run(plugins=[NearestNeighbor], detectors=["nearest-neighbor"], attacks=[], out="out")
    bench.export("out", "nearest-neighbor", "guard", fpr=0.02)
    guard, training = bench.load("guard", environment.load_network(), [NearestNeighbor]), make_images(400, 0)
    with pytest.raises(bench.InputError, match="would flag 100% of the run's clean images"):
        guard.recalibrate((training + 1 / 255).clamp(0, 1))


def test_stored_guard_rejects_copies_and_accepts_distinct_images():
    guard, images = bench.load(FIXTURES / "guard-0.3-kd"), make_images(120)
    with pytest.raises(bench.InputError, match="119 are copies"):
        guard.recalibrate(images[:1].expand(120, -1, -1, -1))
    assert guard.recalibrate(images, fpr=0.05).threshold == guard(images).scores.sort().values[-6]


def test_recalibrate_rejects_attacked_images_and_accepts_shifted_source(environment):
    guard, images = export_guard(environment), make_images(600)
    attacked = environment.run_experiment().attack_batches["cw-lc"][0].load_images()[:40]
    with pytest.raises(bench.InputError, match="include attacked"):
        guard.recalibrate(torch.cat([images, attacked]))
    for shifted in (images * 0.6, 0.5 + (images - 0.5) * 0.3, images.roll(1, dims=3), images):
        assert guard.recalibrate(shifted).facts.fpr_images == len(images)


@pytest.mark.parametrize(
    ("score", "sign", "title"),
    [
        ("1 - margins", "-", "detector margin"),
        ("-1.02 * margins", "-", "detector margin"),
        ("-margins", "", "corrector fixed"),
    ],
)
def test_load_rejects_edited_plugin_even_after_second_export(environment, score, sign, title):
    export_guard(environment)
    edited_file = environment.write_plugin(PLUGIN.format(score, sign), "edited.py")
    bench.export("out", "margin", "second", fpr=0.02, corrector="fixed")
    for directory in ("guard", "second"):
        with pytest.raises(bench.InputError, match=f"{title} does not reproduce"):
            bench.load(directory, environment.load_network(), [edited_file])


def test_repeated_run_updates_reference_scores_after_environment_change(environment, monkeypatch):
    thresholds = []
    for offset in ("0", "5"):
        monkeypatch.setenv("SCORE_OFFSET", offset)
        guard = export_guard(environment, "float(__import__('os').environ['SCORE_OFFSET']) - margins")
        thresholds.append(guard.threshold)
    assert thresholds[1] - thresholds[0] == pytest.approx(5)


def test_guard_contains_file_of_relative_path_option(environment):
    expected = export_guard(environment)(make_images(4)).scores
    Path("table.txt").write_text("100")
    shutil.rmtree("out")
    assert bench.load("guard", environment.load_network(), ["plugin.py"])(make_images(4)).scores.equal(expected)


@pytest.mark.parametrize(
    ("score", "arguments", "message"),
    [
        ("(margins < margins.new_tensor(5)).float()", {}, "cannot fire"),
        ("(margins < margins.new_tensor(5)).float()", {"attacks": []}, "cannot fire"),
        ("margins", {}, "cannot fire"),
        ("-margins", {"tune": True}, "without --tune"),
    ],
)
def test_export_rejects_invalid_threshold(environment, score, arguments, message):
    with pytest.raises(bench.InputError, match=message):
        export_guard(environment, score, **arguments)
    assert not Path("guard").exists()


def test_built_in_methods_reproduce_reference_scores_with_other_kernels(environment):
    registry = Registry()
    methods = {f"{kind}s": registry.list_names(kind) for kind in ("detector", "corrector")}
    environment.run(attacks=[], out="out", **methods)
    classifier = environment.run_experiment(attacks=[]).target_model.create_classifier()
    images, root = make_reference_images(classifier.task.shape, classifier.device), Path("out/fitted")
    directories = [*root.glob("detector/*"), *root.glob("corrector/*")]
    assert len(directories) >= sum(map(len, methods.values()))
    for directory in directories:
        reference = ReferenceScores(**read_tensors(directory / REFERENCE_FILE))
        method = read_method(root, str(directory.relative_to(root)), registry, classifier.device)
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None):
            scores = apply_method(method, images, classifier)["scores"]
        assert (reference.count_mismatches(scores), reference.uses_global_generators) == (0, False), directory
        assert reference.count_mismatches(2 * scores + 1), directory
