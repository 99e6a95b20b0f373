"""Winograd convolution (Lavin and Gray, 2016), for 3x3 layers with many channels and small feature maps.

It needs at most a third of the multiplications of direct convolution, and torch has no CPU implementation.
It consists of three matrix products, which autograd differentiates. Its numerical error is about 1e-5, so it
is used only for training and gradients.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_INTERPOLATION_POINTS = (0.0, 1.0, -1.0, 2.0, -0.5)
_MIN_CHANNELS, _MAX_SIDE, _MIN_BATCH_SIZE = 128, 8, 32
"""Outside these limits, the transforms take more time than they save."""


def _build_vandermonde(point_count: int, coefficient_count: int) -> Tensor:
    """Return the matrix that evaluates a polynomial with `coefficient_count` coefficients.

    It has a row for each of `point_count` interpolation points, the last of which is infinity.
    """
    points = torch.tensor(_INTERPOLATION_POINTS[: point_count - 1], dtype=torch.float64)
    finite_rows = points[:, None] ** torch.arange(coefficient_count)
    return torch.cat([finite_rows, torch.eye(coefficient_count, dtype=torch.float64)[-1:]])


def _build_axis_transforms(length: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the input, filter and output transforms for one axis of `length` pixels.

    The input and output transforms are indexed by (point, tile, pixel), the filter transform by (point, tap).
    """
    tile_count = -(-length // 4)
    tile_size = -(-length // tile_count)
    point_count = tile_size + 2
    padded_identity = torch.eye(tile_count * tile_size + 2, dtype=torch.float64)[:, 1 : length + 1]
    windows = padded_identity.unfold(0, point_count, tile_size).permute(2, 0, 1)
    input_transform = torch.einsum(
        "ip,its->pts", _build_vandermonde(point_count, point_count).inverse(), windows
    )
    output_transform = torch.einsum("pi,its->pts", _build_vandermonde(point_count, tile_size), windows[1:-1])
    return input_transform, _build_vandermonde(point_count, 3), output_transform


@cache
def _build_transforms(height: int, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the input, filter and output transforms for feature maps of `height` x `width` pixels."""
    vertical, horizontal = _build_axis_transforms(height), _build_axis_transforms(width)
    input_transform, output_transform = (
        torch.einsum("pth,quw->pqtuhw", vertical[i], horizontal[i]).reshape(-1, height * width) for i in (0, 2)
    )
    filter_transform = torch.kron(vertical[1], horizontal[1])
    return input_transform.float(), filter_transform.float(), output_transform.T.float().contiguous()


def compute_convolution(images: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return the convolution of `images` with the 3x3 `weight` plus `bias`, with stride 1 and padding 1."""
    batch_size, in_channels, height, width = images.shape
    input_transform, filter_transform, output_transform = _build_transforms(height, width)
    point_count = len(filter_transform)
    tiles = input_transform @ images.permute(2, 3, 0, 1).reshape(height * width, -1)
    filters = filter_transform @ weight.permute(2, 3, 0, 1).reshape(9, -1)
    products = tiles.view(point_count, -1, in_channels) @ filters.view(point_count, -1, in_channels).mT
    output = output_transform @ products.view(len(input_transform), -1)
    output = output.view(height, width, batch_size, -1).permute(2, 3, 0, 1)
    if bias is not None:
        output = output + bias[:, None, None]
    return output.contiguous(memory_format=torch.channels_last)


class WinogradMode(TorchFunctionMode):
    """A context in which `nn.Conv2d` layers call `compute_convolution` for shapes where it is faster."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.conv2d and args[3:] == ((1, 1), (1, 1), (1, 1), 1):
            images, weight, bias = args[:3]
            if (
                weight.shape[2:] == (3, 3)
                and weight.dtype == torch.float32
                and images.ndim == 4
                and weight.shape[0] >= _MIN_CHANNELS
                and weight.shape[1] >= _MIN_CHANNELS // 2
                and max(images.shape[2:]) <= _MAX_SIDE
                and len(images) >= _MIN_BATCH_SIZE
            ):
                return compute_convolution(images, weight, bias)
        return func(*args, **(kwargs or {}))
