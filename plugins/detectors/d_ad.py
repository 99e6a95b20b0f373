"""D-AD: `-log D(x) - log p_D(d | x)`, from an AC-GAN's discriminator, for the classifier's prediction d."""

from collections.abc import Iterator
from typing import Literal

import torch
from torch import Tensor

import bench

from .. import citations
from ..parts.ac_gan import AcGan, FeatureAcGan


def compute_discriminator_log_probs(
    gan: AcGan, images: Tensor, classifier: bench.Classifier
) -> tuple[Tensor, Tensor]:
    """Return `log D(x)` and `log p_D(d | x)` of `gan` for `images`, where `classifier` predicts d."""
    real_log_prob, class_log_probs = gan.discriminate(images, classifier)
    return real_log_prob, class_log_probs.gather(1, classifier(images).argmax(dim=1, keepdim=True))[:, 0]


class DAd(bench.Detector):
    """An AC-GAN discriminator's negative log-probability that the image is real and of the predicted class."""

    name = "d-ad"
    paper = citations.AC_GAN

    terms: Literal["both", "source", "class"] = bench.option(
        "both", "Terms of the score: both, only the source term or only the class term"
    )
    gan: AcGan = bench.shared()

    def score(self, images: Tensor, classifier: bench.Classifier) -> Tensor:
        real_log_prob, class_log_prob = compute_discriminator_log_probs(self.gan, images, classifier)
        return -{"both": real_log_prob + class_log_prob, "source": real_log_prob, "class": class_log_prob}[
            self.terms
        ]

    def illustrate(self, samples: bench.Samples, classifier: bench.Classifier) -> Iterator[bench.Scatter]:
        """Yield the paper's Figure 3: PCA plots of adversarial `samples` and their source and target class."""
        if self.terms != "both" or (pair := samples.pair()) is None:
            return
        source, target = pair.names
        images = {source: pair.source, target: pair.target, f"{source} attacked into {target}": pair.attacked}
        inputs = {name: self.gan.transform_inputs(group, classifier) for name, group in images.items()}
        yield bench.Scatter("PCA of the discriminator's inputs", _compute_pca_projection(inputs))
        features = {name: self.gan.discriminator[:-1](group) for name, group in inputs.items()}
        yield bench.Scatter("PCA of the discriminator's last features", _compute_pca_projection(features))


def _compute_pca_projection(groups: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return each of `groups` projected onto the first two principal components of their union."""
    points = torch.cat([group.flatten(1) for group in groups.values()])
    points = points - points.mean(dim=0)
    # PCA uses the Gram matrix, since there are far fewer images than features.
    eigenvalues, eigenvectors = torch.linalg.eigh((points @ points.T).double())
    projection = (eigenvectors * eigenvalues.clamp(min=0).sqrt()).flip(1)[:, :2]
    return dict(zip(groups, projection.split([len(group) for group in groups.values()]), strict=True))


class DAdL1(DAd):
    """D-AD with an AC-GAN of the classifier's first-convolution features."""

    name = "d-ad-l1"

    layer: str = bench.option("first-conv", "Classifier layer whose features the GAN models")
    gan: FeatureAcGan = bench.shared("layer")
