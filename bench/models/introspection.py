"""Infers a network's layers and properties by tracing a forward pass over a few images."""

import copy
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from itertools import dropwhile, pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from ..core import precision
from ..core.errors import InputError, format_exception
from ..core.hashing import hash_tensors
from ..core.task import Task
from .preprocessing import ModelAdapter

HookPoint = tuple[str, Literal["input", "output"]]
"""A module name, and whether the module's input or output is read."""


class ModelInfo(BaseModel, frozen=True):
    """The layers and the properties of a network, as `inspect_model` infers them."""

    task: Task
    """The task, with the network's layers and stages."""
    hook_points: dict[str, HookPoint]
    """The hook point of each layer, keyed by layer name."""
    logits: str
    """The name of the module whose output is the logits: "" for the network, unless it ends in a softmax."""
    fusable_pairs: list[tuple[str, str]]
    """The module names of each convolution and of the batch norm that can be fused into it."""
    channels_last: bool
    """Whether the network returns the same output in the channels-last memory format."""
    adapter: ModelAdapter
    """The input normalization and the output selection."""
    weights: str
    """The digest of the weights."""
    signature: list[list[float]]
    """A subset of the logits of fixed images, which distinguishes different networks with equal weights."""


class _ForwardCall(NamedTuple):
    name: str
    module: nn.Module
    input: Any
    output: Tensor


@torch.no_grad()
def inspect_model(
    network: nn.Module,
    images: Tensor,
    task: Task,
    adapter: ModelAdapter | None = None,
    class_names: Sequence[str] = (),
) -> ModelInfo:
    """Trace `network` on `images` normalized by `adapter`, and return its `ModelInfo`.

    `class_names` are matched to the network's outputs if their counts differ. Raise `InputError` if the network
    is not a deterministic classifier for `task`.
    """
    adapter = adapter or ModelAdapter()
    adapter.check_channels(task.shape[0])
    images = adapter.normalize_inputs(images)
    try:
        calls, output = _trace_forward(network, images)
    except Exception as error:
        raise InputError(
            f"the model fails on images of shape {task.shape}: {format_exception(error)}"
        ) from error
    if not isinstance(output, Tensor) or output.ndim != 2 or len(output) != len(images):
        actual = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
        raise InputError(
            f"the model returns {actual} for {len(images)} images; "
            f"expected a tensor of shape ({len(images)}, class count)"
        )
    adapter = adapter.match_outputs(
        output.shape[1], class_names or [str(label) for label in range(task.classes)]
    )
    if not output.isfinite().all():
        non_finite_count = int((~output.isfinite()).sum())
        raise InputError(f"the model returns {non_finite_count} values that are not finite; check its weights")

    def preserves_output(run_variant: Callable[[nn.Module], Tensor]) -> bool:
        try:
            return torch.allclose(run_variant(copy.deepcopy(network)), output, rtol=1e-3, atol=1e-3)
        except RuntimeError:
            return False

    if not preserves_output(lambda model_copy: torch.cat([model_copy(half) for half in images.chunk(2)])):
        raise InputError("the model's output is random, or depends on the batch, even in evaluation mode")
    fusable_pairs = [
        (first.name, second.name)
        for first, second in pairwise(calls)
        if type(first.module) is nn.Conv2d and type(second.module) is nn.BatchNorm2d
        if second.input is first.output and second.module.running_mean is not None
    ]
    layer_calls = [call for call in calls if call.name]
    hook_points: dict[str, HookPoint] = {
        "input": ("", "input"),
        **{call.name: (call.name, "output") for call in layer_calls},
    }
    shapes = {"input": images.shape} | {call.name: call.output.shape for call in layer_calls}
    if first_conv := next((call for call in calls if isinstance(call.module, nn.Conv2d)), None):
        hook_points["first-conv"], shapes["first-conv"] = (first_conv.name, "output"), first_conv.output.shape
    if head_calls := [
        call for call in calls if isinstance(call.module, nn.Linear | nn.Conv2d) and call.input is not None
    ]:
        hook_points["penultimate"], shapes["penultimate"] = (
            (head_calls[-1].name, "input"),
            head_calls[-1].input.shape,
        )
    layers = {name: tuple(shape[1:]) for name, shape in shapes.items()}
    return ModelInfo(
        task=task.model_copy(update={"layers": layers, "stages": _find_stages(layer_calls)}),
        hook_points=hook_points,
        logits=_find_logits_module(calls, output),
        fusable_pairs=fusable_pairs
        if preserves_output(lambda model_copy: fuse_batch_norm(model_copy, fusable_pairs)(images))
        else [],
        channels_last=preserves_output(
            lambda model_copy: precision.move_to_device(model_copy, images.device)(
                precision.to_channels_last(images)
            )
        ),
        adapter=adapter,
        weights=hash_weights(network),
        signature=network(adapter.normalize_inputs(make_probe_images(task.shape, images.device)))[
            :2, :16
        ].tolist(),
    )


def make_probe_images(shape: tuple[int, int, int], device: torch.device) -> Tensor:
    """Return four noise images of `shape` on `device`. Their values must be identical in every version."""
    return torch.from_numpy(np.random.RandomState(0).randint(256, size=(4, *shape))).to(device) / 255


def hash_weights(network: nn.Module) -> str:
    """Return the digest of the parameters and the buffers of `network`."""
    return hash_tensors({**dict(network.named_buffers()), **network.state_dict()})


def fuse_batch_norm(network: nn.Module, fusable_pairs: Iterable[tuple[str, str]]) -> nn.Module:
    """Fuse each batch norm in `fusable_pairs` into its convolution in place, and return `network` frozen."""
    for convolution, batch_norm in fusable_pairs:
        fused = fuse_conv_bn_eval(network.get_submodule(convolution), network.get_submodule(batch_norm))  # type: ignore[type-var, arg-type]
        network.set_submodule(convolution, fused)
        network.set_submodule(batch_norm, nn.Identity())
    return precision.freeze_module(network)


def _trace_forward(network: nn.Module, images: Tensor) -> tuple[list[_ForwardCall], Any]:
    """Run `network` on `images`, and return the module calls in order of completion, and the output.

    Only modules that run exactly once and return one row per image are included.
    """
    calls: list[_ForwardCall] = []
    module_names = {module: name for name, module in network.named_modules()}

    def record_call(module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        calls.append(_ForwardCall(module_names[module], module, inputs[0] if inputs else None, output))

    with ExitStack() as hooks:
        for module in module_names:
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_hook(record_call))
        output = network(images.clone())
    call_counts = Counter(call.name for call in calls)
    single_calls = (call for call in calls if call_counts[call.name] == 1 and isinstance(call.output, Tensor))
    return [call for call in single_calls if call.output.ndim > 1 and len(call.output) == len(images)], output


def _find_stages(calls: list[_ForwardCall]) -> tuple[str, ...]:
    """Return the last layer at each resolution or, for a transformer, the last block of each depth quarter."""
    block_groups: dict[str, list[str]] = defaultdict(list)
    for call in calls:
        parent = call.name.rpartition(".")[0]
        if call.output.ndim == 3 and any(True for _ in call.module.children()):
            block_groups[f"{parent} {type(call.module).__name__}"].append(call.name)
    if len(blocks := max(block_groups.values(), key=len, default=[])) > 1:
        return tuple(dict.fromkeys(blocks[-(-quarter * len(blocks) // 4) - 1] for quarter in (1, 2, 3, 4)))
    calls_after_preprocessing = dropwhile(lambda call: not any(True for _ in call.module.parameters()), calls)
    feature_map_calls = (
        call for call in calls_after_preprocessing if call.output.ndim == 4 and min(call.output.shape[2:]) > 1
    )
    last_layer_by_size = {call.output.shape[2:]: call.name for call in feature_map_calls}
    call_order = [call.name for call in calls]
    return tuple(sorted(last_layer_by_size.values(), key=call_order.index))


def _find_logits_module(calls: list[_ForwardCall], output: Tensor) -> str:
    """Return the name of the module whose output is the logits, or "" for the network's own output.

    Raise `InputError` if `output` holds probabilities and no module in `calls` returns their logits: attack
    gradients vanish on probabilities, and scores such as energy require unnormalized logits.
    """
    ones = output.new_ones(len(output))
    is_probabilities = bool((output >= 0).all()) and torch.allclose(output.sum(1), ones, atol=1e-3)
    is_log_probabilities = torch.allclose(output.exp().sum(1), ones, atol=1e-4)
    if not (is_probabilities or is_log_probabilities):
        return ""
    for call in calls:
        if call.name and call.output.shape == output.shape:
            normalized = call.output.softmax(1) if is_probabilities else call.output.log_softmax(1)
            if torch.allclose(normalized, output, atol=1e-5):
                return call.name
    if is_probabilities:
        raise InputError("the model returns probabilities, which weaken attacks; remove its final softmax")
    return ""
