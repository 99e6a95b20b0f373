"""The encoder/discriminator CNN as a classifier."""

from collections.abc import Iterator

import torch
from torch import nn

import bench

from .. import citations
from ..parts.invariant_cnn import InvariantCnn


class EncoderDiscriminator(bench.Model):
    """A CNN trained so that a discriminator cannot separate its clean and adversarial features."""

    name = "encoder-discriminator"
    paper = citations.ENCODER

    cnn: InvariantCnn = bench.shared()

    def module(self) -> nn.Module:
        return self.cnn.network

    def illustrate(self, samples: bench.Samples, classifier: bench.Classifier) -> Iterator[bench.Grid]:
        """Yield the fifth convolution's feature maps for one image of `samples`, clean and adversarial."""
        for attack_label, batch in list(samples.attacked.items())[:1]:
            clean, adversarial = (
                self.cnn.get_layers_through("conv5")(images) for images in (batch.sources, batch.images)
            )
            relative_change = float((adversarial - clean).norm() / clean.norm())
            max_activation = torch.maximum(clean[0], adversarial[0]).amax(dim=(1, 2), keepdim=True) + 1e-6
            rows = {
                name: (maps[0] / max_activation)[:8, None]
                for name, maps in (("clean", clean), (attack_label, adversarial))
            }
            yield bench.Grid(
                f"conv5 activations, which the attack changes by {relative_change:.0%} of their L2 norm", rows
            )
