"""Deferral of termination signals until a checkpoint can be saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

DEFERRED_SIGNAL_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")
"""A dropped ssh connection sends SIGHUP. Schedulers and `ulimit -t` send the last three before a time limit."""
DEFERRED_SIGNALS = [member for member in signal.Signals if member.name in DEFERRED_SIGNAL_NAMES]
"""Those that exist on this platform."""
SIGNAL_EXIT_CODE_OFFSET = 128
"""Shells report a process that signal n killed with exit code 128 + n."""


class DeferredSignalHandler:
    """Records `DEFERRED_SIGNALS`, so that the caller can deliver them at a safe point.

    A second SIGINT is delivered immediately. Other signals are not, because a scheduler and torchrun each send one.

    Args:
        is_blocked: Returns whether the main thread is blocked at a safe point. A signal that would stop the process
            is then delivered immediately, as the thread might never unblock.

    Attributes:
        pending_signal: The number of the deferred signal, or 0 if there is none.
        interrupted_blocking_call: Whether the latest signal was delivered because `is_blocked` was true.
    """

    def __init__(self, is_blocked: Callable[[], bool]) -> None:
        self.pending_signal = 0
        self.interrupted_blocking_call = False
        self._is_blocked = is_blocked
        self._original_handlers: dict[int, Any] = {}

    @contextmanager
    def defer_signals(self) -> Iterator[None]:
        """Install the handler. A signal that is still pending on a normal exit is delivered then."""
        # Python permits only the main thread to install signal handlers.
        if threading.current_thread() is threading.main_thread():
            for deferred_signal in DEFERRED_SIGNALS:
                # None stands for a handler installed outside Python, which could not be restored.
                if signal.getsignal(deferred_signal) not in (signal.SIG_IGN, None):
                    self._original_handlers[deferred_signal] = signal.signal(deferred_signal, self._handle_signal)
        try:
            yield
        finally:
            for signal_number, handler in self._original_handlers.items():
                signal.signal(signal_number, handler)
        if self.pending_signal:
            self.deliver_signal(self.pending_signal)

    def deliver_signal(self, signal_number: int) -> None:
        """Call the original handler, which may return. In place of the default action, raise `SystemExit`."""
        self.pending_signal = 0
        handler = self._original_handlers.get(signal_number)
        if not callable(handler):
            raise SystemExit(SIGNAL_EXIT_CODE_OFFSET + signal_number)
        handler(signal_number, None)

    def _handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        stops_process = self._original_handlers[signal_number] in (signal.SIG_DFL, signal.default_int_handler)
        self.interrupted_blocking_call = stops_process and self._is_blocked()
        is_second_sigint = signal_number == signal.SIGINT and self.pending_signal == signal.SIGINT
        if self.interrupted_blocking_call or is_second_sigint:
            self.deliver_signal(signal_number)
        else:
            self.pending_signal = signal_number
