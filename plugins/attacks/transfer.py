"""A black-box attack with access to the training data but not to the classifier."""

from torch import Tensor, nn

import bench

from ..parts.auxiliary_classifiers import SubstituteClassifier
from ..toolkit.classifier_training import augment_images
from .gradient_sign import Pgd


class Transfer(Pgd):
    """Momentum sign steps on shifted images against a substitute model only, with the budget of pgd."""

    name = "transfer"
    paper = "Xie et al. (2019), Improving Transferability of Adversarial Examples with Input Diversity"
    batch_independent = False  # the random shifts are drawn per batch
    random_start = False
    momentum = 0.9

    targeted = False
    steps = 20
    substitute: SubstituteClassifier = bench.shared()

    def get_gradient_network(self, classifier: bench.Classifier) -> nn.Module:
        return nn.Sequential(_RandomShift(), self.substitute.network)


class _RandomShift(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return augment_images(images.float(), flip=False)
