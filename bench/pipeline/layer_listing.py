"""Implements `bench layers`, which lists the layer names that plugins can read from a classifier."""

import torch

from ..api.plugin_loading import build_plugin
from ..config.inputs import load_suite_model
from ..core import precision
from ..core.errors import InputError, format_exception
from ..core.task import Task
from ..models.introspection import inspect_model, make_probe_images
from .experiment import Experiment
from .sample_selection import open_dataset

CPU = torch.device("cpu")


def list_layers(experiment: Experiment, read_data: bool) -> Task:
    """Return the task, with its layers, of the model of `experiment`, without training it.

    If `read_data` is false and a user model or `--size` defines the image size, the dataset is not loaded.
    """
    suite = experiment.plan.suite
    user_model = None if read_data else load_suite_model(suite)
    if user_model and (image_size := suite.image_size or user_model.image_format.size):
        input_channels = next(
            (
                module.in_channels
                for module in user_model.network.modules()
                if isinstance(module, torch.nn.Conv2d)
            ),
            3,
        )
        images = make_probe_images(
            shape := (user_model.image_format.channels or input_channels, *image_size), CPU
        )
        try:
            class_count = user_model.network(images).shape[1]
        except Exception as error:
            raise InputError(
                f"the model fails on images of shape {shape}: {format_exception(error)}"
            ) from error
        return inspect_model(user_model.network, images, Task(shape=shape, classes=class_count)).task
    if user_model:
        raise InputError("layer shapes depend on the image size, which is unknown: give --size or --data")
    data, user_model = (
        open_dataset(experiment.execution_context, experiment.get_inputs()),
        experiment.get_inputs().user_model,
    )
    images = make_probe_images(data.task.shape, CPU)
    if user_model:
        return inspect_model(user_model.network, images, data.task, user_model.adapter, data.class_ids).task
    assert experiment.plan.model is not None
    model = experiment.plan.model
    parts = {name: build_plugin(part, 0, data.task, {}, CPU) for name, part in model.get_parts().items()}
    return inspect_model(
        precision.freeze_module(build_plugin(model, 0, data.task, parts, CPU).module()), images, data.task
    ).task
