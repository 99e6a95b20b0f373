"""Attacks on a GPU against third-party libraries: `tox -e peers -- -k test_gpu_attacks --images 2000 --data D`.

Each peer runs with TF32 and cuDNN's autotuner, at the fastest of several batch sizes, once with the float32
model and once with a mixed-precision one. Its tuning is not timed. The time of a built-in attack includes
copying, tracing and capturing the model in every round.
"""

import math
import time

import pytest
import torch
from benchmarks.peer_models import MixedPrecisionClassifier, UnoptimizedClassifier
lazy from art.attacks.evasion import ProjectedGradientDescentPyTorch

import bench
from bench import runner
from bench.core.threat import sample_target_classes
from bench_plugins.toolkit.budgets import get_pgd_budget
lazy from bench_plugins.toolkit import art_bridge

pytestmark = [
    pytest.mark.peers,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]
PGD_STEPS, DDN_STEPS, TUNING_STEPS = 40, 100, 4
MODELS = {"float32": UnoptimizedClassifier, "bfloat16": MixedPrecisionClassifier}


@pytest.fixture(scope="module")
def gpu_experiment(request, input_options):
    options = {"cache": request.config.getoption("cache"), "device": "cuda", "images": 64, "quiet": True}
    experiment = runner.prepare_experiment(
        "leaderboard", detectors=[], correctors=[], attacks=[], **options, **input_options
    )
    experiment.run(create_plots=False)
    return experiment


@pytest.fixture(scope="module")
def inputs(request, gpu_experiment):
    """Return `--images` training images, their labels and their target classes."""
    split = gpu_experiment.data.training[: request.config.getoption("images")]
    images, labels = split.load()
    return images, labels, sample_target_classes(labels, split.ids, split.task.classes, 0, 0)


def run_adv_lib_ddn(model, task, images, targets, steps=DDN_STEPS):
    return pytest.importorskip("adv_lib.attacks").ddn(model, images, targets, True, steps, levels=256)


def run_adv_lib_pgd(model, task, images, targets, steps=PGD_STEPS):
    attack = pytest.importorskip("adv_lib.attacks").pgd_linf
    return attack(model, images, targets, get_pgd_budget(task), True, steps, relative_step_size=2.5 / steps)


def run_foolbox_pgd(model, task, images, targets, steps=PGD_STEPS):
    foolbox = pytest.importorskip("foolbox")
    attack = foolbox.attacks.LinfPGD(rel_stepsize=2.5 / steps, steps=steps)
    criterion = foolbox.TargetedMisclassification(targets)
    return attack.run(
        foolbox.PyTorchModel(model, (0, 1), "cuda"), images, criterion, epsilon=get_pgd_budget(task)
    )


def run_art_pgd(model, task, images, targets, steps=PGD_STEPS):
    budget = get_pgd_budget(task)
    attack = ProjectedGradientDescentPyTorch(
        art_bridge.wrap_network(model, task, images.device),
        eps=budget,
        eps_step=2.5 * budget / steps,
        max_iter=steps,
        targeted=True,
        num_random_init=1,
        batch_size=len(images),
        verbose=False,
    )
    return art_bridge.generate(attack, images, targets)


PEERS = {
    "adv-lib-ddn": ("cw-lc", run_adv_lib_ddn),
    "adv-lib-pgd": ("pgd", run_adv_lib_pgd),
    "foolbox-pgd": ("pgd", run_foolbox_pgd),
    "art-pgd": ("pgd", run_art_pgd),
}


def synchronize_after(function, *arguments):
    result = function(*arguments)
    torch.cuda.synchronize()
    return result


def find_best_batch_size(run_attack, task, images, targets):
    """Return the batch size at which `run_attack` takes the least time per image, among those that fit."""
    seconds_per_image = {}
    # Equal batches keep the autotuner out of the timed rounds.
    batch_counts = {math.ceil(len(images) / (factor * task.batch_size)) for factor in (8, 16, 32)}
    for size in sorted(math.ceil(len(images) / count) for count in batch_counts):
        try:
            for _ in range(2):  # The first call runs the autotuner.
                start = time.perf_counter()
                synchronize_after(run_attack, images[:size], targets[:size], TUNING_STEPS)
        except torch.OutOfMemoryError:
            break
        seconds_per_image[size] = (time.perf_counter() - start) / size
    return min(seconds_per_image, key=seconds_per_image.get)


def measure_quality(experiment, images, targets, adversarial_images):
    """Return the success rate and perturbation norms of `adversarial_images` at 8 bits, in float32."""
    quantized = bench.as_judged(adversarial_images.detach(), True)
    logits = bench.map_batches(experiment.target_model.reference_classifier, quantized, batch_size=128)
    is_adversarial = logits.argmax(dim=1) == targets
    perturbations = (quantized - images).flatten(1)[is_adversarial]
    return {
        "success": round(float(is_adversarial.float().mean()), 4),
        "median_l2": round(float(perturbations.norm(dim=1).median()), 4),
        "max_levels": round(255 * float(perturbations.abs().max())),
    }


def get_round_count(images):
    return 5 if images.numel() < 10**8 else 1


@pytest.mark.parametrize("name", ["cw-lc", "pgd"])
def test_built_in_attack(benchmark, report_quality, gpu_experiment, inputs, name):
    benchmark.group, (images, labels, targets) = name, inputs
    attack = gpu_experiment.plan.create_plugin("attack", name)
    attack = type(attack)()  # The suite's options may reduce the step count.
    art_bridge.generate  # noqa: B018 (no implementation is timed importing ART)

    def run_attack():
        classifier = gpu_experiment.target_model.create_classifier()
        context = bench.AttackContext(classifier, 0, attack.create_threat(classifier.task, True))
        return attack.generate(images, labels, targets, context)

    adversarial_images = benchmark.pedantic(synchronize_after, (run_attack,), rounds=get_round_count(images))
    quality = measure_quality(gpu_experiment, images, targets, adversarial_images)
    report_quality(**quality, slowest_round=round(benchmark.stats["max"], 3))


@pytest.mark.parametrize("peer", PEERS)
@pytest.mark.parametrize("precision", MODELS)
def test_peer_attack(benchmark, report_quality, gpu_experiment, inputs, peer, precision):
    (benchmark.group, run_peer), (images, _, targets) = PEERS[peer], inputs
    model, task = MODELS[precision](gpu_experiment), gpu_experiment.data.task

    def run_batch(*arguments):
        return run_peer(model, task, *arguments).detach()

    def run_attack():
        return bench.map_batches(run_batch, images, targets, batch_size=batch_size)

    with torch.backends.cudnn.flags(enabled=True, benchmark=True, deterministic=False, allow_tf32=True):
        batch_size = find_best_batch_size(run_batch, task, images, targets)
        adversarial_images = benchmark.pedantic(
            synchronize_after, (run_attack,), rounds=get_round_count(images)
        )
    report_quality(
        **measure_quality(gpu_experiment, images, targets, adversarial_images), batch_size=batch_size
    )
