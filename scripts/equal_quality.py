"""The comparison of training times at equal quality: the shortest run of `sae` that is as good as a peer's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import torch
from torch import Tensor

L0_TOLERANCE = 0.03
"""A run matches a peer only if its held-out L0 exceeds the peer's by at most this fraction."""
EVAL_BATCH_SIZE = 512


@dataclass(frozen=True)
class Quality:
    """Metrics on held-out rows."""

    explained_variance: float
    l0: float

    def matches(self, target: "Quality") -> bool:
        return self.explained_variance >= target.explained_variance and self.l0 <= (1 + L0_TOLERANCE) * target.l0


class ScoredRun(Protocol):
    quality: Quality


RunT = TypeVar("RunT", bound=ScoredRun)


@torch.no_grad()
def compute_quality(run_inference: Callable[[Tensor], tuple[Tensor, Tensor]], x: Tensor, target: Tensor) -> Quality:
    """Score `run_inference`, which maps a batch of `x` to its activations and its prediction of `target`."""
    squared_error = 0.0
    active_count = 0
    for batch, target_batch in zip(x.split(EVAL_BATCH_SIZE), target.split(EVAL_BATCH_SIZE), strict=True):
        z, x_hat = run_inference(batch)
        squared_error += (x_hat - target_batch).square().sum().item()
        active_count += int(z.count_nonzero())
    return Quality(1 - squared_error / (target - target.mean(0)).square().sum().item(), active_count / len(x))


def find_matching_run(train: Callable[[int], RunT], step_counts: Sequence[int], target: Quality) -> RunT:
    """Call `train` with each of the ascending `step_counts`. Return the first run to match `target`, or the last."""
    for step_count in step_counts:
        run = train(step_count)
        if run.quality.matches(target):
            break
    return run
