"""Applies fitted detectors and correctors to batches, with one shared forward pass per batch."""

import time
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..api.inference import Method, apply_method
from ..cache.cache_store import CacheEntry
from ..core.file_io import TENSORS_FILE, write_tensors
from ..core.hashing import hash_values
from ..models.forward_cache import ForwardCache
from ..results.metrics import Array
from .execution_context import ExecutionContext, LazyBatch, Step
from .fitting import FittedPlugin
from .target_model import TargetModel
from .task_graph import Stage, request_entries


class Scorer:
    """Holds one batch in memory at a time, with the classifier's cached forward pass on it."""

    def __init__(self, execution_context: ExecutionContext, target_model: TargetModel) -> None:
        self.execution_context, self.target_model, self.forward_cache = (
            execution_context,
            target_model,
            ForwardCache(target_model.reference_classifier),
        )
        self._current_batch = "", torch.empty(0)

    def load_batch(self, batch: LazyBatch) -> Tensor:
        """Make `batch` the current batch, and return its images."""
        if self._current_batch[0] != batch.digest:
            self._current_batch = batch.digest, batch.load()
            self.forward_cache.set_batch(self._current_batch[1])
        return self._current_batch[1]


class ScoringJob:
    """Applies one fitted method to named sets of images, and collects the cache entries."""

    def __init__(self, scorer: Scorer, fitted: FittedPlugin[Any]) -> None:
        self.fitted, self._scorer = fitted, scorer
        self._classifier = scorer.target_model.create_classifier(scorer.forward_cache)
        self._key = scorer.execution_context.compute_key(
            ScoringJob, fitted.cache_key, scorer.target_model.cache_key
        )
        self.entries: dict[str, list[CacheEntry]] = {}
        """The entries of each set that `score_sets` has scored."""

    @cached_property
    def _method(self) -> Method:
        return self.fitted.load(self._scorer.execution_context.device)

    def score_batches(self, batches: Sequence[LazyBatch]) -> Stage[list[CacheEntry]]:
        """Return the cache entry of the method's outputs for each of `batches`."""
        return request_entries(
            Step(
                "scores",
                hash_values(self._key, batch.digest),
                partial(self._write_scores, batch),
                "score",
                batch_digest=batch.digest,
                behavior_key=self.fitted.behavior_key,
            )
            for batch in batches
        )

    def score_sets(self, batches_by_set: Mapping[str, Sequence[LazyBatch]]) -> Stage[None]:
        """Score the image sets `batches_by_set`, and add their cache entries to `entries`."""
        all_batches = [batch for batches in batches_by_set.values() for batch in batches]
        entries = iter((yield from self.score_batches(all_batches)))
        self.entries |= {name: [next(entries) for _ in batches] for name, batches in batches_by_set.items()}

    def _write_scores(self, batch: LazyBatch, directory: Path) -> dict[str, Any]:
        method, images, forward_cache = self._method, self._scorer.load_batch(batch), self._scorer.forward_cache
        start_time, initial_seconds, initial_hit_count = (
            time.perf_counter(),
            forward_cache.total_seconds,
            forward_cache.hit_count,
        )
        outputs = {
            name: values.cpu() for name, values in apply_method(method, images, self._classifier).items()
        }
        seconds = time.perf_counter() - start_time
        self._classifier.check_unchanged()
        write_tensors(directory / TENSORS_FILE, outputs)
        # Add the time of one forward pass to each method that reads it, regardless of which computed it.
        seconds += (
            initial_seconds
            - forward_cache.total_seconds
            + (forward_cache.seconds if forward_cache.hit_count > initial_hit_count else 0)
        )
        return {"seconds": seconds, "images": len(images)}

    def load_outputs(self, set_name: str) -> dict[str, Array]:
        """Return the values for all images of the set `set_name`, by output name."""
        return concatenate_entries(self.entries[set_name])

    def compute_cost(self) -> dict[str, Any]:
        """Return the seconds to fit (with parts) and per image, and which of them an earlier run measured."""
        entries = {
            "fit": self.fitted.list_entries(),
            "image": [entry for group in self.entries.values() for entry in group],
        }
        seconds, image_count = (
            sum(entry.info[name] for entry in entries["image"]) for name in ("seconds", "images")
        )
        is_newly_computed = self._scorer.execution_context.is_newly_computed
        cached = [
            name
            for name, group in entries.items()
            if not all(is_newly_computed(entry.directory) for entry in group)
        ]
        return {"fit": self.fitted.seconds, "image": seconds / image_count, "cached": cached}


def concatenate_entries(entries: Sequence[CacheEntry]) -> dict[str, Array]:
    """Return the concatenation of each tensor of `entries`, by name."""
    batches = [entry.load_tensors() for entry in entries]
    return {
        name: torch.cat([batch[name] for batch in batches]).numpy() for name in (batches[0] if batches else ())
    }
