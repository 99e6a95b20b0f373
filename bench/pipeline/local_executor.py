"""Computes the uncached steps of a task graph in this process."""

from contextlib import closing

from .execution_context import ExecutionContext
from .task_graph import Stage, TaskGraph


def execute_locally[T](graph: TaskGraph[T]) -> T:
    """Compute the steps of `graph` in sequential order, one group at a time, and return its result."""
    with closing(graph.progress):
        while not graph.root.is_done:
            steps = graph.pop_group()
            assert steps, "the stages of the graph wait for each other"
            for step in steps:
                graph.complete_step(step)
    return graph.root.value


def run_stage[T](execution_context: ExecutionContext, stage: Stage[T]) -> T:
    """Return the result of `stage`, for a caller that cannot yield, such as a plugin's `fit`."""
    return execute_locally(TaskGraph(execution_context, stage))
