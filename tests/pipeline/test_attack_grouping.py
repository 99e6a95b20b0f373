"""Tests that one step of a batch-independent attack can cover several shards, as it does on a GPU."""

import numpy as np
import torch

from bench.core.task import Task

PLUGIN_SOURCE = """
class ShiftAttack(bench.Attack):
    name = "shift"
    batch_independent = True
    def generate(self, images, labels, targets, context):
        context.steps[:] = len(images)
        return (images + 0.5 * bench.image_noise(images, context.seed, images.shape[1:])).clamp(0, 1)

class FollowingAttack(ShiftAttack):
    name = "following"
    def follows(self, attacks):
        return "shift"
    def generate(self, images, labels, targets, context):
        assert len(images) <= 16 and context.reference.sources.equal(images)
        return context.reference.images.flip(3)

class SupervisedDetector(bench.Detector):
    name = "supervised"
    def fit(self, context):
        batches = list(context.attacked("shift", context.tuning))
        assert max(len(batch.images) for batch in batches) == 16
        self.mean = torch.cat([batch.images for batch in batches]).mean()
    def score(self, images, classifier):
        assert len(images) <= 16
        return images.mean(dim=(1, 2, 3)) - self.mean
"""


def test_grouped_attack_gives_same_images_in_same_batches(cold_cache_environment, monkeypatch):
    monkeypatch.setattr(Task, "batch_size", 16)
    arguments = {
        "plugins": [cold_cache_environment.write_plugin(PLUGIN_SOURCE)],
        "attacks": ["shift", "following", "pgd"],
        "detectors": ["supervised"],
    }
    ungrouped = cold_cache_environment.run_experiment(**arguments)
    monkeypatch.setattr("bench.pipeline.attack_runner.get_shards_per_step", lambda device: 3)
    grouped = cold_cache_environment.run_experiment(
        cache=cold_cache_environment.temporary_directory / "grouped", **arguments
    )
    assert grouped.failures == ungrouped.failures == []
    assert [int(batch.steps[0]) for batch in grouped.attack_batches["shift"]] == [48, 48, 48, 12]
    for label in arguments["attacks"]:
        for actual, expected in zip(
            grouped.attack_batches[label], ungrouped.attack_batches[label], strict=True
        ):
            assert all(map(torch.equal, actual.load_attacked(), expected.load_attacked(), strict=True))
    np.testing.assert_array_equal(
        *(experiment.raw_results.detectors["supervised"]["pgd"] for experiment in (grouped, ungrouped))
    )
    entries = {batch.entry.directory: batch.entry for batch in grouped.attack_batches["pgd"]}
    assert len(entries) == 2
    assert grouped.raw_results.attacks["pgd"].seconds == sum(
        entry.info["seconds"] for entry in entries.values()
    )
