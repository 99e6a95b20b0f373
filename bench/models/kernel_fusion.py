"""Fuses each convolution with its bias, residual sum and ReLU into one cuDNN kernel, for attack gradients.

On a GPU these passes are limited by memory bandwidth, and each separate operation reads and writes the whole
feature map. `torch.compile` fuses them too, but compiling takes longer than most attacks.
"""

import copy
import operator
from typing import Any

import torch
from torch import Tensor, fx, nn

_RELU_TARGETS = {torch.relu, torch.relu_, nn.functional.relu, "relu", "relu_"}
_ADD_TARGETS = {operator.add, torch.add, "add"}
_RELATIVE_TOLERANCE = 0.05
"""The largest error of the fused network's logits, relative to their norm, that bfloat16 can explain."""


class _ConvolutionReluFunction(torch.autograd.Function):
    """`relu(convolution(inputs) + residual)`, differentiable with respect to `inputs` and `residual`."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, residual: Tensor | None, layer: nn.Conv2d) -> Tensor:
        geometry: Any = layer.stride, layer.padding, layer.dilation, layer.groups
        if residual is None:
            outputs = torch.cudnn_convolution_relu(inputs, layer.weight, layer.bias, *geometry)
        else:
            outputs = torch.cudnn_convolution_add_relu(inputs, layer.weight, residual, 1, layer.bias, *geometry)
        ctx.layer = layer
        ctx.save_for_backward(inputs, outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (inputs, outputs), layer = ctx.saved_tensors, ctx.layer
        gradient = torch.ops.aten.threshold_backward(gradients[0], outputs, 0)
        geometry = layer.stride, layer.padding, layer.dilation, False, (0, 0), layer.groups
        input_gradient, _, _ = torch.ops.aten.convolution_backward(
            gradient, inputs, layer.weight, None, *geometry, (True, False, False)
        )
        return input_gradient, gradient if ctx.needs_input_grad[1] else None, None


class _ConvolutionRelu(nn.Module):
    def __init__(self, layer: nn.Conv2d) -> None:
        super().__init__()
        self.layer = copy.deepcopy(layer).to(torch.bfloat16)

    def forward(self, inputs: Tensor, residual: Tensor | None = None) -> Tensor:
        inputs = inputs.to(torch.bfloat16, memory_format=torch.channels_last)
        if residual is not None:
            residual = residual.to(torch.bfloat16, memory_format=torch.channels_last)
        return _ConvolutionReluFunction.apply(inputs, residual, self.layer)


@torch.no_grad()
def fuse_convolution_relu(network: nn.Module, inputs: Tensor) -> nn.Module | None:
    """Return a form of the frozen `network` with fused bfloat16 convolutions, for use under autocast.

    Return None if `network` cannot be traced, or if the two forms disagree on the batch `inputs`.
    """
    try:
        fused_network = _rewrite_graph(network)
        with torch.autocast(inputs.device.type, torch.bfloat16):
            actual = fused_network(inputs.clone())
    except Exception:  # Tracing runs the user's code on proxies, which can raise anything.
        return None
    expected = network(inputs.clone())
    return fused_network if (actual - expected).norm() <= _RELATIVE_TOLERANCE * expected.norm() else None


def _rewrite_graph(network: nn.Module) -> nn.Module:
    """Trace `network`, and replace each convolution that a ReLU follows, directly or after a sum."""
    traced: Any = fx.symbolic_trace(network)

    def get_module_type(node: Any) -> type | None:
        return type(traced.get_submodule(node.target)) if node.op == "call_module" else None

    def is_fusable(node: Any) -> bool:
        if get_module_type(node) is not nn.Conv2d or len(node.users) != 1:
            return False
        layer = traced.get_submodule(node.target)
        return layer.groups == 1 and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)

    for node in list(traced.graph.nodes):
        if get_module_type(node) in (nn.Identity, nn.Dropout):
            node.replace_all_uses_with(node.args[0])
            traced.graph.erase_node(node)
    for index, relu in enumerate(list(traced.graph.nodes)):
        is_function = relu.op in ("call_function", "call_method") and relu.target in _RELU_TARGETS
        if not (is_function or get_module_type(relu) is nn.ReLU):
            continue
        source, residuals, replaced = relu.args[0], [], [relu]
        if source.target in _ADD_TARGETS and len(source.users) == 1 and len(source.all_input_nodes) == 2:
            replaced.append(source)
            source, *residuals = sorted(source.all_input_nodes, key=is_fusable, reverse=True)
        if is_fusable(source):
            traced.add_submodule(
                name := f"fused_{index}", _ConvolutionRelu(traced.get_submodule(source.target))
            )
            with traced.graph.inserting_before(relu):
                relu.replace_all_uses_with(traced.graph.call_module(name, (source.args[0], *residuals)))
            for node in [*replaced, source]:
                traced.graph.erase_node(node)
    traced.recompile()
    return traced.eval()
