"""Decorators that compile the CPU kernels with Numba and let them take tensors."""

import os
import threading
import zlib
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from sae.utils.numba_cache import jit_with_cache

Array = np.ndarray
F32 = np.float32

# Reassociation lets sums vectorize. The fast-math flags that assume finite values are omitted, so NaN propagates.
_NUMBA_OPTIONS = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}

jit_function = numba.njit(**_NUMBA_OPTIONS)
"""Decorator for a function that is called only from kernels."""

# Numba invalidates a cached kernel only when the kernel's own file changes, although functions and constants from
# other files are compiled into it. Each kernel's cache key therefore includes a checksum of all those files.
_CPU_DIRECTORY = Path(__file__).parent
_SOURCE_PATHS = sorted([*_CPU_DIRECTORY.glob("*.py"), *_CPU_DIRECTORY.parent.glob("*.py")])
_SOURCE_CHECKSUM = zlib.crc32(b"".join(path.read_bytes() for path in _SOURCE_PATHS))

# Numba's workqueue threading layer aborts the process if two threads enter it concurrently.
_thread_pool_lock = threading.Lock()
_thread_state = threading.local()
_IMPORTING_PID = os.getpid()


def is_available() -> bool:
    """Return False in a forked child, such as a DataLoader worker, which Numba's OpenMP thread pool would abort."""
    return os.getpid() == _IMPORTING_PID


def parallel_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` as a kernel whose `prange` loops use as many threads as torch does.

    The kernel is cached on disk. Tensor arguments are passed as NumPy arrays. A tensor that the kernel writes must be
    contiguous, or the kernel writes to a copy.
    """
    compiled_function = _compile_kernel(function, parallel=True)

    @wraps(function)
    def launch(*arguments: Any) -> Any:
        numpy_arguments = _convert_tensors_to_numpy(arguments)
        with _thread_pool_lock:
            _synchronize_thread_count()
            return compiled_function(*numpy_arguments)

    return launch


def serial_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` like `parallel_kernel`, but single-threaded, for work too small to parallelize."""
    compiled_function = _compile_kernel(function, parallel=False)

    @wraps(function)
    def launch(*arguments: Any) -> Any:
        return compiled_function(*_convert_tensors_to_numpy(arguments))

    return launch


def _compile_kernel(function: Callable[..., Any], parallel: bool) -> Callable[..., Any]:
    function.__qualname__ += f"_{_SOURCE_CHECKSUM}"
    return jit_with_cache(function, parallel=parallel, nogil=True, **_NUMBA_OPTIONS)


def _synchronize_thread_count() -> None:
    """Set Numba's thread count, which is thread-local, to that of torch."""
    thread_count = torch.get_num_threads()
    if getattr(_thread_state, "thread_count", None) != thread_count:
        numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))
        # Initializing Numba resets the OpenMP thread pool that it shares with torch.
        torch.set_num_threads(thread_count)
        _thread_state.thread_count = thread_count


def _convert_tensors_to_numpy(arguments: tuple[Any, ...]) -> list[Any]:
    return [
        argument.contiguous().numpy(force=True) if isinstance(argument, Tensor) else argument for argument in arguments
    ]
