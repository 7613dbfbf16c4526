"""The interface through which a trainer runs steps, and its eager implementation."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from sae.training.absorption_penalty import AbsorptionPenalty
from sae.training.step import FusedStep
from sae.training.step_output import METRIC_NAMES, StepOutput
from sae.utils.json_io import JsonDict


@dataclass(frozen=True)
class StepInput:
    """The description of one step."""

    batch: Tensor
    """[batch, columns]. Raw activations."""
    lr: float
    log_record: JsonDict | None = None
    """If the step is logged, the record to which its metrics are added."""
    absorption_penalty: AbsorptionPenalty | None = None
    """If not None, its gradient is applied after the step."""

    def complete_log_record(self, metrics: Tensor) -> JsonDict:
        """Return `log_record` with the learning rate and with `metrics`, the values of `METRIC_NAMES`."""
        assert self.log_record is not None
        return self.log_record | dict(zip(METRIC_NAMES, metrics.tolist(), strict=True)) | {"lr": self.lr}


class StepExecutor(Protocol):
    """Runs steps in submission order. Both methods return the log records of the steps that they saw complete."""

    def submit(self, step_input: StepInput) -> list[JsonDict]:
        """Run a step, or enqueue it."""

    def synchronize(self) -> list[JsonDict]:
        """Wait for all submitted steps. Call this before reading or changing any training state."""


class EagerExecutor:
    """Runs each step immediately. `CudaGraphExecutor` gives identical results with less launch overhead."""

    def __init__(self, fused_step: FusedStep) -> None:
        self.fused_step = fused_step

    def submit(self, step_input: StepInput) -> list[JsonDict]:
        _, records = self.run_step(step_input)
        return records

    def synchronize(self) -> list[JsonDict]:
        return []

    def run_step(self, step_input: StepInput) -> tuple[StepOutput | None, list[JsonDict]]:
        """Return the step's output, which is None if no sample was finite, and its log record if it has one."""
        # A CUDA graph needs the learning rate as a float32 tensor. Using one here too gives the same rounding.
        lr = torch.full((), step_input.lr, dtype=torch.float32, device=self.fused_step.model.w_dec.device)
        output = self.fused_step(step_input.batch, lr)
        if output is None:
            return None, []
        if step_input.absorption_penalty is not None:
            step_input.absorption_penalty.apply_gradient(step_input.lr)
        if step_input.log_record is None:
            return output, []
        return output, [step_input.complete_log_record(self.fused_step.compute_metrics(output))]
