"""G-AD: `min_z |x - G(z | d)|^2`, from an AC-GAN's generator, for the classifier's prediction d."""

from torch import Tensor

import bench

from .. import citations
from ..parts.ac_gan import AcGan
from ..toolkit.latent_search import LatentSearchMixin


class GAd(LatentSearchMixin, bench.Detector):
    """The squared error of the closest image that an AC-GAN generates for the predicted class."""

    name = "g-ad"
    paper = citations.AC_GAN

    gan: AcGan = bench.shared()

    def reconstruct(self, images: Tensor, classifier: bench.Classifier) -> Tensor:
        predictions = classifier(images).argmax(dim=1)
        return self.find_closest_images(
            self.gan.generate_images, self.gan.latent, images, predictions, self.gan.seed
        )

    def score(self, images: Tensor, classifier: bench.Classifier) -> Tensor:
        # At a minimum over z, the gradient with z held fixed is the gradient of the minimum.
        return (images - self.reconstruct(images, classifier)).square().sum(dim=(1, 2, 3))
