"""Progress bars (on a terminal only) and one log line per completed step (on any stream)."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console


class Progress:
    """Writes progress bars and log lines to stderr, unless `quiet` is set."""

    def __init__(self, quiet: bool = False) -> None:
        self._console = Console(stderr=True, quiet=quiet, markup=False, highlight=False, soft_wrap=True)
        self._progress_bars = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            disable=quiet or not self._console.is_terminal,
        )

    def log(self, text: str, style: str | None = None) -> None:
        """Print `text` to stderr in the rich `style`."""
        self._console.print(text, style=style)

    @contextmanager
    def show_bar(self, title: str, total: int, completed: int = 0) -> Iterator[Callable[[], None]]:
        """Show a bar named `title` at `completed` of `total` steps, and yield a function that adds one step."""
        task_id = self._progress_bars.add_task(title, total=total, completed=completed)
        self._progress_bars.start()
        try:
            yield lambda: self._progress_bars.advance(task_id)
        finally:
            self._progress_bars.remove_task(task_id)
            if not self._progress_bars.tasks and not self._progress_bars.disable:
                self._progress_bars.stop()

    def log_duration(self, title: str, seconds: float) -> None:
        """Log that the step `title` took `seconds`, unless that is less than 0.5."""
        if seconds >= 0.5:
            self.log(f"{seconds:7.1f} s  {title}", "dim")
