"""Progress bars and messages. They go to stderr, so that stdout holds only results."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, Task, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.text import Text

from sae.errors import UserError, summarize_error

BAR_WIDTH = 16
SPEED_ESTIMATE_SECONDS = 300
"""A bar shows no rate unless two updates fall within this period. A large model on a CPU updates rarely."""
REFRESHES_PER_SECOND = 2
LOG_INTERVAL_PERCENT = 10
"""When stderr is not a terminal, the bar cannot be redrawn, so a line is printed at each multiple of this."""


class ProgressBar:
    """One progress bar, created by `ConsoleOutput.progress_bar`."""

    def __init__(self, progress: Progress, label: str, total: int | None, unit: str, completed: int) -> None:
        self._progress = progress
        self._task_id = progress.add_task(label, total=total, completed=completed, status="", unit=unit)
        self._last_logged_percent = 0

    def advance(self, count: int) -> None:
        """Add `count` completed units."""
        progress = self._progress
        progress.advance(self._task_id, count)
        if progress.disable or progress.console.is_interactive:
            return
        percent = int(progress.tasks[0].percentage) // LOG_INTERVAL_PERCENT * LOG_INTERVAL_PERCENT
        if self._last_logged_percent < percent < 100:
            self._last_logged_percent = percent
            progress.console.print(progress.get_renderable())

    def set_status(self, text: str) -> None:
        """Show `text` to the right of the bar."""
        self._progress.update(self._task_id, status=text)


class ConsoleOutput:
    """The messages of one command.

    Args:
        quiet: Hide progress bars and informational messages.
        silent: Hide warnings too. Used on ranks that would repeat the output of rank 0.
    """

    def __init__(self, quiet: bool, silent: bool = False) -> None:
        self.quiet = quiet or silent
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, quiet=silent)
        self._printed_warnings: set[str] = set()

    def info(self, text: str) -> None:
        """Print `text` unless `quiet` is set."""
        if not self.quiet:
            self._console.print(text, soft_wrap=True)

    def warn(self, text: str) -> None:
        """Print `text` as a warning, even if `quiet` is set."""
        self._console.print(f"Warning: {text}", soft_wrap=True)

    def warn_once(self, text: str) -> None:
        """Print `text` as a warning unless this method has already printed it."""
        if text not in self._printed_warnings:
            self._printed_warnings.add(text)
            self.warn(text)

    @contextmanager
    def warn_on_error(self, consequence: str) -> Iterator[None]:
        """Report an exception in optional work as the warning "`consequence`: cause.", and continue."""
        try:
            yield
        except (UserError, OSError) as error:
            # These messages hold a remedy or a path, so they are not shortened.
            self.warn(f"{consequence}: {str(error).rstrip('.')}.")
        except Exception as error:
            self.warn(f"{consequence}: {summarize_error(error)}.")

    @contextmanager
    def progress_bar(
        self, label: str, total: int | None, unit: str = "rows", completed: int = 0
    ) -> Iterator[ProgressBar]:
        """Show a bar that counts from `completed` to `total` units. `total` is None if it is unknown."""
        with Progress(
            TextColumn("{task.description}"),
            BarColumn(bar_width=BAR_WIDTH),
            TaskProgressColumn(text_format_no_percentage="{task.completed:,}"),
            _ThroughputColumn(),
            TimeRemainingColumn(elapsed_when_finished=True),
            TextColumn("{task.fields[status]}"),
            console=self._console,
            refresh_per_second=REFRESHES_PER_SECOND,
            speed_estimate_period=SPEED_ESTIMATE_SECONDS,
            disable=self.quiet,
            redirect_stdout=False,
        ) as progress:
            yield ProgressBar(progress, label, total, unit, completed)


class _ThroughputColumn(ProgressColumn):
    def render(self, task: Task) -> Text:
        units_per_second = task.finished_speed or task.speed or 0
        return Text(f"{units_per_second:,.0f} {task.fields['unit']}/s")
