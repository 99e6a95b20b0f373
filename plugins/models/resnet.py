"""ResNet-18, trained from random initialization."""

from torch import nn

import bench

from ..toolkit.classifier_training import ClassifierTrainingMixin
from ..toolkit.layers import compute_stem_stride
from ..toolkit.resnet import build_resnet18


class ResNet18(ClassifierTrainingMixin, bench.Model):
    """ResNet-18 at any width, trained with Muon, shifts and flips."""

    name = "resnet18"
    paper = "He et al. (2016), Deep Residual Learning for Image Recognition"

    width: int = bench.option(32, "Number of channels in the first stage; the published network has 64", ge=1)
    stride: int | None = bench.option(
        None, "Stride of the first convolution; by default 1 for images up to 32 pixels per side", ge=1
    )

    network: nn.Sequential = bench.fitted()

    def build(self, task: bench.Task) -> None:
        stride = self.stride or compute_stem_stride(task.shape)
        self.network = build_resnet18(task.shape[0], task.classes, self.width, stride)

    def fit(self, context: bench.Context) -> None:
        self.train_classifier(context, self.network)

    def module(self) -> nn.Module:
        return self.network
