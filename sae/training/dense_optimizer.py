"""The optimizer of `--clip-grad` and `--free-norms`, which need the whole gradient before any weight changes.

With free norms, the optimizer's variables are a decoder row of norm `n` and its latent's encoder row and biases.
Between steps the model holds the equivalent SAE with unit-norm decoder rows,

    w_dec = decoder / n        w_enc = encoder * n        b_enc = bias * n

so selection, validation, resampling and checkpoints need no special case. The L1 penalty of that SAE is the published
`sum_i z_i * n_i`, and its top k are the largest `pre_i * n_i`.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vecdot, vector_norm

from sae.kernels.backend import TrainingBackend
from sae.kernels.optimizer import Adam, FactoredGradient, LearningRate, normalize_rows_
from sae.models import SAE, WEIGHT_MATRIX_NAMES, JumpReLU
from sae.training.optimizer import Gradients, OptimizerConfig, SAEOptimizer
from sae.utils.tensors import sum_tensors

NORMS_KEY = "optimizer.decoder_norms"
"""Part of the checkpoint format."""
CLIP_EPSILON = 1e-6
"""Added to the gradient norm, as in `torch.nn.utils.clip_grad_norm_`."""
MIN_DECODER_NORM = 1e-8


class DenseGradientOptimizer(SAEOptimizer):
    """An `SAEOptimizer` that stores the weight gradients. It reads device values, so a CUDA graph cannot capture it.

    With `config.free_norms`, the decoder rows of `model` may have any norm, which is folded into the encoder here.
    """

    def __init__(self, model: SAE, compute_dtype: torch.dtype | None, config: OptimizerConfig) -> None:
        super().__init__(model, compute_dtype, config)
        self.decoder_norms = torch.ones_like(model.b_enc)
        """[latents]. `n`, which stays 1 without free norms."""
        self._clip_factor: Tensor | float = 1.0
        self._bias_names = [
            name
            for name in ("b_enc", *model.IN_ACTIVATION_UNITS)
            if name in self.parameters and self.parameters[name].shape == (model.latents,)
        ]
        if config.free_norms:
            self._fold_decoder_norms()
            self._refresh_compute_weights()
            if isinstance(model, JumpReLU):
                model.bandwidth_factors = self.decoder_norms

    def step(self, backend: TrainingBackend, gradients: Gradients, lr: LearningRate) -> None:
        dense_gradients = {
            name: self._compute_dense_gradient(backend, gradient) for name, gradient in gradients.items()
        }
        w_dec = self.states["w_dec"].weight
        has_unit_norms = self.model.HAS_UNIT_NORM_DECODER and not self.config.free_norms
        if self.config.free_norms:
            self._unfold_gradients(dense_gradients)
            self._scale_decoder_norms(self.decoder_norms)
        elif has_unit_norms:
            radial_gradient = vecdot(dense_gradients["w_dec"], w_dec)
            dense_gradients["w_dec"].addcmul_(radial_gradient[:, None], w_dec, value=-1)

        if self.config.clip_grad:
            self._clip_gradients(dense_gradients)
        for name, gradient in dense_gradients.items():
            state = self.states[name]
            if name in WEIGHT_MATRIX_NAMES:
                state.step(gradient, lr)
            else:
                assert isinstance(state, Adam)
                backend.apply_dense_gradient(state, gradient, lr)

        if self.config.free_norms:
            self._fold_decoder_norms()
        elif has_unit_norms:
            normalize_rows_(w_dec, None)
        self._refresh_compute_weights()

    def apply_decoder_gradient(
        self, local_indices: Tensor, gradient: Tensor, step_count: int, lr: LearningRate
    ) -> None:
        """Scale the gradient as that of the latest step was, so that its weight in the loss is unchanged."""
        local_norms = self.decoder_norms[self.model.shard.local_slice]
        factors = self._clip_factor / local_norms[local_indices, None]
        super().apply_decoder_gradient(local_indices, gradient * factors, step_count, lr)

    def reset_latents(self, latent_indices: Tensor) -> None:
        super().reset_latents(latent_indices)
        self.decoder_norms[latent_indices] = self.decoder_norms.median()

    def state_dict(self) -> dict[str, Tensor]:
        return super().state_dict() | {NORMS_KEY: self.decoder_norms}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.decoder_norms.copy_(state[NORMS_KEY])

    def _compute_dense_gradient(self, backend: TrainingBackend, gradient: FactoredGradient | Tensor) -> Tensor:
        """Return the gradient as a new tensor. That of a weight matrix has only this rank's rows."""
        if isinstance(gradient, Tensor):
            return torch.atleast_1d(gradient).clone()
        local_latents = range(self.model.latents)[self.model.shard.local_slice]
        summands = []
        for values, source in gradient.factors:
            codes = gradient.codes.with_values(values)
            if self.model.shard.distributed.is_distributed:
                codes = codes.slice_latents(local_latents.start, len(local_latents))
            summands.append(backend.compute_weight_gradient(codes, source).to(self.model.w_dec.dtype))
        if gradient.dense is not None:
            summands.append(gradient.dense)
        return sum_tensors(summands)

    def _unfold_gradients(self, gradients: dict[str, Tensor]) -> None:
        """Convert the gradients `g` of the model's parameters into those of the free-norm variables, in place:

        radial    = g_w_enc @ w_enc + g_b_enc * b_enc - g_w_dec @ w_dec         for each latent; d loss / d log(n)
        g_decoder = (g_w_dec + radial * w_dec) / n
        g_encoder = g_w_enc * n
        g_bias    = g_b_enc * n
        """
        local_slice = self.model.shard.local_slice
        local_norms = self.decoder_norms[local_slice, None]
        bias_names = [name for name in self._bias_names if name in gradients]
        # `radial` is zero for JumpReLU, whose loss does not read `n`. The formula would add straight-through terms.
        if not isinstance(self.model, JumpReLU):
            w_dec = self.states["w_dec"].weight
            radial_gradient = vecdot(gradients["w_enc"], self.states["w_enc"].weight)
            radial_gradient -= vecdot(gradients["w_dec"], w_dec)
            for name in bias_names:
                radial_gradient += (gradients[name] * self.states[name].weight)[local_slice]
            gradients["w_dec"].addcmul_(radial_gradient[:, None], w_dec)

        gradients["w_dec"].div_(local_norms)
        gradients["w_enc"].mul_(local_norms)
        for name in bias_names:
            gradients[name].mul_(self.decoder_norms)

    def _clip_gradients(self, gradients: dict[str, Tensor]) -> None:
        """Scale all gradients in place, so that their joint L2 norm over all ranks is at most `config.clip_grad`."""
        squared_norms = {name: vector_norm(gradient).square() for name, gradient in gradients.items()}
        local_sum = torch.stack([squared_norms.pop(name) for name in WEIGHT_MATRIX_NAMES]).sum()
        sharded_sum = self.model.shard.distributed.all_reduce_sum(local_sum)
        total_norm = sum(squared_norms.values(), sharded_sum).sqrt()
        self._clip_factor = (self.config.clip_grad / (total_norm + CLIP_EPSILON)).clamp_max(1)
        for gradient in gradients.values():
            gradient.mul_(self._clip_factor)

    def _fold_decoder_norms(self) -> None:
        local_norms = self.states["w_dec"].weight.norm(dim=1).clamp_min(MIN_DECODER_NORM)
        self.decoder_norms.copy_(self.model.shard.whole(local_norms))
        self._scale_decoder_norms(1 / self.decoder_norms)

    def _scale_decoder_norms(self, factors: Tensor) -> None:
        """Multiply each decoder row by its element of `factors`, [latents], and divide its encoder row and biases."""
        local_factors = factors[self.model.shard.local_slice, None]
        self.states["w_dec"].weight.mul_(local_factors)
        self.states["w_enc"].weight.div_(local_factors)
        for name in self._bias_names:
            self.states[name].weight.div_(factors)

    def _refresh_compute_weights(self) -> None:
        for name in WEIGHT_MATRIX_NAMES:
            self.states[name].refresh_low_precision_copy()
