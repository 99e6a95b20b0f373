"""Tests that compare Winograd convolution with torch's convolution."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from bench.core import winograd


@given(st.integers(1, 8), st.integers(1, 8), st.booleans())
def test_outputs_and_gradients_match_conv2d_on_small_feature_maps(height, width, has_bias):
    torch.manual_seed(0)
    layer, images = (
        nn.Conv2d(5, 4, 3, padding=1, bias=has_bias),
        torch.randn(3, 5, height, width).requires_grad_(),
    )
    outputs = layer(images), winograd.compute_convolution(images, layer.weight, layer.bias)
    expected, actual = (
        [output, *torch.autograd.grad(output.square().sum(), [images, layer.weight])] for output in outputs
    )
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


def test_winograd_mode_applies_only_to_unstrided_layers_with_many_channels(monkeypatch):
    recorded_weights = []
    monkeypatch.setattr(
        winograd, "compute_convolution", lambda images, weight, bias: recorded_weights.append(weight)
    )
    layers = [nn.Conv2d(128, 128, 3, 1, 1), nn.Conv2d(128, 128, 3, 2, 1), nn.Conv2d(128, 8, 3, 1, 1)]
    with winograd.WinogradMode():
        for layer in layers:
            layer(torch.zeros(32, 128, 2, 2))
    assert [weight is layers[0].weight for weight in recorded_weights] == [True]
