"""Every failure that a user should read rather than debug. Each gives a cause, a next step and an exit code."""

import difflib
import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class ArtstoreError(Exception):
    """Something failed. The message and the hint are plain text, which the CLI styles."""

    exit_code = 1

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint

    def _render_traceback_(self) -> list[str]:
        """What IPython shows in place of a traceback."""
        return [f"{type(self).__name__}: {self.message}", *([f"hint: {self.hint}"] if self.hint else [])]


class StoreBusyError(ArtstoreError):
    """Another process got in the way of a write. The same command may well succeed later."""


class NotPushedError(ArtstoreError):
    """The result is sealed, and the remote that it should be synced to does not hold it."""


class BadInputError(ArtstoreError):
    """A file, recipe or argument cannot be used as it is."""

    exit_code = 2


class RecipeError(BadInputError):
    """A mistake at one place in a recipe, which a caller that made the recipe can name in its own terms."""

    keys: tuple[str, ...] = ()
    problem = ""


class NewerFormatError(BadInputError):
    """A record was written by a newer artstore, in a format that this one does not know."""


class IntegrityError(ArtstoreError):
    """Bytes or a signature do not match what was recorded."""

    exit_code = 3


class NotApprovedError(ArtstoreError):
    """No live approval by a trusted key covers the work."""

    exit_code = 4


class GateError(ArtstoreError):
    """The result is sealed, and it does not meet the spec's gate."""

    exit_code = 5


class DeadlineError(ArtstoreError):
    """The approval's budget ran out."""

    exit_code = 124


class CancelledError(ArtstoreError):
    """The run was stopped by `cancel`."""

    exit_code = 143


# What reading a stored record raises when it is damaged or newer.
UNREADABLE = (IntegrityError, NewerFormatError)
DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


def with_exit_code(code: int, message: str, hint: str) -> ArtstoreError:
    """Rebuild an error that was recorded, or that came from another process."""
    kinds = {kind.exit_code: kind for kind in ArtstoreError.__subclasses__() if "exit_code" in vars(kind)}
    return kinds.get(code, ArtstoreError)(message, hint)


@contextmanager
def about(subject: str) -> Iterator[None]:
    """Say which model, slice or row an error is about."""
    try:
        yield
    except ArtstoreError as error:
        raise type(error)(f"{subject}: {error.message}", error.hint) from None


def suggest(word: str, known: Iterable[str]) -> str:
    """A hint for a misspelt word: the nearest known one, or else all of them."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean `{nearest[0]}`?" if nearest else f"Choose from: {', '.join(choices) or '(none)'}."
