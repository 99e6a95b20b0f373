"""The classifier that attacks are run against."""

import copy
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..core.file_io import TENSORS_FILE, read_json, write_json, write_tensors
from ..core.hashing import hash_values
from ..data.dataset_splits import DatasetSplits
from ..data.split import Split
from ..models.classifier import Classifier
from ..models.forward_cache import ForwardCache
from ..models.introspection import ModelInfo, inspect_model
from ..models.preprocessing import ModelAdapter
from .execution_context import ExecutionContext, LazyBatch, Step
from .probing import load_probe_images, probe_gradient, resolve_behavior
from .task_graph import Stage, request_entries, request_entry

_MODEL_INFO_FILE = "anatomy.json"


class TargetModel:
    """A frozen network with its digest and model information, from which classifiers are created."""

    def __init__(
        self,
        execution_context: ExecutionContext,
        load_network: Callable[[], nn.Module],
        digest: str,
        model_info: ModelInfo,
        probe_split: Split,
        behavior_key: str,
    ) -> None:
        """Wrap the frozen network that `load_network` returns. That is called only on a cache miss.

        `probe_split` holds the images for probes. `behavior_key` is empty unless the network has users' code.
        """
        self._execution_context, self._load_network = execution_context, load_network
        self.digest, self.model_info = digest, model_info
        self.probe_split, self._behavior_key = probe_split, behavior_key
        self.cache_key = hash_values(digest, behavior_key)
        """The identity of the model in cache keys. Unlike `digest`, it is specific to one cache."""
        self.task = self.model_info.task
        self.reference_classifier = self.create_classifier()
        """The classifier that the harness evaluates with. It is never passed to a plugin."""

    def _copy_network(self) -> nn.Module:
        return copy.deepcopy(self._load_network())

    def create_classifier(self, forward_cache: ForwardCache | None = None) -> Classifier:
        """Return a new classifier for one plugin, which reads outputs from `forward_cache` if that is set."""
        return Classifier(
            self._copy_network,
            self.model_info,
            self._execution_context.device,
            forward_cache.get_cached_output if forward_cache else None,
        )

    def predict_classes(self, batches: Sequence[LazyBatch]) -> Stage[Tensor]:
        """Return the predicted class of each image in `batches`, cached per batch."""
        entries = yield from request_entries(
            Step(
                "decisions",
                self._execution_context.compute_key(TargetModel, self.cache_key, batch.digest),
                partial(self._write_predictions, batch),
                "classify",
                behavior_key=self._behavior_key,
            )
            for batch in batches
        )
        return torch.cat([entry.load_tensors()["decisions"] for entry in entries])

    @torch.no_grad()
    def _write_predictions(self, batch: LazyBatch, directory: Path) -> None:
        predictions = self.reference_classifier(batch.load()).argmax(dim=1)
        write_tensors(directory / TENSORS_FILE, {"decisions": predictions})


def _probe_network(network: nn.Module, images: Tensor, adapter: ModelAdapter) -> dict[str, Any]:
    """Return the layer names of `network`, and its outputs and their gradient for `images`."""

    def compute_outputs(inputs: Tensor) -> Tensor:
        output = network(adapter.normalize_inputs(inputs))
        leaves = tree_leaves(
            output if isinstance(output, Tensor) else getattr(output, "__dict__", None) or output
        )
        return torch.cat([leaf.flatten() for leaf in leaves if isinstance(leaf, Tensor)])

    with torch.no_grad():
        logits = compute_outputs(images.clone())
    return {
        "logits": logits,
        "gradient": probe_gradient(compute_outputs, images[:2]),
        "layers": " ".join(name for name, _ in network.named_modules()),
    }


def create_target_model(
    execution_context: ExecutionContext,
    load_network: Callable[[], nn.Module],
    digest: str,
    data: DatasetSplits,
    adapter: ModelAdapter | None = None,
    probe_key: str | None = None,
) -> Stage[TargetModel]:
    """Inspect the frozen network that `load_network` returns, and return it as a target model.

    If the network has users' code, `probe_key` identifies that code and its weights, and it is probed.
    """
    load_network, inspection_split, behavior_key = cache(load_network), data.training[:4], ""

    def copy_network() -> nn.Module:
        return copy.deepcopy(load_network()).to(execution_context.device)

    if probe_key:
        behavior_key = yield from resolve_behavior(
            execution_context,
            execution_context.compute_key(_probe_network, probe_key, data.digest),
            "the model",
            lambda: _probe_network(
                copy_network(), load_probe_images(data.calibration, 8), adapter or ModelAdapter()
            ),
        )

    def write_entry(directory: Path) -> None:
        model_info = inspect_model(
            copy_network(), inspection_split.load()[0], data.task, adapter, data.class_ids
        )
        write_json(directory / _MODEL_INFO_FILE, model_info.model_dump(mode="json"))

    key = execution_context.compute_key(inspect_model, digest, behavior_key, inspection_split.digest)
    entry = yield from request_entry(
        Step("anatomy", key, write_entry, "inspect the model", behavior_key=behavior_key)
    )
    model_info = ModelInfo(**read_json(entry.directory / _MODEL_INFO_FILE))
    return TargetModel(execution_context, load_network, digest, model_info, data.calibration, behavior_key)
