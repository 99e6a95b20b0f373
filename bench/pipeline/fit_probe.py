"""Probes a plugin's `fit`, by running it on few images with few training steps."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..api.context import Attacked, Context
from ..api.interfaces import Fittable
from ..api.training import BatchSource, Schedule, Trainer, Updates
from ..cache.probe_outputs import ProbeOutputs
from ..cache.write_protection import RefusedWriteError, refuse_writes
from ..core.progress import Progress
from ..core.seeding import use_seed
from ..data.split import Split
from .execution_context import ExecutionContext
from .probing import perturb_images

_SAMPLE_SIZES = (64, 1024)
"""The numbers of images that are tried before the whole split."""
_TRAINING_STEP_COUNT = 3


@dataclass(frozen=True, eq=False)
class _RecordingSplit(Split):
    """A split that records its slices, whose bounds a small sample would otherwise hide."""

    requests: list[Any] = field(default_factory=list)

    def __getitem__(self, index: slice | Tensor) -> Self:
        if isinstance(index, slice):
            self.requests.append(repr(index))
        return super().__getitem__(index)


@dataclass(frozen=True)
class _TruncatedTrainer(Trainer):
    """A training loop that records its arguments, ends after a few steps, and has no checkpoints."""

    requests: list[Any] = field(default_factory=list)

    def train_modules(
        self,
        data: BatchSource,
        modules: Sequence[nn.Module],
        optimizers: Sequence[Optimizer],
        step: Callable[..., Updates],
        epochs: float,
        batch_size: int,
        schedule: Schedule,
        capturable: bool,
    ) -> None:
        self.requests.append([epochs, batch_size, [float(schedule(index / 16)) for index in range(16)]])
        steps_per_epoch = max(1, len(data) // batch_size)
        super().train_modules(
            data, modules, optimizers, step, _TRAINING_STEP_COUNT / steps_per_epoch, batch_size, schedule, False
        )

    def _save_checkpoint(self, *arguments: Any, **keywords: Any) -> None:
        pass

    def _load_checkpoint(self, *arguments: Any, **keywords: Any) -> int:
        return 0


def _sample_split(split: Split, image_count: int | None, requests: list[Any]) -> Split:
    """Return about `image_count` images of `split` with every class, or all of them if that is None."""
    if image_count is not None:
        count_per_class = math.ceil(image_count / split.task.classes)
        indices = [(split.labels == label).nonzero()[:count_per_class, 0] for label in split.labels.unique()]
        split = split[torch.cat(indices).sort().values]
    return _RecordingSplit(
        **{item.name: getattr(split, item.name) for item in fields(split)}, requests=requests
    )


def probe_fit(
    execution_context: ExecutionContext,
    build_plugin: Callable[[], Fittable],
    create_context: Callable[..., Context],
) -> dict[str, Any]:
    """Fit the plugin that `build_plugin` returns on a sample, and return its state and what it requested.

    A larger sample is tried if `fit` raises an exception or gives NaN. `create_context` takes the plugin and
    the functions that attack a split and create a trainer.
    """

    def fit_sample(image_count: int | None) -> dict[str, Any]:
        plugin, requests = build_plugin(), list[Any]()

        def attack_split(label: str, split: Split) -> Iterator[Attacked]:
            requests.append([label, len(split)])
            for images, labels in split.batches():
                yield Attacked(
                    images, perturb_images(images), labels, torch.ones_like(labels, dtype=torch.bool)
                )

        trainer = _TruncatedTrainer(
            execution_context.store,
            "",
            plugin.seed,
            execution_context.device,
            Progress(quiet=True),
            "",
            requests,
        )
        context = create_context(plugin, attack_split, lambda: trainer)
        context = replace(
            context,
            training=_sample_split(context.training, image_count, requests),
            tuning=_sample_split(context.tuning, image_count, requests),
        )
        with use_seed(plugin.seed), torch.enable_grad(), refuse_writes():
            plugin.fit(context)
        return {"state": plugin.get_state(), "requests": requests, "parts": list(plugin.get_parts())}

    for image_count in _SAMPLE_SIZES:
        try:
            values = fit_sample(image_count)
        except RefusedWriteError:
            raise
        except Exception, SystemExit:
            continue
        if not ProbeOutputs.flatten_values(values, execution_context.device).has_nan():
            return values
    return fit_sample(None)
