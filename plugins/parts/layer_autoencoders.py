"""Autoencoders that reduce the classifier's layers to a few dimensions, for ADA.

Each is trained on `CE(h_post(decode(encode(h))), y) + |h - decode(encode(h))|^2`, with the classifier fixed.
"""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

import bench

from .. import citations
from ..toolkit.classifier_training import fit_standardization
from ..toolkit.layers import Standardize, get_feature_map_shape, to_feature_map

_MAX_MAP_SIDE = 8
"""Larger feature maps are average-pooled to this number of positions per side."""


class Autoencoder(nn.Module):
    def __init__(self, shape: tuple[int, ...], latent_size: int, hidden_size: int) -> None:
        super().__init__()
        channels, height, width = get_feature_map_shape(shape)
        pooled_shape = (channels, min(height, _MAX_MAP_SIDE), min(width, _MAX_MAP_SIDE))
        input_size = pooled_shape[0] * pooled_shape[1] * pooled_shape[2]
        self.scale = Standardize(channels)
        pool = nn.Identity() if pooled_shape[1:] == (height, width) else nn.AdaptiveAvgPool2d(pooled_shape[1:])
        self.encoder = nn.Sequential(
            pool,
            nn.Flatten(),
            nn.Linear(input_size, hidden_size),
            nn.GELU(),
            nn.Linear(hidden_size, latent_size),
        )
        self.decoder = nn.Sequential(
            nn.Linear(latent_size, hidden_size),
            nn.GELU(),
            nn.Linear(hidden_size, input_size),
            nn.Unflatten(1, pooled_shape),
        )

    def encode_features(self, features: Tensor) -> Tensor:
        """Return the latent vectors of `features`."""
        latents: Tensor = self.encoder(self.scale(to_feature_map(features)))
        return latents

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the reconstruction of `features`, and its mean squared error in standardized units per
        channel.
        """
        target = to_feature_map(features)
        decoded = functional.interpolate(self.decoder(self.encode_features(features)).float(), target.shape[2:])
        reconstruction = self.scale.mean + self.scale.deviation * decoded
        reconstruction = (
            reconstruction[..., 0].transpose(1, 2)
            if features.ndim == 3
            else reconstruction.reshape(features.shape)
        )
        return reconstruction.to(features.dtype), functional.mse_loss(decoded, self.scale(target))


class LayerAutoencoders(bench.Part):
    """One autoencoder per layer, whose latent vector preserves what the classifier's later layers need."""

    name = "layer-codes"
    paper = citations.AC_GAN

    layers: list[str] | None = bench.option(
        None, "Layers to encode; by default the second and third stages and the penultimate layer"
    )
    code: int = bench.option(16, "Dimension of each latent vector", ge=1)
    hidden: int = bench.option(256, "Width of the hidden layers", ge=1)
    weight: float = bench.option(1.0, "Weight of the squared error relative to the cross-entropy", ge=0)
    epochs: float = bench.option(1.0, "Number of training epochs per layer", gt=0)
    batch_size: int = bench.option(64, "Number of images per training step", ge=2)

    autoencoders: dict[str, Autoencoder] = bench.fitted()

    def build(self, task: bench.Task) -> None:
        names = self.layers or [*task.stages[1:3], "penultimate"]
        self.autoencoders = {
            name: Autoencoder(task.get_layer_shape(name), self.code, self.hidden) for name in names
        }

    def fit(self, context: bench.Context) -> None:
        for layer, autoencoder in self.autoencoders.items():
            fit_standardization(
                autoencoder, context, partial(self._extract_feature_map, context.classifier, layer)
            )
            optimizer = torch.optim.AdamW(autoencoder.parameters(), 2e-3, fused=True)
            train_step = partial(self._train_step, context.classifier, layer, optimizer)
            context.train(
                [autoencoder], [optimizer], train_step, epochs=self.epochs, batch_size=self.batch_size
            )

    @staticmethod
    def _extract_feature_map(classifier: bench.Classifier, layer: str, images: Tensor) -> Tensor:
        return to_feature_map(classifier.features(images, layer))

    def _train_step(
        self,
        classifier: bench.Classifier,
        layer: str,
        optimizer: torch.optim.Optimizer,
        images: Tensor,
        labels: Tensor,
    ) -> bench.Updates:
        errors = []

        def reconstruct_features(features: Tensor) -> Tensor:
            reconstruction, error = self.autoencoders[layer](features)
            errors.append(error)
            return reconstruction

        logits = classifier.substitute(images, layer, reconstruct_features)
        yield functional.cross_entropy(logits.float(), labels) + self.weight * errors[0], [optimizer]

    def compute_logits_and_latents(
        self, images: Tensor, classifier: bench.Classifier
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the logits of `classifier` for `images` and each layer's latent vectors, in float64."""
        logits, features = classifier.read(images, list(self.autoencoders))
        return logits.double(), {
            name: autoencoder.encode_features(features[name]).double()
            for name, autoencoder in self.autoencoders.items()
        }
