"""Shows one progress bar, and logs one duration, for the steps that have the same title."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

from ..core.progress import Progress


@dataclass
class _TitleState:
    step_count: int = 0
    finished_count: int = 0
    seconds: float = 0.0
    bar_context: ExitStack = field(default_factory=ExitStack)
    advance_bar: Callable[[], None] | None = None

    def close_bar(self) -> None:
        self.bar_context.close()
        self.advance_bar = None


class StepProgress:
    """Counts uncached steps by title."""

    def __init__(self, progress: Progress) -> None:
        self._progress, self._states = progress, defaultdict[str, _TitleState](_TitleState)

    def add_step(self, title: str) -> None:
        """Add a step to the total of `title`. `start_step` reopens the bar with the new total."""
        self._states[title].step_count += 1
        self._states[title].close_bar()

    def start_step(self, title: str) -> None:
        """Show the bar of `title`, if that has several steps."""
        if (state := self._states[title]).step_count > 1 and not state.advance_bar:
            state.advance_bar = state.bar_context.enter_context(
                self._progress.show_bar(title, state.step_count, state.finished_count)
            )

    def add_seconds(self, title: str, seconds: float) -> None:
        """Add `seconds` to the duration of `title`, if that has unfinished steps."""
        if title in self._states:
            self._states[title].seconds += seconds

    def finish_step(self, title: str) -> None:
        """Advance the bar of `title`. After its last step, close the bar and log the duration."""
        (state := self._states[title]).finished_count += 1
        if state.advance_bar:
            state.advance_bar()
        if state.finished_count == state.step_count:
            self._states.pop(title).close_bar()
            self._progress.log_duration(title, state.seconds)

    def close(self) -> None:
        """Close every bar."""
        for state in self._states.values():
            state.close_bar()
