import subprocess
import sys

import pytest

from sae.utils.distributed import SINGLE_PROCESS, init_distributed
from tests.helpers.files import REPOSITORY_ROOT

SLOW_MAIN_RANK_PROGRAM = """
import sys, time
from datetime import timedelta
import torch.distributed as dist
from torch.distributed.distributed_c10d import _set_pg_timeout
from sae.utils.distributed import init_distributed

dist.init_process_group("gloo", init_method=sys.argv[1], rank=int(sys.argv[2]), world_size=2)
with init_distributed(True, "cpu") as (context, _):
    _set_pg_timeout(timedelta(seconds=0.1))
    if context.is_main_process:
        time.sleep(1)
    context.barrier()
dist.destroy_process_group()
"""


@pytest.mark.parametrize(
    "environment", [{"WORLD_SIZE": "8"}, {"WORLD_SIZE": ""}, {"WORLD_SIZE": "8", "RANK": "3"}], ids=str
)
def test_init_distributed_ignores_incomplete_environment(environment, monkeypatch):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)

    with init_distributed(True, "cpu") as (context, _):
        assert context is SINGLE_PROCESS


def test_barrier_outlasts_default_collective_timeout(tmp_path):
    command = [sys.executable, "-c", SLOW_MAIN_RANK_PROGRAM, (tmp_path / "store").as_uri()]

    processes = [subprocess.Popen([*command, str(rank)], cwd=REPOSITORY_ROOT) for rank in range(2)]

    assert [process.wait(timeout=120) for process in processes] == [0, 0]
