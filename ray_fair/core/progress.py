"""Progress on stderr: a live bar on a terminal, and periodic lines in a log."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

_LOG_INTERVAL_SECONDS = 15


@contextmanager
def track_progress(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Display the progress of `total` items, and yield a function that advances it by a count."""
    console = Console(stderr=True)
    with Progress(
        "{task.description}:",
        *([BarColumn()] if console.is_interactive else []),
        MofNCompleteColumn(),
        "elapsed",
        TimeElapsedColumn(),
        "remaining",
        TimeRemainingColumn(),
        console=console,
        disable=not console.is_interactive,
        refresh_per_second=2,
        speed_estimate_period=3600,
    ) as display:
        task_id = display.add_task(description, total=total)
        last_log_time = display.get_time()

        def advance_progress(item_count: int) -> None:
            nonlocal last_log_time
            display.advance(task_id, item_count)
            is_due = display.finished or display.get_time() - last_log_time >= _LOG_INTERVAL_SECONDS
            if display.disable and is_due:
                last_log_time = display.get_time()
                console.print(display.get_renderable())

        yield advance_progress
