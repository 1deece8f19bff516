"""The errors that users see, each with its exit code."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class BenchError(Exception):
    """A failure whose message is complete without a traceback."""

    exit_code = 3


class InputError(BenchError, ValueError):
    """Bad usage, config, data or model file."""

    exit_code = 2


class EvaluationError(BenchError):
    """The model cannot be given a score, for instance because its outputs are NaN or random."""


class TrainingError(BenchError):
    """A training diverged or collapsed."""


class WriteError(BenchError):
    """The disk is full, or a folder cannot be written."""


class NotComparableError(BenchError):
    """Two results come from different protocols."""


def unknown(what: str, name: object, choices: Iterable[str]) -> InputError:
    """Make the error for a name outside `choices`, suggesting the nearest one."""
    choices = sorted(choices)
    message = f"unknown {what} {name!r}."
    folded = {choice.lower(): choice for choice in choices}
    if nearest := get_close_matches(str(name).strip().lower(), folded, n=1, cutoff=0.5):
        message += f" Did you mean {folded[nearest[0]]!r}?"
    if len(choices) <= 20:
        message += f" Choices: {', '.join(choices) or 'none'}."
    return InputError(message)


@contextmanager
def located(where: object) -> Iterator[None]:
    """Prefix input errors raised in the block with the file or key that they concern."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from error.__cause__


def describe(error: BaseException) -> str:
    """Describe any error in one line."""
    if isinstance(error, BenchError):
        return str(error)
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
