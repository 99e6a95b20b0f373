"""Loads a user-supplied classifier from a file, a hub or an in-memory module."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from ..cache.fingerprint import compute_fingerprint, get_library_version
from ..cache.module_loading import import_file
from ..cache.object_hashing import hash_object
from ..cache.observation import observe_files
from ..core import precision
from ..core.errors import InputError, format_exception, format_unknown_name
from ..core.hashing import hash_values
from ..core.seeding import use_seed
from ..core.user_paths import expand_user_path
from ..data.transforms import ImageFormat
from .hubs import HUB_LOADERS
from .introspection import hash_weights
from .preprocessing import ModelAdapter
from .weights import load_weights, read_weights


@dataclass(frozen=True)
class UserModel:
    """A user-supplied network with its digest and its preprocessing."""

    network: nn.Module
    """The frozen float32 network, which is never the object that the user passed."""
    digest: str
    """The digest of the network's code, its weights and its adapter."""
    adapter: ModelAdapter
    """The input normalization and the output selection."""
    image_format: ImageFormat
    """The input size and the channel count that the hub defines, if any."""
    has_user_code: bool
    """Whether the network is from a file or from memory, rather than from a hub."""


def is_user_model(model: str) -> bool:
    """Return whether `model` refers to a file or a hub, rather than to a model plugin."""
    return ":" in model or model.endswith(".py")


def is_model_file(model: str) -> bool:
    """Return whether `model` refers to a Python file, rather than to a hub or a model plugin."""
    return is_user_model(model) and model.partition(":")[0] not in HUB_LOADERS


def load_user_model(
    model: str | nn.Module, weights: Path | None, adapter_overrides: Mapping[str, Any] | None = None
) -> UserModel:
    """Load `model` with the optional `weights` file, and return it as a `UserModel`.

    `adapter_overrides` holds `ModelAdapter` fields that replace the hub's values.
    """
    state_dict = None if weights is None else read_weights(expand_user_path(weights))
    adapter, image_format = ModelAdapter(), ImageFormat()
    try:
        with use_seed(0):
            if isinstance(model, nn.Module):
                network = copy_frozen_model(model)
                code_digest = hash_object(network)
            elif is_model_file(model):
                network, code_digest = _load_model_file(model)
            else:
                hub, _, name = model.partition(":")
                network, adapter, image_format = HUB_LOADERS[hub](name, state_dict)
                code_digest = hash_values(model, get_library_version(hub))
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        name = type(model).__name__ if isinstance(model, nn.Module) else model
        raise InputError(f"--model {name} failed: {format_exception(error)}") from error
    if state_dict is not None:
        load_weights(network, state_dict, f"--weights {weights}")
    precision.freeze_module(network.float().cpu())
    adapter = adapter.model_copy(update=adapter_overrides)
    adapter_fields = [] if adapter == ModelAdapter() else [adapter.model_dump()]
    digest = hash_values(code_digest, hash_weights(network), *adapter_fields)
    return UserModel(network, digest, adapter, image_format, not isinstance(model, str) or is_model_file(model))


def copy_frozen_model(network: nn.Module) -> nn.Module:
    """Return a frozen float32 copy of `network`, without any data-parallel or `torch.compile` wrapper."""
    is_parallel = isinstance(network, nn.DataParallel | nn.parallel.DistributedDataParallel)
    unwrapped: Any = network.module if is_parallel else network
    return precision.freeze_module(copy.deepcopy(getattr(unwrapped, "_orig_mod", unwrapped)).float())


def _load_model_file(model: str) -> tuple[nn.Module, str]:
    file, _, name = model.rpartition(":")
    if not file.endswith(".py"):
        raise InputError(f"--model {model}: expected a name, timm:NAME, torchvision:NAME or FILE.py:FACTORY")
    if not expand_user_path(file).is_file():
        raise InputError(f"--model {model}: no such file {file}")
    module = import_file(Path(file))
    if not hasattr(module, name):
        callable_names = [key for key, value in vars(module).items() if callable(value)]
        raise InputError(f"{file}: {format_unknown_name('factory', name, callable_names)}")
    with observe_files() as observation:
        network = getattr(module, name)()
    if not isinstance(network, nn.Module):
        raise InputError(f"--model {model} must return a torch.nn.Module, got {type(network).__name__}")
    fingerprint, data_digests = compute_fingerprint((module.__name__, name)), observation.list_data_digests()
    # Stored runs record this digest, and `export` and `report` compare it.
    return network, hash_values(fingerprint, data_digests) if data_digests else fingerprint
