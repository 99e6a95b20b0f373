"""The graph rewrite for cuDNN's fused kernels. Without a GPU, separate operations emulate them."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torchvision.models.resnet import BasicBlock

from bench.models.introspection import fuse_batch_norm
from bench.models.kernel_fusion import fuse_convolution_relu

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(autouse=True)
def emulate_cudnn_kernels(monkeypatch):
    def convolve_add_relu(inputs, weight, residual, alpha, *arguments):
        return (functional.conv2d(inputs, weight, *arguments) + alpha * residual).relu()

    if DEVICE.type == "cpu":
        monkeypatch.setattr(torch, "cudnn_convolution_relu", lambda *args: functional.conv2d(*args).relu())
        monkeypatch.setattr(torch, "cudnn_convolution_add_relu", convolve_add_relu)


def prepare_network(*layers):
    return nn.Sequential(*layers, nn.Flatten()).eval().requires_grad_(False).to(DEVICE)


def test_fused_residual_network_has_same_gradient():
    torch.manual_seed(0)
    block = BasicBlock(8, 16, stride=2, downsample=nn.Conv2d(8, 16, 1, 2))
    network = prepare_network(nn.Conv2d(3, 8, 3), nn.Dropout(), nn.ReLU(), block)
    network = fuse_batch_norm(network, [("3.conv1", "3.bn1"), ("3.conv2", "3.bn2")])
    images = torch.rand(4, 3, 8, 8, device=DEVICE, requires_grad=True)
    fused_network = fuse_convolution_relu(network, images)
    assert sum(name.startswith("fused_") for name, _ in fused_network.named_children()) == 3
    (expected,) = torch.autograd.grad(network(images).square().sum(), images)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        (actual,) = torch.autograd.grad(fused_network(images).square().sum(), images)
    assert (actual - expected).norm() < 0.1 * expected.norm()


class DataDependentBranch(nn.Module):
    def forward(self, features):
        return features if features.sum() > 0 else -features


def test_untraceable_network_is_not_fused():
    network = prepare_network(nn.Conv2d(3, 8, 3), nn.ReLU(), DataDependentBranch())
    assert fuse_convolution_relu(network, torch.rand(4, 3, 8, 8, device=DEVICE)) is None


def test_network_whose_hook_would_be_dropped_is_not_fused():
    network = prepare_network(nn.Conv2d(3, 8, 3), nn.ReLU())
    network[0].register_forward_hook(lambda module, inputs, output: -output)
    assert fuse_convolution_relu(network, torch.rand(4, 3, 8, 8, device=DEVICE)) is None
