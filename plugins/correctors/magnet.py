"""MagNet's reformer."""

from torch import Tensor

import bench

from .. import citations
from ..parts.reformer import Reformer


class MagNet(bench.Corrector):
    """The predicted class of the image's reconstruction by a denoising autoencoder."""

    name = "magnet"
    paper = citations.MAGNET

    reformer: Reformer = bench.shared()

    def reconstruct(self, images: Tensor, classifier: bench.Classifier) -> Tensor:
        return self.reformer.reconstruct_images(images)
