"""Selection of the device, numerical precision and memory format. `float32_mode` overrides a caller's."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .errors import InputError
from .winograd import WinogradMode


def resolve_device(name: str) -> torch.device:
    """Return the device `name`. Raise `InputError` if it is unusable."""
    try:
        device = torch.device(name)
        torch.zeros(1, dtype=torch.float64, device=device).item()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise InputError(f"cannot compute on the device '{name}': {error}") from None
    return device


def select_device(name: str) -> torch.device:
    """Return `resolve_device(name)`, and configure the process for that device."""
    device = resolve_device(name)
    if device.type == "cuda":
        # Predictions and scores must be computed in float32. Setting `fp32_precision` instead would make
        # torch.export raise, because it reads `allow_tf32`.
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cudnn.deterministic = True
    if platform.libc_ver()[0] == "glibc":
        # By default glibc releases each large allocation to the kernel, so the next batch page-faults again.
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 1 << 29)
        libc.mallopt(mmap_threshold, 1 << 27)
    return device


def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` multiplies bfloat16 natively. Emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def get_precision_name(device: torch.device) -> str:
    """Return the name of the dtype that training and attack gradients use on `device`."""
    return "bfloat16" if has_bfloat16(device) else "float32"


def fast(device: torch.device) -> AbstractContextManager[object]:
    """Return a context with the fastest arithmetic on `device` that is accurate enough for gradients.

    It is meant for training and for attack gradients.
    """
    if has_bfloat16(device):
        return torch.autocast(device.type, torch.bfloat16)
    return WinogradMode() if device.type == "cpu" else nullcontext()


class _Float32ActivationMode(TorchFunctionMode):
    """A context that computes tanh and sigmoid in float32.

    In bfloat16, tanh(3.5) and sigmoid(6.5) round to exactly 1, so their gradients would be zero.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and func in (torch.tanh, torch.sigmoid, Tensor.tanh, Tensor.sigmoid):
            args = (args[0].float(), *args[1:])
        return func(*args, **kwargs or {})


@contextmanager
def use_gradient_precision(device: torch.device) -> Iterator[None]:
    """Enter `fast(device)` with float32 tanh and sigmoid, for a network that was not trained under `fast`."""
    with fast(device), _Float32ActivationMode() if has_bfloat16(device) else nullcontext():
        yield


def to_channels_last(images: Tensor) -> Tensor:
    """Return `images` in channels-last memory format."""
    return images.contiguous(memory_format=torch.channels_last)


def _pad_single_column(layer: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    """Return `inputs[0]`, with a column of zeros appended if it is one pixel wide and `layer` is training.

    In bfloat16, oneDNN (torch 2.14) returns invalid values in the weight gradient of a strided layer for such
    an input. The padding prevents that and does not change the output.
    """
    return nn.functional.pad(inputs[0], (0, 1)) if layer.training and inputs[0].shape[-1] == 1 else inputs[0]


def move_to_device(module: nn.Module, device: torch.device, channels_last: bool = True) -> nn.Module:
    """Move `module` to `device` and return it. If `channels_last`, convert its convolutions to that format."""
    module.to(device)
    for layer in module.modules() if channels_last else ():
        if not isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            continue
        is_strided = type(layer) is nn.Conv2d and layer.stride[1] == 2 and layer.padding_mode == "zeros"
        if is_strided and layer.kernel_size[1] % 2 and layer.kernel_size[1] > 1 and layer.weight.requires_grad:
            layer.register_forward_pre_hook(_pad_single_column)
        if layer.kernel_size == (1, 1) and layer.stride != (1, 1) and layer.in_channels < 16:
            # In channels-last format, oneDNN (torch 2.14) computes an incorrect weight gradient for this layer.
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
        else:
            layer.weight.data = layer.weight.data.to(memory_format=torch.channels_last)
    return module


def freeze_module(module: nn.Module) -> nn.Module:
    """Set `module` to evaluation mode, disable its parameter gradients and return it."""
    return module.eval().requires_grad_(False)
