"""The environment variables through which torchrun, or a launcher like it, describes a distributed job."""

import os

DEFAULT_SHUTDOWN_TIMEOUT_SECONDS = 30


def get_launcher_rank() -> int | None:
    """Return this process's rank, or None unless the environment fully describes a job of several processes.

    A single process often inherits some of the variables, such as `WORLD_SIZE`, from a job script.
    """
    rank = os.environ.get("RANK", "")
    world_size = os.environ.get("WORLD_SIZE", "")
    has_rendezvous_address = os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT")
    if rank.isdecimal() and world_size.isdecimal() and int(world_size) > 1 and has_rendezvous_address:
        return int(rank)
    return None


def is_torchrun_worker() -> bool:
    """Return whether torchrun started this process."""
    return "TORCHELASTIC_RUN_ID" in os.environ


def get_shutdown_timeout() -> int | None:
    """Return the seconds from torchrun's SIGTERM to its SIGKILL, or None outside torchrun.

    A timeout that was passed as the flag `--shutdown-timeout` is not visible to workers.
    """
    if not is_torchrun_worker():
        return None
    return int(os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", DEFAULT_SHUTDOWN_TIMEOUT_SECONDS))
