"""A CNN whose encoder is trained to map adversarial images to the features of clean images.

The classifier's loss is `a CE(x) + (1 - a) CE(x') - b log D(E(x'))`, where x' is untargeted FGSM, E the layers
up to the insertion point, and D a discriminator that is trained to distinguish E(x) from E(x').
"""

import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

import bench

from .. import citations
from ..toolkit.budgets import get_fgsm_budget
from ..toolkit.classifier_training import augment_images, fit_standardization, should_flip
from ..toolkit.layers import Standardize, build_conv_block, compute_stem_stride
from ..toolkit.muon import create_muon_and_adam
from ..toolkit.size_limit import MaxImageSizeMixin


def _run_fgsm(network: Callable[[Tensor], Tensor], images: Tensor, labels: Tensor, budget: float) -> Tensor:
    """Return `images` after one untargeted FGSM step of size `budget` against `network` and `labels`."""
    images = images.detach().requires_grad_()
    (gradient,) = torch.autograd.grad(bench.log_odds(network(images).float(), labels).sum(), images)
    return (images.detach() - budget * gradient.sign()).clamp(0, 1)


class InvariantCnn(MaxImageSizeMixin, bench.Part):
    """Five convolutions and three linear layers, trained on FGSM against a discriminator of their features."""

    name = "invariant-cnn"
    paper = citations.ENCODER
    fitted_on = ("fgsm",)

    width: int = bench.option(
        32, "Number of channels in the first two convolutions; the next three have twice as many", ge=1
    )
    stride: int | None = bench.option(
        None, "Stride of the first convolution; by default 1 for images up to 32 pixels per side", ge=1
    )
    insertion: Literal["early", "late"] = bench.option(
        "late", "Discriminator input: the first (early) or second (late) pooling layer"
    )
    alpha: float = bench.option(
        0.5, "Weight of the clean loss; alpha 1 with beta 0 is standard training", ge=0, le=1
    )
    beta: float = bench.option(0.1, "Weight of the discriminator term; 0 is adversarial training", ge=0)
    levels: int | None = bench.option(
        None, "Step size of online FGSM in 8-bit levels; by default the budget of fgsm", ge=1, le=255
    )
    examples: Literal["anew", "fixed"] = bench.option(
        "anew", "Attack this network during training (anew), or the run's classifier once with its fgsm (fixed)"
    )
    paired: float = bench.option(
        1.0, "Fraction of each batch that is paired with an adversarial image", gt=0, le=1
    )
    epochs: float = bench.option(8.0, "Number of training epochs", gt=0)
    batch_size: int = bench.option(128, "Number of clean images per training step", ge=2)
    optimizer: Literal["rmsprop", "muon"] = bench.option(
        "rmsprop", "RMSprop, as in the paper, or Muon with AdamW"
    )
    rate: float = bench.option(1e-3, "Peak learning rate of RMSprop or AdamW", gt=0)
    augment: bool = bench.option(
        True, "Augment with shifts and horizontal flips; the paper uses no augmentation"
    )
    flip: bool | None = bench.option(None, "Augment with horizontal flips; by default only for color images")

    network: nn.Sequential = bench.fitted()
    discriminator: nn.Sequential = bench.fitted()

    @property
    def needs_classifier(self) -> bool:
        return self.examples == "fixed"

    def build(self, task: bench.Task) -> None:
        (channels, *sides), width = task.shape, self.width
        stride = self.stride or compute_stem_stride(task.shape)
        early_positions, late_positions = (
            -(-sides[0] // (k * stride)) * -(-sides[1] // (k * stride)) for k in (2, 4)
        )
        layers: OrderedDict[str, nn.Module] = OrderedDict(
            standardize=Standardize(channels),
            conv1=build_conv_block(channels, width, 2 * stride + 1, stride),
            conv2=build_conv_block(width, width),
            early=nn.MaxPool2d(2, ceil_mode=True),
            conv3=build_conv_block(width, 2 * width),
            conv4=build_conv_block(2 * width, 2 * width),
            conv5=build_conv_block(2 * width, 2 * width),
            late=nn.MaxPool2d(2, ceil_mode=True),
            fc1=nn.Sequential(nn.Flatten(), nn.Linear(2 * width * late_positions, 8 * width), nn.ReLU()),
            fc2=nn.Sequential(nn.Linear(8 * width, 8 * width), nn.ReLU()),
            fc3=nn.Linear(8 * width, task.classes),
        )
        self.network = nn.Sequential(layers)
        feature_count = width * early_positions if self.insertion == "early" else 2 * width * late_positions
        self.discriminator = nn.Sequential(
            nn.Flatten(), nn.Linear(feature_count, 4 * width), nn.ReLU(), nn.Linear(4 * width, 1)
        )

    def get_layers_through(self, layer: str) -> nn.Sequential:
        """Return the layers of `network` up to and including `layer`."""
        names = [name for name, _ in self.network.named_children()]
        return nn.Sequential(*list(self.network)[: names.index(layer) + 1])

    def compute_attack_logit(self, images: Tensor) -> Tensor:
        """Return the discriminator's log-odds that each of `images` is adversarial."""
        return self.discriminator(self.get_layers_through(self.insertion)(images))[:, 0]

    def _create_optimizers(self, module: nn.Module) -> list[torch.optim.Optimizer]:
        if self.optimizer == "muon":
            return create_muon_and_adam(module, 0.03, self.rate)
        return [torch.optim.RMSprop(module.parameters(), self.rate, alpha=0.9, weight_decay=1e-4, foreach=True)]

    def _build_image_pairs(self, context: bench.Context) -> bench.InMemory:
        """Return the training images of `context` and their FGSM images as uint8, stacked as channels."""
        batches = context.attacked("fgsm", context.training)
        pairs = [(torch.cat([batch.sources, batch.images], dim=1) * 255).round().byte() for batch in batches]
        return bench.InMemory(torch.cat(pairs), context.training.labels.to(context.device))

    def fit(self, context: bench.Context) -> None:
        self.check_image_size(context.task)
        fit_standardization(self.network, context)
        encoder = self.get_layers_through(self.insertion)
        head = self.network[len(encoder) :]
        budget = self.levels / 255 if self.levels else get_fgsm_budget(context.task)
        network_optimizers, discriminator_optimizers = (
            self._create_optimizers(self.network),
            self._create_optimizers(self.discriminator),
        )
        is_fixed, flip = self.examples == "fixed", should_flip(self.flip, context.task.shape[0])

        def train_step(images: Tensor, labels: Tensor) -> bench.Updates:
            images = images / 255 if is_fixed else images
            images = augment_images(images, flip) if self.augment else images
            if is_fixed:
                images, adversarial_images = images.chunk(2, dim=1)
            if self.alpha == 1 and self.beta == 0:
                yield functional.cross_entropy(self.network(images).float(), labels), network_optimizers
                return
            pair_count = math.ceil(self.paired * len(images))
            if not is_fixed:
                adversarial_images = _run_fgsm(
                    self.network.eval(), images[:pair_count], labels[:pair_count], budget
                )
                self.network.train()
            split_sizes = [len(images), pair_count]
            features = encoder(torch.cat([images, adversarial_images[:pair_count]]))
            clean_logits, adversarial_logits = self.discriminator(features.detach()).float().split(split_sizes)
            yield (
                functional.softplus(clean_logits).mean() + functional.softplus(-adversarial_logits).mean(),
                discriminator_optimizers,
            )
            clean_loss, adversarial_loss = (
                functional.cross_entropy(logits, labels[: len(logits)])
                for logits in head(features).float().split(split_sizes)
            )
            invariance_loss = functional.softplus(self.discriminator(features[len(images) :]).float()).mean()
            yield (
                self.alpha * clean_loss + (1 - self.alpha) * adversarial_loss + self.beta * invariance_loss,
                network_optimizers,
            )

        modules = [self.network, self.discriminator]
        context.train(
            modules,
            [*network_optimizers, *discriminator_optimizers],
            train_step,
            epochs=self.epochs,
            batch_size=self.batch_size,
            data=self._build_image_pairs(context) if is_fixed else None,
        )
