"""ResNet-18 for small images."""

from collections import OrderedDict

from torch import Tensor, nn

from .layers import Standardize, build_conv_block


class _BasicBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int = 1) -> None:
        super().__init__()
        self.conv1 = build_conv_block(in_channels, out_channels, stride=stride)
        self.conv2 = build_conv_block(out_channels, out_channels)[:2]
        self.shortcut = (
            build_conv_block(in_channels, out_channels, 1, stride)[:2] if stride > 1 else nn.Identity()
        )

    def forward(self, features: Tensor) -> Tensor:
        return (self.conv2(self.conv1(features)) + self.shortcut(features)).relu_()


def build_resnet18(channels: int, output_count: int, width: int, stride: int) -> nn.Sequential:
    """Return a ResNet-18 from `channels` to `output_count` logits, whose stem has `width` channels and
    `stride`.
    """
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        standardize=Standardize(channels),
        stem=build_conv_block(channels, width, 2 * stride + 1, stride),
        layer1=nn.Sequential(_BasicBlock(width, width), _BasicBlock(width, width)),
    )
    for stage in (2, 3, 4):
        layers[f"layer{stage}"] = nn.Sequential(
            _BasicBlock(width, 2 * width, 2), _BasicBlock(2 * width, 2 * width)
        )
        width *= 2
    layers.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(width, output_count))
    return nn.Sequential(layers)
