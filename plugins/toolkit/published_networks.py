"""The generators and discriminators of the AC-GAN paper. Training them requires a GPU."""

from itertools import pairwise
from typing import Literal

from torch import Tensor, nn

from .layers import Standardize, build_conv_block, count_halvings
from .networks import Shape
from .resnet import build_resnet18

Architecture = Literal["convolutional", "residual"]


def _build_upsample_block(in_channels: int, out_channels: int) -> nn.Sequential:
    return nn.Sequential(
        nn.ConvTranspose2d(in_channels, out_channels, 4, 2, 1, bias=False), nn.BatchNorm2d(out_channels)
    )


class _ResidualUpsample(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.main = nn.Sequential(
            _build_upsample_block(in_channels, out_channels),
            nn.ReLU(),
            build_conv_block(out_channels, out_channels)[:2],
        )
        self.shortcut = _build_upsample_block(in_channels, out_channels)

    def forward(self, features: Tensor) -> Tensor:
        return self.main(features) + self.shortcut(features)


def build_generator(architecture: Architecture, latent_size: int, shape: Shape) -> nn.Module:
    """Return the `architecture` generator from `latent_size` inputs to images of `shape`.

    "convolutional" (MNIST) has transposed convolutions over 384, 192, 96 and 48 channels; "residual" is a
    reversed ResNet-18. The paper gives only the type of the residual generator, so its widths mirror the
    discriminator's.
    """
    channels, height, width = shape
    upsample_count = max(4, count_halvings(max(height, width), 2))
    is_residual = architecture == "residual"
    widths = [
        max(64, 512 >> level) if is_residual else max(48, 384 >> level) for level in range(upsample_count)
    ]
    layers: list[nn.Module] = [nn.Linear(latent_size, 4 * widths[0]), nn.Unflatten(1, (widths[0], 2, 2))]
    for in_channels, out_channels in pairwise(widths):
        layers += [
            (_ResidualUpsample if is_residual else _build_upsample_block)(in_channels, out_channels),
            nn.ReLU(),
        ]
    crop = nn.ZeroPad2d((0, width - (2 << upsample_count), 0, height - (2 << upsample_count)))
    return _initialize_weights(nn.Sequential(*layers, nn.ConvTranspose2d(widths[-1], channels, 4, 2, 1), crop))


def build_discriminator(architecture: Architecture, shape: Shape, output_count: int) -> nn.Sequential:
    """Return the `architecture` discriminator from images of `shape` to `output_count` logits.

    "convolutional" (MNIST) has six convolutions of 16 to 512 channels with dropout; "residual" is a ResNet-18.
    """
    channels, height, width = shape
    if architecture == "residual":
        return _initialize_weights(build_resnet18(channels, output_count, 64, 1))
    layers: list[nn.Module] = [Standardize(channels)]
    for level, (in_channels, out_channels) in enumerate(pairwise([channels, 16, 32, 64, 128, 256, 512])):
        layers += [build_conv_block(in_channels, out_channels, stride=2 - level % 2), nn.Dropout(0.5)]
    feature_count = 512 * -(-height // 8) * -(-width // 8)
    return _initialize_weights(nn.Sequential(*layers, nn.Flatten(), nn.Linear(feature_count, output_count)))


def _initialize_weights(network: nn.Sequential) -> nn.Sequential:
    """Initialize the weights of `network` with standard deviation 0.02 and zero biases, and return it."""
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
            nn.init.normal_(layer.weight, 0, 0.02)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    return network
