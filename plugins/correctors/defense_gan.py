"""Defense-GAN: classify `G(argmin_z |x - G(z)|^2)`. The original searches from 10 starts for 200 steps."""

import torch
from torch import Tensor

import bench

from ..parts.wgan import Wgan
from ..toolkit.latent_search import LatentSearchMixin


class DefenseGan(LatentSearchMixin, bench.Corrector):
    """The predicted class of the closest image that an unconditional GAN generates."""

    name = "defense-gan"
    paper = "Samangouei, Kabkab and Chellappa (2018), Defense-GAN"

    candidates = 512
    gan: Wgan = bench.shared()

    def reconstruct(self, images: Tensor, classifier: bench.Classifier) -> Tensor:
        dummy_classes = torch.zeros(len(images), dtype=torch.long, device=images.device)
        return self.find_closest_images(
            lambda latents, _: self.gan.generate_images(latents),
            self.gan.latent,
            images,
            dummy_classes,
            self.seed,
        )
