"""The AC-GAN paper's correction rule: the class under which the image is least atypical."""

from torch import Tensor

import bench

from .. import citations
from ..parts.ac_gan import AcGan, FeatureAcGan


class DAd(bench.Corrector):
    """The most probable class according to an AC-GAN's discriminator."""

    name = "d-ad"
    paper = citations.AC_GAN

    gan: AcGan = bench.shared()

    def correct(self, images: Tensor, classifier: bench.Classifier) -> Tensor:
        return self.gan.discriminate(images, classifier)[1]


class DAdL1(DAd):
    """The D-AD corrector with an AC-GAN of the classifier's first-convolution features."""

    name = "d-ad-l1"

    layer: str = bench.option("first-conv", "Classifier layer whose features the GAN models")
    gan: FeatureAcGan = bench.shared("layer")
