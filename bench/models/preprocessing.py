"""Adapts a user's network to the dataset by normalizing its inputs and selecting its outputs."""

from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec

import torch
from pydantic import BaseModel
from torch import Tensor
lazy from timm.data import ImageNetInfo
lazy from torchvision.models import ResNet18_Weights

from ..core.errors import InputError

_IMAGENET_CLASS_COUNT = 1000


class ModelAdapter(BaseModel, frozen=True):
    """The input normalization and the output selection of a network."""

    mean: list[float] = [0.0]
    """The mean that is subtracted from the images: one value, or one per channel."""
    std: list[float] = [1.0]
    """The standard deviation that the images are divided by: one value, or one per channel."""
    outputs: list[int] | None = None
    """The network's output index for each class of the dataset, or None to use all outputs in order."""

    def normalize_inputs(self, images: Tensor) -> Tensor:
        """Return `(images - mean) / std`."""
        if self.mean == [0.0] and self.std == [1.0]:
            return images
        mean, std = (
            _get_constant(tuple(values), images.dtype, images.device)[:, None, None]
            for values in (self.mean, self.std)
        )
        return (images - mean) / std

    def select_outputs(self, logits: Tensor) -> Tensor:
        """Return the columns of `logits` that `outputs` lists, or all of them if `outputs` is None."""
        if self.outputs is None:
            return logits
        return logits.index_select(1, _get_constant(tuple(self.outputs), torch.int64, logits.device))

    def check_channels(self, channel_count: int) -> None:
        """Raise `InputError` unless `mean` and `std` each have 1 or `channel_count` values."""
        for name, values in (("mean", self.mean), ("std", self.std)):
            if len(values) not in (1, channel_count):
                raise InputError(
                    f"--{name} has {len(values)} values, but the images have {channel_count} channels"
                )

    def match_outputs(self, output_count: int, class_names: Sequence[str]) -> ModelAdapter:
        """Return an adapter that maps each of `class_names` to a logit index below `output_count`.

        Raise `InputError` if a class has no distinct index.
        """
        outputs = self.outputs
        if outputs is None and output_count == len(class_names):
            return self
        if outputs is None:
            index_by_name = _map_output_names(output_count, class_names)
            if unmatched_names := [name for name in class_names if _normalize_name(name) not in index_by_name]:
                raise InputError(
                    f"the model has {output_count} outputs, but the data has {len(class_names)} classes, "
                    f"and '{unmatched_names[0]}' names no output. Set the output indices with --outputs, "
                    "or name the class directories by output index or, for ImageNet, by WordNet ID (with timm) "
                    "or class name"
                )
            outputs = [index_by_name[_normalize_name(name)] for name in class_names]
        if (
            len(set(outputs)) != len(outputs)
            or len(outputs) != len(class_names)
            or max(outputs) >= output_count
        ):
            raise InputError(
                f"--outputs must be {len(class_names)} distinct indices from 0 to {output_count - 1}, "
                f"one per class; got {outputs}"
            )
        return self.model_copy(update={"outputs": outputs})


@cache
@torch.inference_mode(False)
def _get_constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return `values` as a tensor that is created once, since a copy to `device` synchronizes with the host."""
    return torch.tensor(values, dtype=dtype, device=device)


def _normalize_name(name: str) -> str:
    return str(int(name)) if name.isdecimal() else name.lower().replace("_", " ")


def _map_output_names(output_count: int, class_names: Sequence[str]) -> dict[str, int]:
    # Class names 0, 1, 2, ... are dataset labels, not indices into a model with a different output count.
    is_sequential = {_normalize_name(name) for name in class_names} == set(map(str, range(len(class_names))))
    index_by_name = {} if is_sequential else {str(index): index for index in range(output_count)}
    if output_count == _IMAGENET_CLASS_COUNT:
        name_lists = [ResNet18_Weights.DEFAULT.meta["categories"]]
        if find_spec("timm"):
            name_lists.append(ImageNetInfo().label_names())
        index_by_name |= {
            _normalize_name(name): index for name_list in name_lists for index, name in enumerate(name_list)
        }
    return index_by_name
