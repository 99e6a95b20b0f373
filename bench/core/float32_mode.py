"""Overrides a caller's numerical settings of torch, so that a guard computes as its run did."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

_backends: Any = torch.backends
_PRECISION_SETTINGS = {
    "cpu": (_backends.mkldnn.matmul, _backends.mkldnn.conv, _backends.mkldnn.rnn),
    "cuda": (_backends.cuda.matmul, _backends.cudnn.conv, _backends.cudnn.rnn),
}
"""The objects with an `fp32_precision`, by device type. Reading `allow_tf32` raises once that has been set."""


class _ProcessSettings:
    """Overrides the settings that have no thread-local form, until the last thread has released them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holder_count = 0
        self._restore_callbacks: list[Callable[[], None]] = []

    def acquire(self, device: torch.device) -> None:
        """Select float32 on `device`. A setting that already selects it is not written."""
        with self._lock:
            self._holder_count += 1
            if (dtype := torch.get_default_dtype()) != torch.float32:
                self._restore_callbacks.append(partial(torch.set_default_dtype, dtype))
                torch.set_default_dtype(torch.float32)
            for setting in _PRECISION_SETTINGS.get(device.type, ()):
                if (value := setting.fp32_precision) not in ("none", "ieee"):
                    self._restore_callbacks.append(partial(_restore_precision, setting, value))
                    setting.fp32_precision = "ieee"

    def release(self) -> None:
        """Restore the overridden settings, unless another thread still holds them."""
        with self._lock:
            self._holder_count -= 1
            while self._restore_callbacks and not self._holder_count:
                self._restore_callbacks.pop(0)()


def _restore_precision(setting: Any, value: str) -> None:
    setting.fp32_precision = "none"  # An inherited value must continue to follow its parent setting.
    if setting.fp32_precision != value:
        setting.fp32_precision = value


_process_settings = _ProcessSettings()


@contextmanager
def use_float32(device: torch.device) -> Iterator[None]:
    """Compute on `device` in float32, without autocast, TF32, inference mode or a default device."""
    with ExitStack() as stack:
        _process_settings.acquire(device)
        stack.callback(_process_settings.release)
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())  # Leaving inference mode enables gradients.
        for device_type in {"cpu", device.type}:
            if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        yield
