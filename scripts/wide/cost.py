"""The time and peak memory of a function call or a process. Linux only."""

import ctypes
import gc
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TypeVar

from numba.core.event import install_recorder
from wide.results import Cost

REPEAT_SECONDS = 0.4
"""A function is repeated until its calls after the first have taken this long."""
SINGLE_CALL_SECONDS = 2.0
"""A function whose first call takes this long is not repeated."""
STATUS_PATH = Path("/proc/self/status")

T = TypeVar("T")


def measure_single_call(function: Callable[[], T]) -> tuple[T, Cost]:
    """Return the result and the cost of one call. A call that compiles a kernel is discarded and repeated."""
    _reset_peak_memory()
    initial_mib = _parse_mib(STATUS_PATH.read_text(), "VmRSS")
    with install_recorder("numba:compile") as compilations:
        start_time = time.perf_counter()
        result = function()
        seconds = time.perf_counter() - start_time
    if compilations.buffer:
        return measure_single_call(function)
    return result, Cost(seconds, _parse_mib(STATUS_PATH.read_text(), "VmHWM") - initial_mib)


def measure_call(function: Callable[[], object]) -> Cost:
    """Return the median time, excluding the first call if there are several, and the peak memory that a call adds."""
    first_cost = measure_single_call(function)[1]
    if first_cost.seconds >= SINGLE_CALL_SECONDS:
        return first_cost

    durations = []
    total_seconds = 0.0
    while total_seconds < REPEAT_SECONDS:
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
        total_seconds += durations[-1]
    return Cost(statistics.median(durations), first_cost.mib)


def measure_command(*arguments: object) -> Cost:
    """Return the cost of the `sae` command with `arguments`."""
    return _measure_process("from sae.cli import main; main()", *arguments)


@cache
def measure_import(module_names: tuple[str, ...]) -> Cost:
    """Return the cost of a process that only imports `module_names`."""
    return _measure_process(f"import {', '.join(module_names)}")


def _measure_process(code: str, *arguments: object) -> Cost:
    program = f"import sys; {code}; print(open('{STATUS_PATH}').read(), file=sys.stderr)"
    start_time = time.perf_counter()
    process = subprocess.run([sys.executable, "-c", program, *map(str, arguments)], capture_output=True, text=True)
    seconds = time.perf_counter() - start_time
    if process.returncode:
        raise RuntimeError(f"`{code}` with {arguments} exited with status {process.returncode}:\n{process.stderr}")
    return Cost(seconds, _parse_mib(process.stderr, "VmHWM"))


def _reset_peak_memory() -> None:
    """Return freed memory to the system, and set VmHWM, the peak resident size, to the current one."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")


def _parse_mib(status: str, field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", status)[-1]) / 1024
