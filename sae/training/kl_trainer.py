"""`KLTrainer`: fine-tuning of a trained SAE on the language model's KL divergence (Karvonen, 2025)."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from sae.data.normalizer import Normalizer
from sae.errors import UserError
from sae.kernels.selection_rules import Top
from sae.models import SAE
from sae.training.fine_tuning import fold_normalizer, load_pretrained_weights
from sae.training.optimizer import compute_bias_lr_scale

KLFunction = Callable[[Tensor], tuple[Tensor, Tensor]]
"""Maps the raw rows to splice in, [rows, d_out], to the summed KL divergence and its gradient, [rows, d_out]."""

BASE_LR = 0.014
"""The peak learning rate of the matrices times sqrt(d_in), for a phase of `REFERENCE_STEP_COUNT` steps."""
REFERENCE_STEP_COUNT = 128
WARMUP_FRACTION = 0.05
BETAS = (0.5, 0.99)
"""The momentum is low, because the phase may have only a hundred steps."""
L0_CONTROL_GAIN = 0.2
"""The change of the selection threshold, in normalized units, per unit of log(L0 / target)."""
L0_CONTROL_ROWS = 512
MAX_L0_CALIBRATION_STEPS = 32
MAX_GAIN_INCREASE = 4
L0_TOLERANCE = 0.002


class KLTrainer:
    """Fine-tunes a copy of an SAE, with Adam, on

        loss = squared_error + KL * stop_gradient(squared_error / KL)

    Both terms are sums over the rows of a forward pass. The squared error is that of training, in normalized units.
    Decoder rows keep unit norm. There is no sparsity penalty: the selection threshold holds L0 at its initial value.

    Args:
        sae: Takes raw activations. It is not modified.
        normalizer: That of the SAE's training.
        sample: Raw training rows, [rows, columns], on which L0 is measured.
        total_steps: The length of the learning rate schedule: linear warmup, then linear decay to zero.
    """

    def __init__(self, sae: SAE, normalizer: Normalizer, sample: Tensor, total_steps: int) -> None:
        self.model = copy.deepcopy(sae)
        load_pretrained_weights(self.model, sae, normalizer)
        self.step_count = 0
        self.total_steps = total_steps
        self._normalizer = normalizer
        self._sample, _ = sae.layout.split(normalizer(sample))
        self._target_l0 = self._measure_l0(self._sample)
        self._peak_lr = BASE_LR / math.sqrt(sae.width) * min(1, (REFERENCE_STEP_COUNT / total_steps) ** 0.25)
        self._optimizer = self._create_optimizer()

    def accumulate_gradients(self, rows: Tensor, compute_kl: KLFunction) -> Tensor:
        """Add the gradient of the loss on raw `rows`, [rows, columns]. Return the summed KL and squared error, [2]."""
        layout = self.model.layout
        normalized_rows = self._normalizer.normalize(rows)
        x, target = layout.split(normalized_rows)
        _, output_scale = layout.split(self._normalizer.scale)
        _, output_centre = layout.split(self._normalizer.centre)
        # Training never saw outliers at their real size, so they are not replaced.
        ordinary_mask = normalized_rows.norm(dim=1, keepdim=True) <= self._normalizer.outlier_norm
        x_hat = torch.where(ordinary_mask, self.model(x), target)

        kl, raw_gradient = compute_kl(x_hat.detach() / output_scale + output_centre)
        error = x_hat.detach() - target
        squared_error = error.square().sum()
        kl_weight = torch.where(kl > 0, squared_error / kl, 0)
        x_hat.backward(2 * error + kl_weight * raw_gradient / output_scale)
        return torch.stack([kl, squared_error])

    @torch.no_grad()
    def step(self) -> None:
        """Apply the accumulated gradients."""
        progress = self.step_count / self.total_steps
        warmup_factor = min(1, (self.step_count + 1) / (WARMUP_FRACTION * self.total_steps))
        for group in self._optimizer.param_groups:
            group["lr"] = self._peak_lr * group["lr_factor"] * warmup_factor * (1 - progress)

        w_dec = self.model.w_dec
        if w_dec.grad is not None:  # A step may have had no row.
            w_dec.grad -= torch.linalg.vecdot(w_dec.grad, w_dec)[:, None] * w_dec
        self._optimizer.step()
        self._optimizer.zero_grad()
        w_dec.div_(w_dec.norm(dim=1, keepdim=True))
        self.model.constrain()

        sample_batches = self._sample.split(L0_CONTROL_ROWS)
        log_ratio = self._measure_log_l0_ratio(sample_batches[self.step_count % len(sample_batches)])
        self._shift_threshold(L0_CONTROL_GAIN * log_ratio)
        self.step_count += 1

    @torch.no_grad()
    def finalize(self) -> SAE:
        """End fine-tuning, and convert `model` in place to an SAE for raw activations."""
        if not all(parameter.isfinite().all() for parameter in self.model.parameters()):
            raise UserError("The weights are not finite.", "If the model runs in 16 bits, pass --model-dtype float32.")
        self._calibrate_threshold()
        fold_normalizer(self.model, self._normalizer)
        return self.model

    def state_dict(self) -> dict[str, Any]:
        """Return all that is needed to resume bit for bit, by checkpoint key."""
        state: dict[str, Any] = {f"model.{name}": tensor for name, tensor in self.model.state_dict().items()}
        for index, parameter_state in self._optimizer.state_dict()["state"].items():
            state |= {f"adam.{index}.{name}": tensor for name, tensor in parameter_state.items()}
        return state | {"steps": self.step_count}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load the result of `state_dict`. Other keys are ignored."""
        self.model.load_state_dict({name: state[f"model.{name}"] for name in self.model.state_dict()})
        optimizer_state = self._optimizer.state_dict()
        for key, tensor in state.items():
            if key.startswith("adam."):
                _, index, name = key.split(".")
                optimizer_state["state"].setdefault(int(index), {})[name] = tensor
        self._optimizer.load_state_dict(optimizer_state)
        self.step_count = state["steps"]

    def _create_optimizer(self) -> torch.optim.Adam:
        vector_lr_factor = compute_bias_lr_scale(self.model)
        groups = [
            {"params": [parameter], "lr_factor": 1 if parameter.ndim == 2 else vector_lr_factor}
            for parameter in self.model.parameters()
        ]
        return torch.optim.Adam(groups, betas=BETAS, fused=True)

    @torch.no_grad()
    def _measure_l0(self, x: Tensor) -> float:
        """Return the mean L0 on `x`, [rows, d_in]. It is positive even if no latent fires."""
        return max(1, int(self.model.encode_sparse(x).values.count_nonzero())) / len(x)

    def _calibrate_threshold(self) -> None:
        """Bring L0 on the whole sample to its target, by the secant method."""
        gain = L0_CONTROL_GAIN
        log_ratio = math.inf
        for _ in range(MAX_L0_CALIBRATION_STEPS):
            previous_log_ratio = log_ratio
            log_ratio = self._measure_log_l0_ratio(self._sample)
            if abs(log_ratio) < L0_TOLERANCE:
                break
            # The latest shift removed this fraction of the error, and the next one is to remove all of it.
            removed_fraction = 1 - log_ratio / previous_log_ratio
            gain /= max(removed_fraction, 1 / MAX_GAIN_INCREASE)
            self._shift_threshold(gain * log_ratio)

    def _measure_log_l0_ratio(self, x: Tensor) -> float:
        """Return log(L0 / target) on `x`, clamped to [-1, 1]. It is 0 for top-k selection, which has no threshold."""
        if isinstance(self.model.rule(), Top):
            return 0.0
        return min(1, max(-1, math.log(self._measure_l0(x) / self._target_l0)))

    def _shift_threshold(self, shift: float) -> None:
        if "threshold" in self.model.IN_ACTIVATION_UNITS:
            self.model.state_dict()["threshold"].add_(shift).clamp_(min=0)
        else:
            self.model.shift_encoder_bias(torch.full_like(self.model.b_enc, -shift))
