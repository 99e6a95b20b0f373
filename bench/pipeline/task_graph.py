"""The steps of a run and the dependencies between them.

A stage is a generator. It yields a list of dependencies, which are steps or the futures of other stages, and is
resumed with their results, or with the exception of the first that fails. It can therefore derive further steps
from those results. A `TaskGraph` advances stages as far as the cache allows; an executor computes the rest.
"""

import heapq
import time
import traceback
from collections import defaultdict, deque
from collections.abc import Collection, Generator, Iterable, Sequence
from itertools import count
from typing import Any

from ..cache.cache_store import CacheEntry
from ..core.errors import PluginError, StorageError
from .execution_context import CacheKey, ExecutionContext, Step
from .step_progress import StepProgress

type Stage[T] = Generator[Sequence[Step | Future[Any]], Any, T]
type _Position = tuple[int, ...]
"""A path from the root stage. Sorting by it gives the order in which a sequential program would compute."""


class Future[T]:
    """The result of a stage or a step. A stage starts when its future is first yielded, and runs only once."""

    value: T

    def __init__(self, stage: Stage[T] | None = None) -> None:
        self.stage, self.is_done = stage, False
        self.error: BaseException | None = None
        self.position: _Position | None = None
        self.dependencies: list[Future[Any]] | None = None
        """The futures of the list that the stage yielded last, or None before its first yield."""
        self.awaited: set[Future[Any]] = set()
        """The `dependencies` that still block the stage."""
        self.dependents: list[Future[Any]] = []

    def wait_for_result(self) -> Stage[T]:
        """Return the result, when it is available."""
        yield [self]
        return self.value


def gather_results[T](stages: Iterable[Stage[T]]) -> Stage[list[T]]:
    """Run the independent `stages` concurrently, and return their results in the same order."""
    return (yield [Future(stage) for stage in stages])


def request_entries(steps: Iterable[Step]) -> Stage[list[CacheEntry]]:
    """Return the cache entries of the independent `steps`."""
    return (yield list(steps))


def request_entry(step: Step) -> Stage[CacheEntry]:
    """Return the cache entry of `step`."""
    return (yield from request_entries([step]))[0]


class TaskGraph[T]:
    """The state of a root stage, and of the stages and steps that it has yielded so far.

    A `StorageError`, or an exception that the root stage does not handle, is raised to the caller.
    """

    def __init__(self, execution_context: ExecutionContext, stage: Stage[T]) -> None:
        """Advance `stage` until it is done or waits only for uncached steps. Nothing is computed."""
        self.execution_context, self.progress = execution_context, StepProgress(execution_context.progress)
        self.root = Future(stage)
        self.pending_steps: dict[CacheKey, Step] = {}
        """The uncached steps whose dependencies are done."""
        self.step_futures: dict[CacheKey, Future[CacheEntry]] = {}
        self.failed_keys: set[CacheKey] = set()
        self._queued_keys: dict[str, list[tuple[_Position, CacheKey]]] = defaultdict(list)
        self._group_heap: list[tuple[_Position, str]] = []
        self._resumable_futures, self._counter = deque[Future[Any]](), count()
        self._schedule_dependency(self.root, ())
        self._advance_stages()

    def pop_group(self) -> list[Step]:
        """Remove the first group of pending steps from the queue and return it, or [] if there is none."""
        while self._group_heap:
            _, group = heapq.heappop(self._group_heap)
            keys = dict.fromkeys(key for _, key in sorted(self._queued_keys.pop(group, [])))
            steps = [self.pending_steps[key] for key in keys if key in self.pending_steps]
            if steps := [step for step in steps if not self._discard_if_unneeded(step)]:
                self.progress.start_step(steps[0].title)
                return steps
        return []

    def complete_step(self, step: Step) -> None:
        """Compute `step` in this process unless it is cached by now, and advance the waiting stages."""
        if step.cache_key not in self.pending_steps or self._discard_if_unneeded(step):
            return
        entry, error, start_time = None, None, time.perf_counter()
        try:
            entry = self.execution_context.get_or_compute(step)
        except StorageError:
            raise
        except (Exception, SystemExit) as step_error:
            self.failed_keys.add(step.cache_key)
            traceback.clear_frames((error := step_error).__traceback__)  # releases the step's tensors
        self.progress.add_seconds(step.title, time.perf_counter() - start_time)
        self._resolve_step(step, entry, error)

    def synchronize_steps(self, failed_keys: Collection[CacheKey] = ()) -> bool:
        """Resolve the pending steps that another graph has cached, or that are in `failed_keys`.

        Return whether there was any.
        """
        has_advanced = False
        for key, step in list(self.pending_steps.items()):
            if key in failed_keys:
                self._resolve_step(step, None, PluginError(f"step '{step.title}' failed in another process"))
            elif entry := self.execution_context.find_entry(step):
                self._resolve_step(step, entry, None)
            has_advanced |= key not in self.pending_steps
        return has_advanced

    def _discard_if_unneeded(self, step: Step) -> bool:
        """Discard `step` if every stage that yielded it was resumed by a failure. Return whether it was."""
        future = self.step_futures[step.cache_key]
        if any(future in dependent.awaited for dependent in future.dependents):
            return False
        del self.step_futures[step.cache_key]
        self.progress.finish_step(self.pending_steps.pop(step.cache_key).title)
        return True

    def _resolve_step(self, step: Step, entry: CacheEntry | None, error: BaseException | None) -> None:
        title = self.pending_steps.pop(step.cache_key).title
        self._set_outcome(self.step_futures[step.cache_key], entry, error)
        self.progress.finish_step(title)
        self._advance_stages()

    def _advance_stages(self) -> None:
        while self._resumable_futures:
            future = self._resumable_futures.popleft()
            try:
                requests = _resume_stage(future)
            except StopIteration as stop:
                self._set_outcome(future, stop.value, None)
            except (Exception, SystemExit) as error:
                if future is self.root or isinstance(error, StorageError):
                    raise
                self._set_outcome(future, None, error)
            else:
                self._add_dependencies(future, requests)

    def _add_dependencies(self, future: Future[Any], requests: Sequence[Step | Future[Any]]) -> None:
        future.dependencies = [
            self._schedule_dependency(request, (*(future.position or ()), next(self._counter)))
            for request in requests
        ]
        if all(dependency.error is None for dependency in future.dependencies):
            future.awaited = {dependency for dependency in future.dependencies if not dependency.is_done}
        for dependency in future.awaited:
            dependency.dependents.append(future)
        if not future.awaited:
            self._resumable_futures.append(future)

    def _schedule_dependency(self, request: Step | Future[Any], position: _Position) -> Future[Any]:
        """Start the stage or queue the step `request` at `position`, and return its future."""
        if isinstance(request, Future):
            if request.position is None:
                request.position = position
                self._resumable_futures.append(request)
            return request
        if (key := request.cache_key) not in self.step_futures:
            self.step_futures[key] = Future()
            if entry := self.execution_context.find_entry(request):
                self._set_outcome(self.step_futures[key], entry, None)
            else:
                self.pending_steps[key] = request
                self.progress.add_step(request.title)
        if key in self.pending_steps:
            self._queued_keys[request.group].append((position, key))
            heapq.heappush(self._group_heap, (position, request.group))
        return self.step_futures[key]

    def _set_outcome(self, future: Future[Any], value: object, error: BaseException | None) -> None:
        future.is_done, future.value, future.error = True, value, error
        dependents, future.dependents, future.dependencies = future.dependents, [], None
        for dependent in (dependent for dependent in dependents if future in dependent.awaited):
            dependent.awaited.remove(future)
            if error is not None or not dependent.awaited:
                dependent.awaited.clear()
                self._resumable_futures.append(dependent)


def _resume_stage(future: Future[Any]) -> Sequence[Step | Future[Any]]:
    """Pass the outcome of its dependencies to the stage of `future`, and return what the stage yields next."""
    assert future.stage is not None
    if future.dependencies is None:
        return next(future.stage)
    for dependency in future.dependencies:
        if dependency.error is not None:
            return future.stage.throw(dependency.error)
    return future.stage.send([dependency.value for dependency in future.dependencies])
