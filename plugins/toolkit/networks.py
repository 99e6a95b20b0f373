"""The small CNN and the generator that the GANs and the auxiliary classifiers use."""

from itertools import pairwise
from math import prod

import torch
from torch import Tensor, nn

from .layers import Standardize, build_conv_block, count_halvings

Shape = tuple[int, int, int]


def build_conv_net(shape: Shape, output_count: int, width: int) -> nn.Sequential:
    """Return a CNN from inputs of `shape` to `output_count` logits, with `width` channels in its first stage.

    Pairs of convolutions double in width down to 4x4, which gives six convolutions for a 32x32 image.
    """
    channels, side = shape[0], max(shape[1:])
    is_strided = side > 16 and min(shape[1:]) > 1
    layers: list[nn.Module] = [
        Standardize(channels),
        build_conv_block(channels, width, 4, 2) if is_strided else build_conv_block(channels, width),
        build_conv_block(width, width),
    ]
    in_channels = width
    for stage in range(count_halvings(side // 2 if is_strided else side, 4)):
        out_channels = width * min(8, 2 << stage)
        layers += [
            nn.MaxPool2d(2, ceil_mode=True),
            build_conv_block(in_channels, out_channels),
            build_conv_block(out_channels, out_channels),
        ]
        in_channels = out_channels
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(in_channels, output_count))


class Generator(nn.Module):
    """A network from a latent vector to an unbounded map of any shape, by transposed convolutions from at most
    8x8.
    """

    def __init__(self, latent_size: int, shape: Shape, width: int) -> None:
        super().__init__()
        self.shape = shape
        upsample_count = max(1, count_halvings(max(shape[1:]), 8))
        widths = [width * min(8, 1 << level) for level in reversed(range(upsample_count))]
        initial_shape = (widths[0], *(-(-side // (1 << upsample_count)) for side in shape[1:]))
        layers: list[nn.Module] = [
            nn.Linear(latent_size, prod(initial_shape), bias=False),
            # Batch norm forces each unit to vary across the batch, which prevents mode collapse.
            nn.BatchNorm1d(prod(initial_shape)),
            nn.ReLU(inplace=True),
            nn.Unflatten(1, initial_shape),
        ]
        for in_channels, out_channels in pairwise(widths):
            upsample = nn.ConvTranspose2d(in_channels, out_channels, 4, 2, 1, bias=False)
            layers += [upsample, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)]
        # The last upsampling is a pixel shuffle, since a transposed convolution to few channels is slow.
        self.layers = nn.Sequential(*layers, nn.Conv2d(width, 4 * shape[0], 3, 1, 1), nn.PixelShuffle(2))

    def forward(self, latents: Tensor) -> Tensor:
        initial_map = self.layers[:4](latents).contiguous(memory_format=torch.channels_last)
        output: Tensor = self.layers[4:](initial_map)
        return output[:, :, : self.shape[1], : self.shape[2]]
