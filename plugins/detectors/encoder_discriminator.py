"""The encoder/discriminator CNN's discriminator as a detector."""

from torch import Tensor

import bench

from .. import citations
from ..parts.invariant_cnn import InvariantCnn


class EncoderDiscriminator(bench.Detector):
    """The log-odds of the discriminator that the encoder/discriminator CNN was trained against."""

    name = "encoder-discriminator"
    paper = citations.ENCODER

    cnn: InvariantCnn = bench.shared()

    def score(self, images: Tensor, classifier: bench.Classifier) -> Tensor:
        return self.cnn.compute_attack_logit(images)
