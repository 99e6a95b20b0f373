"""Small classifiers that are trained independently of the target model. Each name has its own seed."""

import torch
from torch import Tensor, nn
from torch.nn import functional

import bench

from ..toolkit.budgets import get_pgd_budget
from ..toolkit.classifier_training import ClassifierTrainingMixin
from ..toolkit.networks import build_conv_net


class AuxiliaryClassifier(ClassifierTrainingMixin, bench.Part):
    """The network of the AC-GAN discriminator, trained as a standard classifier."""

    name = "plain-net"
    needs_classifier = False

    width: int = bench.option(64, "Number of channels in the first stage", ge=1)

    network: nn.Sequential = bench.fitted()

    def build(self, task: bench.Task) -> None:
        self.network = build_conv_net(task.shape, task.classes, self.width)

    def fit(self, context: bench.Context) -> None:
        self.train_classifier(context, self.network)


class _DownsampledClassifier(AuxiliaryClassifier):
    """A classifier that downsamples large images, so that its cost is independent of the image size."""

    side: int = bench.option(
        32, "Maximum input side in pixels; larger images are downsampled by average pooling", ge=4
    )

    def build(self, task: bench.Task) -> None:
        channels, height, width = task.shape
        factor = -(-max(height, width) // self.side)
        downsample = nn.AvgPool2d(factor, ceil_mode=True) if factor > 1 else nn.Identity()
        downsampled_shape = (channels, -(-height // factor), -(-width // factor))
        self.network = nn.Sequential(downsample, build_conv_net(downsampled_shape, task.classes, self.width))

    def fit(self, context: bench.Context) -> None:
        downsample, network = self.network
        self.train_classifier(context, network, preprocess=downsample)


class SubstituteClassifier(_DownsampledClassifier):
    """The attacker's substitute classifier, from which adversarial images are transferred."""

    name = "substitute-net"
    width = 32
    epochs = 3.0


class NoiseAugmentedClassifier(_DownsampledClassifier):
    """A classifier that is trained with Gaussian noise of any standard deviation up to the budget of PGD."""

    name = "noisy-net"

    def perturb_batch(self, network: nn.Module, images: Tensor, labels: Tensor, task: bench.Task) -> Tensor:
        noise_std = get_pgd_budget(task) * torch.rand(len(images), 1, 1, 1, device=images.device)
        return (images + noise_std * torch.randn_like(images)).clamp(0, 1)


class RobustClassifier(_DownsampledClassifier):
    """A classifier that is adversarially trained with single-step attacks at the budget of PGD."""

    name = "robust-net"
    paper = "de Jorge et al. (2022), Make Some Noise: Reliable and Efficient Single-Step Adversarial Training"

    def perturb_batch(self, network: nn.Module, images: Tensor, labels: Tensor, task: bench.Task) -> Tensor:
        # The step is not projected back onto the budget, which prevents catastrophic overfitting.
        budget = get_pgd_budget(task)
        noisy = (images + budget * (2 * torch.rand_like(images) - 1)).requires_grad_()
        (gradient,) = torch.autograd.grad(functional.cross_entropy(network(noisy).float(), labels), noisy)
        return (noisy.detach() + budget * gradient.sign()).clamp(0, 1)
