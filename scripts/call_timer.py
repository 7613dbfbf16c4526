"""Timing of calls inside the package, for the scripts that break down the cost of a run."""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from unittest.mock import patch


class CallTimer(ExitStack):
    """A context manager that times patched functions, and restores them on exit.

    Attributes:
        seconds: The total duration of the calls, by label.
        call_counts: The number of calls, by label.
    """

    def __init__(self) -> None:
        super().__init__()
        self.seconds: dict[str, float] = {}
        self.call_counts: Counter[str] = Counter()

    def time_calls(self, owner: object, name: str, label: str, clock: Callable[[], float] = time.perf_counter) -> None:
        """Record under `label` every call of the attribute `name` of `owner`, which is a class or a module."""
        function = getattr(owner, name)
        self.seconds[label] = 0.0

        def call_and_record(*args: object, **kwargs: object) -> object:
            start_time = clock()
            result = function(*args, **kwargs)
            duration = clock() - start_time
            self.seconds[label] += duration
            self.call_counts[label] += 1
            return result

        self.enter_context(patch.object(owner, name, call_and_record))
