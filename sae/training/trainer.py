"""`Trainer`: the state of one SAE during training, and the operations that the training loop calls on it."""

import copy
import math
import time
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sae.data.normalizer import MAX_BATCH_OUTLIER_FRACTION, Normalizer
from sae.data.origin_check import inherit_origin
from sae.data.shuffle_buffer import ShuffleBuffer
from sae.errors import UserError
from sae.kernels.backend import is_triton_available
from sae.models import SAE, CrossLayerTranscoder
from sae.models.row_norms import normalize_rows
from sae.training import absorption_penalty, distillation, shrinkage_correction
from sae.training.absorption_penalty import AbsorptionPenalty
from sae.training.cross_layer import CrossLayerResampler, initialize_cross_layer_model
from sae.training.drift import DriftMonitor
from sae.training.executor import EagerExecutor, StepExecutor, StepInput
from sae.training.fine_tuning import fold_normalizer, infer_column_gains, load_pretrained_weights
from sae.training.initialization import initialize_model, initialize_model_randomly
from sae.training.methods import list_enabled_methods
from sae.training.model_sharding import gather_model, is_sharded_key, shard_model
from sae.training.optimizer import OptimizerConfig
from sae.training.published_resampling import PublishedResampler
from sae.training.resampling import Resampler
from sae.training.resampling_schedule import ResamplingSchedule
from sae.training.resolved_config import ResolvedConfig, get_layer_count, get_model_class
from sae.training.seeding import spawn_generators
from sae.training.sparsity_controller import SparsityController
from sae.training.step import FusedStep
from sae.training.step_output import METRIC_NAMES
from sae.utils.device import training_context
from sae.utils.distributed import SINGLE_PROCESS, DistributedContext
from sae.utils.json_io import JsonDict
from sae.utils.tensors import compute_min_max, shuffle_rows

SNAPSHOTS_PER_RUN = 10
LOGGED_STEPS_PER_RUN = 100
MAX_LOG_INTERVAL_STEPS = 100
NORMALIZER_KEY_PREFIX = "normaliser."
"""Part of the checkpoint format."""
RANK_MISMATCH_REMEDY = (
    "Use the same device type, software versions and thread count on all ranks. A custom architecture must not draw "
    "random numbers in a step, and must read the weight matrices through self.shard."
)


class DivergenceError(UserError):
    """The loss or the weights became non-finite at or before `step`. `checkpoint` is the last finite checkpoint."""

    def __init__(self, step: int, checkpoint: object = None) -> None:
        remedy = "Lower --lr."
        if checkpoint:
            remedy += f" To continue from the last finite checkpoint, start a new run with --init {checkpoint}"
        super().__init__(f"Training diverged by step {step:,}, and no SAE was saved.", remedy)
        self.step = step


@dataclass(frozen=True)
class FinalizedSAE:
    """The result of training. Both SAEs are unsharded and operate on raw activations."""

    sae: SAE
    uncorrected_sae: SAE | None
    """A CPU copy from before the shrinkage correction, if the correction was applied."""


class Trainer:
    """Trains one SAE. The caller, `run_training_loop`, owns the batches, the log and the checkpoints. In outline:

        for batch in batches:
            log(trainer.train_step(batch))
            log(trainer.resample_if_due())
        log(trainer.synchronize())
        sae = trainer.finalize().sae

    On a GPU, steps complete asynchronously, so a method may return the log records of earlier steps. Each record is
    returned once, in order. A method raises `DivergenceError` if it finds non-finite metrics or weights.

    Args:
        buffer: The training data. The trainer draws only the sample for normalization and initialization from it.
        config: The settings of the run.
        pretrained_sae: The SAE to fine-tune. If None, the weights are initialized anew.
        distributed: The ranks across which the latents are sharded.
    """

    def __init__(
        self,
        buffer: ShuffleBuffer,
        config: ResolvedConfig,
        pretrained_sae: SAE | None = None,
        distributed: DistributedContext = SINGLE_PROCESS,
    ) -> None:
        self.buffer = buffer
        self.config = config
        self.distributed = distributed
        self.device = torch.device(config.device)
        self._row_norm = pretrained_sae.row_norm if pretrained_sae is not None else None

        generators = spawn_generators(config.seed)
        with training_context(self.device), torch.random.fork_rng([]):
            torch.default_generator.manual_seed(config.seed)  # A custom architecture may draw its own parameters.
            sample = buffer.sample_rows(generators.initialization)
            self.normalizer = self._create_normalizer(sample, pretrained_sae)
            self.model = self._create_model(sample, pretrained_sae, generators.initialization)
            self.fused_step = FusedStep(
                self.model,
                robust=config.robust,
                normalizer=self.normalizer,
                controller=SparsityController.from_config(config, self.model),
                dead_after=config.dead_after,
                optimizer_config=OptimizerConfig(
                    config.optimizer, config.betas, config.scale_bias_lr, config.clip_grad, config.free_norms
                ),
                pre_bias=config.pre_bias,
                linear_auxk=config.linear_auxk,
            )
            self.absorption_penalty = AbsorptionPenalty(self.fused_step.optimizer, config.untangle)
            resampler_class = _get_resampler_class(config)
            self.resampler = resampler_class(self.fused_step, self.absorption_penalty, config, generators.resampling)
        self.resampling_schedule = ResamplingSchedule(config)
        self.drift_monitor = DriftMonitor(self.normalizer, sample, config.batch)
        self.executor = self._create_executor()

        self.step_count = 0
        self.sample_count = 0
        self._last_snapshot_sample = 0
        self._log_interval = min(MAX_LOG_INTERVAL_STEPS, max(1, round(config.total_steps / LOGGED_STEPS_PER_RUN)))
        self._completed_records = [self.make_record("methods", {"methods": list_enabled_methods(config)})]
        self._seconds_before_resume = 0.0
        self._start_time: float | None = None
        self._is_finalized = False
        self._replaced_outlier_count = torch.zeros((), dtype=torch.int64, device=self.device)

        # The last batches of the run, on which `finalize` fits the shrinkage correction.
        calibration_size = shrinkage_correction.get_calibration_size(config.samples) if config.unshrink else 0
        self._calibration_batch_count = math.ceil(calibration_size / config.batch)
        self._calibration_batches: deque[Tensor] = deque(maxlen=self._calibration_batch_count)

    # Training

    def train_step(self, batch: Tensor) -> list[JsonDict]:
        """Train on raw activations, [batch, columns], and return the log records that have completed."""
        if self._start_time is None:
            self._start_time = time.perf_counter()
        lr = self.config.get_lr(self.step_count)
        self.step_count += 1
        self.sample_count += len(batch)

        if self.config.correct_drift:  # None for a dataset, which is shuffled as a whole and so cannot drift.
            batch = self._correct_drift(batch)

        is_logged = self.step_count % self._log_interval == 0 or self.step_count in (1, self.config.total_steps)
        is_penalty_due = self.step_count % absorption_penalty.INTERVAL_STEPS == 0
        step_input = StepInput(
            self._replace_excess_outliers(batch),
            lr,
            log_record=self.make_record("train", {}) if is_logged else None,
            absorption_penalty=self.absorption_penalty if is_penalty_due else None,
        )
        with training_context(self.device):
            self._add_train_records(self.executor.submit(step_input))

        self.resampling_schedule.record_batch(batch, self.sample_count)
        remaining_steps = self.config.total_steps - self.step_count
        if remaining_steps < self._calibration_batch_count or self.buffer.is_streaming:  # A stream can end at any step.
            self._calibration_batches.append(batch)
        return self.pop_records()

    def resample_if_due(self) -> list[JsonDict]:
        """Run a resampling event if one is due, and return the log records that have completed."""
        if not self.resampling_schedule.is_due(self.sample_count):
            return []
        self._wait_for_steps()
        with training_context(self.device):
            activations = self.normalizer(self.resampling_schedule.start_event(self.sample_count))
            metrics = self.resampler.resample(activations, self.sample_count)
        if metrics is not None:
            self._completed_records.append(self.make_record("resample", metrics))
        return self.pop_records()

    def synchronize(self) -> list[JsonDict]:
        """Wait for all submitted steps, and return the log records that have completed."""
        self._wait_for_steps()
        return self.pop_records()

    def finalize(self) -> FinalizedSAE:
        """End training, and convert `model` in place to an unsharded SAE for raw activations."""
        self._wait_for_steps()
        self._is_finalized = True
        with training_context(self.device):
            metadata = self.get_sae_metadata()
            self.model.coefficient = metadata["coefficient"]
            self.model.trained_l0 = metadata["trained_l0"]
            gather_model(self.model)
            uncorrected_sae = self._correct_shrinkage()
            if self.config.distill:
                self.model = self._distill_encoder(self.config.distill)
            self._convert_to_raw_units(self.model)
            if not all(compute_min_max(tensor).isfinite().all() for tensor in self.model.state_dict().values()):
                raise DivergenceError(self.step_count)
        return FinalizedSAE(self.model, uncorrected_sae)

    # Logging

    @property
    def elapsed_seconds(self) -> float:
        """The time since the first step, including the time before the run was resumed."""
        if self._start_time is None:
            return self._seconds_before_resume
        return self._seconds_before_resume + (time.perf_counter() - self._start_time)

    @property
    def is_snapshot_due(self) -> bool:
        """Whether the run has entered another of its `SNAPSHOTS_PER_RUN` intervals since `pop_firing_rates`."""
        current_interval = SNAPSHOTS_PER_RUN * self.sample_count // self.config.samples
        last_snapshot_interval = SNAPSHOTS_PER_RUN * self._last_snapshot_sample // self.config.samples
        return current_interval > last_snapshot_interval

    def pop_firing_rates(self) -> Tensor:
        """Return each latent's firing rate since the previous call, [latents], for a "snapshot" log record."""
        self._wait_for_steps()
        with training_context(self.device):
            if not self.distributed.all_reduce_sum(self.model.w_dec.detach().sum()).isfinite():
                raise DivergenceError(self.step_count)
            firing_counts = self.fused_step.snapshot_firing_counts
            firing_rates = firing_counts / (self.sample_count - self._last_snapshot_sample)
            firing_counts.zero_()
        self._last_snapshot_sample = self.sample_count
        return firing_rates

    def pop_records(self) -> list[JsonDict]:
        """Return the completed log records that no method has returned yet, as after a `DivergenceError`."""
        records = self._completed_records
        self._completed_records = []
        return records

    def make_record(self, event: str, metrics: Mapping[str, Any]) -> JsonDict:
        """Return a log record for the current step."""
        return {"event": event, "step": self.step_count, "samples": self.sample_count, **metrics}

    def get_summary(self) -> JsonDict:
        """Return the run's counts of resampled latents and of dropped and clipped samples."""
        return {
            **self.fused_step.dead_latents.count_resampled_latents(),
            "non_finite_samples": self.fused_step.non_finite_count,
            "outlier_samples": int(self.fused_step.outlier_count + self._replaced_outlier_count),
        }

    def get_sae_metadata(self) -> JsonDict:
        """Return the fields of a saved SAE's header that describe its training."""
        return {
            "coefficient": self.fused_step.controller.coefficient.item() or None,
            "trained_l0": self.config.l0 * self.model.layer_count if self.config.coefficient is None else None,
            "row_norm": self._row_norm,
        }

    # Checkpointing

    def check_finite(self) -> None:
        """Raise `DivergenceError`, on all ranks, if the state is not finite and so must not be saved."""
        self._wait_for_steps()
        optimizer = self.fused_step.optimizer
        with training_context(self.device), torch.no_grad():
            tensors = [*optimizer.parameters.values(), *optimizer.state_dict().values()]
            local_sum = torch.stack([tensor.sum(dtype=torch.float32) for tensor in tensors]).sum()
            is_sum_finite = self.distributed.all_reduce_sum(local_sum).isfinite()
            # These may be infinite in a valid state.
            other_tensors = [*self.model.buffers(), self.fused_step.controller.coefficient]
            if not is_sum_finite or any(tensor.isnan().any() for tensor in other_tensors):
                raise DivergenceError(self.step_count)

    def state_dict(self) -> dict[str, Any]:
        """Return all that is needed to resume bit for bit, as live tensors and JSON values, by checkpoint key."""
        if self._is_finalized:
            raise RuntimeError("A finalized trainer has no training state: its model was converted to raw units.")
        self._wait_for_steps()
        state = {
            **self.fused_step.state_dict(),
            **self.absorption_penalty.state_dict(),
            **self.resampler.state_dict(),
            **self.resampling_schedule.state_dict(),
            **(self.drift_monitor.state_dict() if self.config.correct_drift else {}),
            **{NORMALIZER_KEY_PREFIX + key: value for key, value in self.normalizer.state_dict().items()},
            "trainer.steps": self.step_count,
            "trainer.samples": self.sample_count,
            "trainer.observed": self._last_snapshot_sample,
            "trainer.seconds": self.elapsed_seconds,
            "trainer.replaced_outliers": int(self._replaced_outlier_count),
        }
        if self._calibration_batches:
            state["trainer.last"] = torch.cat(list(self._calibration_batches))
        return state

    def get_sharded_state(self) -> dict[str, Tensor]:
        """Return the part of `state_dict` that has one row per latent of this rank. It can be filled in place."""
        self._wait_for_steps()
        return {key: value for key, value in self.fused_step.state_dict().items() if is_sharded_key(key)}

    def get_replicated_state(self) -> dict[str, Any]:
        """Return the part of `state_dict` that is the same on all ranks."""
        return {key: value for key, value in self.state_dict().items() if not is_sharded_key(key)}

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load the result of `state_dict` into a trainer that has not taken a step. Other keys are ignored."""
        self.fused_step.load_state_dict(state)
        self.absorption_penalty.load_state_dict(state)
        self.resampler.load_state_dict(state)
        self.resampling_schedule.load_state_dict(state)
        self.drift_monitor.load_state_dict(state)
        normalizer_keys = [key for key in state if key.startswith(NORMALIZER_KEY_PREFIX)]
        self.normalizer.load_state_dict(
            {key.removeprefix(NORMALIZER_KEY_PREFIX): state[key] for key in normalizer_keys}
        )
        self._replaced_outlier_count.fill_(state.get("trainer.replaced_outliers", 0))
        self.step_count = state["trainer.steps"]
        if self.step_count > 0:
            self._completed_records.clear()  # The first step has returned the "methods" record.
        self.sample_count = state["trainer.samples"]
        self._last_snapshot_sample = state["trainer.observed"]
        self._seconds_before_resume = state["trainer.seconds"]
        if "trainer.last" in state:
            self._calibration_batches.extend(state["trainer.last"].to(self.device, copy=True).split(self.config.batch))

    # Construction

    def _create_normalizer(self, sample: Tensor, pretrained_sae: SAE | None) -> Normalizer:
        input_transform = partial(_apply_row_norm, self._row_norm) if self._row_norm else None
        create_normalizer = partial(
            Normalizer,
            sample,
            self.buffer.name,
            layout=self.buffer.layout,
            input_transform=input_transform,
            clip_outliers=self.config.clip_outliers,
        )
        if not self.config.scale_massive:
            site_gains = None if pretrained_sae is None else pretrained_sae.gains
            return create_normalizer(self.device, column_gains=torch.ones(sample.shape[1]), site_gains=site_gains)
        if pretrained_sae is None:
            return create_normalizer(self.device)
        # Fine-tuning keeps the pretrained SAE's loss, and so its column and site gains (see `Normalizer`).
        default_normalizer = create_normalizer(sample.device)
        ordinary_rows = default_normalizer(sample) / default_normalizer.column_gains  # Without the outliers.
        column_gains = infer_column_gains(pretrained_sae, ordinary_rows, default_normalizer.column_gains)
        return create_normalizer(self.device, column_gains=column_gains, site_gains=pretrained_sae.gains)

    def _create_model(self, sample: Tensor, pretrained_sae: SAE | None, rng: np.random.Generator) -> SAE:
        config = self.config
        latent_count = config.latents * get_layer_count(config, self.buffer.layout)
        model = get_model_class(config)(self.buffer.layout, latent_count, skip=config.skip, **config.options)
        shard_model(model, self.distributed)
        model.to(self.device)
        model.origin_record = self.buffer.origin_record

        if pretrained_sae is not None:
            load_pretrained_weights(model, pretrained_sae, self.normalizer)
            model.origin_record = inherit_origin(pretrained_sae.origin_record, model.origin_record)
        elif config.data_init:
            shuffled_sample = shuffle_rows(sample, rng)
            if isinstance(model, CrossLayerTranscoder):
                initialize_cross_layer_model(model, self.normalizer(shuffled_sample), config.l0, rng)
            else:
                initialize_model(model, self.normalizer(shuffled_sample), config.l0, rng)
        else:
            initialize_model_randomly(model, config.free_norms, rng)
        return model

    def _create_executor(self) -> StepExecutor:
        # Ranks exchange a varying number of entries, which a CUDA graph cannot capture.
        is_capturable = not (self.distributed.is_distributed or self.fused_step.optimizer.config.needs_dense_gradients)
        if is_triton_available(self.device) and is_capturable:
            # These modules import Triton, which is optional.
            from sae.kernels.gpu import TritonTrainingBackend
            from sae.training.cuda_graph import CudaGraphExecutor

            if isinstance(self.fused_step.backend, TritonTrainingBackend):
                return CudaGraphExecutor(self.fused_step, self.fused_step.backend, self.config.batch)
        return EagerExecutor(self.fused_step)

    # Preparation of steps

    def _correct_drift(self, batch: Tensor) -> Tensor:
        """Update the normalization if the stream has drifted. After drift, earlier rows replace part of `batch`."""
        with training_context(self.device):
            batch = self.drift_monitor.mix_in_replay_rows(batch, self.step_count)
            drifted_rows = self.drift_monitor.check_batch(batch, self.step_count)
            if drifted_rows is not None:
                self._wait_for_steps()
                self.drift_monitor.update(drifted_rows, self.model)
        return batch

    def _replace_excess_outliers(self, batch: Tensor) -> Tensor:
        """Replace the outliers beyond `MAX_BATCH_OUTLIER_FRACTION` of `batch` with copies of its ordinary rows."""
        if self.normalizer.outlier_fraction <= MAX_BATCH_OUTLIER_FRACTION:
            return batch
        with training_context(self.device):
            batch, replaced_count = self.normalizer.replace_excess_outliers(batch)
            self._replaced_outlier_count += replaced_count
        return batch

    # Completion of steps

    def _wait_for_steps(self) -> None:
        with training_context(self.device):
            self._add_train_records(self.executor.synchronize())

    def _add_train_records(self, records: list[JsonDict]) -> None:
        """Validate the log records of completed steps, add the throughput, and keep them for `pop_records`."""
        for record in records:
            if not math.isfinite(record["squared_error"]):
                raise DivergenceError(record["step"])
            metrics = {name: record[name] for name in METRIC_NAMES}
            self.distributed.check_equal_across_ranks(metrics, RANK_MISMATCH_REMEDY)
            self._completed_records.append(record | {"samples_per_second": record["samples"] / self.elapsed_seconds})

    # Finalization

    def _correct_shrinkage(self) -> SAE | None:
        """Correct `model` if enough calibration samples were kept, and return a copy from before the correction."""
        if not self._calibration_batches:
            return None
        activations = self.normalizer(torch.cat(list(self._calibration_batches)))
        self._calibration_batches.clear()
        if len(activations) < shrinkage_correction.MIN_CALIBRATION_SAMPLES:
            return None

        uncorrected_sae = copy.deepcopy(self.model)
        self._convert_to_raw_units(uncorrected_sae)
        uncorrected_sae.cpu()  # The copies of a whole sweep might not fit on the device.
        batches = activations.to(self.model.centre).split(shrinkage_correction.CALIBRATION_BATCH_SIZE)
        shrinkage_correction.correct_shrinkage(self.model, batches)
        return uncorrected_sae

    def _distill_encoder(self, sample_count: int) -> SAE:
        """Return a JumpReLU SAE with the decoder of `model`, fitted on random training rows."""
        rng = spawn_generators(self.config.seed).distillation

        def draw_sample() -> Tensor:
            return self.normalizer(shuffle_rows(self.buffer.sample_rows(rng), rng))

        def iterate_batches() -> Iterator[Tensor]:
            while True:
                yield from draw_sample().split(distillation.BATCH_SIZE)

        batch_count = math.ceil(sample_count / distillation.BATCH_SIZE)
        return distillation.distill_encoder(self.model, draw_sample(), iterate_batches(), batch_count)

    def _convert_to_raw_units(self, model: SAE) -> None:
        fold_normalizer(model, self.normalizer)
        model.row_norm = self._row_norm


def _get_resampler_class(config: ResolvedConfig) -> type[Resampler]:
    if config.is_cross_layer:
        return CrossLayerResampler
    return PublishedResampler if config.resample == "published" else Resampler


def _apply_row_norm(row_norm_name: str, x: Tensor) -> Tensor:
    return normalize_rows(row_norm_name, x).rows
