"""Tests of user-supplied models and of the `Classifier` interface that plugins receive."""

import pandas as pd
import pytest
import timm
import torch
from conftest import MODEL, get_failure_reasons, get_result_row
from safetensors.torch import load_file
from torch import nn

import bench
from bench.core import precision
from bench.models.introspection import inspect_model


def write_model_variant(environment, return_expression):
    """Write a test model whose `forward` returns `return_expression`, and return its run options."""
    path = environment.write_plugin(
        f"{MODEL}\nclass Net(nn.Sequential):\n    def forward(self, x):\n        z = super().forward(x)\n"
        f"        return {return_expression}\n\ndef build_network():\n    return Net(*net()).train()\n",
        "variant.py",
    )
    return {"model": f"{path}:build_network", "weights": environment.input_directory / "weights.safetensors"}


@pytest.mark.parametrize("return_expression", ["z", "z.softmax(dim=1)", "z.log_softmax(dim=1)"])
def test_training_mode_and_final_softmax_do_not_affect_scores(warm_cache_environment, return_expression):
    baseline_run = warm_cache_environment.run(detectors=["max-softmax", "kd"])
    variant_run = warm_cache_environment.run(
        detectors=["max-softmax", "kd"], **write_model_variant(warm_cache_environment, return_expression)
    )
    assert get_result_row(variant_run, "attack", "cw-lc", "cw-lc", "success").value == 1
    pd.testing.assert_frame_equal(variant_run.scores, baseline_run.scores)


@pytest.mark.parametrize(
    ("return_expression", "message"),
    [
        ("(2 * z).softmax(dim=1)", "returns probabilities"),
        ("nn.functional.dropout(z)", "random, or depends on the batch"),
        ("z[:, :2]", "the data has 3 classes"),
        ("(z,)", "returns tuple"),
        ("z @ x", "fails on images of shape"),
    ],
)
def test_invalid_model_raises_input_error(warm_cache_environment, return_expression, message):
    with pytest.raises(bench.InputError, match=message):
        warm_cache_environment.run(**write_model_variant(warm_cache_environment, return_expression))


@pytest.mark.parametrize("method", ["fit", "score"])
@pytest.mark.parametrize(
    ("statement", "reason"),
    [
        ("module.train()", "training mode"),
        ("module[0].weight.data.zero_()", "changed the classifier's weights"),
    ],
)
def test_plugin_that_modifies_model_fails_without_affecting_others(
    warm_cache_environment, method, statement, reason
):
    plugin = warm_cache_environment.write_plugin(f"""
        class MutatingDetector(bench.Detector):
            name = "mutating"
            def fit(self, context):
                {f"context.classifier.{statement}" if method == "fit" else "pass"}
            def score(self, images, classifier):
                {f"classifier.{statement}" if method == "score" else "pass"}
                return images.mean(dim=(1, 2, 3))
    """)
    run = warm_cache_environment.run(
        plugins=[plugin], detectors=["mutating", "kd"], cache=warm_cache_environment.temporary_directory / "new"
    )
    assert reason in get_failure_reasons(run)["mutating"]
    pd.testing.assert_frame_equal(run.scores, warm_cache_environment.run(detectors=["kd"]).scores)


def test_named_layers_match_network_slices(warm_cache_environment):
    experiment = warm_cache_environment.run_experiment(attacks=[])
    classifier, images = experiment.target_model.create_classifier(), experiment.data.tuning[:5].load()[0]
    network = classifier.module
    logits, features = classifier.read(images, ["input", "first-conv", "1", "penultimate"])
    torch.testing.assert_close(logits, network(images))
    # The batch norm's output is read before the ReLU overwrites it.
    for name, end_index in {"input": 0, "first-conv": 1, "1": 2, "penultimate": -1}.items():
        torch.testing.assert_close(features[name], network[:end_index](images))
        torch.testing.assert_close(classifier.features(images, name), features[name])
        torch.testing.assert_close(
            classifier.substitute(images, name, torch.neg), network[end_index:](-features[name])
        )
    torch.testing.assert_close(classifier.prepared()(images.double()), logits, atol=1e-4, rtol=1e-4)
    assert not any(isinstance(module, nn.BatchNorm2d) for module in classifier.prepared().modules())
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in network.modules())
    with pytest.raises(bench.InputError, match="Did you mean 'penultimate'"):
        classifier.features(images, "penultimat")


def test_optimizations_are_disabled_if_they_change_output():
    class NonFusableNetwork(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm, self.head = nn.Conv2d(3, 2, 1), nn.BatchNorm2d(2), nn.Linear(32, 3)
            self.norm.running_mean += 1

        def forward(self, images):
            features = self.conv(images)
            return self.head((self.norm(features) + features).view(len(images), -1))

    model_info = inspect_model(
        NonFusableNetwork().eval(), torch.rand(4, 3, 4, 4), bench.Task(shape=(3, 4, 4), classes=3)
    )
    assert (model_info.fusable_pairs, model_info.channels_last) == ([], False)


def test_weights_load_from_nested_prefixed_checkpoint(warm_cache_environment):
    weights = load_file(warm_cache_environment.input_directory / "weights.safetensors")
    torch.save(
        {"epoch": 3, "state_dict": {f"module.{k}": v for k, v in weights.items()}},
        warm_cache_environment.temporary_directory / "w.pt",
    )
    assert (
        warm_cache_environment.run(weights=warm_cache_environment.temporary_directory / "w.pt").record[
            "digests"
        ]
        == warm_cache_environment.run().record["digests"]
    )


@pytest.mark.parametrize(
    ("checkpoint", "message"),
    [(nn.Linear(2, 2), "more than tensors"), ({"a": torch.ones(1)}, "do not fit the model")],
)
def test_invalid_weights_raise_input_error(warm_cache_environment, checkpoint, message):
    torch.save(checkpoint, warm_cache_environment.temporary_directory / "w.pt")
    with pytest.raises(bench.InputError, match=message):
        warm_cache_environment.run(weights=warm_cache_environment.temporary_directory / "w.pt")


def test_channels_last_preserves_strided_1x1_convolution_gradient():
    layer, images = nn.Conv2d(4, 8, 1, 2), torch.randn(32, 4, 10, 12)
    expected = torch.autograd.grad(layer(images).square().sum(), layer.weight)
    output = precision.move_to_device(layer, torch.device("cpu"))(precision.to_channels_last(images))
    torch.testing.assert_close(
        torch.autograd.grad(output.square().sum(), layer.weight), expected, rtol=1e-3, atol=1e-3
    )


def test_stages_start_after_preprocessing():
    blocks = [nn.Upsample(scale_factor=2), nn.Conv2d(3, 4, 3, 2, 1), nn.ReLU(), nn.Conv2d(4, 4, 3, 2, 1)]
    network = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(64, 2)).eval()
    assert inspect_model(
        network, torch.rand(4, 3, 8, 8), bench.Task(shape=(3, 8, 8), classes=2)
    ).task.stages == (
        "2",
        "3",
    )


def test_transformer_stages_end_at_depth_quarters():
    options = {"img_size": 16, "patch_size": 8, "embed_dim": 8, "depth": 8, "num_heads": 2, "num_classes": 2}
    network = timm.models.VisionTransformer(**options).eval()
    task = inspect_model(network, torch.rand(4, 3, 16, 16), bench.Task(shape=(3, 16, 16), classes=2)).task
    assert task.stages == ("blocks.1", "blocks.3", "blocks.5", "blocks.7")
    assert task.get_layer_shape("penultimate") == (8,)


def test_saturated_tanh_has_nonzero_gradient_in_bfloat16(monkeypatch):
    monkeypatch.setattr(precision, "has_bfloat16", lambda device: True)
    network = precision.freeze_module(nn.Sequential(nn.Flatten(), nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 2)))
    network[1].bias.fill_(5)
    images = torch.rand(4, 3, 1, 1) / 4
    model_info = inspect_model(network, images, bench.Task(shape=(3, 1, 1), classes=2))
    reduced_precision_classifier = bench.Classifier(lambda: network, model_info, torch.device("cpu")).prepared(
        exact=False
    )
    assert torch.autograd.grad(reduced_precision_classifier(images.requires_grad_()).sum(), images)[0].all()


@pytest.mark.parametrize("kernel_size", [3, 7])
@pytest.mark.parametrize("size", [(3, 1), (1, 1), (1, 3), (2, 2)])
def test_strided_convolution_weight_gradient_is_correct_on_small_feature_map(kernel_size, size):
    torch.manual_seed(0)
    layer, cpu = torch.nn.Conv2d(48, 48, kernel_size, 2, kernel_size // 2), torch.device("cpu")
    feature_maps = precision.to_channels_last(torch.rand(32, 48, *size))
    (expected,) = torch.autograd.grad(layer(feature_maps).sum(), layer.weight)
    precision.move_to_device(layer, cpu)
    for _ in range(5):
        for power in range(4, 21):  # fill freed memory with NaN to expose uninitialized reads
            torch.full((1 << power,), torch.nan)
        with precision.fast(cpu):
            total = layer(feature_maps).float().sum()
        torch.testing.assert_close(torch.autograd.grad(total, layer.weight)[0], expected, rtol=0.05, atol=0.05)
