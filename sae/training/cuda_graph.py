"""Execution of `FusedStep` as a CUDA graph, with the host several steps ahead of the device.

A graph has fixed shapes and no branches, so it is captured under assumptions: the selected entries fit in a fixed
capacity, every sample is finite, and whatever else the step passes to `check_or_assume` is true. When an assumption
fails:

1. The device clears the flag `backend.step_enabled`. That step and the steps queued after it leave the weight
   matrices unchanged.
2. The host reads the failure a few steps later, and restores all other state from a copy made after the last valid
   step.
3. The host runs the failed step eagerly and resubmits the later ones.

The result is bit-identical to running every step eagerly.
"""

import gc
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from sae.kernels.gpu import TritonTrainingBackend
from sae.kernels.gpu.snapshot import INVALID_STEP, copy_if_enabled
from sae.training.executor import EagerExecutor, StepInput
from sae.training.step import FusedStep
from sae.training.step_output import StepOutput
from sae.utils.json_io import JsonDict

MAX_PENDING_STEPS = 8
MIN_CAPACITY = 2**16
"""The smallest capacity, in selected entries. A smaller one saves no time."""
CAPACITY_HEADROOM = 1.5
"""The ratio of a new graph's capacity to the number of entries in the latest batch."""
MAX_CAPACITY_RATIO = CAPACITY_HEADROOM**3
"""A graph whose capacity exceeds the number of entries by this ratio is captured again, as padding costs time."""


@dataclass(frozen=True)
class PendingStep:
    """A replay that has been launched. Its tensors are on the host, and are valid once `completion_event` occurs."""

    step_input: StepInput
    completion_event: torch.cuda.Event
    entry_count: Tensor
    """The number of selected entries, or `INVALID_STEP` if an assumption failed in this or an earlier step."""
    metrics: Tensor | None
    """The values of `METRIC_NAMES`, if the step is logged."""


class CudaGraphExecutor:
    """A `StepExecutor` that replays a CUDA graph whenever it can. The model's device must be the current device.

    Args:
        fused_step: The step to capture.
        backend: The backend of `fused_step`.
        batch_size: The size of a full batch. Smaller batches run eagerly.
    """

    def __init__(self, fused_step: FusedStep, backend: TritonTrainingBackend, batch_size: int) -> None:
        self.fused_step = fused_step
        self.backend = backend
        self.batch_size = batch_size
        self._eager_executor = EagerExecutor(fused_step)
        self._graph: CapturedGraph | None = None
        self._replay_enabled = False
        self._pending_steps: deque[PendingStep] = deque()

    def submit(self, step_input: StepInput) -> list[JsonDict]:
        if self._graph is None or not self._replay_enabled or not self._graph.matches_batch(step_input.batch):
            records = self.synchronize()
            return records + self._run_eager_step(step_input)

        if not self._pending_steps:
            # Eager steps, resampling or a snapshot may have changed the state since the last replay.
            self._graph.snapshot_state()
        self._pending_steps.append(self._graph.launch(step_input))
        if len(self._pending_steps) > MAX_PENDING_STEPS:
            return self._complete_oldest_step()
        return []

    def synchronize(self) -> list[JsonDict]:
        records = []
        while self._pending_steps:
            records += self._complete_oldest_step()
        return records

    def _complete_oldest_step(self) -> list[JsonDict]:
        assert self._graph is not None
        step = self._pending_steps.popleft()
        step.completion_event.synchronize()
        entry_count = int(step.entry_count)
        if entry_count == INVALID_STEP.value:
            return self._roll_back_and_resubmit(step)
        if not self._graph.has_suitable_capacity(entry_count):
            self._replay_enabled = False
        return [] if step.metrics is None else [step.step_input.complete_log_record(step.metrics)]

    def _roll_back_and_resubmit(self, failed_step: PendingStep) -> list[JsonDict]:
        assert self._graph is not None
        invalid_steps = [failed_step, *self._pending_steps]
        self._pending_steps.clear()
        self._graph.roll_back()
        self._replay_enabled = False
        records = []
        for step in invalid_steps:
            records += self.submit(step.step_input)
        return records

    def _run_eager_step(self, step_input: StepInput) -> list[JsonDict]:
        """Run a step eagerly, and enable replay if a graph could have run that step."""
        earlier_failure_count = self.backend.failed_assumption_count
        output, records = self._eager_executor.run_step(step_input)
        assumptions_held = self.backend.failed_assumption_count == earlier_failure_count

        self._replay_enabled = False
        if output and assumptions_held and output.batch_size >= self.batch_size and not output.used_dense_backend:
            self._capture_if_needed(step_input.batch, entry_count=len(output.codes.indices))
            self._replay_enabled = True
        return records

    def _capture_if_needed(self, batch: Tensor, entry_count: int) -> None:
        if self._graph and self._graph.matches_batch(batch) and self._graph.has_suitable_capacity(entry_count):
            return
        self._graph = None  # Free the old graph's memory before the new one allocates.
        capacity = max(MIN_CAPACITY, round(CAPACITY_HEADROOM * entry_count))
        self._graph = CapturedGraph(self.fused_step, self.backend, batch, capacity)


class CapturedGraph:
    """One capture of `FusedStep.__call__`, with the copy of the state that rollback restores.

    Args:
        fused_step: The step to capture. Capturing leaves its state unchanged.
        backend: The backend of `fused_step`.
        example_batch: Determines the shape and the type of the batches that the graph accepts.
        capacity: The largest number of selected entries that the graph can hold.
    """

    def __init__(
        self, fused_step: FusedStep, backend: TritonTrainingBackend, example_batch: Tensor, capacity: int
    ) -> None:
        self.fused_step = fused_step
        self.backend = backend
        self.capacity = capacity
        self._static_batch = example_batch.clone()
        self._static_lr = example_batch.new_zeros((), dtype=torch.float32)
        self._state = fused_step.get_rollback_tensors()
        self._last_valid_state = [tensor.clone(memory_format=torch.contiguous_format) for tensor in self._state]

        gc.collect()  # Destroying an unreferenced graph during the capture would invalidate the capture.
        stream = torch.cuda.Stream()
        self._graph = torch.cuda.CUDAGraph()
        self._warm_up(stream)
        # In the default error mode, CUDA calls by the data loader's thread would invalidate the capture.
        with (
            _use_private_cublas_workspace(),
            torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"),
        ):
            self._static_output, self._static_entry_count = self._run_step()

    def matches_batch(self, batch: Tensor) -> bool:
        return batch.shape == self._static_batch.shape and batch.dtype == self._static_batch.dtype

    def has_suitable_capacity(self, entry_count: int) -> bool:
        """Return whether `entry_count` entries fit, without so much padding that a new capture would be faster."""
        return entry_count <= self.capacity <= max(MIN_CAPACITY, MAX_CAPACITY_RATIO * entry_count)

    def launch(self, step_input: StepInput) -> PendingStep:
        """Enqueue one replay and the copies of its results to the host, without waiting for the device."""
        self._static_batch.copy_(step_input.batch, non_blocking=True)
        self._static_lr.fill_(step_input.lr)
        self._graph.replay()
        if step_input.absorption_penalty is not None:
            step_input.absorption_penalty.apply_gradient(step_input.lr, self.backend.step_enabled)

        metrics = None
        if step_input.log_record is not None:
            metrics = self.fused_step.compute_metrics(self._static_output).to("cpu", non_blocking=True)
        entry_count = self._static_entry_count.to("cpu", non_blocking=True, copy=True)
        completion_event = torch.cuda.Event()
        completion_event.record()
        return PendingStep(step_input, completion_event, entry_count, metrics)

    def snapshot_state(self) -> None:
        """Make the current state the one that `roll_back` restores."""
        torch._foreach_copy_(self._last_valid_state, self._state)

    def roll_back(self) -> None:
        """Restore the state after the last valid step, and enable steps again."""
        torch._foreach_copy_(self._state, self._last_valid_state)
        self.backend.step_enabled.fill_(True)

    def _warm_up(self, stream: torch.cuda.Stream) -> None:
        """Run one disabled step, because kernels must be compiled and cuBLAS set up on `stream` before a capture."""
        self.backend.step_enabled.fill_(False)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._run_step()
        torch.cuda.current_stream().wait_stream(stream)
        self.roll_back()

    def _run_step(self) -> tuple[StepOutput, Tensor]:
        inputs = (self._static_batch, self._static_lr, self._last_valid_state)
        return run_guarded_step(self.fused_step, self.backend, self.capacity, *inputs)


def run_guarded_step(
    fused_step: FusedStep,
    backend: TritonTrainingBackend,
    capacity: int,
    batch: Tensor,
    lr: Tensor,
    last_valid_state: list[Tensor],
) -> tuple[StepOutput, Tensor]:
    """Run the work that a graph captures: a step of fixed capacity, then a copy of the state if the step was valid.

    Returns:
        The step's output, and `PendingStep.entry_count` on the device.
    """
    with backend.use_fixed_capacity(capacity):
        output = fused_step(batch, lr)
    assert output is not None  # With a fixed capacity, all samples are assumed to be finite.
    state = fused_step.get_rollback_tensors()
    return output, copy_if_enabled(backend.step_enabled, state, last_valid_state, output.codes.offsets[-1])


@contextmanager
def _use_private_cublas_workspace() -> Iterator[None]:
    """Make a capture allocate the cuBLAS workspace in its graph's memory pool, as `torch.compile` does.

    Otherwise two graphs captured on the same stream would share one workspace, and destroying either would free it.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()
