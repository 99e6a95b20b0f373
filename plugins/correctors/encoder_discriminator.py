"""The encoder/discriminator CNN as a corrector."""

from torch import Tensor

import bench

from .. import citations
from ..parts.invariant_cnn import InvariantCnn


class EncoderDiscriminator(bench.Corrector):
    """The class that the encoder/discriminator CNN predicts for the image."""

    name = "encoder-discriminator"
    paper = citations.ENCODER

    cnn: InvariantCnn = bench.shared()

    def correct(self, images: Tensor, classifier: bench.Classifier) -> Tensor:
        logits: Tensor = self.cnn.network(images)
        return logits
