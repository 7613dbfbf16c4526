"""One training step: normalization, forward pass, backward pass, optimizer update and counters."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.graph import _engine_run_backward

from sae.codes import Codes
from sae.data.normalizer import Normalizer
from sae.errors import UserError
from sae.kernels import reference
from sae.kernels.backend import TrainingBackend, get_training_backend, uses_triton
from sae.kernels.counters import StepCounters
from sae.kernels.normalization import NormalizedBatch
from sae.kernels.optimizer import FactoredGradient, LearningRate
from sae.kernels.reconstruction import ReconstructionError
from sae.kernels.verification import VerifyingBackend
from sae.models import SAE, Terms
from sae.training.dense_optimizer import DenseGradientOptimizer
from sae.training.firing_statistics import NEVER_DEAD, DeadLatentTracker, FiringStatistics
from sae.training.losses import compute_auxk_loss, compute_cauchy_weights
from sae.training.model_sharding import is_sharded_key
from sae.training.optimizer import ADAM_CONFIG, Gradients, OptimizerConfig, SAEOptimizer
from sae.training.sparsity_controller import SparsityController
from sae.training.step_output import StepOutput
from sae.training.tensor_state import copy_tensors
from sae.utils.tensors import sum_tensors


@dataclass(frozen=True)
class Reconstruction:
    """One squared-error term of the loss. Most architectures have one; Matryoshka and gated SAEs have several."""

    activations: Tensor
    """[nnz]. The decoded values `z`, attached to the autograd graph."""
    error: ReconstructionError
    """The residual of `z @ w_dec + b_dec`, and the gradients of the mean squared error."""
    trains_decoder: bool
    """False for the terms in `Terms.frozen`."""


class FusedStep:
    """All device work of one training step. The backend fuses each weight gradient with its optimizer update.

    Its tensors are updated in place, and it reads device values on the host only through the backend. A CUDA graph
    can therefore capture `__call__` (see `cuda_graph.py`).

    Args:
        model: The SAE to train. It operates on normalized activations.
        backend: The kernels to use. By default, the device's sparse kernels, and dense matrix multiplications for a
            batch with so many active latents that those are faster.
        robust: Whether to use a Cauchy loss in place of the squared error.
        normalizer: Normalizes raw batches. None if batches are already normalized and finite.
        controller: Provides the sparsity coefficient. By default the coefficient is fixed at 1.
        dead_after: The number of samples without firing after which a latent is dead.
        optimizer_config: The update rule and its decay rates.
        pre_bias: Whether the encoder subtracts `b_dec` from its input. `model.centre` then follows `b_dec`.
        linear_auxk: Whether to use SAELens' variant of the AuxK loss.
    """

    def __init__(
        self,
        model: SAE,
        *,
        backend: TrainingBackend | None = None,
        robust: bool = False,
        normalizer: Normalizer | None = None,
        controller: SparsityController | None = None,
        dead_after: int = NEVER_DEAD,
        optimizer_config: OptimizerConfig = ADAM_CONFIG,
        pre_bias: bool = False,
        linear_auxk: bool = False,
    ) -> None:
        device = model.w_dec.device
        self.model = model
        self.backend = backend or get_training_backend(model.w_enc)
        self.robust = robust
        self.pre_bias = pre_bias
        self.linear_auxk = linear_auxk
        self.normalizer = normalizer
        self.encoder_name = "w_dec" if model.TIED else "w_enc"
        optimizer_class = DenseGradientOptimizer if optimizer_config.needs_dense_gradients else SAEOptimizer
        self.optimizer = optimizer_class(model, self.backend.COMPUTE_DTYPE, optimizer_config)
        self.controller = controller or SparsityController(1.0, device)
        self.statistics = FiringStatistics(model.latents, device)
        self.dead_latents = DeadLatentTracker(model.latents, dead_after, device)
        self.snapshot_firing_counts = torch.zeros_like(model.b_enc)
        """[latents]. Firings since the last "snapshot" log record."""
        self.outlier_count = torch.zeros((), dtype=torch.int64, device=device)
        self.non_finite_count = 0
        self._allow_dense_fallback = backend is None
        self._zero_loss = model.b_enc.new_zeros(())
        self._all_valid = torch.ones((), dtype=torch.bool, device=device)
        self._counters = StepCounters(
            sample_count=self.statistics.sample_count,
            squared_error_sum=self.statistics.squared_error_sum,
            firing_counts=self.statistics.firing_counts,
            squared_activation_sums=self.statistics.squared_activation_sums,
            snapshot_firing_counts=self.snapshot_firing_counts,
            samples_since_fired=self.dead_latents.samples_since_fired,
            fired_since_resampling=self.dead_latents.fired_since_resampling,
        )
        # GPU kernels are compiled for each device and shape, so no test can have covered these very binaries.
        self._needs_verification = uses_triton(device)

    def __call__(self, batch: Tensor, lr: LearningRate) -> StepOutput | None:
        """Train on raw activations, [batch, columns]. Return None if no sample is finite."""
        with self._verify_first_step():
            normalized = self._normalize(batch)
            if len(normalized.x) == 0:
                return None

            dead_mask = self.dead_latents.get_dead_mask() if self.model.options.get("auxk") else None
            output = self.update_weights(normalized.x, lr, self.controller.coefficient, dead_mask, normalized.compute_x)
            firing_counts = self.backend.update_counters(self._counters, output.codes, output.squared_errors)
            self.controller.update(self.backend, firing_counts, output.batch_size)
        # A step with dense matrix multiplications has not run the sparse kernels.
        self._needs_verification = self._needs_verification and output.used_dense_backend
        return replace(output, outlier_mask=normalized.outlier_mask)

    @torch.no_grad()
    def update_weights(
        self,
        batch: Tensor,
        lr: LearningRate,
        coefficient: Tensor | float,
        dead_mask: Tensor | None = None,
        compute_batch: Tensor | None = None,
    ) -> StepOutput:
        """Run the forward pass, the backward pass and the optimizer on normalized activations.

        With `p` the selected pre-activations, `z_t(p)` the activations of reconstruction term `t` and `B` the batch
        size, the loss is

            r_t  = z_t @ w_dec + b_dec - target
            loss = (sum_t |r_t|^2 + coefficient * penalty(p) + auxk) / B

        Autograd never sees the two large matrix multiplications. The decoding kernel returns, with each residual,

            d loss / d z_t[i, j] = 2 / B * r_t[i] @ w_dec[j]

        for every selected entry. Autograd propagates that back to `p` and to the architecture's own parameters, which
        involves only vectors of length nnz. `_assemble_gradients` adds the gradients of the linear layers. An
        architecture thus defines its loss in plain PyTorch and still trains with the sparse kernels.

        Args:
            batch: [batch, columns]. The input sites, followed by the target sites of a transcoder.
            lr: The learning rate.
            coefficient: The sparsity coefficient.
            dead_mask: [latents], bool. The latents that the AuxK loss trains.
            compute_batch: `batch` in the backend's compute type, if the caller already has it.
        """
        model = self.model
        x, target = model.layout.split(batch)
        w_enc = self.optimizer.get_compute_weight(self.encoder_name)
        encoder_input, _ = model.layout.split(batch if compute_batch is None else compute_batch)
        if self.pre_bias:
            x = x - model.centre
            encoder_input = x
        encoder_input = encoder_input.to(w_enc.dtype).contiguous()

        # 1. Encode and select. This is the only operation whose cost is proportional to batch * latents.
        selected = model.select_for_training(self.backend, encoder_input, w_enc)
        backend = model.wrap_backend(self.backend)
        use_dense = self._allow_dense_fallback and backend.prefers_dense(selected, model.out_width)
        local_backend: TrainingBackend = reference if use_dense else self.backend
        if use_dense:
            backend = model.wrap_backend(local_backend)

        decoder_target = target
        if model.w_skip is not None:
            decoder_target = target - model.apply_skip(encoder_input)

        with torch.enable_grad():
            # 2. Apply the architecture's activation function, and decode.
            pre_activations = selected.values.detach().requires_grad_()
            terms = model.terms(replace(selected, values=pre_activations, sum_by_latent_fn=backend.sum_by_latent))
            reconstructions = self._reconstruct(backend, selected, terms, decoder_target)
            main_error = reconstructions[0].error

            # 3. Add the optional parts of the loss.
            auxk_loss = self._compute_auxk_loss(x, main_error.residual, dead_mask)
            if self.robust:
                reconstructions = _apply_cauchy_weights(selected, reconstructions)

            # 4. Backpropagate through the activation function and the penalty.
            output_gradients = [(term.activations, term.error.value_gradients) for term in reconstructions]
            output_gradients += self._get_regularizer_gradients(selected, terms, coefficient, auxk_loss)
            parameters = self.optimizer.parameters
            pre_activation_gradients, *parameter_gradients = _backpropagate(
                output_gradients, [pre_activations, *parameters.values()]
            )

        # 5. Update the weights.
        gradients = self._assemble_gradients(
            backend,
            encoder_input,
            selected.with_values(pre_activation_gradients),
            reconstructions,
            dict(zip(parameters, parameter_gradients, strict=True)),
        )
        self._apply_gradients(backend, gradients, lr)
        model.constrain()

        return StepOutput(
            target=target,
            codes=selected.with_values(terms.values.detach()),
            residuals=[term.error.residual for term in reconstructions],
            coefficient=coefficient,
            entry_penalties=None if terms.penalty is None else terms.penalty.detach(),
            auxk_loss=auxk_loss.detach(),
            squared_errors=main_error.squared_errors,
            used_dense_backend=local_backend is reference,
        )

    def compute_metrics(self, output: StepOutput) -> Tensor:
        """Return the values of `METRIC_NAMES` for the step that has just returned `output`."""
        return output.compute_metrics(self.dead_latents.get_dead_mask(), self.normalizer)

    def state_dict(self) -> dict[str, Any]:
        """Return the live state of the model, the optimizer and the counters, by checkpoint key."""
        return {
            **self._get_own_tensors(),
            **self.optimizer.state_dict(),
            **self.controller.state_dict(),
            **self.statistics.state_dict(),
            **self.dead_latents.state_dict(),
            "learner.non_finite": self.non_finite_count,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load the result of `state_dict` in place."""
        copy_tensors(self._get_own_tensors(), state)
        self.optimizer.load_state_dict(state)
        self.controller.load_state_dict(state)
        self.statistics.load_state_dict(state)
        self.dead_latents.load_state_dict(state)
        self.non_finite_count = state["learner.non_finite"]

    def get_rollback_tensors(self) -> list[Tensor]:
        """Return the tensors that must be restored to undo an invalid replay of a CUDA graph.

        These are all tensors of `state_dict` except the weight matrices and their optimizer state, which are too large
        to copy after every step. The kernels leave those unchanged in an invalid step.
        """
        state = self.state_dict()
        return [value for key, value in state.items() if isinstance(value, Tensor) and not is_sharded_key(key)]

    def _get_own_tensors(self) -> dict[str, Tensor]:
        model_tensors = [*self.model.named_parameters(), *self.model.named_buffers()]
        return {
            **{f"model.{name}": tensor.detach() for name, tensor in model_tensors},
            "learner.firings": self.snapshot_firing_counts,
            "learner.outliers": self.outlier_count,
        }

    @contextmanager
    def _verify_first_step(self) -> Iterator[None]:
        """On a GPU, compare the kernels with the reference, up to and including the first sparse step."""
        backend = self.backend
        if self._needs_verification:
            self.backend = cast(TrainingBackend, VerifyingBackend(backend))
        try:
            yield
        finally:
            self.backend = backend

    def _normalize(self, batch: Tensor) -> NormalizedBatch:
        """Normalize a raw batch, clip and count its outliers, and drop its non-finite samples."""
        if self.normalizer is None:
            return NormalizedBatch(batch, batch, None)
        normalized = self.backend.normalize_batch(batch, self.normalizer, self.outlier_count)
        self.non_finite_count += len(batch) - len(normalized.x)
        return normalized

    def _reconstruct(
        self, backend: TrainingBackend, selected: Codes, terms: Terms, target: Tensor
    ) -> list[Reconstruction]:
        """Decode each set of activations in `terms`. The first result is the main reconstruction."""
        w_dec = self.optimizer.get_compute_weight("w_dec")
        b_dec = self.model.b_dec.detach()

        def reconstruct(activations: Tensor, trains_decoder: bool) -> Reconstruction:
            codes = selected.with_values(activations.detach())
            return Reconstruction(activations, backend.compute_residual(codes, w_dec, b_dec, target), trains_decoder)

        return [
            *(reconstruct(activations, trains_decoder=True) for activations in (terms.values, *terms.also)),
            *(reconstruct(activations, trains_decoder=False) for activations in terms.frozen),
        ]

    def _get_regularizer_gradients(
        self, selected: Codes, terms: Terms, coefficient: Tensor | float, auxk_loss: Tensor
    ) -> list[tuple[Tensor, Tensor]]:
        """Return the penalty of each entry and the AuxK loss, each paired with the derivative of the loss by it."""
        batch_size = selected.row_count
        pairs = []
        if auxk_loss.requires_grad:
            pairs.append((auxk_loss, torch.full_like(auxk_loss, 1 / batch_size)))
        if terms.penalty is not None:
            coefficient = torch.as_tensor(coefficient, dtype=self._zero_loss.dtype, device=self._zero_loss.device)
            valid_mask = self._all_valid if selected.valid_mask is None else selected.valid_mask
            # coefficient / batch_size for an entry and 0 for padding, in one launch.
            gradient = torch.addcmul(self._zero_loss, valid_mask, coefficient, value=1 / batch_size)
            pairs.append((terms.penalty, gradient.expand_as(terms.penalty)))
        elif not self.model.HAS_FIXED_L0:
            raise UserError(
                f"The architecture {self.model.name} has no sparsity mechanism.",
                'Define its penalty() method, or add "l0" to its OPTIONS.',
            )
        return pairs

    def _compute_auxk_loss(self, x: Tensor, residual: Tensor, dead_mask: Tensor | None) -> Tensor:
        auxk_weight = self.model.options.get("auxk")
        if not auxk_weight or dead_mask is None:
            return self._zero_loss
        # The number of dead latents varies, so a CUDA graph covers only the steps that have none.
        if self.backend.check_or_assume(~dead_mask.any()):
            return self._zero_loss
        if self.pre_bias:
            # The value is unchanged, and `b_dec` gets the gradient of `centre`.
            x = x - (self.model.b_dec - self.model.b_dec.detach())
        return auxk_weight * compute_auxk_loss(self.model, x, -residual, dead_mask.nonzero()[:, 0], self.linear_auxk)

    def _apply_gradients(self, backend: TrainingBackend, gradients: Gradients, lr: LearningRate) -> None:
        model = self.model
        # `centre` and `b_dec` differ by a constant, which is nonzero after fine-tuning starts or a stream drifts.
        centre_offset = model.centre - model.b_dec if self.pre_bias else None
        self.optimizer.step(backend, gradients, lr)
        if centre_offset is not None:
            torch.add(model.b_dec, centre_offset, out=model.centre)

    def _assemble_gradients(
        self,
        backend: TrainingBackend,
        x: Tensor,
        pre_activation_gradients: Codes,
        reconstructions: list[Reconstruction],
        autograd_gradients: Mapping[str, Tensor | None],
    ) -> Gradients:
        """Add the gradients of the linear layers to those that autograd found.

        With `dp` the gradient of the pre-activations, `t` ranging over the terms that train the decoder, and
        `dy_t = 2 / B * r_t`:

            w_dec: sum_t z_t.T @ dy_t       b_dec: sum_t sum_i dy_t[i]       w_skip: sum_t dy_t.T @ x
            w_enc: dp.T @ x                 b_enc: sum_i dp[i]

        With `pre_bias`, `b_dec` also gets `-sum_i dp[i] @ w_enc`.

        Args:
            backend: The kernels of this step.
            x: [batch, d_in], in the backend's compute type.
            pre_activation_gradients: [batch, latents], `dp`.
            reconstructions: The squared-error terms.
            autograd_gradients: By parameter name. None where the architecture does not use the parameter directly.
        """
        model = self.model
        decoder_terms = [term for term in reconstructions if term.trains_decoder]
        decoder_factors = [(term.activations.detach(), term.error.output_gradient) for term in decoder_terms]

        # All factored gradients share the sparsity pattern of the selected entries.
        gradients: Gradients = {
            "w_dec": FactoredGradient(pre_activation_gradients, decoder_factors, autograd_gradients["w_dec"])
        }
        output_gradient = sum_tensors([term.error.output_gradient for term in decoder_terms])
        manual_gradients = {"b_dec": output_gradient.sum(dim=0, dtype=model.b_dec.dtype)}
        if not model.TIED:
            encoder_factors = [(pre_activation_gradients.values, x)]
            gradients["w_enc"] = FactoredGradient(
                pre_activation_gradients, encoder_factors, autograd_gradients["w_enc"]
            )
            manual_gradients["b_enc"] = backend.sum_by_latent(pre_activation_gradients)
        if self.pre_bias:
            local_gradient = model.w_enc.T @ manual_gradients["b_enc"][model.shard.local_slice]
            manual_gradients["b_dec"] -= model.shard.distributed.all_reduce_sum(local_gradient)
        if model.w_skip is not None:
            manual_gradients["w_skip"] = model.compute_skip_gradient(output_gradient, x).to(model.w_skip.dtype)

        for name, autograd_gradient in autograd_gradients.items():
            summands = [summand for summand in (autograd_gradient, manual_gradients.get(name)) if summand is not None]
            if summands and name not in gradients:
                gradients[name] = sum_tensors(summands)
        return gradients


def _apply_cauchy_weights(selected: Codes, reconstructions: list[Reconstruction]) -> list[Reconstruction]:
    """Weight each sample's gradients in all terms by the Cauchy weight of its main reconstruction."""
    sample_weights, entry_weights = compute_cauchy_weights(selected, reconstructions[0].error.residual)

    def apply_weights(error: ReconstructionError) -> ReconstructionError:
        return error._replace(
            output_gradient=(error.output_gradient * sample_weights[:, None]).to(error.output_gradient.dtype),
            value_gradients=error.value_gradients * entry_weights,
        )

    return [replace(term, error=apply_weights(term.error)) for term in reconstructions]


def _backpropagate(output_gradients: list[tuple[Tensor, Tensor]], inputs: list[Tensor]) -> tuple[Any, ...]:
    """Return the gradient of each input, or None if it is unused, given pairs of an output and its gradient."""
    outputs, gradients = zip(*(pair for pair in output_gradients if pair[0].requires_grad), strict=True)
    # This is `torch.autograd.grad` without its check of shapes, which imports SymPy: 10% of a short command's time.
    options = {"keep_graph": False, "create_graph": False, "allow_unreachable": True, "accumulate_grad": False}
    return _engine_run_backward(outputs, gradients, inputs=tuple(inputs), **options)
