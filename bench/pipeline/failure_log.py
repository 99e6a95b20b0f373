"""Confines an exception to the method that caused it, so that the other methods continue."""

import traceback
from collections.abc import Iterable

from ..config.plan import PluginFailure
from ..core.errors import Skip, StorageError, format_exception
from ..core.progress import Progress
from .task_graph import Future, Stage


class FailureLog:
    """The failures and skips of a run, in an order that is independent of the order of execution."""

    def __init__(self, progress: Progress, earlier_failures: Iterable[PluginFailure]) -> None:
        self._progress = progress
        self._slots: list[PluginFailure | None] = list(earlier_failures)

    def list_failures(self) -> list[PluginFailure]:
        """Return the earlier failures, then those of the stages in the order in which they were isolated."""
        return [failure for failure in self._slots if failure]

    def isolate_stage[T](self, kind: str, label: str, stage: Stage[T]) -> Future[T | None]:
        """Return a future of `stage`. An exception is logged for `kind` and `label`, and gives None."""
        self._slots.append(None)
        return Future(self._record_exception(len(self._slots) - 1, kind, label, stage))

    def _record_exception[T](self, index: int, kind: str, label: str, stage: Stage[T]) -> Stage[T | None]:
        try:
            return (yield from stage)
        except StorageError:
            raise
        except Skip as skip:
            failure = PluginFailure("skipped", kind, label, format_exception(skip))
        except (Exception, SystemExit) as error:
            failure = PluginFailure("failed", kind, label, format_exception(error), traceback.format_exc())
        self._slots[index] = failure
        self._progress.log(f"{kind} {label} {failure.status}: {failure.reason}", "yellow")
        return None
