"""The downstream loss in a run's final "eval" record, measured on the text of the held-out rows."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from sae.analysis.downstream_loss import compute_loss_metrics
from sae.analysis.hooked_model import HookedModel
from sae.analysis.spliced_forward import SplicedForward
from sae.data.replay_buffer import ReplayBuffer
from sae.data.shuffle_buffer import ShuffleBuffer
from sae.evaluation.reconstruction import EVAL_BATCH_SIZE
from sae.lm.model_optimization import list_blocks_before
from sae.models import SAE, SAESet
from sae.runs.run_language_model import RunLanguageModel, build_span_sequences, find_splicing_obstacle
from sae.runs.run_spec import RunSpec
from sae.training.trainer import Trainer
from sae.utils.console import ConsoleOutput
from sae.utils.json_io import JsonDict

FLOP_FRACTION = 0.03
"""The default measurement's share of a run's FLOPs. Its share of the time is larger, because of the softmax."""
MIN_DEFAULT_TOKENS = 2**9
"""Enough for a standard error from several sequences, and to detect an SAE that breaks the model."""
SAMPLE_SEED = 0
SKIPPED_KEY = "downstream_skipped"


class DownstreamEvaluator:
    """Measures every SAE of a run, sweep or set on the same tokens. Every rank must make the same calls.

    Args:
        spec: A run on `data` loads the language model only if `downstream_tokens` or `kl_tokens` is set.
        trainers: All trainers of the run.
    """

    def __init__(
        self, spec: RunSpec, trainers: Sequence[Trainer], language_model: RunLanguageModel, console: ConsoleOutput
    ) -> None:
        self._trainers = trainers
        self._config = spec.configs[0]
        self._language_model = language_model
        self._console = console
        self._is_on_by_default = spec.settings.data is None or bool(self._config.kl_tokens)
        self._token_count = self._config.downstream_tokens

    def evaluate(self, model: SAE | SAESet, buffer: ShuffleBuffer) -> JsonDict:
        """Return `compute_loss_metrics` for `model`, whose sites `buffer` holds, or `SKIPPED_KEY` with the reason.

        A failure is only a warning. The result is empty for a run that has no language model.
        """
        if not self._is_on_by_default and not self._token_count:
            return {}
        distributed_context = self._trainers[0].distributed
        metrics: JsonDict = {SKIPPED_KEY: "The measurement failed. Run `sae eval` with --text."}
        if distributed_context.is_main_process:
            with self._console.warn_on_error("The downstream loss was not measured"):
                metrics = self._compute_metrics(model, buffer)
        distributed_context.barrier()
        return distributed_context.all_gather_json(metrics)[0]

    def _compute_metrics(self, model: SAE | SAESet, buffer: ShuffleBuffer) -> JsonDict:
        if self._token_count == 0:
            return {SKIPPED_KEY: "--downstream-tokens is 0."}
        obstacle = find_splicing_obstacle(self._config, buffer.origin_record)
        if obstacle is not None:
            return {SKIPPED_KEY: obstacle}
        spans = buffer.shared_buffer.read_eval_spans()
        if not spans:
            return {SKIPPED_KEY: "The tokens of the held-out rows were not stored. Run `sae eval` with --text."}

        hooked_model = self._language_model.attach(model)
        self._token_count = self._token_count or self._compute_default_token_count(hooked_model)
        shuffled_spans = (spans[index] for index in np.random.default_rng(SAMPLE_SEED).permutation(len(spans)))
        sequences = build_span_sequences(hooked_model.chunker, shuffled_spans, self._token_count)
        baselines = {"mean": _compute_target_mean(buffer)}
        return compute_loss_metrics(SplicedForward(hooked_model), sequences, baselines, self._console)

    def _compute_default_token_count(self, hooked_model: HookedModel) -> int:
        """Return the tokens per SAE that take `FLOP_FRACTION` of the run's FLOPs, counted as two per weight used."""
        blocks_before = list_blocks_before(hooked_model.base_model, hooked_model.hook_points)
        early_weights = sum(map(_count_multiplied_weights, blocks_before))
        late_weights = _count_multiplied_weights(hooked_model.lm) - early_weights

        buffer = self._trainers[0].buffer.shared_buffer
        row_count = buffer.plan.training_rows if isinstance(buffer, ReplayBuffer) else buffer.training_row_count or 0
        capture_flops = 2 * early_weights * (row_count + buffer.eval_row_count)
        training_flops = sum(2 * trainer.model.w_enc.numel() * trainer.sample_count for trainer in self._trainers)

        # The clean, the spliced and the ablated pass share the early blocks.
        token_flops = 2 * (early_weights + 3 * late_weights)
        run_flops = capture_flops + training_flops
        measurement_count = len(self._trainers) + self._config.is_set
        if self._config.kl_tokens:
            # A token of KL fine-tuning costs as much: a clean, a spliced and a backward pass.
            run_flops += len(self._trainers) * self._config.kl_tokens * token_flops
            measurement_count += len(self._trainers)
        affordable_count = FLOP_FRACTION * run_flops / (token_flops * measurement_count)
        return max(MIN_DEFAULT_TOKENS, int(affordable_count))


def _count_multiplied_weights(model: nn.Module) -> int:
    """Return the number of weights outside embedding tables. A head that is tied to such a table is counted."""
    modules = [module for module in model.modules() if not isinstance(module, nn.Embedding)]
    return sum(parameter.numel() for module in modules for parameter in module.parameters(recurse=False))


def _compute_target_mean(buffer: ShuffleBuffer) -> Tensor:
    """Return the mean of the output sites over the finite held-out rows, [out_width]."""
    target_sum = torch.zeros(sum(buffer.layout.outputs))
    row_count = 0
    for rows in buffer.iterate_eval_batches(EVAL_BATCH_SIZE):
        _, target = buffer.layout.split(rows.float())
        finite_mask = target.sum(1).isfinite()
        target_sum += target[finite_mask].sum(0)
        row_count += int(finite_mask.sum())
    return target_sum / row_count
