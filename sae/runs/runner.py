"""The phases of a run, sweep or set, in order: set up, resume, train, fine-tune, evaluate, report, finish."""

import uuid
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from sae.config.schemas import CaptureConfig
from sae.dashboards.jsonl_logger import METRICS_FILENAME, write_metrics_log
from sae.errors import UserError
from sae.formats import native
from sae.runs import run_record
from sae.runs.checkpoint_manager import CheckpointManager, ResumeState
from sae.runs.data_source import build_capture_config
from sae.runs.downstream_evaluation import DownstreamEvaluator
from sae.runs.kl_fine_tuning import BEFORE_KL_METRICS, fine_tune_on_kl
from sae.runs.messages import collect_warnings, describe_exhausted_data, format_start_message
from sae.runs.output_options import Callback, OutputOptions
from sae.runs.results import (
    DataExhaustedError,
    Run,
    RunOutcome,
    Sweep,
    build_sweep,
    load_finished_run,
    write_details,
    write_sweep_table,
)
from sae.runs.resume_signature import ResumeRecord, build_run_signature, get_stored_names
from sae.runs.run_directory import RunDirectory
from sae.runs.run_evaluation import evaluate_trained_sae, evaluate_trained_set
from sae.runs.run_language_model import RunLanguageModel
from sae.runs.run_logger import RunLogger, build_dashboard_config
from sae.runs.run_report import write_comparison_report, write_final_report, write_set_report
from sae.runs.run_spec import RunSpec
from sae.runs.saved_config import write_run_config
from sae.runs.set_dashboard import SetDashboard
from sae.runs.set_results import SetRun, build_set_run, read_set_metrics
from sae.runs.set_setup import build_set_config, get_member_names, write_set_configs
from sae.runs.stored_defaults import resolve_shuffling
from sae.runs.trainer_setup import RANK_MISMATCH_REMEDY, set_up_trainers
from sae.runs.training_job import TrainingJob, get_active_jobs, get_trained_sample_count, get_trained_set
from sae.runs.training_loop import run_training_loop
from sae.training.trainer import DivergenceError, FinalizedSAE, Trainer
from sae.utils.console import ConsoleOutput
from sae.utils.device import translate_oom_errors
from sae.utils.distributed import DistributedContext, init_distributed
from sae.utils.filesystem import lock_output_directory


class RunnerResult(NamedTuple):
    outcomes: dict[str, RunOutcome]
    """The outcome of each SAE, by stored name."""
    set_metrics: dict[str, Any]
    """The metrics of all sites together. Empty unless the run is a set in which no member diverged."""


def execute_run(spec: RunSpec, outputs: OutputOptions, *, distributed: bool, quiet: bool) -> Run:
    """Train the one SAE of `spec`. Raises `UserError` if it diverges."""
    (outcome,) = _execute(spec, outputs, distributed=distributed, quiet=quiet).outcomes.values()
    if isinstance(outcome, UserError):
        raise outcome
    _check_all_samples_trained(spec, outcome)
    return outcome


def execute_sweep(spec: RunSpec, outputs: OutputOptions, *, distributed: bool, quiet: bool) -> Sweep:
    """Train all the SAEs of `spec` in one pass over the data. Raises `UserError` only if every one diverges."""
    result = _execute(spec, outputs, distributed=distributed, quiet=quiet)
    sweep = build_sweep(result.outcomes)
    if not sweep.runs:
        raise UserError("Every run diverged, and no SAE was saved.", "Lower --lr.")
    _check_all_samples_trained(spec, sweep)
    return sweep


def execute_set(spec: RunSpec, outputs: OutputOptions, *, distributed: bool, quiet: bool) -> SetRun:
    """Train one SAE per site in one pass over the data. Raises `UserError` at the end if any of them diverged."""
    result = _execute(spec, outputs, distributed=distributed, quiet=quiet)
    output_directory = None if outputs.directory is None else outputs.directory.path
    set_run = build_set_run(spec, result.outcomes, result.set_metrics, output_directory)
    _check_all_samples_trained(spec, set_run)
    return set_run


def _execute(spec: RunSpec, outputs: OutputOptions, *, distributed: bool, quiet: bool) -> RunnerResult:
    data_config = spec.configs[0]
    has_output_directory = outputs.directory is not None
    capture_config = build_capture_config(spec.settings, data_config, has_output_directory=has_output_directory)
    if capture_config is not None:
        capture_config = resolve_shuffling(capture_config, data_config, outputs.directory)
    with (
        init_distributed(distributed, data_config.device) as (distributed_context, device),
        translate_oom_errors("lower --latents or --batch"),
    ):
        console = ConsoleOutput(quiet, silent=not distributed_context.is_main_process)
        runner = TrainingRunner(spec, capture_config, outputs, distributed_context, device, console)
        return runner.run()


@dataclass
class TrainingRunner:
    """Takes the SAEs of a `RunSpec` through every phase. Each rank runs one, and all make the same collective calls.

    Every rank writes its own latents to checkpoints. Only the main rank writes any other file or logs to a dashboard.
    """

    spec: RunSpec
    capture_config: CaptureConfig | None
    """None if the run trains on `data`."""
    outputs: OutputOptions
    distributed_context: DistributedContext
    device: torch.device
    console: ConsoleOutput
    _member_names: list[str] | None = field(default=None, init=False)
    """The subdirectory of each SAE of a sweep or a set. None for a single run."""

    def run(self) -> RunnerResult:
        with ExitStack() as cleanup:
            self._lock_directory(cleanup)
            trainers = set_up_trainers(
                self.spec, self.capture_config, self.outputs, self.distributed_context, self.device, self.console
            )
            self._member_names = get_member_names(trainers) if self.spec.is_set else self.spec.sweep_names

            record = self._start_or_resume(trainers)
            if record is not None and record.errors is not None:
                return self._load_finished_runs(trainers, record.errors)

            checkpoint_manager = self._create_checkpoint_manager(trainers, record)
            if checkpoint_manager is None:
                resume_state = ResumeState.create_empty(len(trainers))
            else:
                resume_state = checkpoint_manager.load_latest(trainers)
            if trainers[0].config.samples > 0:
                self.console.info(format_start_message(trainers, resume_state.checkpoint_directory))

            self._write_configs(trainers)
            jobs = self._create_jobs(trainers, resume_state, cleanup)
            set_dashboard = self._start_set_dashboard(jobs, cleanup)
            self._train_and_save(jobs, checkpoint_manager)
            language_model = RunLanguageModel(self.capture_config)
            downstream = DownstreamEvaluator(self.spec, trainers, language_model, self.console)
            for job in get_active_jobs(jobs):
                if job.trainer.config.kl_tokens:
                    self._fine_tune_on_kl(job, language_model, downstream)
            outcomes = self._evaluate(jobs, checkpoint_manager, downstream)
            set_metrics = self._evaluate_set(jobs, set_dashboard, downstream) if self.spec.is_set else {}

            # The results are stored before the reports and the upload, which can be slow or fail.
            if self.spec.sweep_names is not None:
                self._write_sweep_results(outcomes)
            self._write_reports(jobs, language_model)
            self._mark_finished(jobs, record, outcomes)
            self._close_loggers(jobs, set_dashboard)
            for job in jobs:
                job.run_callbacks()

            # torchrun would kill the main rank while it is still writing if another rank exited with an error.
            self.distributed_context.barrier()
            return RunnerResult(outcomes, set_metrics)

    @property
    def _writable_directory(self) -> RunDirectory | None:
        """The output directory on the main rank. None on other ranks, and without `out`."""
        return self.outputs.directory if self.distributed_context.is_main_process else None

    @property
    def _callbacks(self) -> Sequence[Callback]:
        return self.outputs.callbacks if self.distributed_context.is_main_process else ()

    @property
    def _run_names(self) -> Sequence[str | None]:
        return [None] if self._member_names is None else self._member_names

    @property
    def _stored_names(self) -> list[str]:
        return get_stored_names(self._member_names)

    def _lock_directory(self, cleanup: ExitStack) -> None:
        directory = self._writable_directory
        with self.distributed_context.propagate_errors():
            if directory is not None:
                cleanup.enter_context(lock_output_directory(directory.path, self.outputs.resume))
                run_record.check_resumable(directory)

    def _start_or_resume(self, trainers: Sequence[Trainer]) -> ResumeRecord | None:
        """Check that the ranks agree with each other and with `run.json`. Returns its record, if `out` is set."""
        directory = self.outputs.directory
        if directory is None and not self.distributed_context.is_distributed:
            # There is nothing to compare with, and the signature takes a pass over some of the data.
            return None

        streamed_capture = self.capture_config if self.spec.configs[0].stream else None
        signature = build_run_signature(trainers, self._member_names, self.spec.pretrained_sae, streamed_capture)
        self.distributed_context.check_equal_across_ranks(
            signature | {"out": directory is not None}, RANK_MISMATCH_REMEDY
        )
        if directory is None:
            return None

        stored_record = None
        with self.distributed_context.propagate_errors():
            if self.distributed_context.is_main_process:
                record = run_record.start_or_resume(directory, signature)
                stored_record = record.to_dict()
        with self.distributed_context.propagate_errors():
            run_record.check_visible(directory)
        stored_records = self.distributed_context.all_gather_json(stored_record)
        return ResumeRecord.from_dict(stored_records[0])

    def _load_finished_runs(self, trainers: Sequence[Trainer], errors: dict[str, str | None]) -> RunnerResult:
        directory = self.outputs.directory
        assert directory is not None, "only a run with an output directory has a resume record"
        self.console.info(f"{directory.path} has already finished.")

        outcomes: dict[str, RunOutcome] = {}
        for name, stored_name, trainer in zip(self._run_names, self._stored_names, trainers, strict=True):
            error_message = errors[stored_name]
            if error_message:
                # The stored message ends with its remedy.
                outcomes[stored_name] = UserError(error_message, "")
            else:
                config = trainer.config.to_train_config()
                outcomes[stored_name] = load_finished_run(_get_run_directory(directory, name), config, trainer.device)
        set_metrics = read_set_metrics(directory) if self.spec.is_set else {}
        return RunnerResult(outcomes, set_metrics)

    def _create_checkpoint_manager(
        self, trainers: Sequence[Trainer], record: ResumeRecord | None
    ) -> CheckpointManager | None:
        if self.outputs.directory is None or record is None:
            return None
        return CheckpointManager(
            self.outputs.directory,
            stored_names=self._stored_names,
            identity=record.identity,
            buffer=trainers[0].buffer.shared_buffer,
            interval_seconds=trainers[0].config.checkpoint_every,
            distributed_context=self.distributed_context,
            console=self.console,
        )

    def _write_configs(self, trainers: Sequence[Trainer]) -> None:
        directory = self._writable_directory
        # The device index differs between ranks, so a distributed run records only the type.
        device_name = self.device.type if self.distributed_context.is_distributed else str(self.device)
        configs = [replace(trainer.config.to_train_config(), device=device_name) for trainer in trainers]
        with self.distributed_context.propagate_errors():
            if directory is not None and self.spec.is_set:
                write_set_configs(directory, self.spec, trainers, configs, self.capture_config)
            elif directory is not None:
                for name, config in zip(self._run_names, configs, strict=True):
                    write_run_config(_get_run_directory(directory, name), self.spec, config, self.capture_config)

    def _create_jobs(
        self, trainers: Sequence[Trainer], resume_state: ResumeState, cleanup: ExitStack
    ) -> list[TrainingJob]:
        """Pair each trainer with its history and, on the main rank, start its loggers."""
        directory = self._writable_directory
        group_prefix = "sweep" if directory is None else directory.path.resolve().name
        sweep_group = f"{group_prefix}-{uuid.uuid4().hex[:6]}"
        # A logger can take minutes to fail to start, so the later runs of a sweep do not try it again.
        unavailable_loggers: frozenset[str] = frozenset()
        # The members of a set share one dashboard, and only `metrics.jsonl` is written per member.
        outputs = replace(self.outputs, wandb=None, tensorboard=False) if self.spec.is_set else self.outputs

        jobs = []
        for index, (name, trainer) in enumerate(zip(self._run_names, trainers, strict=True)):
            history = resume_state.histories[index]
            run_directory = None if directory is None else _get_run_directory(directory, name)
            logger = None
            if self.distributed_context.is_main_process:
                logger = RunLogger(
                    build_dashboard_config(trainer.config.to_train_config(), trainer.buffer),
                    trainer.step_count,
                    history,
                    directory=run_directory,
                    outputs=outputs,
                    sweep_run_name=name,
                    sweep_group=sweep_group,
                    skipped_loggers=unavailable_loggers,
                    console=self.console,
                )
                unavailable_loggers = logger.unavailable_loggers
                # This marks the run as failed if an exception prevents `_close_loggers`.
                cleanup.callback(logger.close, trained_sae=None)
            failure = resume_state.failures[index]
            jobs.append(TrainingJob(trainer, name, run_directory, logger, history, failure, callbacks=self._callbacks))
        return jobs

    def _start_set_dashboard(self, jobs: Sequence[TrainingJob], cleanup: ExitStack) -> SetDashboard | None:
        """On the main rank of a set, start the dashboards that its members share, and connect the jobs to them."""
        if not self.spec.is_set or not self.distributed_context.is_main_process:
            return None
        set_config = build_set_config(self.spec, [job.trainer.config.to_train_config() for job in jobs])
        logger = RunLogger(
            build_dashboard_config(set_config, jobs[0].trainer.buffer.shared_buffer),
            max(job.trainer.step_count for job in jobs),
            history=[],
            directory=self._writable_directory,
            outputs=self.outputs,
            skipped_loggers=[METRICS_FILENAME],
            console=self.console,
        )
        set_dashboard = SetDashboard(logger, [str(job.name) for job in get_active_jobs(jobs)])
        cleanup.callback(set_dashboard.close, trained_set=None)
        for job in jobs:
            job.set_dashboard = set_dashboard
        return set_dashboard

    def _train_and_save(self, jobs: Sequence[TrainingJob], checkpoint_manager: CheckpointManager | None) -> None:
        """Run the training loop and write every SAE. Signals stay deferred until the SAEs are on disk."""
        total_samples = jobs[0].trainer.config.samples
        completed_samples = get_trained_sample_count(jobs)
        signal_context = nullcontext() if checkpoint_manager is None else checkpoint_manager.defer_signals()
        with signal_context:
            with self.console.progress_bar("Training", total_samples, completed=completed_samples) as progress_bar:
                run_training_loop(jobs, checkpoint_manager=checkpoint_manager, progress_bar=progress_bar)
            for job in jobs:
                if job.directory is not None and job.result is not None:
                    native.write_sae(job.result.sae, job.directory.sae_path)

    def _fine_tune_on_kl(
        self, job: TrainingJob, language_model: RunLanguageModel, downstream: DownstreamEvaluator
    ) -> None:
        """Replace the result of `job` with its fine-tuned SAE, and keep the metrics of the former one."""
        assert job.result is not None, "the training loop finalizes every job that has not failed"
        model = fine_tune_on_kl(job, language_model, self.console)
        if model is not None:
            metrics, _ = evaluate_trained_sae(job.trainer, job.result)
            metrics |= downstream.evaluate(job.result.sae, job.trainer.buffer)
            job.before_kl_metrics = {name: metrics[name] for name in BEFORE_KL_METRICS if name in metrics}
            job.result = FinalizedSAE(model, uncorrected_sae=None)

    def _evaluate(
        self, jobs: Sequence[TrainingJob], checkpoint_manager: CheckpointManager | None, downstream: DownstreamEvaluator
    ) -> dict[str, RunOutcome]:
        outcomes: dict[str, RunOutcome] = {}
        for job, stored_name in zip(jobs, self._stored_names, strict=True):
            if job.failure is None:
                outcomes[stored_name] = self._evaluate_job(job, downstream)
                self._print_warnings(job)
            elif checkpoint_manager is None:
                outcomes[stored_name] = job.failure
            else:
                last_good_checkpoint = checkpoint_manager.find_last_good_checkpoint(stored_name)
                outcomes[stored_name] = DivergenceError(job.failure.step, last_good_checkpoint)
        return outcomes

    def _evaluate_job(self, job: TrainingJob, downstream: DownstreamEvaluator) -> Run:
        """Evaluate a job that succeeded, log its "eval" record and write its details."""
        assert job.result is not None, "the training loop finalizes every job that has not failed"
        metrics, details = evaluate_trained_sae(job.trainer, job.result)
        metrics |= downstream.evaluate(job.result.sae, job.trainer.buffer)
        if job.before_kl_metrics is not None:
            metrics["before_kl"] = job.before_kl_metrics
        job.log([job.trainer.make_record("eval", metrics)])
        if job.directory is not None:
            write_details(job.directory, details)

        # Every rank returns the path, although only the main rank has `job.directory`.
        directory = self.outputs.directory
        run_path = None if directory is None else _get_run_directory(directory, job.name).path
        return Run(
            sae=job.result.sae,
            config=job.trainer.config.to_train_config(),
            metrics=metrics,
            history=job.history,
            folder=run_path,
            details=details,
        )

    def _evaluate_set(
        self, jobs: Sequence[TrainingJob], set_dashboard: SetDashboard | None, downstream: DownstreamEvaluator
    ) -> dict[str, Any]:
        """Evaluate all sites together, and log the set's "eval" record. Returns no metrics if a member diverged."""
        trained_set = get_trained_set(jobs)
        if trained_set is None:
            return {}
        trainer = jobs[0].trainer
        metrics = evaluate_trained_set(trained_set, trainer.buffer.shared_buffer)
        metrics |= downstream.evaluate(trained_set, trainer.buffer.shared_buffer)
        record = trainer.make_record("eval", metrics)
        if set_dashboard is not None:
            set_dashboard.log_set_record(record)
        if self._writable_directory is not None:
            write_metrics_log(self._writable_directory.path, [record])
        return metrics

    def _print_warnings(self, job: TrainingJob) -> None:
        warnings = collect_warnings(
            job,
            has_explicit_samples=self.spec.settings.has_explicit_samples,
            is_captured=self.capture_config is not None,
        )
        for warning in warnings:
            self.console.warn(warning if job.name is None else f"{job.name}: {warning}")

    def _write_sweep_results(self, outcomes: Mapping[str, RunOutcome]) -> None:
        for name, outcome in outcomes.items():
            if isinstance(outcome, UserError):
                self.console.warn(f"{name}: {outcome}")
        if self._writable_directory is not None:
            write_sweep_table(self._writable_directory, build_sweep(outcomes))

    def _write_reports(self, jobs: Sequence[TrainingJob], language_model: RunLanguageModel) -> None:
        """Write each run's report and the overview of a sweep or a set. A failure here is only a warning."""
        directory = self._writable_directory
        if directory is None:
            return
        # The model is loaded only if the user named it for this run, and not once per SAE of a sweep or a set.
        allow_model_loading = self.capture_config is not None and self._member_names is None

        run_directories = [_get_run_directory(directory, job.name) for job in jobs]
        for job, run_directory in zip(jobs, run_directories, strict=True):
            if job.logger is not None:
                with self.console.warn_on_error("The metrics log is incomplete"):
                    job.logger.repair_metrics_log(job.history)
            if self.outputs.report:
                with self.console.warn_on_error("No report was written"):
                    write_final_report(
                        job, run_directory, language_model, self.console, allow_model_loading=allow_model_loading
                    )

        if self._member_names is not None and self.outputs.report:
            with self.console.warn_on_error("No comparison was written"):
                if self.spec.is_set:
                    write_set_report(directory, directory.report_path)
                else:
                    write_comparison_report(run_directories, directory.report_path)

    def _mark_finished(
        self, jobs: Sequence[TrainingJob], record: ResumeRecord | None, outcomes: Mapping[str, RunOutcome]
    ) -> None:
        if self._writable_directory is None or record is None:
            return
        is_incomplete = get_trained_sample_count(jobs) < jobs[0].trainer.config.samples
        if is_incomplete and self.spec.settings.has_explicit_samples:
            # The user may repair the source that ended early, and then needs the checkpoints.
            return
        errors = {name: str(outcome) if isinstance(outcome, UserError) else None for name, outcome in outcomes.items()}
        run_record.mark_finished(self._writable_directory, record, errors)
        for job in jobs:
            _get_run_directory(self._writable_directory, job.name).kl_checkpoint_path.unlink(missing_ok=True)

    def _close_loggers(self, jobs: Sequence[TrainingJob], set_dashboard: SetDashboard | None) -> None:
        for job in jobs:
            if job.logger is not None:
                trained_sae = None if job.result is None else job.result.sae
                with self.console.warn_on_error("The SAE was not uploaded"):
                    job.logger.close(trained_sae)
        if set_dashboard is not None:
            with self.console.warn_on_error("The set was not uploaded"):
                set_dashboard.close(get_trained_set(jobs))


def _get_run_directory(output_directory: RunDirectory, member_name: str | None) -> RunDirectory:
    return output_directory if member_name is None else output_directory.get_member(member_name)


def _check_all_samples_trained(spec: RunSpec, result: Run | Sweep | SetRun) -> None:
    """Raise `DataExhaustedError`, carrying `result`, if the data ended before an explicit `samples` was reached."""
    if not spec.settings.has_explicit_samples:
        return
    # All runs train on the same batches, so the first one stands for all.
    run = result if isinstance(result, Run) else next(iter(result.runs.values()))
    sample_count = run.history[-1]["samples"]
    planned_sample_count = run.config.samples or 0
    if sample_count < planned_sample_count:
        problem, remedy = describe_exhausted_data(sample_count, planned_sample_count, bool(run.config.stream))
        raise DataExhaustedError(problem, f"{remedy} The result so far is in this error's `run`.", result)
