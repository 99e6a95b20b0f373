"""The loops that run on a GPU: their host synchronizations, their batches and their CUDA graphs."""

import copy
from contextlib import contextmanager

import pytest
import torch
from art.attacks.evasion import ProjectedGradientDescentPyTorch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import bench
from bench.core import cuda_graphs, precision
from bench.models.introspection import inspect_model
from bench.models.preprocessing import ModelAdapter
from bench_plugins.attacks.cw import CarliniWagnerL2
from bench_plugins.attacks.gradient_sign import Pgd
from bench_plugins.detectors.g_ad import GAd
from bench_plugins.detectors.odds import Odds
from bench_plugins.toolkit import art_bridge
from bench_plugins.toolkit.projected_gradient import BatchedProjectedGradient, sample_uniform_noise

aten = torch.ops.aten
requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


class SynchronizationCounter(TorchDispatchMode):
    """Counts, on the CPU, the operations that make the host wait for a GPU."""

    SYNCHRONIZING = frozenset(
        [aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten.is_nonzero, aten._unique2]
    )
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        operator = function.overloadpacket
        has_mask_index = operator in (aten.index, aten.index_put_, aten.index_put) and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        is_host_array = operator is aten.lift_fresh and args[0].ndim > 0
        self.count += operator in self.SYNCHRONIZING or has_mask_index or is_host_array
        return function(*args, **kwargs or {})


def count_synchronizations(function, *arguments):
    with SynchronizationCounter() as counter:
        function(*arguments)
    return counter.count


def make_attack_inputs(device="cpu", network_class=nn.Sequential):
    """Return images, labels, target classes and an attack context for a small normalizing classifier."""
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(512, 4)
    network = network_class(*layers).eval().requires_grad_(False).to(device)
    images = torch.randint(256, (12, 3, 8, 8), device=device) / 255
    adapter = ModelAdapter(mean=[0.5], std=[0.2], outputs=[3, 0, 1])
    model_info = inspect_model(network, images, bench.Task(shape=(3, 8, 8), classes=3), adapter)
    classifier = bench.Classifier(lambda: copy.deepcopy(network), model_info, images.device)
    labels = classifier(images).argmax(dim=1)
    return images, labels, (labels + 1) % 3, bench.AttackContext(classifier, 0, bench.Threat("linf", 8 / 255))


@pytest.mark.parametrize(
    "operation",
    [
        lambda values: bool(values.any()),
        lambda values: values[values > 0],
        lambda values: values.new_tensor([1.0, 2.0]),
    ],
    ids=["scalar", "mask", "host array"],
)
def test_counter_detects_synchronization(operation):
    assert count_synchronizations(operation, torch.ones(3)) == 1


@pytest.mark.parametrize("has_bfloat16", [False, True])
@pytest.mark.parametrize("attack_class", [CarliniWagnerL2, Pgd])
def test_attack_synchronization_count_is_independent_of_steps(monkeypatch, attack_class, has_bfloat16):
    monkeypatch.setattr(precision, "has_bfloat16", lambda device: has_bfloat16)
    inputs = make_attack_inputs()
    attack_class(steps=5).generate(*inputs)  # prepares the classifier
    counts = [count_synchronizations(attack_class(steps=steps).generate, *inputs) for steps in (20, 40)]
    assert counts[0] == counts[1] <= 4


def test_latent_search_synchronization_count_is_independent_of_steps():
    generator, images = nn.Linear(4, 12).requires_grad_(False), torch.rand(5, 3, 2, 2)
    arguments = lambda latents, _: generator(latents).view(-1, 3, 2, 2), 4, images, torch.zeros(5).long(), 0
    counts = [count_synchronizations(GAd(steps=steps).find_closest_images, *arguments) for steps in (3, 30)]
    assert counts[0] == counts[1]


def test_training_synchronizes_in_few_steps(cold_cache_environment):
    counts = {}

    class Regression(bench.Detector):
        name = "regression"

        def fit(self, context):
            network = nn.Conv2d(3, 1, 1)
            optimizer = torch.optim.SGD(network.parameters(), 0.1)

            def train_step(images, labels):
                counts["steps"] = counts.get("steps", 0) + 1
                yield network(images).square().mean(), [optimizer]

            with SynchronizationCounter() as counter:
                context.train([network], [optimizer], train_step, epochs=1, batch_size=2)
            counts["synchronizations"] = counter.count

        def score(self, images, classifier):
            return images.mean(dim=(1, 2, 3))

    cold_cache_environment.run(plugins=[Regression], detectors=["regression"], attacks=[])
    assert counts["steps"] >= 200
    assert counts["synchronizations"] < counts["steps"] / 10


@pytest.mark.parametrize("momentum", [None, 0.9])
@pytest.mark.parametrize("targeted", [False, True])
def test_projected_gradient_equals_art(targeted, momentum):
    images, labels, targets, context = make_attack_inputs()
    estimator, classes = art_bridge.estimator(context.classifier), targets if targeted else labels
    reference = ProjectedGradientDescentPyTorch(
        estimator, eps=0.1, eps_step=0.025, decay=momentum, max_iter=10, targeted=targeted, verbose=False
    )
    attack = BatchedProjectedGradient(estimator, targeted, 5, 0.1, 10, momentum=momentum or 0)
    torch.testing.assert_close(*(art_bridge.generate(each, images, classes) for each in (attack, reference)))


def test_random_start_is_uniform_and_independent_of_batch():
    images = torch.randint(256, (8, 3, 16, 16), generator=torch.Generator().manual_seed(0)) / 255
    noise = sample_uniform_noise(images, seed=1)
    assert torch.equal(noise[5:], sample_uniform_noise(images[5:], seed=1))
    assert not torch.equal(noise, sample_uniform_noise(images, seed=2))
    assert noise.abs().max() <= 1
    assert noise.var() == pytest.approx(1 / 3, abs=0.03)
    assert (noise.flatten(1).corrcoef() - torch.eye(8)).abs().max() < 0.2


def test_odds_noise_is_standard_normal_and_uncorrelated_after_shift():
    images = torch.randint(256, (2, 3, 32, 32), generator=torch.Generator().manual_seed(0)) / 255
    detector = Odds(draws=16)
    detector.has_seed_per_draw = False
    noise = torch.cat(list(detector._sample_noise(images, chunk_size=5))).flatten(0, 1).flatten(1)
    assert len(noise) == 32
    assert noise.std() == pytest.approx(1, abs=0.05)
    assert (torch.cat([noise, noise.roll(1, dims=1)]).corrcoef() - torch.eye(64)).abs().max() < 0.1


class LimitedMemoryNetwork(nn.Sequential):
    max_batch_size = 1000

    def forward(self, images):
        if len(images) > self.max_batch_size:
            raise torch.OutOfMemoryError
        return super().forward(images)


@pytest.mark.parametrize("attack", [CarliniWagnerL2(steps=10), Pgd(steps=5)], ids=lambda attack: attack.name)
def test_out_of_memory_halves_batch_without_changing_result(monkeypatch, attack):
    monkeypatch.setattr(precision, "has_bfloat16", lambda device: False)
    inputs = make_attack_inputs(network_class=LimitedMemoryNetwork)
    expected = attack.generate(*inputs)
    monkeypatch.setattr(LimitedMemoryNetwork, "max_batch_size", 4)
    # Rounding errors differ between batch sizes, and can flip the sign of a gradient near zero.
    assert ((attack.generate(*inputs) - expected).abs() > 1e-6).float().mean() < 0.01
    monkeypatch.setattr(LimitedMemoryNetwork, "max_batch_size", 0)
    with pytest.raises(torch.OutOfMemoryError):
        attack.generate(*inputs)


@contextmanager
def disable_capture():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda_graphs, "_MIN_HOST_FRACTION", 2)
        yield


@requires_cuda
@pytest.mark.parametrize("synchronizes", [False, True])
def test_step_is_captured_unless_it_synchronizes(monkeypatch, synchronizes):
    monkeypatch.setattr(cuda_graphs, "_MIN_HOST_FRACTION", 0)
    total = torch.zeros((), device="cuda")
    step = bench.CapturedStep(lambda value: total.add_(value.item() if synchronizes else value), total.device)
    for value in torch.arange(6.0, device="cuda"):
        step(value)
    assert (total.item(), step.is_captured) == (15, not synchronizes)


@requires_cuda
@pytest.mark.parametrize("attack", [CarliniWagnerL2(), Pgd()], ids=lambda attack: attack.name)
def test_captured_attack_equals_eager_attack(attack):
    inputs = make_attack_inputs(precision.select_device("cuda"))
    with disable_capture():
        expected = attack.generate(*inputs)
    assert torch.equal(attack.generate(*inputs), expected)


@requires_cuda
def test_captured_training_equals_eager_training(cold_cache_environment, tmp_path):
    arguments = {"device": "cuda", "detectors": ["d-ad", "second-opinion"], "attacks": []}
    with disable_capture():
        expected = cold_cache_environment.run(**arguments, cache=tmp_path / "eager").scores.score
    assert cold_cache_environment.run(**arguments).scores.score.tolist() == pytest.approx(expected.tolist())
