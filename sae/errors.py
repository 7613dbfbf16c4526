"""`UserError`, and helpers that build its messages."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

MAX_SUMMARY_LENGTH = 200
"""The maximum number of characters quoted from a library's error message."""

UNSAFE_LOAD_OPTIONS = ("weights_only", "allow_pickle")
"""Options of torch and NumPy that their error messages recommend, although they let a file execute code."""


class UserError(ValueError):
    """An error in the settings or the data that the user can correct.

    Attributes:
        problem: A sentence that states what is wrong, with the actual values.
        remedy: A sentence that states how to correct it. May be empty.
    """

    def __init__(self, problem: str, remedy: str = "") -> None:
        super().__init__(f"{problem} {remedy}" if remedy else problem)
        self.problem = problem
        self.remedy = remedy


def check_format_version(path: object, version: object, latest_version: int) -> None:
    """Raise `UserError` unless `version`, read from `path`, is an integer from 1 to `latest_version`."""
    if version not in range(1, latest_version + 1):
        raise UserError(
            f"{path} has format version {version!r}, but this release reads versions up to {latest_version}.",
            "Upgrade sae.",
        )


@contextmanager
def translate_read_errors(problem: str, remedy: str) -> Iterator[None]:
    """Convert any exception to `UserError`, because parsing a corrupt file can raise any type.

    Args:
        problem: A clause without a final period, such as "Cannot read x.npy". The cause is appended to it.
        remedy: A full sentence.
    """
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{problem}: {summarize_error(error)}.", remedy) from error


def summarize_error(error: BaseException) -> str:
    """Return a one-line description of `error` without a final period, to quote in another message."""
    if isinstance(error, UserError):
        return error.problem.rstrip(".")
    if isinstance(error, KeyError):
        return f"missing key {error}"
    message = str(error).strip()
    if any(option in message for option in UNSAFE_LOAD_OPTIONS):
        return "the file is corrupt or contains pickled Python objects, which are never loaded"
    first_line = message.partition("\n")[0]
    if len(first_line) > MAX_SUMMARY_LENGTH:
        return f"{first_line[:MAX_SUMMARY_LENGTH]} [truncated]"
    return first_line.rstrip(".") or type(error).__name__


def format_suggestion(name: str, valid_names: Iterable[str]) -> str:
    """Return "Did you mean 'x'? " for the valid name closest to `name`, or "" if none is close."""
    close_matches = difflib.get_close_matches(name.lower(), list(valid_names), n=1)
    return f"Did you mean {close_matches[0]!r}? " if close_matches else ""
