"""Training data for supervised detectors: adversarial images, versus clean and benign noisy images."""

from collections.abc import Callable

import torch
from torch import Tensor

import bench


class AttackExamplesMixin:
    attack: str = bench.option("fgsm", "Attack that generates the adversarial training examples")
    images: int = bench.option(
        1000, "Number of images to attack, taken from the tuning split and then the training split", ge=2
    )

    @torch.no_grad()
    def collect_examples(
        self, context: bench.Context, extract_features: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Return the outputs of `extract_features` for benign images and for adversarial images.

        Raise `Skip` if either group has fewer than 2 images.
        """
        benign, adversarial = [], []
        training_count = max(0, self.images - len(context.tuning))
        for split in (context.tuning[: self.images], context.training[:training_count]):
            for batch in context.attacked(self.attack, split):
                is_correct = context.classifier(batch.sources).argmax(dim=1) == batch.labels
                noise_std = (batch.images - batch.sources).square().mean(dim=(1, 2, 3), keepdim=True).sqrt()
                noisy = (batch.sources + noise_std * torch.randn_like(batch.sources)).clamp(0, 1)
                is_noisy_correct = context.classifier(noisy).argmax(dim=1) == batch.labels
                benign += [
                    extract_features(batch.sources)[is_correct],
                    extract_features(noisy)[is_correct & is_noisy_correct],
                ]
                adversarial.append(extract_features(batch.images)[is_correct & batch.success])
        examples = torch.cat(benign), torch.cat(adversarial)
        if min(map(len, examples)) < 2:
            raise bench.Skip(
                f"attack={self.attack!r} gave {len(examples[1])} adversarial and "
                f"{len(examples[0])} benign examples; training requires at least 2 of each"
            )
        return examples
