"""`--kl-tokens`: the phase after training in which each SAE is fine-tuned on the language model's KL divergence."""

import copy
import time
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch

from sae.analysis.spliced_forward import SplicedForward
from sae.data.token_spans import TokenSpan
from sae.errors import UserError
from sae.formats import checkpoint, native
from sae.lm.sequences import count_rows
from sae.models import SAE
from sae.runs.checkpoint_manager import DEFAULT_INTERVAL_SECONDS
from sae.runs.run_language_model import RunLanguageModel, build_span_sequences
from sae.runs.signal_handler import DeferredSignalHandler
from sae.runs.training_job import TrainingJob
from sae.training.kl_trainer import KLTrainer
from sae.utils.console import ConsoleOutput
from sae.utils.device import training_context
from sae.utils.json_io import JsonDict
from sae.utils.tensors import shuffle_rows

TARGET_STEP_COUNT = 1024
MIN_STEP_TOKENS = 2**7
MAX_STEP_TOKENS = 2**13
FORWARD_PASS_TOKENS = 2**10
"""A larger step accumulates the gradients of several forward passes."""
MIN_CANDIDATE_ROWS = 2**22
"""The text is drawn from at least this many training rows, if there are that many."""
LOG_RECORD_COUNT = 20
BEFORE_KL_METRICS = (
    "explained_variance",
    "l0",
    "dead_fraction",
    "shrinkage_centred",
    "ce_increase",
    "ce_increase_stderr",
    "kl_sae",
)
"""The metrics that the "eval" record also gives for the SAE from before this phase."""


def fine_tune_on_kl(job: TrainingJob, language_model: RunLanguageModel, console: ConsoleOutput) -> SAE | None:
    """Return the fine-tuned copy of the SAE of `job`, and save it. After an error, warn and return None.

    Only the main rank computes, but every rank must call this.
    """
    assert job.result is not None, "only a job that has finished training is fine-tuned"
    distributed_context = job.trainer.distributed
    model = None
    if distributed_context.is_main_process:
        consequence = "KL fine-tuning failed, so the run keeps the SAE from before it"
        with console.warn_on_error(consequence), training_context(job.trainer.device), torch.enable_grad():
            if job.directory is not None:
                native.write_sae(job.result.sae, job.directory.before_kl_path)
            model = _KLPhase(job, job.result.sae, language_model, console).run()
    distributed_context.barrier()
    if not distributed_context.all_gather_json(model is not None)[0]:
        return None
    model = model or copy.deepcopy(job.result.sae)
    for tensor in model.state_dict().values():
        distributed_context.broadcast_in_place(tensor, source_rank=0)
    return model


def plan_steps(spans: Sequence[TokenSpan], token_count: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Return the span indices of each step: shuffled epochs of `spans`, until they have `token_count` tokens."""
    lengths = np.array([len(span.token_ids) for span in spans])
    epoch_count = token_count // lengths.sum() + 1
    order = np.concatenate([rng.permutation(len(spans)) for _ in range(epoch_count)])
    start_offsets = lengths[order].cumsum() - lengths[order]
    start_offsets = start_offsets[start_offsets < token_count]
    step_tokens = min(MAX_STEP_TOKENS, max(MIN_STEP_TOKENS, token_count // TARGET_STEP_COUNT))
    step_starts = np.flatnonzero(np.diff(start_offsets // step_tokens)) + 1
    return np.split(order[: len(start_offsets)], step_starts)


class _KLPhase:
    """The loop for one SAE, on the text of its training rows, with a checkpoint file of its own."""

    def __init__(self, job: TrainingJob, sae: SAE, language_model: RunLanguageModel, console: ConsoleOutput) -> None:
        self._job = job
        self._console = console
        self._config = job.trainer.config
        self._forward = SplicedForward(language_model.attach(sae))
        self._signal_handler = DeferredSignalHandler(is_blocked=lambda: False)

        self._total_tokens = self._config.kl_tokens or 0
        buffer = job.trainer.buffer
        rng = np.random.default_rng(self._config.seed if self._config.data_seed is None else self._config.data_seed)
        self._spans = buffer.shared_buffer.read_training_spans(max(MIN_CANDIDATE_ROWS, self._total_tokens))
        self._steps = plan_steps(self._spans, self._total_tokens, rng)
        shuffled_sample = shuffle_rows(buffer.sample_rows(rng), rng)
        self._trainer = KLTrainer(sae, job.trainer.normalizer, shuffled_sample, len(self._steps))

        self._token_count = 0
        self._records: list[JsonDict] = []
        self._sums = torch.zeros(3)
        """The KL divergence, the squared error and the token count since the last log record."""

    def run(self) -> SAE:
        self._load_checkpoint()
        pass_count = self._total_tokens / sum(len(span.token_ids) for span in self._spans)
        self._console.info(
            f"Fine-tuning on KL: {self._total_tokens:,} tokens, {pass_count:.3g} passes over their text."
        )
        interval_seconds = self._config.checkpoint_every or DEFAULT_INTERVAL_SECONDS
        next_save_time = time.monotonic() + interval_seconds
        with (
            nullcontext() if self._job.directory is None else self._signal_handler.defer_signals(),
            self._console.progress_bar("KL", self._total_tokens, "tokens", self._token_count) as progress_bar,
        ):
            for span_indices in self._steps[self._trainer.step_count :]:
                progress_bar.advance(self._take_step(span_indices))
                is_last_step = self._trainer.step_count == len(self._steps)
                pending_signal = self._signal_handler.pending_signal
                # The last checkpoint keeps a resumed sweep from repeating the runs that have finished this phase.
                if pending_signal or is_last_step or time.monotonic() >= next_save_time:
                    self._save_checkpoint()
                    next_save_time = time.monotonic() + interval_seconds
                if pending_signal:
                    self._console.warn("Stopped during KL fine-tuning. Pass --resume to continue.")
                    self._signal_handler.deliver_signal(pending_signal)

        model = self._trainer.finalize()
        if self._job.directory is not None:
            native.write_sae(model, self._job.directory.sae_path)
        return model

    def _take_step(self, span_indices: np.ndarray) -> int:
        """Train on some spans, log if that is due, and return the number of tokens."""
        spans = (self._spans[index] for index in span_indices)
        chunker = self._forward.hooked_model.chunker
        sequences = build_span_sequences(chunker, spans, self._total_tokens - self._token_count)
        for batch in self._forward.iterate_batches(sequences, FORWARD_PASS_TOKENS):
            clean_states = self._forward.run_clean(batch)
            compute_kl = partial(self._forward.compute_kl_gradient, batch, clean_states)
            self._sums[:2] += self._trainer.accumulate_gradients(self._forward.capture_rows(batch), compute_kl).cpu()
        self._trainer.step()

        token_count = count_rows(sequences)
        self._token_count += token_count
        self._sums[2] += token_count
        expected_record_count = LOG_RECORD_COUNT * self._trainer.step_count // len(self._steps)
        if expected_record_count > len(self._records) and self._sums[2] > 0:
            self._log_means()
        return token_count

    def _log_means(self) -> None:
        kl, squared_error = (self._sums[:2] / self._sums[2]).tolist()
        metrics = {"tokens": self._token_count, "kl": kl, "squared_error": squared_error}
        self._records.append(self._job.trainer.make_record("kl", metrics))
        self._job.log(self._records[-1:])
        self._sums.zero_()

    def _save_checkpoint(self) -> None:
        if self._job.directory is None:
            return
        state = {**self._trainer.state_dict(), "tokens": self._token_count, "sums": self._sums, "log": self._records}
        with self._console.warn_on_error("No checkpoint of KL fine-tuning was saved"):
            checkpoint.write_state(self._job.directory.kl_checkpoint_path, state)

    def _load_checkpoint(self) -> None:
        directory = self._job.directory
        if directory is None or not directory.kl_checkpoint_path.exists():
            return
        try:
            state = checkpoint.read_state(directory.kl_checkpoint_path)
        except UserError as error:
            self._console.warn(f"{error.problem} KL fine-tuning starts again.")
            return
        self._trainer.load_state_dict(state)
        self._token_count = state["tokens"]
        self._sums = state["sums"]
        self._records = state["log"]
        self._job.log(self._records)
