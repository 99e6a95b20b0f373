"""Tests that probes and observed files invalidate the cached results of users' code, and only those."""

import os
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import MODEL, get_failure_reasons
from safetensors.torch import save_file
from torch import nn

import bench
from bench import runner
from bench.api.training import Trainer
from bench.cache.probe_outputs import ProbeOutputs

FACTOR = 1.0
MEMOIZED_VALUES = {}
DETECTOR_SOURCE = """
import functools, os, safetensors.torch

@functools.cache
def read_once():
    return float(open("value.txt").read())

class Custom(bench.Detector):
    name = "custom"
    def fit(self, context):
        self.value = {fit}
    def score(self, images, classifier):
        return self.value * {score} * images.mean(dim=(1, 2, 3)) ** 0
"""
ENVIRONMENT_VALUE = 'float(os.environ["PROBE_VALUE"])'


@pytest.fixture
def environment(cold_cache_environment, monkeypatch):
    monkeypatch.chdir(cold_cache_environment.temporary_directory)
    return cold_cache_environment


@pytest.fixture
def set_value(environment, monkeypatch):
    """Return a function that assigns a number to a text file, a tensor file, a variable and a global."""

    def assign_value(value):
        (environment.temporary_directory / "value.txt").write_text(str(value))
        save_file({"value": torch.tensor(float(value))}, "value.safetensors")
        monkeypatch.setenv("PROBE_VALUE", str(value))
        monkeypatch.setattr(sys.modules[__name__], "FACTOR", float(value))

    return assign_value


def score_images(environment, plugin, **arguments):
    """Return the clean scores of the detector "custom", and the kinds of the steps that were computed."""
    experiment = environment.run_experiment(
        **{"plugins": [plugin], "detectors": ["custom"], "correctors": [], "attacks": []} | arguments
    )
    assert not experiment.failures
    computed_kinds = {kind for kind, _ in experiment.execution_context.cache_index.computed}
    return experiment.raw_results.detectors["custom"]["clean"], computed_kinds


@pytest.mark.parametrize(
    ("fit", "score", "expected_reason"),
    [
        ("1", "float(open('value.txt').read())", "the file value.txt changed"),
        ("1", "read_once()", "the file value.txt changed"),
        ("(read_once() if len(context.training) > 100 else 0)", "1", "the file value.txt changed"),
        ("1", "safetensors.torch.load_file('value.safetensors')['value']", "its probe differs in scores"),
        (ENVIRONMENT_VALUE, "1", "its probe differs in state.'value'"),
        (f"len(context.training[: 100 * int({ENVIRONMENT_VALUE})]) / 100", "1", "differs in requests"),
    ],
)
def test_changed_input_is_recomputed_and_earlier_behavior_is_reused(
    environment, set_value, capsys, fit, score, expected_reason
):
    plugin = environment.write_plugin(DETECTOR_SOURCE.format(fit=fit, score=score))
    for value, is_cached in ((1, False), (2, False), (1, True)):
        set_value(value)
        scores, computed_kinds = score_images(environment, plugin, quiet=False)
        assert set(scores) == {value}
        assert (not computed_kinds) == is_cached
        assert (expected_reason in capsys.readouterr().err) == (value == 2)


def get_factor():
    return FACTOR


class LiveDetector(bench.Detector):
    name = "custom"

    def fit(self, context):
        self.value = get_factor()
        MEMOIZED_VALUES.setdefault("image_count", len(context.training))
        print("fitted")

    def score(self, images, classifier):
        return torch.full((len(images),), self.value)


def test_live_class_follows_global_and_replaced_helper(environment, set_value, monkeypatch):
    for value in (1, 2):
        set_value(value)
        assert set(score_images(environment, LiveDetector)[0]) == {value}
    monkeypatch.setattr(sys.modules[__name__], "get_factor", lambda: 3.0)
    assert set(score_images(environment, LiveDetector)[0]) == {3}


def test_probe_leaves_no_output_and_no_memoized_value(environment, capsys):
    MEMOIZED_VALUES.clear()
    score_images(environment, LiveDetector)
    assert MEMOIZED_VALUES == {"image_count": 400}
    assert capsys.readouterr().out == "fitted\n"


def test_fit_that_needs_all_images_succeeds_and_is_cached(environment, set_value):
    fit = f"{ENVIRONMENT_VALUE} + 0 * int(context.training.labels[399])"
    plugin = environment.write_plugin(DETECTOR_SOURCE.format(fit=fit, score="1"))
    for value, is_cached in ((1, False), (1, True), (2, False)):
        set_value(value)
        scores, computed_kinds = score_images(environment, plugin)
        assert (set(scores), not computed_kinds) == ({value}, is_cached)


@pytest.mark.parametrize(
    ("fit", "score", "expected_reason"),
    [
        ("float(int.from_bytes(os.urandom(3)))", "1", "it is nondeterministic"),
        ("1", "(1 / (len(images) != 16))", "its probe cannot run (ZeroDivisionError"),
    ],
)
def test_unverifiable_plugin_is_recomputed_with_reason(environment, capsys, fit, score, expected_reason):
    plugin = environment.write_plugin(DETECTOR_SOURCE.format(fit=fit, score=score))
    for _ in range(2):
        assert "scores" in score_images(environment, plugin, quiet=False)[1]
    assert expected_reason in capsys.readouterr().err


@pytest.mark.parametrize(
    "statement", ["torch.save(count, 'count')", "pathlib.Path('count').write_text(str(count))"]
)
def test_probe_does_not_replace_file_that_fit_writes(environment, statement):
    plugin = environment.write_plugin(f"""
        import pathlib
        class Custom(bench.Detector):
            name = "custom"
            def fit(self, context):
                count = len(context.training)
                {statement}
            def score(self, images, classifier):
                return images.mean(dim=(1, 2, 3))
    """)
    contents = []
    for _ in range(2):
        score_images(environment, plugin)
        contents.append((environment.temporary_directory / "count").read_bytes())
    assert contents[0] == contents[1]


MEMOIZING_SOURCE = """
import functools, os, pathlib, shelve, tempfile, types
from safetensors.torch import load_file, save_file
import registry

PATH, NESTED, NAMESPACE = pathlib.Path("memo"), {{"inner": {{}}}}, types.SimpleNamespace()

@functools.cache
def get_cached():
    return {{}}

def get_default(memo={{}}):
    return memo

def create_getter():
    count = None
    def get_count(value):
        nonlocal count
        return (count := count or value)
    return get_count

get_count = create_getter()

class Custom(bench.Detector):
    name = "custom"
    count: int = bench.fitted()
    def fit(self, context):
        count = len(context.training)
        {statements}
        self.count = int(count)
    def score(self, images, classifier):
        return torch.full((len(images),), float(self.count))
"""


@pytest.mark.parametrize(
    "statements",
    [
        "count = get_cached().setdefault(0, count)",
        "count = get_default().setdefault(0, count)",
        "count = get_count(count)",
        "count = NESTED['inner'].setdefault(0, count)",
        "count = vars(NAMESPACE).setdefault('count', count)",
        "import late; count = late.MEMO.setdefault(0, count)",
        "import late; count = registry.FUNCTIONS['int'](count)",
        "PATH.exists() or save_file({'n': torch.tensor(count)}, PATH); count = load_file(PATH)['n']",
        "PATH.exists() or print(count, file=open(PATH, 'x'), flush=True); count = PATH.read_text()",
        "PATH.exists() or print(count, file=open(PATH, 'a'), flush=True); count = PATH.read_text()",
        "PATH.exists() or (PATH.mkdir(), torch.save(count, PATH / 'n')); count = torch.load(PATH / 'n')",
        "file, name = tempfile.mkstemp(dir='.'); os.write(file, b'%d' % count); os.close(file); "
        "PATH.exists() or os.replace(name, PATH); count = PATH.read_text()",
        "with shelve.open(PATH) as shelf: count = shelf.setdefault('n', count)",
    ],
)
def test_memoizing_fit_uses_all_training_images(environment, statements):
    plugin = environment.write_plugin(MEMOIZING_SOURCE.format(statements=statements))
    plugin.with_name("registry.py").write_text("FUNCTIONS = {}")
    plugin.with_name("late.py").write_text("import registry\nMEMO = {}\nregistry.FUNCTIONS['int'] = int")
    assert set(score_images(environment, plugin)[0]) == {400}


class DropoutModel(bench.Model):
    name = "dropout"

    def module(self):
        network = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(*self.sizes))
        network[3].weight.data.copy_(torch.arange(network[3].weight.numel()).view_as(network[3].weight))
        nn.init.zeros_(network[3].bias)
        return network

    def fit(self, context):
        self.sizes = [context.task.shape[0], context.task.classes]


def test_network_that_module_creates_is_put_in_evaluation_mode(environment):
    experiment = environment.run_experiment(
        plugins=[DropoutModel], defended=["dropout"], detectors=[], correctors=[], attacks=[]
    )
    assert not experiment.failures


def test_dry_run_reports_changed_behavior_and_writes_nothing(environment, set_value):
    plugin = environment.write_plugin(DETECTOR_SOURCE.format(fit="1", score=ENVIRONMENT_VALUE))
    arguments = environment.make_arguments(plugins=[plugin], detectors=["custom"], correctors=[], attacks=[])
    set_value(1)
    score_images(environment, plugin)
    entries = environment.list_cache_entries()
    for value, expected_status in ((2, "to compute"), (1, "cached")):
        set_value(value)
        rows = runner.plan_dry_run(runner.prepare_experiment(environment.suite, **arguments))
        assert ("detector", "custom", expected_status) in rows
    assert environment.list_cache_entries() == entries


class ScaleByGlobal(nn.Module):
    def forward(self, inputs):
        return inputs * get_factor()


class ScaleByClassAttribute(nn.Module):
    factor = 1.0

    def forward(self, inputs):
        return inputs * self.factor


class ScaleGradient(nn.Module):
    def forward(self, inputs):
        return inputs.detach() + (inputs - inputs.detach()) * (3 - 2 * FACTOR)


def scale_inputs(inputs):
    return inputs * FACTOR


class Compose(nn.Module):
    def __init__(self, *functions):
        super().__init__()
        self.functions = functions

    def forward(self, inputs):
        return self.functions[0](inputs)


class ScaleByKey(nn.Module):
    table = {1: None}  # noqa: RUF012 (the test modifies it)

    def forward(self, inputs):
        return inputs * next(iter(self.table))


@pytest.mark.parametrize(
    "layer", [ScaleByGlobal(), ScaleByClassAttribute(), Compose(scale_inputs), ScaleByKey(), ScaleGradient()]
)
def test_changed_live_model_gives_results_of_empty_cache(environment, set_value, monkeypatch, layer):
    model = nn.Sequential(*environment.load_network(), layer)
    arguments = {"model": model, "detectors": ["max-softmax"], "correctors": [], "attacks": ["fgsm-untargeted"]}
    original_scores = environment.run(**arguments).scores
    set_value(2)
    monkeypatch.setattr(ScaleByClassAttribute, "factor", 2.0)
    monkeypatch.setattr(ScaleByKey, "table", {2: None})
    scores = environment.run(**arguments).scores
    assert not scores.equals(original_scores)
    pd.testing.assert_frame_equal(scores, environment.run(cache="empty-cache", **arguments).scores)


def test_model_file_follows_file_that_forward_reads(environment, set_value):
    path = environment.write_plugin(
        MODEL
        + """
def scaled():
    network = net()
    network.register_forward_hook(lambda module, inputs, logits: logits * float(open("value.txt").read()))
    return network
"""
    )
    arguments = {"model": f"{path}:scaled", "weights": environment.input_directory / "weights.safetensors"}
    runs = []
    for value in (1, 2):
        set_value(value)
        runs.append(environment.run(detectors=["max-softmax"], correctors=[], attacks=[], **arguments))
    assert not runs[0].scores.equals(runs[1].scores)
    assert runs[0].record["digests"] == runs[1].record["digests"]


class ShiftAttack(bench.Attack):
    name = "shift"

    def generate(self, images, labels, targets, context):
        return torch.where(images > 0.5, images - FACTOR / 255, images + FACTOR / 255)


class AwareShiftAttack(ShiftAttack):
    name = "aware-shift"
    aware = True


class SupervisedDetector(bench.Detector):
    name = "custom"

    def fit(self, context):
        (batch,) = context.attacked("shift", context.training[:8])
        self.value = round(255 * float((batch.images - batch.sources).abs().max()))

    def score(self, images, classifier):
        return torch.full((len(images),), float(self.value))


def test_changed_attack_invalidates_its_images_and_methods_fitted_on_them(environment, set_value):
    plugins = [ShiftAttack, AwareShiftAttack, SupervisedDetector]
    norms = []
    for value in (1, 2):
        set_value(value)
        results = environment.run_experiment(
            plugins=plugins, detectors=["custom"], correctors=["runner-up"], attacks=["shift", "aware-shift"]
        ).raw_results
        assert set(results.detectors["custom"]["clean"]) == {value}
        assert results.supervised == {"custom": ["shift"]}
        aware_result = results.aware_attacks["corrector", "runner-up", "aware-shift"]
        norms.append(np.concatenate([results.attacks["shift"].l2, aware_result.merged.l2]))
    np.testing.assert_allclose(norms[1], 2 * norms[0], rtol=1e-4)


class TrainedPart(bench.Part):
    name = "trained"

    def build(self, task):
        self.layer = nn.Linear(1, 1)

    def fit(self, context):
        optimizer = torch.optim.SGD(self.layer.parameters(), 0.01 * float(os.environ["PROBE_VALUE"]))

        def take_step(images, labels):
            yield self.layer.bias.sum(), [optimizer]

        context.train([self.layer], [optimizer], take_step, epochs=2, batch_size=100)


class PartDetector(bench.Detector):
    name = "custom"
    part: TrainedPart = bench.shared()

    def score(self, images, classifier):
        return self.part.layer.bias.expand(len(images))


def test_checkpoint_of_another_behavior_is_not_resumed(environment, set_value, monkeypatch):
    save_checkpoint = Trainer._save_checkpoint

    def save_and_interrupt(*arguments):
        save_checkpoint(*arguments)
        raise KeyboardInterrupt

    set_value(1)
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_save_checkpoint", save_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            score_images(environment, PartDetector)
    assert environment.list_cache_entries("checkpoint")
    set_value(2)
    expected_scores, _ = score_images(environment, PartDetector, cache="empty-cache")
    np.testing.assert_array_equal(score_images(environment, PartDetector)[0], expected_scores)


@pytest.mark.parametrize(
    ("expression", "is_rejected"),
    [
        ("-float(len(images)) + 0 * means", True),
        ("means + (len(images) > 32)", True),
        ("1e-9 * (means - means.mean())", True),
        ("(means - means.mean()) / means.std()", True),
        ("means.cumsum(0)", True),
        ("means - means.mean() + 1e-5 * torch.rand(len(images))", True),
        ("means + torch.rand(len(images))", False),
        ("classifier(images).argmax(1).float()", False),
        ("(1e6 * classifier(images)[:, 0]).sin()", False),
    ],
)
def test_batch_dependent_detector_gets_no_figure(warm_cache_environment, expression, is_rejected):
    plugin = warm_cache_environment.write_plugin(f"""
        class Custom(bench.Detector):
            name = "custom"
            def score(self, images, classifier):
                means = images.mean(dim=(1, 2, 3))
                return {expression}
    """)
    run = warm_cache_environment.run(plugins=[plugin], detectors=["custom"], correctors=[], attacks=[])
    assert ("must not depend on the size" in get_failure_reasons(run).get("custom", "")) == is_rejected
    assert ("custom" not in set(run.scores.method)) == is_rejected


def test_rounding_tolerance_is_wider_for_another_thread_count():
    def make_outputs(value, platform):
        return ProbeOutputs({"scores": torch.tensor([value])}, {}, platform)

    stored_outputs = make_outputs(1.0, "1 thread")
    assert stored_outputs.find_difference(make_outputs(1.0001, "1 thread")) == "scores"
    assert stored_outputs.find_difference(make_outputs(1.0001, "2 threads")) is None
    assert stored_outputs.find_difference(make_outputs(1.01, "2 threads")) == "scores"
