"""Progress on stderr: bars on a terminal, and a plain line now and then in a log."""

import sys
import threading

from artifactstore.cli.app import App
from artifactstore.progress import Display, Progress, display_with
from artifactstore.terminal import is_terminal

BAR_DELAY = 0.4  # quick work shows no bar, and does not pay for importing one
LOG_INTERVAL = 30.0


def display_for(app: App) -> Display:
    def show(task: Progress, finished: threading.Event) -> None:
        if not app.quiet:  # which is known only once the options have been read
            (_draw if is_terminal(sys.stderr) else _log)(task, finished)

    return display_with(show)


def hide_the_hubs_bars(remote: str | None) -> None:
    """Its client's own would be drawn over ours."""
    if remote and remote.startswith("hf://"):
        from huggingface_hub.utils import disable_progress_bars

        disable_progress_bars()


def _log(task: Progress, finished: threading.Event) -> None:
    while not finished.wait(LOG_INTERVAL):
        print(f"{task.label}: {task.figures()}", file=sys.stderr, flush=True)


def _draw(task: Progress, finished: threading.Event) -> None:
    if finished.wait(BAR_DELAY):
        return
    from rich import progress as rich
    from rich.console import Console

    columns = (
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(20),
        rich.TextColumn("{task.fields[figures]}"),
    )
    with rich.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bars:
        bar = bars.add_task(task.label, total=task.total, figures="")
        while not finished.wait(0.1):
            bars.update(bar, completed=task.done, figures=task.figures())
