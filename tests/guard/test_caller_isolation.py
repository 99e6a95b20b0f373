"""A guard neither depends on its caller's torch settings and generators, nor changes them."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from synthetic_data import make_dataset

import bench
from bench.core import precision
from bench.core.float32_mode import use_float32
from bench.core.seeding import hash_generator_states, use_seed

FIXTURES = Path(__file__).parents[1] / "fixtures"
IMAGES = torch.from_numpy(make_dataset(24, 5)[0]).permute(0, 3, 1, 2)
CPU = torch.device("cpu")


class Sampling(bench.Detector):
    """Draws from every global generator, and yields to other threads between draws."""

    name = "sampling"

    def build(self, task):
        np.random.rand()

    def score(self, images, classifier):
        offset = random.random()
        threading.Event().wait(0.002)
        return images.mean(dim=(1, 2, 3)) + offset + np.random.rand() + torch.rand(())


@contextmanager
def use_setting(set_value, value, default):
    set_value(value)
    try:
        yield
    finally:
        set_value(default)


def get_settings():
    backends = torch.backends
    precisions = [s.fp32_precision for s in (backends.mkldnn.matmul, backends.mkldnn.conv, backends.cudnn.conv)]
    modes = torch.is_autocast_enabled("cpu"), torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    return torch.get_default_dtype(), torch.get_default_device(), precisions, modes


CALLER_CONTEXTS = {
    "autocast": partial(torch.autocast, "cpu"),
    "inference_mode": torch.inference_mode,
    "default_device": partial(torch.device, "meta"),
    "float64": partial(use_setting, torch.set_default_dtype, torch.float64, torch.float32),
    "bfloat16": partial(use_setting, torch.set_default_dtype, torch.bfloat16, torch.float32),
    "fp32_precision": partial(use_setting, partial(setattr, torch.backends, "fp32_precision"), "bf16", "none"),
}


@pytest.mark.parametrize("detector", ["jury", "odds"])
def test_scores_and_gradients_are_independent_of_caller_settings(detector):
    expected_guard = bench.load(FIXTURES / f"guard-0.3-{detector}").recalibrate(IMAGES)
    expected, initial_settings = expected_guard(IMAGES).scores, get_settings()
    for name, create_context in CALLER_CONTEXTS.items():
        with create_context():
            settings, generator_digest = get_settings(), hash_generator_states()
            guard = bench.load(FIXTURES / f"guard-0.3-{detector}", device="cpu").recalibrate(IMAGES)
            scores = guard(IMAGES).scores, guard.score(IMAGES)
            assert (get_settings(), hash_generator_states()) == (settings, generator_digest), name
        assert get_settings() == initial_settings, name
        assert (scores[0].equal(expected), guard.threshold) == (True, expected_guard.threshold), name
        torch.testing.assert_close(scores[1], expected)
        images = (IMAGES[:2] / 255).requires_grad_()
        assert torch.autograd.grad(guard.score(images).sum(), images)[0].abs().sum() > 0, name


def test_settings_are_restored_only_after_last_concurrent_call():
    with CALLER_CONTEXTS["float64"](), CALLER_CONTEXTS["fp32_precision"]():
        first_call, second_call = use_float32(CPU), use_float32(CPU)
        first_call.__enter__()
        with second_call:
            first_call.__exit__(None, None, None)
            assert (torch.get_default_dtype(), torch.backends.mkldnn.conv.fp32_precision) == (
                torch.float32,
                "ieee",
            )
        assert torch.get_default_dtype() == torch.float64


def test_load_does_not_configure_process(monkeypatch):
    monkeypatch.setattr(precision, "select_device", lambda _: pytest.fail("the process was configured"))
    assert bench.load(FIXTURES / "guard-0.3-kd", device="cpu").device == CPU


def test_concurrent_draws_are_unaffected_by_load_and_call(warm_cache_environment, tmp_path):
    warm_cache_environment.run(detectors=["d-ad"], out=tmp_path / "out")
    bench.export(tmp_path / "out", "d-ad", tmp_path / "guard", fpr=0.2)
    network, stored_guard = warm_cache_environment.load_network(), bench.load(FIXTURES / "guard-0.3-odds")

    def use_guards():
        bench.load(tmp_path / "guard", network)(IMAGES)
        stored_guard(IMAGES)

    def draw_numbers():
        return random.random(), np.random.rand(), torch.rand(()).item()

    with use_seed(1), ThreadPoolExecutor(1) as pool:
        future, actual = pool.submit(use_guards), []
        while not wait([future], timeout=0.0002).done:
            actual.append(draw_numbers())
        future.result()
    with use_seed(1):
        assert actual == [draw_numbers() for _ in actual]


def test_guards_that_use_global_generators_are_repeatable_across_threads(warm_cache_environment, tmp_path):
    warm_cache_environment.run(plugins=[Sampling], detectors=["sampling"], out=tmp_path / "out")
    bench.export(tmp_path / "out", "sampling", tmp_path / "guard", fpr=0.5)
    network = warm_cache_environment.load_network()
    generator_digest = hash_generator_states()
    guards = [bench.load(tmp_path / "guard", network, [Sampling]) for _ in range(2)]
    expected = guards[0](IMAGES).scores
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda guard: guard(IMAGES).scores.equal(expected), guards * 8))
    assert hash_generator_states() == generator_digest
