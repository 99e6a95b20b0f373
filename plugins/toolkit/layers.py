"""Layers and shape helpers for any channel count and image size."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn


class Standardize(nn.Module):
    """A layer that scales each channel to zero mean and unit standard deviation."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels, 1, 1))
        self.register_buffer("deviation", torch.ones(channels, 1, 1))

    @torch.no_grad()
    def fit(self, batches: Iterable[Tensor]) -> None:
        """Estimate each channel's mean and standard deviation from `batches`."""
        moments = torch.stack([torch.stack([b.mean((0, 2, 3)), b.square().mean((0, 2, 3))]) for b in batches])
        mean, mean_square = moments.mean(dim=0)[:, :, None, None]
        deviation = (mean_square - mean.square()).clamp(min=0).sqrt()
        self.mean.copy_(mean)
        # The lower bound avoids division by zero for a constant channel.
        self.deviation.copy_(deviation.clamp(min=0.05 * float(deviation.mean()) + 1e-6))

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.deviation


def build_conv_block(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1
) -> nn.Sequential:
    """Return a convolution from `in_channels` to `out_channels`, followed by batch norm and ReLU."""
    layer = nn.Conv2d(in_channels, out_channels, kernel_size, stride, (kernel_size - 1) // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


def compute_stem_stride(shape: tuple[int, int, int]) -> int:
    """Return the smallest stride that reduces an image of `shape` to at most 32 positions per side."""
    return -(-max(shape[1:]) // 32)


def count_halvings(side: int, max_side: int) -> int:
    """Return how many times `side` must be halved, rounding up, to be at most `max_side`."""
    return (-(-side // max_side) - 1).bit_length()


def to_feature_map(features: Tensor) -> Tensor:
    """Return `features` as NCHW: a vector becomes one position, and tokens become a column of positions."""
    if features.ndim == 3:
        return features.transpose(1, 2)[..., None]
    return features if features.ndim == 4 else features.flatten(1)[..., None, None]


def get_feature_map_shape(shape: tuple[int, ...]) -> tuple[int, int, int]:
    """Return the CHW shape that `to_feature_map` gives for per-image features of `shape`."""
    channels, height, width = to_feature_map(torch.empty(1, *shape, device="meta")).shape[1:]
    return channels, height, width


def downsample_features(features: Tensor, max_side: int = 8) -> Tensor:
    """Return `features` as an NCHW map, average-pooled to at most `max_side` positions per side."""
    maps = to_feature_map(features)
    sides = min(maps.shape[2], max_side), min(maps.shape[3], max_side)
    return maps if sides == maps.shape[2:] else nn.functional.adaptive_avg_pool2d(maps, sides)
