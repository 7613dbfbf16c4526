"""Feedback control of the sparsity coefficient, so that a run reaches the L0 given by `--l0`."""

import torch
from torch import Tensor

from sae.kernels.backend import TrainingBackend
from sae.kernels.counters import ControllerParameters
from sae.models import SAE
from sae.training.resolved_config import REFERENCE_STEP_COUNT, ResolvedConfig, compute_default_lr
from sae.training.tensor_state import TensorState

PROPORTIONAL_GAIN = 0.5
INTEGRAL_GAIN = 0.02
"""The integral gain for a run of `REFERENCE_STEP_COUNT` steps. Shorter runs use more, and longer runs less."""
MAX_INTEGRAL_GAIN_FACTOR = 4
ERROR_EMA_RATE = 0.2
INTEGRAL_LIMITS = (-9, 6)
"""Bounds on the log coefficient. They prevent integral windup while the target is unreachable."""


class SparsityController(TensorState):
    """A proportional-integral controller of the log coefficient. After each step:

        error       = EMA of clamp(log(L0 / target_l0), -1, 1)
        integral   += integral_gain * error
        coefficient = exp(integral + PROPORTIONAL_GAIN * error)

    During the warm-up the coefficient is also multiplied by `step / warmup_steps`, and `integral` is constant.

    L0 responds to the coefficient with a delay, so the integral term alone would overshoot and oscillate. The state
    stays on the device, and no method synchronizes with the host.

    Args:
        initial_coefficient: The coefficient of the first step.
        device: The training device.
        target_l0: None keeps the coefficient fixed.
        integral_gain: The gain in the formula above.
        warmup_steps: The length of the warm-up, or 0 for none.
    """

    def __init__(
        self,
        initial_coefficient: float,
        device: torch.device | str,
        target_l0: float | None = None,
        integral_gain: float = INTEGRAL_GAIN,
        warmup_steps: int = 0,
    ) -> None:
        self.target_l0 = target_l0
        self.integral_gain = integral_gain
        self.warmup_steps = warmup_steps
        self.step_count = torch.zeros((), dtype=torch.int64, device=device)
        """Counted only if there is a warm-up."""
        self.initial_coefficient = torch.tensor(initial_coefficient, device=device)
        self.integral = self.initial_coefficient.log()
        self.error = torch.zeros_like(self.integral)

    @classmethod
    def from_config(cls, config: ResolvedConfig, model: SAE) -> "SparsityController":
        if model.HAS_FIXED_L0:
            return cls(0.0, config.device)
        warmup_steps = round(config.coefficient_warmup * config.total_steps)
        if config.coefficient is not None:
            return cls(config.coefficient, config.device, warmup_steps=warmup_steps)
        initial_coefficient = model.coefficient or model.START_COEFFICIENT
        step_count = max(1, config.total_steps)  # A run that only fine-tunes on KL has no steps.
        gain_factor = min(MAX_INTEGRAL_GAIN_FACTOR, (REFERENCE_STEP_COUNT / step_count) ** 0.5)
        if not config.scale_bias_lr:
            # L0 then responds only as fast as the weights move, and with a low `lr` the integral would overshoot.
            layer_width = model.width // model.layer_count
            default_lr = compute_default_lr(type(model), layer_width, max(1, config.samples), config.batch, False)
            gain_factor *= min(1, config.lr / default_lr) ** 0.5
        target_l0 = config.l0 * model.layer_count
        return cls(initial_coefficient, config.device, target_l0, INTEGRAL_GAIN * gain_factor, warmup_steps)

    @property
    def coefficient(self) -> Tensor:
        """The sparsity coefficient of the next step, as a scalar tensor."""
        coefficient = self.initial_coefficient
        if self.target_l0 is not None:
            coefficient = self.integral.add(self.error, alpha=PROPORTIONAL_GAIN).exp()
        if self.warmup_steps:
            coefficient = coefficient * (self.step_count / self.warmup_steps).clamp_max(1)
        return coefficient

    def update(self, backend: TrainingBackend, firing_counts: Tensor, batch_size: int) -> None:
        """Adjust the coefficient, given on how many samples of the latest batch each latent fired, [latents]."""
        if self.warmup_steps:
            self.step_count += 1
        if self.target_l0 is None:
            return
        parameters = ControllerParameters(self.target_l0, ERROR_EMA_RATE, self.integral_gain, *INTEGRAL_LIMITS)
        backend.update_controller(self.error, self.integral, firing_counts, batch_size, parameters)
        if self.warmup_steps:
            is_warming_up = self.step_count <= self.warmup_steps
            self.integral.copy_(torch.where(is_warming_up, self.initial_coefficient.log(), self.integral))

    def state_dict(self) -> dict[str, Tensor]:
        return {
            "controller.start": self.initial_coefficient,
            "controller.integral": self.integral,
            "controller.error": self.error,
            **({"controller.steps": self.step_count} if self.warmup_steps else {}),
        }
