"""ART's binary detectors: a second network separates adversarial images, or their features, from benign ones.

ART trains the network. Scoring runs it in torch, so that the score is differentiable and a guard does not
depend on ART.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional
lazy from art.defences.detector.evasion import BinaryInputDetector

import bench

from .. import citations
from ..toolkit.attack_examples import AttackExamplesMixin
from ..toolkit.layers import build_conv_block, downsample_features, get_feature_map_shape
from ..toolkit.size_limit import MaxImageSizeMixin
lazy from ..toolkit.art_bridge import create_trainable_estimator


class BinaryInput(AttackExamplesMixin, MaxImageSizeMixin, bench.Detector):
    """A small CNN's log-odds that the image is adversarial."""

    name = "binary-input"
    paper = citations.ART

    width: int = bench.option(16, "Number of channels in the first convolution", ge=1)
    epochs: int = bench.option(10, "Number of training epochs", ge=1)

    network: nn.Sequential = bench.fitted()

    def get_channel_count(self, task: bench.Task) -> int:
        return task.shape[0]

    def transform_inputs(self, images: Tensor, classifier: bench.Classifier) -> Tensor:
        """Return `images` minus their local mean, since the content hides the perturbation from a small CNN."""
        return images - functional.avg_pool2d(images, 3, 1, 1, count_include_pad=False)

    def build(self, task: bench.Task) -> None:
        channels, width = self.get_channel_count(task), self.width
        layers = (
            nn.BatchNorm2d(channels),
            build_conv_block(channels, width),
            build_conv_block(width, 2 * width, stride=2),
        )
        self.network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2 * width, 2))

    def fit(self, context: bench.Context) -> None:
        # BinaryActivationDetector is this class plus ART's feature extraction, which requires an nn.Sequential.
        self.check_image_size(context.task)
        benign, adversarial = self.collect_examples(
            context, lambda images: self.transform_inputs(images, context.classifier)
        )
        examples = torch.cat([benign, adversarial[torch.randint(len(adversarial), (len(benign),))]])
        one_hot_labels = functional.one_hot((torch.arange(len(examples)) >= len(benign)).long()).float()
        detector = BinaryInputDetector(
            create_trainable_estimator(self.network, examples.shape[1:], context.device)
        )
        detector.fit(
            examples.cpu().numpy(), one_hot_labels.numpy(), min(64, len(examples)), self.epochs, drop_last=True
        )

    def score(self, images: Tensor, classifier: bench.Classifier) -> Tensor:
        logits = self.network(self.transform_inputs(images, classifier))
        return logits[:, 1] - logits[:, 0]


class BinaryActivation(BinaryInput):
    """A small CNN's log-odds that the image is adversarial, from the features of one classifier layer."""

    name = "binary-activation"

    max_side = 1024
    layer: str | None = bench.option(
        None, "Classifier layer from which features are extracted; by default the second stage"
    )

    def get_channel_count(self, task: bench.Task) -> int:
        return get_feature_map_shape(task.get_layer_shape(self._get_layer_name(task)))[0]

    def transform_inputs(self, images: Tensor, classifier: bench.Classifier) -> Tensor:
        return downsample_features(classifier.features(images, self._get_layer_name(classifier.task)))

    def _get_layer_name(self, task: bench.Task) -> str:
        return self.layer or ["penultimate", *task.stages[:2]][-1]
