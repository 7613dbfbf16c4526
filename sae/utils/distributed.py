"""Process group setup and collective operations for runs started by torchrun."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sae.errors import UserError, summarize_error
from sae.utils.device import resolve_device
from sae.utils.launcher import get_launcher_rank
from sae.utils.tensors import get_dtype_name

COLLECTIVE_TIMEOUT = timedelta(minutes=30)
"""How long a collective waits for an unresponsive rank. It must be long enough for a rank to download a model."""
BARRIER_TIMEOUT = timedelta(hours=24)
"""How long `barrier` waits. Meanwhile another rank may be writing the reports of a whole sweep, or uploading."""

CPU_DEVICE = torch.device("cpu")


class RankFailureError(UserError):
    """A collective failed because another rank exited."""


@dataclass(frozen=True)
class DistributedContext:
    """This process's rank, and the collectives that it takes part in.

    Every rank must call the same collectives in the same order. With one process, nothing is communicated.
    """

    rank: int = 0
    world_size: int = 1
    device: torch.device = CPU_DEVICE
    """The device of communication buffers."""
    barrier_group: "dist.ProcessGroup | None" = None
    """All ranks, with `BARRIER_TIMEOUT`. None selects the default group."""

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    @property
    def is_distributed(self) -> bool:
        return self.world_size > 1

    def get_shard_slices(self, size: int) -> list[slice]:
        """Split `range(size)` into one contiguous slice per rank. The lengths differ by at most 1."""
        return [
            slice(size * rank // self.world_size, size * (rank + 1) // self.world_size)
            for rank in range(self.world_size)
        ]

    def barrier(self) -> None:
        """Block until every rank has called this method, for at most `BARRIER_TIMEOUT`."""
        if self.is_distributed:
            token = torch.zeros(1, device=self.device)
            _run_collective(dist.all_reduce, token, dist.ReduceOp.SUM, self.barrier_group)
            token.item()  # NCCL only queues the collective.

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """Sum `tensor` over all ranks in place, and return it."""
        if self.is_distributed:
            _run_collective(dist.all_reduce, tensor)
        return tensor

    def all_reduce_max(self, value: int) -> int:
        """Return the maximum of `value` over all ranks."""
        return max(self._all_gather_int(value))

    def all_gather(self, tensor: Tensor) -> list[Tensor]:
        """Return every rank's `tensor`, in rank order. Their first dimensions may differ."""
        if not self.is_distributed:
            return [tensor]
        lengths = self._all_gather_int(len(tensor))
        # The collective requires equal, nonzero sizes. One allocation holds the padded outputs and the padded input.
        padded_length = max(1, *lengths)
        buffer = tensor.new_empty(self.world_size + 1, padded_length, *tensor.shape[1:])
        padded_outputs = list(buffer[:-1])
        padded_input = buffer[-1]
        padded_input[: len(tensor)] = tensor
        _run_collective(dist.all_gather, padded_outputs, padded_input)
        return [output[:length] for output, length in zip(padded_outputs, lengths, strict=True)]

    def all_gather_json(self, value: Any) -> list[Any]:
        """Return every rank's `value` after a JSON round trip. Unlike `all_gather_object`, this uses no pickle."""
        encoded = bytearray(json.dumps(value, default=str).encode())
        local_bytes = torch.frombuffer(encoded, dtype=torch.uint8).to(self.device)
        return [json.loads(rank_bytes.cpu().numpy().tobytes()) for rank_bytes in self.all_gather(local_bytes)]

    def broadcast(self, tensor: Tensor | None, source_rank: int = 0) -> Tensor | None:
        """Return `source_rank`'s `tensor` on the CPU, or None if it passed None. Other ranks may pass anything."""
        if not self.is_distributed:
            return tensor
        local_metadata = None if tensor is None else {"dtype": get_dtype_name(tensor.dtype), "shape": tensor.shape}
        metadata = self.all_gather_json(local_metadata)[source_rank]
        if metadata is None:
            return None
        buffer = torch.empty(metadata["shape"], dtype=getattr(torch, metadata["dtype"]), device=self.device)
        if self.rank == source_rank and tensor is not None:
            buffer.copy_(tensor)
        _run_collective(dist.broadcast, buffer, source_rank)
        return buffer.cpu()

    def broadcast_in_place(self, tensor: Tensor, source_rank: int) -> None:
        """Overwrite the contiguous `tensor`, which is on `device`, with that of `source_rank`."""
        if self.is_distributed:
            _run_collective(dist.broadcast, tensor, source_rank)

    def check_equal_across_ranks(self, values: Mapping[str, Any], remedy: str) -> None:
        """Raise `UserError` on every rank if any entry of `values` differs between ranks."""
        if not self.is_distributed:
            return
        main_values, *other_values = self.all_gather_json(dict(values))
        for rank, rank_values in enumerate(other_values, start=1):
            for name in main_values | rank_values:
                expected = main_values.get(name)
                actual = rank_values.get(name)
                # Compare the serialized values, so that NaN equals NaN.
                if json.dumps(expected) != json.dumps(actual):
                    raise UserError(f"{name} is {expected} on rank 0 but {actual} on rank {rank}.", remedy)

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """Synchronize at the end of the block, and raise on every rank if any raised `UserError` or `OSError`.

        The block must not call a collective, because a rank that fails would skip it.
        """
        try:
            yield
        except UserError as error:
            self.all_gather_json([error.problem, error.remedy])
            raise
        except OSError as error:
            self.all_gather_json([str(error), ""])
            raise
        for failure in self.all_gather_json(None):
            if failure is not None:
                problem, remedy = failure
                raise UserError(problem, remedy)

    def _all_gather_int(self, value: int) -> list[int]:
        if not self.is_distributed:
            return [value]
        values = torch.zeros(self.world_size, dtype=torch.int64, device=self.device)
        values[self.rank] = value
        return self.all_reduce_sum(values).tolist()


SINGLE_PROCESS = DistributedContext()


@contextmanager
def init_distributed(distributed: bool, device_name: str | None) -> Iterator[tuple[DistributedContext, torch.device]]:
    """Join the process group and yield this rank's context and device.

    Yields `SINGLE_PROCESS` if `distributed` is false or the process was not started by torchrun. A process group
    that the calling program initialized is reused and is not destroyed.
    """
    device = resolve_device(device_name)
    has_other_ranks = distributed and (dist.is_initialized() or get_launcher_rank() is not None)
    if not has_other_ranks:
        yield SINGLE_PROCESS, device
        return

    if device.type == "cuda":
        device = _get_local_gpu()
        torch.cuda.set_device(device)
    elif device.type != "cpu":
        raise UserError(
            f"Distributed runs are not supported on {device.type}.", "Start one process, or pass --device cpu."
        )

    owns_default_group = not dist.is_initialized()
    barrier_group = _create_process_groups(device)
    should_destroy_group = True
    try:
        context = DistributedContext(dist.get_rank(), dist.get_world_size(), device, barrier_group)
        # NCCL connects a group at its first collective, and the default timeout applies to that.
        context.barrier()
        yield context, device
    except BaseException:
        # Destroying an NCCL group can block on a rank that has exited.
        if device.type == "cuda":
            should_destroy_group = False
        raise
    finally:
        if should_destroy_group:
            # Destroying the default group destroys all others.
            dist.destroy_process_group(None if owns_default_group else barrier_group)


def _create_process_groups(device: torch.device) -> "dist.ProcessGroup":
    """Initialize the default group unless the calling program has, and return a new group for barriers."""
    try:
        if not dist.is_initialized():
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=COLLECTIVE_TIMEOUT)
        return dist.new_group(timeout=BARRIER_TIMEOUT)
    except (RuntimeError, ValueError) as error:
        raise UserError(
            f"Cannot connect to the other processes: {summarize_error(error)}.",
            "Check RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, or unset WORLD_SIZE to run as one process.",
        ) from error


def _get_local_gpu() -> torch.device:
    local_rank = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
    gpu_count = torch.cuda.device_count()
    if local_rank >= gpu_count:
        raise UserError(
            f"This machine has more processes than GPUs: LOCAL_RANK is {local_rank} and the GPU count is {gpu_count}.",
            f"Pass --nproc-per-node {gpu_count} to torchrun.",
        )
    return torch.device("cuda", local_rank)


def _run_collective(collective: Callable[..., Any], *arguments: Any) -> None:
    try:
        collective(*arguments)
    except RuntimeError as error:
        raise RankFailureError(
            f"Another process has stopped ({summarize_error(error)}).",
            "See its error message, then continue with --resume.",
        ) from error
