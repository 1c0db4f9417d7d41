"""Progress of long work. The library reports it here, and whoever wants to show it installs a display."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

Advance = Callable[[int], None]
Display = Callable[[str, int | None, str], AbstractContextManager[Advance]]

_display: ContextVar[Display | None] = ContextVar("display", default=None)


def track(label: str, total: int | None, unit: str) -> AbstractContextManager[Advance]:
    """Follow one task. Call what this yields, from any thread, with each amount done."""
    display = _display.get()
    return display(label, total, unit) if display else nullcontext(lambda amount: None)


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
