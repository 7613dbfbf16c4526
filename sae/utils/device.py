"""Device selection and device-related context managers."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from sae.errors import UserError, summarize_error
from sae.utils.host_memory import find_host_memory_limit

ALLOCATION_FAILURE_MESSAGES = ("allocate memory", "not enough memory", "std::bad_alloc", "can't start new thread")
"""On the host, a failed allocation is often a RuntimeError or an OSError that contains one of these."""


def resolve_device(name: str | torch.device | None) -> torch.device:
    """Return the device `name` after checking that it works. None selects the accelerator, or else the CPU."""
    if name is None:
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        torch.zeros(1, device=name).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(
            f"Cannot use the device {name!r}: {summarize_error(error)}.", "Omit --device, or pass --device cpu."
        ) from error
    return torch.device(name)


@contextmanager
def training_context(device: torch.device) -> Iterator[None]:
    """Disable inference mode and autocast, and make `device` the current CUDA device.

    A user's generator of batches leaves its own modes enabled while it is suspended at `yield`. CUDA streams, events
    and graphs belong to the current device.
    """
    # A negative index makes `torch.cuda.device` a no-op.
    cuda_device = torch.cuda.device(device if device.type == "cuda" else -1)
    with torch.inference_mode(False), torch.autocast(device.type, enabled=False), cuda_device:
        yield


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` reports a failed allocation, on the host or on a device."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return any(message in str(error) for message in ALLOCATION_FAILURE_MESSAGES)


@contextmanager
def translate_oom_errors(remedy: str) -> Iterator[None]:
    """Convert a failed allocation to `UserError`. `remedy` is a clause, such as "lower --batch"."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError("The device ran out of memory.", f"Stop other programs that use it, or {remedy}.") from error
    except (MemoryError, RuntimeError, OSError) as error:
        if not is_out_of_memory(error):
            raise
        limit_name = find_host_memory_limit().name
        host_remedy = f"Raise {limit_name}" if limit_name else "Stop other programs"
        raise UserError("The process ran out of memory.", f"{host_remedy}, or {remedy}.") from error
