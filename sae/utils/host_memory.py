"""The host memory that this process may use, given physical memory, `ulimit` and cgroups (SLURM, containers)."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

PROCESS_DIRECTORY = Path("/proc/self")
CGROUP_ROOT = Path("/sys/fs/cgroup")
KIB = 1024

RESOURCE_LIMITS = {"ulimit -v": ("Max address space", "VmSize"), "ulimit -d": ("Max data size", "VmData")}
"""For each limit, its row in /proc/self/limits and the field of /proc/self/status that counts against it."""


@dataclass(frozen=True)
class MemoryLimit:
    """One bound on the memory that this process can allocate."""

    available_bytes: float
    name: str | None = None
    """The name of the limit, for messages. None for physical memory."""


def find_host_memory_limit() -> MemoryLimit:
    """Return the tightest limit. What the process already uses is subtracted, except from physical memory."""
    limits = [MemoryLimit(_get_physical_bytes())]
    for name, (limit_row, usage_field) in RESOURCE_LIMITS.items():
        limits.append(_subtract_usage(name, _read_number(PROCESS_DIRECTORY / "limits", limit_row), usage_field))
    for path in _iterate_cgroup_limit_paths():
        # The cgroup's own usage counter includes the page cache, which the kernel reclaims on demand.
        limits.append(_subtract_usage("the cgroup's memory limit", _read_number(path), "RssAnon"))
    return min(limits, key=lambda limit: limit.available_bytes)


def _get_physical_bytes() -> float:
    if not hasattr(os, "sysconf"):
        return math.inf
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _subtract_usage(name: str, limit_bytes: int | None, usage_field: str) -> MemoryLimit:
    if limit_bytes is None:
        return MemoryLimit(math.inf, name)
    used_kib = _read_number(PROCESS_DIRECTORY / "status", f"{usage_field}:") or 0
    return MemoryLimit(max(0, limit_bytes - used_kib * KIB), name)


def _iterate_cgroup_limit_paths() -> Iterator[Path]:
    """Yield the limit file of this process's cgroup and of each ancestor. Not all of them exist.

    SLURM limits the job's cgroup, which is an ancestor of the task's. A container mounts its own cgroup as the root.
    """
    for line in _read_lines(PROCESS_DIRECTORY / "cgroup"):
        _, controllers, cgroup_name = line.split(":", maxsplit=2)
        cgroup_path = PurePosixPath(cgroup_name.lstrip("/"))
        for ancestor in (cgroup_path, *cgroup_path.parents):
            if not controllers:  # cgroup v2
                yield CGROUP_ROOT / ancestor / "memory.max"
            elif "memory" in controllers.split(","):
                yield CGROUP_ROOT / "memory" / ancestor / "memory.limit_in_bytes"


def _read_number(path: Path, prefix: str = "") -> int | None:
    """Return the integer that follows `prefix` at the start of a line. None if it is absent, "max" or "unlimited"."""
    for line in _read_lines(path):
        if line.startswith(prefix):
            value = line.removeprefix(prefix).split()[0]
            return int(value) if value.isdecimal() else None
    return None


def _read_lines(path: Path) -> list[str]:
    try:
        return os.fsdecode(path.read_bytes()).splitlines()
    except OSError:
        return []
