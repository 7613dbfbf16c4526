"""The arguments of a backend's `update_counters` and `update_controller`.

`sae.training` owns the tensors, and `reference` defines the updates. They are backend operations so that each takes
one kernel launch.
"""

from typing import NamedTuple

from torch import Tensor


class StepCounters(NamedTuple):
    """The live tensors of `FiringStatistics`, `DeadLatentTracker` and `FusedStep` that every step updates."""

    sample_count: Tensor
    squared_error_sum: Tensor
    firing_counts: Tensor
    squared_activation_sums: Tensor
    snapshot_firing_counts: Tensor
    samples_since_fired: Tensor
    fired_since_resampling: Tensor


class ControllerParameters(NamedTuple):
    """The constants in the formula of `SparsityController`."""

    target_l0: float
    error_ema_rate: float
    integral_gain: float
    min_integral: float
    max_integral: float
