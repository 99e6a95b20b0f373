"""Loads `timm:NAME` and `torchvision:NAME` networks with the hub's normalization and image size."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

from torch import nn
lazy import timm
lazy from torchvision import models

from ..core.errors import InputError, format_unknown_name
from ..data.transforms import ImageFormat
from .preprocessing import ModelAdapter
from .weights import Weights, strip_wrapper_prefixes

HubLoader = Callable[[str, Weights | None], tuple[nn.Module, ModelAdapter, ImageFormat]]
"""A function that loads a network by name. If it receives the user's weights, it downloads none."""


def _create_for_weights(state_dict: Weights, create_network: Callable[..., Any]) -> Any:
    """Return a network from `create_network` whose output count matches the last layer in `state_dict`."""
    network = create_network()
    name, head = list(network.state_dict().items())[-1]
    class_count = len(strip_wrapper_prefixes(network, state_dict).get(name, head))
    return network if class_count == len(head) else create_network(num_classes=class_count)


def _load_timm_model(name: str, state_dict: Weights | None) -> tuple[nn.Module, ModelAdapter, ImageFormat]:
    if find_spec("timm") is None:
        raise InputError(f"--model timm:{name} requires timm: install the project with its [timm] extra")

    if ":" not in name and not timm.is_model(name):
        raise InputError(format_unknown_name("timm model", name, timm.list_models()))
    create_network = partial(timm.create_model, name)
    network = (
        create_network(pretrained=True)
        if state_dict is None
        else _create_for_weights(state_dict, create_network)
    )
    preprocessing = network.pretrained_cfg
    channels, height, width = preprocessing["input_size"]
    return (
        network,
        ModelAdapter(mean=preprocessing["mean"], std=preprocessing["std"]),
        ImageFormat((height, width), channels),
    )


def _load_torchvision_model(
    name: str, state_dict: Weights | None
) -> tuple[nn.Module, ModelAdapter, ImageFormat]:
    if name not in (model_names := models.list_models(models)):
        raise InputError(format_unknown_name("torchvision model", name, model_names))
    weights, create_network = models.get_model_weights(name).DEFAULT, partial(models.get_model, name)
    network = (
        create_network(weights=weights)
        if state_dict is None
        else _create_for_weights(state_dict, create_network)
    )
    preprocessing = weights.transforms()
    return (
        network,
        ModelAdapter(mean=preprocessing.mean, std=preprocessing.std),
        ImageFormat((preprocessing.crop_size[0],) * 2, 3),
    )


HUB_LOADERS: dict[str, HubLoader] = {"timm": _load_timm_model, "torchvision": _load_torchvision_model}
"""The loader of each hub, keyed by its prefix in `--model`."""
