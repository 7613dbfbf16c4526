"""Protection against a stderr that is closed, on a full disk, or a pipe or terminal that nobody reads."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO

STDERR_DESCRIPTOR = 2

_discard_lock = threading.RLock()


class BestEffortStream:
    """A text stream that drops what cannot be written. Every write is attempted, as a full disk may recover."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        with self._discard_on_error():
            self.stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._discard_on_error():
            self.stream.flush()

    @contextmanager
    def _discard_on_error(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError):  # A stream that was closed in Python raises ValueError.
            discard_buffered_output(self.stream)


@contextmanager
def ignore_stderr_errors() -> Iterator[None]:
    """Make writes to `sys.stderr` never raise, including those of other libraries' progress bars."""
    _reopen_closed_descriptors()
    if sys.stderr is None:  # The process started without the descriptor.
        sys.stderr = os.fdopen(os.open(os.devnull, os.O_WRONLY), "w", errors="backslashreplace")
    if isinstance(sys.stderr, BestEffortStream):
        yield
        return

    protected_stream = BestEffortStream(sys.stderr)
    sys.stderr = protected_stream
    try:
        yield
    finally:
        protected_stream.flush()
        # Other code may have installed a stream of its own meanwhile.
        if sys.stderr is protected_stream:
            sys.stderr = protected_stream.stream


def discard_buffered_output(stream: TextIO) -> None:
    """Empty the buffer of `stream` after a failed write, or Python would retry it at exit and exit with code 120."""
    with _discard_lock, suppress(OSError, ValueError, AttributeError):
        descriptor = stream.fileno()
        with os.fdopen(os.dup(descriptor), "wb") as original_file, open(os.devnull, "wb") as null_file:  # noqa: PTH123
            os.dup2(null_file.fileno(), descriptor)
            try:
                stream.flush()
            finally:
                os.dup2(original_file.fileno(), descriptor)


def _reopen_closed_descriptors() -> None:
    """Open the null device as each closed standard descriptor.

    Otherwise an output file would be given descriptor 2, and a native library's warnings would corrupt it.
    """
    descriptor = os.open(os.devnull, os.O_RDWR)
    while descriptor <= STDERR_DESCRIPTOR:
        os.set_inheritable(descriptor, True)
        descriptor = os.open(os.devnull, os.O_RDWR)
    os.close(descriptor)
