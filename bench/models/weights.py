"""Reads a user's weights file without executing any code in it."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from ..core.errors import InputError, format_exception

Weights = Mapping[str, Tensor]
"""A state dict, which maps names to tensors."""


def read_weights(path: Path) -> Weights:
    """Return the state dict in the safetensors or torch file `path`, which may nest it in a checkpoint."""
    try:
        state_dict: Any
        if path.suffix.lower() == ".safetensors":
            state_dict = safetensors.torch.load_file(path)
        else:
            state_dict = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(
            f"--weights {path} is corrupt, or contains more than tensors: save a state_dict"
        ) from None
    except Exception as error:
        raise InputError(f"--weights {path} cannot be read: {format_exception(error)}") from None
    for key in ("state_dict", "model_state_dict", "model", "net"):
        if isinstance(state_dict, Mapping) and isinstance(state_dict.get(key), Mapping):
            state_dict = state_dict[key]
    if not isinstance(state_dict, Mapping) or not all(
        isinstance(value, Tensor) for value in state_dict.values()
    ):
        raise InputError(
            f"--weights {path} must contain a state_dict of tensors, got a {type(state_dict).__name__}"
        )
    return state_dict


def strip_wrapper_prefixes(network: nn.Module, state_dict: Weights) -> Weights:
    """Return `state_dict` without the key prefixes of DataParallel and `torch.compile`, to match `network`."""
    for prefix in ("module.", "_orig_mod.", "module."):
        if state_dict.keys().isdisjoint(network.state_dict()):
            state_dict = {name.removeprefix(prefix): value for name, value in state_dict.items()}
    return state_dict


def load_weights(network: nn.Module, state_dict: Weights, source_name: str) -> None:
    """Load `state_dict` into `network`. On a mismatch, raise an `InputError` that names `source_name`."""
    try:
        network.load_state_dict(strip_wrapper_prefixes(network, state_dict))
    except RuntimeError as error:
        raise InputError(f"{source_name} do not fit the model: {' '.join(str(error).split())[:600]}") from None
