"""Tests distributed runs with a real scheduler and two worker processes on the loopback interface."""

import os
import signal
import threading
import time
from dataclasses import replace

import pandas as pd
import pytest
import torch
from conftest import MODEL
from distributed import Client, LocalCluster

import bench
from bench import runner
from bench.cluster.worker_plugin import find_step
from bench.pipeline.execution_context import CacheIndex

PLUGIN_SOURCE = """
import os
from sibling_module import SCALE

class ProcessIdDetector(bench.Detector):
    name = "process-id"
    def score(self, images, classifier):
        return torch.full((len(images),), SCALE * float(os.getpid()), dtype=torch.float64)

class FailingDetector(bench.Detector):
    name = "failing"
    def score(self, images, classifier):
        raise KeyError("injected")
"""
METHODS = {
    "detectors": ["kd", "d-ad", "sid"],
    "correctors": ["runner-up"],
    "attacks": ["cw-lc", "noise", "adaptive"],
}


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": 0}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster, set_as_default=False) as connected_client,
    ):
        connected_client.run(torch.set_num_threads, 1)
        yield connected_client


@pytest.fixture
def use_single_thread():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


def get_untimed_results(run):
    return run.results[run.results.metric != "seconds"]


def count_tasks(client):
    return client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks)


def test_distributed_results_match_local_and_cached_steps_are_not_submitted(
    cold_cache_environment, client, use_single_thread
):
    arguments = METHODS | {"model": "resnet18", "images": 30}
    local_run = cold_cache_environment.run(
        cache=cold_cache_environment.temporary_directory / "local-cache", **arguments
    )
    distributed_run = cold_cache_environment.run(scheduler=client.scheduler.address, **arguments)
    pd.testing.assert_frame_equal(get_untimed_results(distributed_run), get_untimed_results(local_run))
    assert distributed_run.record["seconds"]["detector"]["kd"]["cached"] == []
    assert (task_count := count_tasks(client)) > 10
    cold_cache_environment.run(scheduler=client.scheduler.address, **arguments)
    assert count_tasks(client) == task_count


def test_worker_finds_each_step_of_client_in_reverse_order_and_after_failure(cold_cache_environment):
    plugin = cold_cache_environment.write_plugin("""
        class FailingAttack(bench.Attack):
            name = "failing"
            def generate(self, images, labels, targets, context):
                raise KeyError("injected")
    """)
    arguments = cold_cache_environment.make_arguments(
        images=20,
        plugins=[plugin],
        detectors=["max-softmax"],
        defended=["resnet18"],
        attacks=["fgsm", "failing", "adaptive"],
    )
    client_experiment, worker_experiment = (
        runner.prepare_experiment(cold_cache_environment.suite, **arguments) for _ in range(2)
    )
    worker_experiment.execution_context = replace(
        worker_experiment.execution_context,
        worker_directory=cold_cache_environment.temporary_directory,
        cache_index=CacheIndex(behavior_keys=client_experiment.execution_context.cache_index.behavior_keys),
    )
    client_graph, worker_graph = client_experiment.create_graph(), worker_experiment.create_graph()
    while not client_graph.root.is_done:
        step = next(reversed(client_graph.pending_steps.values()))
        assert find_step(worker_graph, step.cache_key, client_graph.failed_keys).title == step.title
        client_graph.complete_step(step)
    assert client_graph.failed_keys
    assert cold_cache_environment.list_cache_entries("gradients")
    with pytest.raises(bench.InputError, match="need the same versions"):
        find_step(worker_graph, ("attack", "unknown"), client_graph.failed_keys)


def test_workers_load_plugin_files_and_isolate_failures(cold_cache_environment, client):
    (cold_cache_environment.temporary_directory / "sibling_module.py").write_text("SCALE = 1")
    plugins = [cold_cache_environment.write_plugin(PLUGIN_SOURCE)]
    run = cold_cache_environment.run(
        plugins=plugins, detectors=["process-id", "failing"], scheduler=client.scheduler.address
    )
    assert set(run.scores.score) <= set(client.run(os.getpid).values())
    assert [failure["reason"] for failure in run.record["failures"]] == ["KeyError: 'injected'"]


def test_workers_use_behavior_of_client_and_record_files(cold_cache_environment, client):
    path = cold_cache_environment.temporary_directory / "value.txt"
    plugin = cold_cache_environment.write_plugin(f"""
        import os, pathlib
        class Mine(bench.Detector):
            name = "mine"
            def score(self, images, classifier):
                is_worker = os.getpid() != {os.getpid()}
                value = float(pathlib.Path({str(path)!r}).read_text()) if is_worker else 0.0
                return torch.full((len(images),), value)
    """)
    for value in (1, 2):
        path.write_text(str(value))
        run = cold_cache_environment.run(
            plugins=[plugin], detectors=["mine"], attacks=[], scheduler=client.scheduler.address
        )
        assert set(run.scores.score) == {value}


def test_workers_keep_helpers_of_one_name_separate(cold_cache_environment, client):
    root = cold_cache_environment.temporary_directory
    for name, value in (("first", 1), ("second", 2), ("model", 0)):
        (root / name).mkdir()
        (root / name / "value.txt").write_text(str(value))
        (root / name / "utils.py").write_text(f"def get_value(): return {value}")
    source = """
        import os, pathlib
        lazy import utils
        TENS = 10 * int(pathlib.Path(__file__).with_name("value.txt").read_text())
        class Mine(bench.Detector):
            name = "{}"
            def score(self, images, classifier):
                is_worker = os.getpid() != {}
                return is_worker * (0 * classifier(images)[:, 0] + TENS + utils.get_value())
    """
    model_source = f"""lazy import no_such_module{MODEL}
def check_helper(module, inputs, output):
    from utils import get_value
    assert get_value() == 0
def checked_net():
    (network := net()).register_forward_hook(check_helper)
    return network
"""
    run = cold_cache_environment.run(
        plugins=[
            cold_cache_environment.write_plugin(source.format(name, os.getpid()), f"{name}/plugin.py")
            for name in ("first", "second")
        ],
        model=f"{cold_cache_environment.write_plugin(model_source, 'model/model.py')}:checked_net",
        weights=cold_cache_environment.input_directory / "weights.safetensors",
        detectors=["first", "second"],
        attacks=[],
        scheduler=client.scheduler.address,
    )
    assert set(zip(run.scores.method, run.scores.score, strict=True)) == {("first", 11), ("second", 22)}


def test_killed_workers_do_not_change_scores(warm_cache_environment, client):
    def kill_workers():
        while not warm_cache_environment.list_cache_entries("checkpoint"):
            time.sleep(0.01)
        for pid in pids:
            os.kill(pid, signal.SIGKILL)

    arguments = {"detectors": ["second-opinion"], "settings": {"part.plain-net.epochs": 15}, "attacks": []}
    expected_scores = warm_cache_environment.run(scheduler=client.scheduler.address, **arguments).scores
    warm_cache_environment.cache, pids = (
        warm_cache_environment.temporary_directory / "new",
        client.run(os.getpid).values(),
    )
    threading.Thread(target=kill_workers, daemon=True).start()
    pd.testing.assert_frame_equal(
        warm_cache_environment.run(scheduler=client.scheduler.address, **arguments).scores,
        expected_scores,
        atol=1e-3,
    )
    assert set(client.run(os.getpid).values()).isdisjoint(pids)


def test_workers_option_starts_local_cluster(cold_cache_environment):
    assert (
        cold_cache_environment.invoke_cli("--workers", 1, "--detectors", "kd", "--attacks", "none").exit_code
        == 0
    )
    with pytest.raises(bench.InputError, match="not both"):
        cold_cache_environment.run(workers=1, scheduler="tcp://127.0.0.1:1")
