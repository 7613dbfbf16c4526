"""The optimizer of an SAE's parameters.

In the package `sae.training`, only this module and `dense_optimizer.py` depend on the update rule. The rules themselves
are in `sae/kernels/optimizer.py`, and each backend has a fused version of them.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sae.errors import UserError
from sae.kernels.backend import TrainingBackend
from sae.kernels.optimizer import DEFAULT_BETAS, Adam, FactoredGradient, LearningRate, Optimizer, RowwiseRMSprop
from sae.models import SAE, WEIGHT_MATRIX_NAMES

Gradients = dict[str, FactoredGradient | Tensor]
"""Gradients by parameter name. Those of `w_enc` and `w_dec` are factored, and all others are dense."""

NON_LATENT_PARAMETER_NAMES = ("b_dec", "w_skip")
"""Parameters whose first dimension is `d_out`, even where that equals the number of latents."""

MATRIX_OPTIMIZERS: dict[str, type[Adam | RowwiseRMSprop]] = {"rowwise": RowwiseRMSprop, "adam": Adam}


@dataclass(frozen=True)
class OptimizerConfig:
    """The settings of `TrainConfig` that concern the optimizer."""

    name: str = "adam"
    """The update rule of `w_enc` and `w_dec`. A run's default is `SAE.OPTIMIZER`. All other parameters use Adam."""
    betas: Sequence[float] = DEFAULT_BETAS
    scale_bias_lr: bool = True
    clip_grad: float = 0.0
    free_norms: bool = False

    @property
    def needs_dense_gradients(self) -> bool:
        """Whether these settings need a `DenseGradientOptimizer`."""
        return self.clip_grad > 0 or self.free_norms


ADAM_CONFIG = OptimizerConfig()


def compute_bias_lr_scale(model: SAE) -> float:
    """Return sqrt(d_in) / 2, the factor on the learning rate of a bias.

    Inputs have norm sqrt(d_in), so with a common learning rate an encoder row would change a pre-activation about
    sqrt(d_in) times faster than its bias does.
    """
    return math.sqrt(model.w_enc.shape[1]) / 2


class SAEOptimizer:
    """The optimizer of all trainable parameters of an SAE. It differs from those of `torch.optim` in four ways:

    - The gradient of a weight matrix stays factored, as `codes.T @ source`. The backend multiplies it out row by row
      inside the update, so no [latents, width] gradient is stored.
    - The rows of `w_dec` keep unit norm: the update removes the radial component of the gradient and renormalizes.
    - Each row has its own step count, so the bias correction of a resampled latent starts again.
    - By default, biases and thresholds have a larger learning rate (see `_get_lr_scale`).

    Args:
        model: The SAE, whose parameters are updated in place.
        compute_dtype: If not None, a copy of each weight matrix is kept in this type for matrix multiplications.
        config: The update rule and its decay rates.
    """

    def __init__(
        self, model: SAE, compute_dtype: torch.dtype | None = None, config: OptimizerConfig = ADAM_CONFIG
    ) -> None:
        self.model = model
        self.config = config
        self.parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        self._check_required_parameters()
        self.states: dict[str, Optimizer] = {}
        for name, parameter in self.parameters.items():
            if name in WEIGHT_MATRIX_NAMES:
                self.states[name] = MATRIX_OPTIMIZERS[config.name](parameter, compute_dtype, config.betas)
            else:
                self.states[name] = Adam(parameter, betas=config.betas, lr_scale=self._get_lr_scale(name))

    def step(self, backend: TrainingBackend, gradients: Gradients, lr: LearningRate) -> None:
        """Update each parameter that has a gradient, with the kernels of `backend`."""
        for name, gradient in gradients.items():
            state = self.states[name]
            if isinstance(gradient, FactoredGradient):
                unit_norm = name == "w_dec" and self.model.HAS_UNIT_NORM_DECODER
                backend.apply_factored_gradient(state, gradient, lr, unit_norm=unit_norm)
            else:
                assert isinstance(state, Adam)
                backend.apply_dense_gradient(state, torch.atleast_1d(gradient), lr)

    def get_compute_weight(self, name: str) -> Tensor:
        """Return a weight matrix, detached, in the type that matrix multiplications use."""
        return self.states[name].compute_weight

    def apply_decoder_gradient(
        self, local_indices: Tensor, gradient: Tensor, step_count: int, lr: LearningRate
    ) -> None:
        """Apply an extra gradient to some decoder rows, between two steps.

        Args:
            local_indices: [count]. Distinct rows of this rank's part of `w_dec`.
            gradient: [count, d_out].
            step_count: The number of steps for which the gradient counts.
            lr: The current learning rate.
        """
        self.states["w_dec"].apply_row_gradient(local_indices, gradient, step_count, lr)

    def reset_latents(self, latent_indices: Tensor) -> None:
        """Reset the state of latents whose weights were reinitialized, and refresh their low-precision rows."""
        for name, state in self.states.items():
            if name in WEIGHT_MATRIX_NAMES:
                row_indices = self.model.get_weight_row_indices(name, latent_indices)
                _, local_indices = self.model.get_weight_shard(name).get_local_indices(row_indices)
                state.reset_rows(local_indices)
            elif name not in NON_LATENT_PARAMETER_NAMES and len(state.weight) == self.model.latents:
                state.reset_rows(latent_indices)

    def refresh_decoder_rows(self, latent_indices: Tensor) -> None:
        """Refresh the low-precision copy of decoder rows that were modified directly, and keep their state."""
        _, local_indices = self.model.shard.get_local_indices(latent_indices)
        self.states["w_dec"].refresh_low_precision_copy(local_indices)

    def state_dict(self) -> dict[str, Tensor]:
        """Return the live state tensors, under checkpoint keys such as "mean.w_dec"."""
        return {
            f"{key}.{name}": tensor for name, state in self.states.items() for key, tensor in state.state_dict().items()
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load the state in place. Load the weights first, because this refreshes their low-precision copies."""
        for name, parameter_state in self.states.items():
            parameter_state.load_state_dict({key: state[f"{key}.{name}"] for key in parameter_state.state_dict()})

    def _get_lr_scale(self, name: str) -> float:
        """Return the factor on a parameter's learning rate, which is 1 except for encoder biases and thresholds."""
        if self.config.scale_bias_lr and name in ("b_enc", *self.model.IN_ACTIVATION_UNITS):
            return compute_bias_lr_scale(self.model)
        return 1.0

    def _check_required_parameters(self) -> None:
        required_names = ["b_dec", "w_dec"] if self.model.TIED else ["b_dec", "b_enc", "w_dec", "w_enc"]
        for name in required_names:
            if name not in self.parameters:
                raise UserError(f"{name} cannot be frozen in training.", f"Set {name}.requires_grad to True.")
