"""Caching of Numba's compiled code that never fails a run.

With `cache=True`, Numba raises if none of its cache directories is writable, or if the disk is full.
"""

from contextlib import suppress
from typing import Any

import numba
from numba.core.caching import FunctionCache


class _BestEffortCache(FunctionCache):
    def load_overload(self, signature: Any, target_context: Any) -> Any:
        with suppress(OSError):  # For example, another user's cache file is not readable.
            return super().load_overload(signature, target_context)
        return None

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        with suppress(OSError):
            super().save_overload(signature, compile_result)


def jit_with_cache(function: Any, **options: Any) -> Any:
    """Return `numba.njit(**options)(function)`, cached on disk if possible and otherwise compiled in each process."""
    dispatcher = numba.njit(**options)(function)
    # `Dispatcher.enable_caching` makes this assignment, but takes no cache class.
    with suppress(RuntimeError):  # No cache directory is writable.
        dispatcher._cache = _BestEffortCache(function)
    return dispatcher
