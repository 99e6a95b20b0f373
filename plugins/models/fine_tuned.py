"""A timm network, fine-tuned on the run's data."""

from collections import OrderedDict
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
lazy import timm

import bench

from ..toolkit.classifier_training import ClassifierTrainingMixin
from ..toolkit.layers import Standardize


class FineTuned(ClassifierTrainingMixin, bench.Model):
    """A pretrained timm network with a new head, trained with AdamW, shifts and flips."""

    name = "fine-tuned"
    paper = "Wightman, Touvron and Jegou (2021), ResNet Strikes Back"

    network_name: str = bench.option("resnet18.a1_in1k", "Name of the timm network")
    pretrained: bool = bench.option(True, "Initialize from the pretrained weights on the Hugging Face hub")
    enlarge: float = bench.option(1.0, "Factor by which the input images are resized", gt=0)
    rate: float = bench.option(1e-3, "Peak learning rate of AdamW", gt=0)
    head_rate: float = bench.option(1e-2, "Peak learning rate of AdamW for the new classification head", gt=0)

    network: nn.Sequential = bench.fitted()

    def _create_timm_network(self, task: bench.Task, pretrained: bool) -> Any:
        if find_spec("timm") is None:
            raise bench.Skip(
                f"network_name={self.network_name!r} requires timm: install the project with its [timm] extra"
            )
        return timm.create_model(
            self.network_name, pretrained, in_chans=task.shape[0], num_classes=task.classes
        )

    def build(self, task: bench.Task) -> None:
        resize = nn.Identity() if self.enlarge == 1 else nn.Upsample(scale_factor=self.enlarge, mode="bilinear")
        layers = OrderedDict(
            standardize=Standardize(task.shape[0]), resize=resize, net=self._create_timm_network(task, False)
        )
        self.network = nn.Sequential(layers)

    def create_optimizers(self, network: nn.Module) -> list[Optimizer]:
        timm_network: Any = self.network[-1]
        head_parameters = list(timm_network.get_classifier().parameters())
        backbone_parameters = [
            weight for weight in network.parameters() if not any(weight is other for other in head_parameters)
        ]
        parameter_groups = [
            {"params": backbone_parameters, "lr": self.rate},
            {"params": head_parameters, "lr": self.head_rate},
        ]
        return [torch.optim.AdamW(parameter_groups, weight_decay=0.05, fused=True)]

    def fit(self, context: bench.Context) -> None:
        if self.pretrained:
            self.network[-1].load_state_dict(self._create_timm_network(context.task, True).state_dict())
        self.train_classifier(context, self.network)

    def module(self) -> nn.Module:
        return self.network

    def caveat(self) -> str | None:
        if not self.pretrained:
            return None
        return (
            f"The classifier is initialized from {self.network_name}. If this dataset derives from its "
            "pretraining set, as Tiny-ImageNet derives from ImageNet, it may have been trained on the "
            "evaluation images."
        )
