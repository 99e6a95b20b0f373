"""An auxiliary-classifier GAN (Odena et al., 2017), on images or on a layer of the classifier."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import bench

from .. import citations
from ..toolkit import published_networks
from ..toolkit.classifier_training import ClassifierTrainingMixin, augment_images, fit_standardization
from ..toolkit.layers import Standardize, get_feature_map_shape, to_feature_map
from ..toolkit.networks import Generator, Shape, build_conv_net
from ..toolkit.size_limit import MaxImageSizeMixin

_REAL_LABEL = 0.9
"""The smoothed label of a real image."""


class AcGan(ClassifierTrainingMixin, MaxImageSizeMixin, bench.Part):
    """A class-conditional generator, and a discriminator that predicts the source (real or generated) and the
    class.
    """

    name = "ac-gan"
    paper = citations.AC_GAN
    needs_classifier = False

    published: published_networks.Architecture | None = bench.option(
        None,
        "Use the paper's convolutional or residual networks, and Adam at a constant learning rate",
    )
    width: int = bench.option(64, "Number of channels in the discriminator's first stage", ge=1)
    generator_width: int = bench.option(32, "Number of channels in the generator's last stage", ge=1)
    latent: int = bench.option(50, "Dimension of the generator's latent vector", ge=1)
    generated: float = bench.option(0.25, "Number of generated images per real image", gt=0)
    generator_rate: float = bench.option(6e-3, "Peak learning rate of Adam for the generator", gt=0)
    real_weight: float = bench.option(2.0, "Weight of the discriminator's class loss on real images", ge=0)
    generated_weight: float = bench.option(
        0.2, "Weight of the discriminator's class loss on generated images", ge=0
    )

    classes: int = bench.fitted()
    generator: nn.Module = bench.fitted()
    discriminator: nn.Sequential = bench.fitted()

    def get_input_shape(self, task: bench.Task) -> Shape:
        """Return the per-image shape of the data that the GAN models for `task`."""
        return task.shape

    def transform_inputs(self, images: Tensor, classifier: Any) -> Tensor:
        """Return the representation of `images` that the GAN models."""
        return images

    def build(self, task: bench.Task) -> None:
        shape, self.classes = self.get_input_shape(task), task.classes
        input_size, output_count = self.latent + task.classes, 1 + task.classes
        if self.published:
            self.generator = published_networks.build_generator(self.published, input_size, shape)
            self.discriminator = published_networks.build_discriminator(self.published, shape, output_count)
        else:
            self.generator = Generator(input_size, shape, self.generator_width)
            self.discriminator = build_conv_net(shape, output_count, self.width)

    def generate_images(self, latents: Tensor, classes: Tensor) -> Tensor:
        """Return the images that the generator produces from `latents` for `classes`."""
        return self._run_generator(latents, classes).sigmoid()

    def _run_generator(self, latents: Tensor, classes: Tensor) -> Tensor:
        """Return the generator's unbounded float32 output for `latents` and `classes`."""
        condition = functional.one_hot(classes, self.classes)
        generated: Tensor = self.generator(torch.cat([latents, condition], dim=1))
        return generated.float()

    def discriminate(self, images: Tensor, classifier: bench.Classifier) -> tuple[Tensor, Tensor]:
        """Return `log D(x)` and every class's `log p_D(c | x)` for `images`, in float64 to avoid saturation."""
        outputs = self.discriminator(self.transform_inputs(images, classifier)).double()
        return functional.logsigmoid(outputs[:, 0]), outputs[:, 1:].log_softmax(dim=1)

    def create_optimizers(self, network: nn.Module) -> list[torch.optim.Optimizer]:
        if self.published:
            return [torch.optim.Adam(network.parameters(), self.rate, (0.5, 0.999), fused=True)]
        return super().create_optimizers(network)

    def fit(self, context: bench.Context) -> None:
        self.check_image_size(context.task)
        classifier = context.classifier if self.needs_classifier else None
        fit_standardization(
            self.discriminator, context, lambda images: self.transform_inputs(images, classifier)
        )
        generator_optimizer = torch.optim.Adam(
            self.generator.parameters(), self.generator_rate, (0.5, 0.999), fused=True
        )
        discriminator_optimizers = self.create_optimizers(self.discriminator)

        def compute_losses(outputs: Tensor, source_label: float, classes: Tensor) -> tuple[Tensor, Tensor]:
            source_loss = functional.binary_cross_entropy_with_logits(
                outputs[:, 0], torch.full_like(outputs[:, 0], source_label)
            )
            return source_loss, functional.cross_entropy(outputs[:, 1:], classes)

        def train_step(images: Tensor, labels: Tensor) -> bench.Updates:
            real = self.transform_inputs(augment_images(images, self.flip), classifier).float()
            fake_count = max(2, round(self.generated * len(real)))
            classes = torch.randint(self.classes, (fake_count,), device=real.device)
            fake = self.generate_images(torch.randn(fake_count, self.latent, device=real.device), classes)
            # Real and generated images share a batch; otherwise batch norm statistics alone would separate
            # them.
            outputs = self.discriminator.train()(torch.cat([real, fake.detach()])).float()
            real_source_loss, real_class_loss = compute_losses(outputs[: len(real)], _REAL_LABEL, labels)
            fake_source_loss, fake_class_loss = compute_losses(outputs[len(real) :], 0.0, classes)
            yield (
                real_source_loss
                + fake_source_loss
                + self.real_weight * real_class_loss
                + self.generated_weight * fake_class_loss,
                discriminator_optimizers,
            )
            # Only batch norm switches to its running statistics. Without dropout, the generator would learn to
            # fool a different network from the one that is trained to detect its images.
            for module in self.discriminator.modules():
                module.training = isinstance(module, nn.Dropout)
            source_loss, class_loss = compute_losses(self.discriminator(fake).float(), 1.0, classes)
            yield source_loss + class_loss, [generator_optimizer]

        modules = [self.discriminator, self.generator]
        context.train(
            modules,
            [*discriminator_optimizers, generator_optimizer],
            train_step,
            epochs=self.epochs,
            batch_size=self.batch_size,
            schedule=(lambda _: 1.0) if self.published else None,
            capturable=True,
        )


class FeatureAcGan(AcGan):
    """An AC-GAN that is trained on the features of one layer of the classifier."""

    name = "feature-ac-gan"
    needs_classifier = True

    layer: str = bench.option("first-conv", "Classifier layer whose features the GAN models")

    def get_input_shape(self, task: bench.Task) -> Shape:
        return get_feature_map_shape(task.get_layer_shape(self.layer))

    def transform_inputs(self, images: Tensor, classifier: Any) -> Tensor:
        return to_feature_map(classifier.features(images, self.layer))

    def generate_images(self, latents: Tensor, classes: Tensor) -> Tensor:
        standardization = self.discriminator[0]
        assert isinstance(standardization, Standardize)
        return standardization.mean + standardization.deviation * self._run_generator(latents, classes)
