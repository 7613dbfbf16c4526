import pytest

from sae.utils import host_memory
from sae.utils.host_memory import MemoryLimit, find_host_memory_limit

MIB = 2**20
CGROUP_LIMIT = MemoryLimit(90 * MIB, "the cgroup's memory limit")
UNLIMITED_FILES = {
    "proc/status": "Name:\tpython\nVmSize:\t   30720 kB\nVmData:\t   20480 kB\nRssAnon:\t   10240 kB\n",
    "proc/limits": "Max data size    unlimited    unlimited    bytes\nMax address space  unlimited  unlimited  bytes\n",
    "proc/cgroup": "4:memory:/slurm/job\n1:name=systemd:/\n0::/job/step\n",
    "cgroup/job/step/memory.max": "max\n",
    "cgroup/memory/slurm/job/memory.limit_in_bytes": "9223372036854771712\n",
}


@pytest.mark.parametrize(
    "files, expected",
    [
        ({}, MemoryLimit(1000 * MIB)),
        ({"proc/limits": f"Max address space  {100 * MIB}  unlimited  bytes\n"}, MemoryLimit(70 * MIB, "ulimit -v")),
        ({"proc/limits": f"Max data size  {100 * MIB}  unlimited  bytes\n"}, MemoryLimit(80 * MIB, "ulimit -d")),
        ({"cgroup/job/memory.max": f"{100 * MIB}\n"}, CGROUP_LIMIT),
        ({"cgroup/memory.max": f"{100 * MIB}\n", "cgroup/job/memory.max": f"{200 * MIB}\n"}, CGROUP_LIMIT),
        ({"cgroup/memory/slurm/memory.limit_in_bytes": f"{100 * MIB}\n"}, CGROUP_LIMIT),
        ({"cgroup/another_job/memory.max": f"{100 * MIB}\n"}, MemoryLimit(1000 * MIB)),
    ],
)
def test_find_host_memory_limit_returns_tightest_limit(files, expected, tmp_path, monkeypatch):
    for name, content in (UNLIMITED_FILES | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(host_memory, "PROCESS_DIRECTORY", tmp_path / "proc")
    monkeypatch.setattr(host_memory, "CGROUP_ROOT", tmp_path / "cgroup")
    monkeypatch.setattr(host_memory, "_get_physical_bytes", lambda: 1000 * MIB)

    assert find_host_memory_limit() == expected
