"""The outputs of a probe, in a form that can be stored and compared within rounding errors."""

import platform
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

_SAME_PLATFORM_TOLERANCE, _OTHER_PLATFORM_TOLERANCE = 1e-6, 1e-3


def _describe_platform(device: torch.device) -> str | None:
    """Return the settings that determine rounding on `device`, or None if it may vary between calls."""
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{platform.node()} {capability} {torch.get_num_threads()}" if device.type == "cpu" else None


@dataclass(frozen=True)
class ProbeOutputs:
    """The numbers and the other values that a probe returned, keyed by their dotted path."""

    tensors: dict[str, Tensor]
    texts: dict[str, str]
    platform: str | None

    @classmethod
    def flatten_values(cls, values: Mapping[str, Any], device: torch.device) -> Self:
        """Return the leaves of the nested `values`, which were computed on `device`."""
        outputs = cls({}, {}, _describe_platform(device))
        for name, value in values.items():
            outputs._add_value(name, value)
        return outputs

    def _add_value(self, path: str, value: Any) -> None:
        match value:
            case Tensor():
                self.tensors[path] = value.detach().cpu().clone(memory_format=torch.contiguous_format)
            case float() | np.floating() | np.ndarray():
                self._add_value(path, torch.from_numpy(np.array(value, dtype=np.float64)))
            case nn.Module():
                self._add_value(path, value.state_dict())
            case Mapping():
                for key, item in value.items():
                    self._add_value(f"{path}.{key!r}", item)
            case list() | tuple() if value and all(isinstance(item, float) for item in value):
                self._add_value(path, np.array(value))
            case list() | tuple():
                self._add_value(path, dict(enumerate(value)))
            case _:
                self.texts[path] = repr(value)

    def has_nan(self) -> bool:
        """Return whether any number is NaN."""
        return any(bool(tensor.isnan().any()) for tensor in self.tensors.values())

    def find_difference(self, other: Self) -> str | None:
        """Return the path of a value that differs in `other` by more than a rounding error, or None."""
        is_same_platform = self.platform is not None and self.platform == other.platform
        tolerance = _SAME_PLATFORM_TOLERANCE if is_same_platform else _OTHER_PLATFORM_TOLERANCE
        for path in self.tensors | other.tensors:
            if not _are_tensors_close(self.tensors.get(path), other.tensors.get(path), tolerance):
                return path
        paths = self.texts | other.texts
        return next((path for path in paths if self.texts.get(path) != other.texts.get(path)), None)


def _are_tensors_close(expected: Tensor | None, actual: Tensor | None, tolerance: float) -> bool:
    """Return whether the tensors are equal within `tolerance`, relative to each value and to a typical one."""
    if expected is None or actual is None or (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return False
    if not expected.is_floating_point():
        return expected.equal(actual)
    magnitudes = expected[expected.isfinite() & (expected != 0)].abs()
    scale = float(magnitudes.median()) if len(magnitudes) else 0.0
    return torch.allclose(actual, expected, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
