import threading
import time
from contextlib import contextmanager

import pytest
import torch

from sae.utils import cpu_contention
from sae.utils.cpu_contention import SchedulerSample, compute_contention, throttle_spinning_under_contention

TIMEOUT_SECONDS = 30

pytestmark = pytest.mark.skipif(not cpu_contention._is_supported(), reason="requires Linux and GNU OpenMP")


def list_thread_ids():
    return set(cpu_contention.read_scheduler_sample().run_queue_times)


def count_monitor_threads():
    return sum(thread.name == "sae-contention" for thread in threading.enumerate())


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def default_threading(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    for name in cpu_contention.WAIT_POLICY_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    wait_until(lambda: count_monitor_threads() == 0)


@pytest.mark.parametrize(
    "cpu_seconds, run_queue_seconds, expected",
    [
        pytest.param(4.0, 0.0, 0.0, id="alone"),
        pytest.param(2.0, 0.0, 0.0, id="serial code"),
        pytest.param(4.0, 2.0, 0.0, id="own threads compete"),
        pytest.param(2.6, 1.4, 0.7, id="another process competes"),
    ],
)
def test_compute_contention_counts_only_other_processes(cpu_seconds, run_queue_seconds, expected):
    start = SchedulerSample(10.0, 5.0, {"main": 3.0, "exited": 9.0})
    end = SchedulerSample(12.0, 5.0 + cpu_seconds, {"main": 3.0 + run_queue_seconds / 2, "new": run_queue_seconds / 2})

    assert compute_contention(start, end, cpu_count=2) == pytest.approx(expected)


def test_throttle_spinning_holds_more_threads_than_cpus_and_releases_them():
    original_thread_count = torch.get_num_threads()
    original_ids = list_thread_ids()

    with cpu_contention.throttle_spinning():
        team_ids = list_thread_ids() - original_ids
        assert torch.get_num_threads() == original_thread_count

    assert len(team_ids) > cpu_contention._open_process_symbols().omp_get_num_procs()
    wait_until(lambda: team_ids.isdisjoint(list_thread_ids()))


def test_monitor_throttles_only_after_contended_sample(default_threading, monkeypatch):
    events = []
    contentions = iter([0.0, 0.0, 1.0])

    def measure_contention(stop_event):
        events.append("sample")
        return next(contentions)

    @contextmanager
    def record_throttling():
        events.append("throttle")
        yield
        events.append("release")

    monkeypatch.setattr(cpu_contention, "_measure_contention", measure_contention)
    monkeypatch.setattr(cpu_contention, "throttle_spinning", record_throttling)
    monkeypatch.setattr(cpu_contention, "MIN_THROTTLE_SECONDS", 10 * TIMEOUT_SECONDS)

    with throttle_spinning_under_contention():
        wait_until(lambda: "throttle" in events)

    wait_until(lambda: count_monitor_threads() == 0)
    assert events == ["sample", "sample", "sample", "throttle", "release"]


def test_nested_contexts_share_one_monitor(default_threading):
    with throttle_spinning_under_contention(), throttle_spinning_under_contention():
        assert count_monitor_threads() == 1


def test_monitor_respects_explicit_wait_policy(default_threading, monkeypatch):
    monkeypatch.setenv("OMP_WAIT_POLICY", "ACTIVE")

    with throttle_spinning_under_contention():
        assert count_monitor_threads() == 0
