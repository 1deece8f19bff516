"""The errors that users see, each with its exit code, and how other errors are told apart and described."""

import os
import re
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from functools import cache
from pathlib import Path

#: The largest seed or count that tables and tensors hold exactly.
MAX_WHOLE = 2**63 - 1
_NO_MEMORY = re.compile(
    "out of memory|can't allocate memory|not enough memory|_STATUS_ALLOC_FAILED|bad_alloc"
)
_FAULT = re.compile("AcceleratorError|(CUDA|cuDNN|HIP) error")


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
    """Describe any error in one line, with the place in the user's own code where it arose, if there is one."""
    if isinstance(error, BenchError):
        return str(error)
    text = " ".join(str(error).split())[:400]
    text = (
        f"sys.exit({text}) was called" if isinstance(error, SystemExit) else f"{type(error).__name__}: {text}"
    )
    places = [(Path(file).name, line) for file, line in _user_lines(error)]
    return text + "".join(f" ({name}, line {line})" for name, line in places[-1:])


def _user_lines(error: BaseException) -> list[tuple[str, int]]:
    frames = traceback.walk_tb(error.__traceback__)
    return [
        (frame.f_code.co_filename, line) for frame, line in frames if is_user_code(frame.f_code.co_filename)
    ]


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def foreign_traceback(error: BaseException) -> str | None:
    """The whole traceback, unless the error is only a message of ours, which is complete without one."""
    ours = all(isinstance(cause, BenchError) for cause in _causes(error))
    return None if ours and not hasattr(error, "__notes__") else "".join(traceback.format_exception(error))


@contextmanager
def user_code(where: object) -> Iterator[None]:
    """Report whatever the user's code raises in the block as bad input, `sys.exit` included."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise InputError(f"{where}: {describe(error)}") from error


@cache
def is_user_code(file: str) -> bool:
    """Whether a source file or notebook cell is the user's: neither Python's, an installed library's nor ours."""
    if file.startswith("<"):
        return file.startswith(("<ipython-input", "<stdin>", "<python-input"))
    path = Path(file).resolve()
    libraries = (Path(os.__file__).resolve().parent, Path(__file__).resolve().parent)
    installed = {"site-packages", "dist-packages"} & set(path.parts) or any(
        map(path.is_relative_to, libraries)
    )
    return not installed and path.suffix != ".pyx"


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed. Only torch's caching allocator on a GPU raises `OutOfMemoryError` for that."""
    return any(
        isinstance(cause, MemoryError)
        or type(cause).__name__ == "OutOfMemoryError"
        or (isinstance(cause, RuntimeError) and _NO_MEMORY.search(str(cause)))
        for cause in _causes(error)
    )


def is_device_fault(error: BaseException) -> bool:
    """Whether the machine failed and not the model, so that the error says nothing about the next attempt."""
    return is_out_of_memory(error) or any(
        isinstance(cause, RuntimeError) and _FAULT.search(f"{type(cause).__name__} {cause}")
        for cause in _causes(error)
    )


def missing_extra(what: str, extra: str, packages: str) -> InputError:
    """Make the error for an optional library that is not installed."""
    return InputError(
        f'{what} needs the {extra} extra. In a clone of robustbench-lm, run: pip install ".[{extra}]" '
        f"(or anywhere: pip install {packages})"
    )
