"""Progress of long work. The library reports it here, and whoever wants to show it installs a display.

A notebook has one from the start, since a silent cell looks like a stuck one.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field

from artifactstore.terminal import in_notebook
from artifactstore.text import duration, printable, size

Advance = Callable[[int], None]
Display = Callable[[str, int | None, str], AbstractContextManager[Advance]]

NOTEBOOK_INTERVAL = 1.0

_display: ContextVar[Display | None] = ContextVar("display", default=None)


def track(label: str, total: int | None, unit: str) -> AbstractContextManager[Advance]:
    """Follow one task. Call what this yields, from any thread, with each amount done."""
    return (_display.get() or (_in_a_cell if in_notebook() else _silent))(label, total, unit)


def rescaled(advance: Advance, amount: int, reported: int) -> Advance:
    """For work that comes to `amount` in its own unit, and to `reported` in that of `advance`."""
    done = 0

    def add(more: int) -> None:
        nonlocal done
        before, done = done, done + more
        advance(done * reported // amount - before * reported // amount)

    return add


@contextmanager
def shown_on(display: Display) -> Iterator[None]:
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)


def _silent(label: str, total: int | None, unit: str) -> AbstractContextManager[Advance]:
    return nullcontext(lambda amount: None)


@dataclass
class Progress:
    label: str
    total: int | None
    unit: str
    done: int = 0
    first: tuple[float, int] | None = None  # the rate counts from the first report, so loading does not lower it
    lock: threading.Lock = field(default_factory=threading.Lock)

    def advance(self, amount: int) -> None:
        with self.lock:
            self.done += amount
            if self.first is None and amount:
                self.first = (time.monotonic(), self.done)

    def figures(self) -> str:
        parts = [f"{min(self.done / self.total, 1):.0%}" if self.total else self._amount(self.done)]
        if self.first and self.done > self.first[1]:
            rate = (self.done - self.first[1]) / (time.monotonic() - self.first[0])
            parts.append(f"{self._amount(rate)}/s")
            if self.total and self.done < self.total:
                parts.append(f"{duration(round((self.total - self.done) / rate))} left")
        return ", ".join(parts)

    def _amount(self, amount: float) -> str:
        return size(amount) if self.unit == "bytes" else f"{amount:,.0f} {self.unit}"


def display_with(draw: Callable[[Progress, threading.Event], None]) -> Display:
    """`draw` runs in a thread for each task, until the event says that the task has finished."""
    drawing = threading.Lock()

    @contextmanager
    def display(label: str, total: int | None, unit: str) -> Iterator[Advance]:
        task, finished = Progress(printable(label), total, unit), threading.Event()
        if not drawing.acquire(blocking=False):  # a task inside another is not shown
            yield task.advance
            return
        thread = threading.Thread(target=draw, args=(task, finished), daemon=True)
        thread.start()
        try:
            yield task.advance
        finally:
            finished.set()
            thread.join()
            drawing.release()

    return display


def _rewrite_line(task: Progress, finished: threading.Event) -> None:
    width = 0
    while not finished.wait(NOTEBOOK_INTERVAL):
        width = max(width, len(line := f"{task.label}: {task.figures()}"))
        print(f"\r{line:{width}}", end="", flush=True)
    if width:
        print(f"\r{'':{width}}\r", end="", flush=True)


_in_a_cell = display_with(_rewrite_line)
