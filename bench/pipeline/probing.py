"""Probes of users' code: small, seeded computations that select the behavior of its cached results."""

import io
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any

import torch
from torch import Tensor

from ..api.component import Component
from ..cache.behaviors import BEHAVIOR_KIND, BehaviorSearch
from ..cache.path_ownership import PROJECT_PACKAGES
from ..cache.probe_outputs import ProbeOutputs
from ..cache.state_restoration import preserve_user_state
from ..core.seeding import use_seed
from ..data.split import Split
from .execution_context import ExecutionContext, Step
from .task_graph import Stage, request_entry

PROBE_IMAGE_COUNT = 16


def list_user_classes(plugin: Component) -> list[type]:
    """Return the classes of `plugin` and of its parts, with their bases, that this project does not define."""
    excluded_packages = {*PROJECT_PACKAGES, *sys.stdlib_module_names}
    return [
        *(base for base in type(plugin).__mro__ if base.__module__.partition(".")[0] not in excluded_packages),
        *(base for part in plugin.get_parts().values() for base in list_user_classes(part)),
    ]


def resolve_behavior(
    execution_context: ExecutionContext,
    key: str,
    title: str,
    run_probe: Callable[[], Mapping[str, Any]],
    classes: Iterable[type] = (),
) -> Stage[str]:
    """Return the key of the behavior of `key` that matches the values that `run_probe` returns.

    `title` names the code in the log. `isolate_probe` describes `classes`.
    """

    def run_isolated_probe() -> ProbeOutputs:
        with isolate_probe(classes):
            return ProbeOutputs.flatten_values(run_probe(), execution_context.device)

    key = execution_context.compute_key(resolve_behavior, key)
    search = BehaviorSearch(
        execution_context.store,
        key,
        run_isolated_probe,
        lambda reason: execution_context.progress.log(f"{title}: {reason}", "yellow"),
    )
    step = Step(BEHAVIOR_KIND, key, lambda _: None, f"probe {title}", behavior_search=search)
    return (yield from request_entry(step)).directory.name


@contextmanager
def isolate_probe(classes: Iterable[type]) -> Iterator[None]:
    """Seed the generators, and discard printed text and warnings.

    On exit, restore the state of `classes`, of their modules and of local modules, so that a value which the
    code memoizes during a probe does not reach a real step.
    """
    with (
        preserve_user_state(classes),
        use_seed(0),
        redirect_stdout(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


def perturb_images(images: Tensor) -> Tensor:
    """Return `images` with seeded noise of 8/255 in each pixel."""
    signs = torch.randn(images.shape, generator=torch.Generator().manual_seed(0)).sign()
    return (images * 255 + 8 * signs.to(images.device)).round().clamp(0, 255) / 255


def load_probe_images(split: Split, image_count: int = PROBE_IMAGE_COUNT) -> Tensor:
    """Return at most `image_count` images from `split`: clean ones, noisy ones, and blends of two."""
    images = split[: image_count // 2].load()[0]
    blends = (images + images.roll(1, 0)) / 2
    return torch.cat([images, perturb_images(images[::2]), perturb_images(blends[1::2])])


def probe_gradient(compute_values: Callable[[Tensor], Tensor], images: Tensor) -> Tensor | None:
    """Return the gradient of a weighted sum of `compute_values(images)`, or None if it has none."""
    with suppress(RuntimeError), torch.enable_grad():
        values = compute_values((images := images.clone().requires_grad_()).clone())
        weights = torch.rand(values.shape, generator=torch.Generator().manual_seed(0))
        return torch.autograd.grad(values, images, weights.to(values))[0]
    return None
