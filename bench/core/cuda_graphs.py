"""Replays the step of a loop as a CUDA graph, which removes the cost of launching its kernels one by one."""

import time
import warnings
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

_MIN_HOST_FRACTION = 0.7
"""A step is captured if launching its kernels takes at least this fraction of its total time."""


class CapturedStep:
    """Calls `step(*inputs)`, through a CUDA graph where that is possible and faster.

    `step` must keep its state in tensors that it updates in place, and must take every value that changes
    between calls from `inputs`, whose shapes are constant: a replay repeats its kernels and runs no Python.
    The first call initializes libraries and optimizers, and the second is measured. A step that is not on a
    CUDA device, synchronizes with the host, or already keeps the device busy runs eagerly.
    """

    def __init__(self, step: Callable[..., None], device: torch.device) -> None:
        self._step, self._device = step, device
        self._call_count = 0
        self._graph: torch.cuda.CUDAGraph | None = None
        self._static_inputs: list[Tensor] = []

    @property
    def is_captured(self) -> bool:
        """Whether calls replay a graph."""
        return self._graph is not None

    def __call__(self, *inputs: Tensor) -> None:
        self._call_count += 1
        if self._graph is not None:
            for static_input, value in zip(self._static_inputs, inputs, strict=True):
                static_input.copy_(value)
            self._graph.replay()
        elif self._call_count == 2 and self._device.type == "cuda":
            with torch.cuda.device(self._device):
                if self._run_and_check_capturable(inputs):
                    self._capture_graph(inputs)
        else:
            self._step(*inputs)

    def _run_and_check_capturable(self, inputs: tuple[Tensor, ...]) -> bool:
        """Run the step eagerly, and return whether it is limited by the host and never synchronizes."""
        torch.cuda.synchronize()
        previous_mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as caught_warnings:
            torch.cuda.set_sync_debug_mode("warn")
            start = time.perf_counter()
            try:
                self._step(*inputs)
            finally:
                torch.cuda.set_sync_debug_mode(previous_mode)
        host_seconds = time.perf_counter() - start
        torch.cuda.synchronize()
        is_host_bound = host_seconds >= _MIN_HOST_FRACTION * (time.perf_counter() - start)
        return is_host_bound and not any("called a synchronizing" in str(w.message) for w in caught_warnings)

    def _capture_graph(self, inputs: tuple[Tensor, ...]) -> None:
        """Record the step's kernels without running them."""
        self._static_inputs = [value.clone() for value in inputs]
        graph = torch.cuda.CUDAGraph()
        # Unlike `torch.cuda.graph`, this keeps the allocator's cache, which the next batch needs again.
        with torch.cuda.stream(_get_capture_stream(torch.cuda.current_device())):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                self._step(*self._static_inputs)
            finally:
                graph.capture_end()
        self._graph = graph


@cache
def _get_capture_stream(device_index: int) -> torch.cuda.Stream:
    """Return one stream for all captures on a device, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device_index)
