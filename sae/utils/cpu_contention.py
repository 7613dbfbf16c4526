"""Throttling of OpenMP's busy-waiting while other processes compete for the CPUs.

PyTorch and Numba share one GNU OpenMP runtime, whose threads spin for milliseconds at each barrier. That is fastest on
idle CPUs. On shared ones, a thread spins away its time slice waiting for another that has been preempted, and a run
takes over 10 times as long. `OMP_WAIT_POLICY=PASSIVE` prevents this, but slows a run on idle CPUs, and is read only
when torch is imported.

The runtime has one rule that applies at any time: while it manages more threads than there are CPUs, it spins 100
times and then sleeps (see GOMP_SPINCOUNT in the libgomp manual). An idle team of threads therefore switches spinning
off, and releasing the team switches it on. The number of threads that compute never changes, so neither do results.
"""

import ctypes
import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch

CONTENTION_THRESHOLD = 0.2
"""Spinning is throttled when other processes delay this one by more than this many CPU seconds per second."""
SAMPLE_INTERVAL_SECONDS = 0.05
MAX_SAMPLING_OVERHEAD = 0.01
"""The interval grows with the number of threads, so that sampling takes at most this fraction of one CPU."""
MIN_THROTTLE_SECONDS = 0.5
MAX_THROTTLE_SECONDS = 8.0
"""Contention is measured with spinning on, so throttling expires. Its duration doubles while contention persists."""

WAIT_POLICY_VARIABLES = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT")
TASK_DIRECTORY = Path("/proc/self/task")
"""Linux's statistics for each thread of this process."""
NANOSECONDS_PER_SECOND = 1e9

_monitor_lock = threading.Lock()


@dataclass(frozen=True)
class SchedulerSample:
    """The scheduler's cumulative counters for this process, in seconds."""

    wall_time: float
    cpu_time: float
    run_queue_times: dict[str, float]
    """By thread id, the time spent runnable but not running. It includes throttling by a cgroup's CPU quota."""


@contextmanager
def throttle_spinning_under_contention() -> Iterator[None]:
    """Monitor CPU contention on a background thread, and throttle OpenMP's spinning while there is some.

    Does nothing with one thread, with a wait policy that the user set, outside Linux, or if it is already active.
    """
    has_wait_policy = any(name in os.environ for name in WAIT_POLICY_VARIABLES)
    is_applicable = torch.get_num_threads() > 1 and not has_wait_policy and _is_supported()
    if not is_applicable or not _monitor_lock.acquire(blocking=False):
        yield
        return

    stop_event = threading.Event()
    monitor = threading.Thread(target=_monitor_contention, args=(stop_event,), name="sae-contention", daemon=True)
    try:
        monitor.start()
        yield
    finally:
        stop_event.set()
        _monitor_lock.release()


@contextmanager
def throttle_spinning() -> Iterator[None]:
    """Keep an idle OpenMP team with more threads than there are CPUs, so that waiting threads sleep."""
    symbols = _open_process_symbols()
    team_size = symbols.omp_get_num_procs() + 1
    # A team lives as long as the thread that started it. Each member calls free(NULL), which does nothing.
    with ThreadPoolExecutor(max_workers=1) as executor:
        executor.submit(symbols.GOMP_parallel, symbols.free, None, team_size, 0).result()
        yield


def read_scheduler_sample() -> SchedulerSample:
    """Return the current counters."""
    run_queue_times = {}
    for thread_directory in TASK_DIRECTORY.iterdir():
        with suppress(OSError):  # The thread has exited.
            _, run_queue_nanoseconds, _ = (thread_directory / "schedstat").read_bytes().split()
            run_queue_times[thread_directory.name] = int(run_queue_nanoseconds) / NANOSECONDS_PER_SECOND
    return SchedulerSample(time.monotonic(), time.process_time(), run_queue_times)


def compute_contention(start: SchedulerSample, end: SchedulerSample, cpu_count: int) -> float:
    """Return the CPU seconds per second that this process lost to other processes between two samples.

        contention = min(run queue time, cpu_count * wall time - CPU time) / wall time

    The second term excludes the time that this process's threads wait for each other.
    """
    wall_seconds = end.wall_time - start.wall_time
    run_queue_seconds = sum(
        seconds - start.run_queue_times.get(thread_id, 0.0) for thread_id, seconds in end.run_queue_times.items()
    )
    unused_cpu_seconds = cpu_count * wall_seconds - (end.cpu_time - start.cpu_time)
    return min(run_queue_seconds, unused_cpu_seconds) / wall_seconds


def _monitor_contention(stop_event: threading.Event) -> None:
    throttle_seconds = MIN_THROTTLE_SECONDS
    # Monitoring ends if no thread can be started, as at interpreter exit, or no file can be opened.
    with suppress(RuntimeError, OSError):
        while not stop_event.is_set():
            contention = _measure_contention(stop_event)
            if contention > CONTENTION_THRESHOLD:
                with throttle_spinning():
                    stop_event.wait(throttle_seconds)
                throttle_seconds = min(2 * throttle_seconds, MAX_THROTTLE_SECONDS)
            else:
                throttle_seconds = max(throttle_seconds / 2, MIN_THROTTLE_SECONDS)


def _measure_contention(stop_event: threading.Event) -> float:
    """Return the contention during the next sample interval, or 0 if `stop_event` is set before it ends."""
    start_thread_time = time.thread_time()
    start_sample = read_scheduler_sample()
    sampling_seconds = 2 * (time.thread_time() - start_thread_time)
    if stop_event.wait(max(SAMPLE_INTERVAL_SECONDS, sampling_seconds / MAX_SAMPLING_OVERHEAD)):
        return 0.0
    return compute_contention(start_sample, read_scheduler_sample(), _open_process_symbols().omp_get_num_procs())


def _is_supported() -> bool:
    return (TASK_DIRECTORY.parent / "schedstat").exists() and hasattr(_open_process_symbols(), "GOMP_parallel")


def _open_process_symbols() -> ctypes.CDLL:
    """Return the global symbols. Torch puts its OpenMP runtime among them, which is why Numba binds to it too."""
    return ctypes.CDLL(None)
