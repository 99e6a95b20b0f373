"""Resolves the user's dataset and model, without decoding the dataset."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from ..data.resolver import DatasetReference, resolve_dataset
from ..data.torch_dataset import resolve_torch_dataset
from ..data.transforms import ImageFormat
from ..models.user_model import UserModel, is_user_model, load_user_model
from .suite import Suite


@dataclass(frozen=True)
class RunInputs:
    """The dataset reference, the image format to decode to, and the user's model if there is one."""

    dataset: DatasetReference
    image_format: ImageFormat
    user_model: UserModel | None


def load_suite_model(suite: Suite, module: nn.Module | None = None) -> UserModel | None:
    """Load `module` if set, otherwise `suite.model`. Return None if the latter names a model plugin."""
    if module is None and not is_user_model(suite.model):
        return None
    adapter_options = {
        key: value for key in ("mean", "std", "outputs") if (value := getattr(suite, key)) is not None
    }
    return load_user_model(suite.model if module is None else module, suite.weights, adapter_options)


def resolve_inputs(
    suite: Suite, download_directory: Path, dataset: Any = None, module: nn.Module | None = None
) -> RunInputs:
    """Return the inputs of `suite`. `dataset` and `module`, if set, override `suite.data` and `suite.model`."""
    dataset_reference = (
        resolve_dataset(suite.data, download_directory) if dataset is None else resolve_torch_dataset(dataset)
    )
    user_model = load_suite_model(suite, module)
    model_format = user_model.image_format if user_model else ImageFormat()
    return RunInputs(
        dataset_reference, ImageFormat(suite.image_size or model_format.size, model_format.channels), user_model
    )
