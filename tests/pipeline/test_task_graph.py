"""Tests of the task graph and the local executor, with steps that only record their execution."""

import pytest
import torch

from bench.cache.cache_store import CacheStore
from bench.core.errors import StorageError
from bench.core.progress import Progress
from bench.pipeline.execution_context import ExecutionContext, Step
from bench.pipeline.failure_log import FailureLog
from bench.pipeline.local_executor import execute_locally, run_stage
from bench.pipeline.task_graph import TaskGraph, gather_results, request_entries, request_entry


@pytest.fixture
def context(tmp_path):
    return ExecutionContext(CacheStore(tmp_path / "cache"), torch.device("cpu"), Progress(quiet=True))


class StepRecorder:
    def __init__(self):
        self.computed_keys = []

    def make_step(self, key, error=None, **fields):
        def write_entry(directory):
            self.computed_keys.append(key)
            if error:
                raise error
            return {"next": f"{key}+"}

        return Step("scores", key, write_entry, "title", **fields)

    def request_two_steps(self, key):
        """Yield the step `key`, and then a step whose key depends on its result."""
        entry = yield from request_entry(self.make_step(key))
        return (yield from request_entry(self.make_step(entry.info["next"]))).info["next"]


@pytest.fixture
def recorder():
    return StepRecorder()


def test_graph_lists_ready_steps_and_expands_when_results_exist(context, recorder):
    graph = TaskGraph(context, gather_results(map(recorder.request_two_steps, "ab")))
    assert ([key for _, key in graph.pending_steps], recorder.computed_keys) == (["a", "b"], [])
    graph.complete_step(graph.pending_steps["scores", "b"])
    assert [key for _, key in graph.pending_steps] == ["a", "b+"]
    assert execute_locally(graph) == ["a++", "b++"]


def test_local_executor_keeps_sequential_order_and_computes_shared_step_once(context, recorder):
    run_stage(context, gather_results(map(recorder.request_two_steps, "aba")))
    assert recorder.computed_keys == ["a", "a+", "b", "b+"]
    assert TaskGraph(context, recorder.request_two_steps("a")).root.is_done


def test_steps_of_one_batch_are_consecutive(context, recorder):
    stages = [
        request_entries([recorder.make_step(method + batch, batch_digest=batch) for batch in "12"])
        for method in "ab"
    ]
    run_stage(context, gather_results(stages))
    assert recorder.computed_keys == ["a1", "b1", "a2", "b2"]


def test_failure_discards_only_steps_that_no_other_stage_needs(context, recorder):
    failure_log, failing_step = FailureLog(context.progress, []), recorder.make_step("a", KeyError("injected"))
    steps_by_label = {
        "first": [failing_step, recorder.make_step("b"), recorder.make_step("c")],
        "second": [recorder.make_step("c")],
        "third": [failing_step],
    }
    futures = [
        failure_log.isolate_stage("detector", label, request_entries(steps))
        for label, steps in steps_by_label.items()
    ]
    results = run_stage(context, gather_results(future.wait_for_result() for future in futures))
    assert ([bool(result) for result in results], recorder.computed_keys) == ([False, True, False], ["a", "c"])
    assert [failure.method for failure in failure_log.list_failures()] == ["first", "third"]


def test_storage_error_is_not_isolated(context, recorder):
    stage = request_entry(recorder.make_step("a", StorageError("disk full")))
    future = FailureLog(context.progress, []).isolate_stage("detector", "first", stage)
    with pytest.raises(StorageError, match="disk full"):
        run_stage(context, future.wait_for_result())
