"""SID: a second classifier takes a wavelet transform as input, and a small network compares the logits.

It is supervised: the small network is trained to separate adversarial images from clean and noisy ones. As in
the authors' code, the four bands are stacked and not averaged.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
lazy import pywt

import bench

from ..toolkit.attack_examples import AttackExamplesMixin
from ..toolkit.classifier_training import ClassifierTrainingMixin
from ..toolkit.networks import build_conv_net
from ..toolkit.size_limit import MaxImageSizeMixin


class Wavelet(nn.Module):
    """One level of the periodic sym17 transform: four bands per channel, at half the size."""

    rows: Tensor
    columns: Tensor

    def __init__(self, height: int, width: int) -> None:
        super().__init__()
        for name, side in (("rows", height), ("columns", width)):
            filter_matrices = np.stack(pywt.dwt(np.eye(side), "sym17", mode="periodization", axis=0))
            self.register_buffer(name, torch.from_numpy(filter_matrices).float())

    def forward(self, images: Tensor) -> Tensor:
        return torch.einsum("aih,nchw,bjw->ncabij", self.rows, images, self.columns).flatten(1, 3)


class WaveletNet(ClassifierTrainingMixin, MaxImageSizeMixin, bench.Part):
    """A classifier of the images' wavelet bands."""

    name = "wavelet-net"
    needs_classifier = False

    width: int = bench.option(64, "Number of channels in the first stage", ge=1)

    network: nn.Sequential = bench.fitted()

    def build(self, task: bench.Task) -> None:
        channels, height, width = task.shape
        band_shape = (4 * channels, (height + 1) // 2, (width + 1) // 2)
        self.network = nn.Sequential(
            Wavelet(height, width), build_conv_net(band_shape, task.classes, self.width)
        )

    def fit(self, context: bench.Context) -> None:
        self.check_image_size(context.task)
        self.train_classifier(context, self.network, input_transform=self.network[0])


class Sid(AttackExamplesMixin, bench.Detector):
    """A network's log-odds of an attack, given the logits of the classifier and of a wavelet classifier."""

    name = "sid"
    paper = (
        "Tian et al. (2021), Detecting Adversarial Examples from Sensitivity Inconsistency "
        "of Spatial-Transform Domain"
    )

    steps: int = bench.option(300, "Number of training steps of the comparison network", ge=1)
    both: bool = bench.option(
        False, "Use both logit vectors, sorted by the classifier's logits, instead of their difference"
    )
    dual: WaveletNet = bench.shared()

    head: nn.Sequential = bench.fitted()

    def build(self, task: bench.Task) -> None:
        input_size = task.classes * (1 + self.both)
        self.head = nn.Sequential(
            nn.BatchNorm1d(input_size), nn.Linear(input_size, 64), nn.ReLU(), nn.Linear(64, 1)
        )

    def _compute_head_inputs(self, images: Tensor, classifier: bench.Classifier) -> Tensor:
        """Return the inputs of `head` for `images`: the two networks' logit difference, or both if `both`."""
        primary_logits, dual_logits = classifier(images), self.dual.network(images)
        if not self.both:
            return primary_logits - dual_logits
        return torch.cat(
            [logits.gather(1, primary_logits.argsort(dim=1)) for logits in (primary_logits, dual_logits)], dim=1
        )

    def fit(self, context: bench.Context) -> None:
        benign, adversarial = self.collect_examples(
            context, lambda images: self._compute_head_inputs(images, context.classifier)
        )
        optimizer = torch.optim.AdamW(self.head.parameters(), 5e-3, weight_decay=0.1)

        def train_step(*_: Tensor) -> bench.Updates:
            batch = torch.cat([group[torch.randint(len(group), (64,))] for group in (benign, adversarial)])
            benign_logits, adversarial_logits = self.head(batch).float().chunk(2)
            yield (
                (functional.softplus(benign_logits) + functional.softplus(-adversarial_logits)).mean(),
                [optimizer],
            )

        context.train(
            [self.head],
            [optimizer],
            train_step,
            epochs=1,
            batch_size=1,
            data=bench.InMemory(torch.arange(self.steps)),
        )

    def score(self, images: Tensor, classifier: bench.Classifier) -> Tensor:
        return self.head(self._compute_head_inputs(images, classifier))[:, 0]
