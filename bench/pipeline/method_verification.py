"""Verifies a user's fitted detector or corrector before any of its outputs is used."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from ..api.inference import apply_method
from ..core.errors import PluginError
from .batch_independence import check_batch_independence
from .execution_context import ExecutionContext, Step
from .fitting import FittedPlugin
from .probing import isolate_probe, list_user_classes, load_probe_images, resolve_behavior
from .target_model import TargetModel
from .task_graph import Stage, request_entry


def verify_method(
    execution_context: ExecutionContext, target_model: TargetModel, fitted: FittedPlugin[Any]
) -> Stage[FittedPlugin[Any]]:
    """Return `fitted` with the behavior of its outputs. Raise `PluginError` if they depend on the batch."""
    if not (user_classes := list_user_classes(fitted.unfitted_plugin)):
        return fitted
    device, split, title = execution_context.device, target_model.probe_split, fitted.unfitted_plugin.title

    def run_probe() -> dict[str, Tensor]:
        return apply_method(fitted.load(device), load_probe_images(split), target_model.create_classifier())

    def write_verdict(directory: Path) -> dict[str, Any]:
        with isolate_probe(user_classes):
            method = fitted.load(device)
            try:
                check_batch_independence(method, split, target_model.create_classifier())
            except PluginError as error:
                return {"violation": str(error)}
        return {}

    key = execution_context.compute_key(verify_method, fitted.cache_key, target_model.cache_key, split.digest)
    behavior_key = yield from resolve_behavior(execution_context, key, title, run_probe, user_classes)
    verdict_key = execution_context.compute_key(verify_method, behavior_key)
    entry = yield from request_entry(
        Step("contract", verdict_key, write_verdict, f"check {title}", behavior_key=behavior_key)
    )
    if violation := entry.info.get("violation"):
        raise PluginError(violation)
    return replace(fitted, behavior_key=behavior_key)
