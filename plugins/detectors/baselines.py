"""The baselines that a useful detector must outperform."""

from torch import Tensor

import bench

from ..parts.auxiliary_classifiers import AuxiliaryClassifier


class Random(bench.Detector):
    """A random score per image, which gives chance-level detection."""

    name = "random"
    control = True

    def score(self, images: Tensor, classifier: bench.Classifier) -> Tensor:
        return bench.image_noise(images, self.seed)


class MaxSoftmax(bench.Detector):
    """The classifier's uncertainty: the negative log-odds of its predicted class."""

    name = "max-softmax"
    paper = (
        "Hendrycks and Gimpel (2017), A Baseline for Detecting Misclassified and Out-of-Distribution Examples"
    )
    control = True

    def score(self, images: Tensor, classifier: bench.Classifier) -> Tensor:
        logits = classifier(images)
        return -bench.log_odds(logits, logits.argmax(dim=1))


class AuxiliaryClassifierDetector(bench.Detector):
    """An auxiliary classifier's negative log-odds of the predicted class: D-AD without the GAN."""

    name = "second-opinion"
    control = True

    net: AuxiliaryClassifier = bench.shared()

    def score(self, images: Tensor, classifier: bench.Classifier) -> Tensor:
        return -bench.log_odds(self.net.network(images), classifier(images).argmax(dim=1))
