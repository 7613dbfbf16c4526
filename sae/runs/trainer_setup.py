"""From a `RunSpec` to trainers that are ready for their first step."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from sae.config.schemas import CaptureConfig, TrainConfig
from sae.data.origin_check import check_data_origin
from sae.data.readers import select_column
from sae.data.shuffle_buffer import ShuffleBuffer
from sae.errors import UserError
from sae.origin import Origin, SiteOrigin
from sae.runs.cache_runner import run_capture
from sae.runs.data_source import open_data_buffer
from sae.runs.output_options import OutputOptions
from sae.runs.resume_signature import build_training_signature
from sae.runs.run_language_model import build_capture_origin, check_splicing_settings
from sae.runs.run_spec import RunSpec
from sae.runs.set_setup import assign_buffers
from sae.runs.stored_defaults import apply_stored_defaults
from sae.runs.stream_setup import open_model_stream
from sae.training.fine_tuning import check_data_compatible, infer_target_l0
from sae.training.memory_estimate import check_memory
from sae.training.resolved_config import ResolvedConfig, resolve_config
from sae.training.trainer import Trainer
from sae.utils.console import ConsoleOutput
from sae.utils.distributed import DistributedContext

RANK_MISMATCH_REMEDY = "Pass the same settings and data to every process."


def set_up_trainers(
    spec: RunSpec,
    capture_config: CaptureConfig | None,
    outputs: OutputOptions,
    distributed_context: DistributedContext,
    device: torch.device,
    console: ConsoleOutput,
) -> list[Trainer]:
    """Open or capture the data, and return one trainer per config of `spec`, or per site of a set."""
    with distributed_context.propagate_errors():
        spec = apply_stored_defaults(spec, outputs.directory)
    # The settings that concern the data cannot be swept, so the first config speaks for all.
    data_config = spec.configs[0]

    if capture_config is None:
        settings = spec.settings
        data = select_column(settings.data, settings.data_column)
        buffer = open_data_buffer(data, settings.target, data_config, spec.pretrained_sae, distributed_context)
        with distributed_context.propagate_errors():
            check_splicing_settings(data_config, buffer.origin_record)
            if data_config.kl_tokens and not buffer.read_eval_spans():
                raise UserError(f"{buffer.name} has no token ids for --kl-tokens.", "Pass a cache from `sae cache`.")
        return _build_trainers(spec, spec.configs, buffer, distributed_context, device)

    with distributed_context.propagate_errors():
        check_splicing_settings(data_config, build_capture_origin(capture_config))
    if spec.pretrained_sae is not None:
        _check_capture_sites(spec.pretrained_sae.origin_record, capture_config, bool(data_config.allow_mismatch))

    if data_config.stream:
        buffer, configs = open_model_stream(
            spec, capture_config, outputs.directory, distributed_context, device, console
        )
        return _build_trainers(spec, configs, buffer, distributed_context, device)

    assert outputs.directory is not None, "build_capture_config requires an output directory for a cache"
    cache_directory = outputs.directory.cache_path.absolute()
    cache = run_capture(cache_directory, capture_config, outputs.resume, distributed_context, device, console)
    try:
        buffer = open_data_buffer(cache, None, data_config, spec.pretrained_sae, distributed_context)
        return _build_trainers(spec, spec.configs, buffer, distributed_context, device)
    except UserError as error:
        retry_hint = f"The cache is kept: retry with --resume, or with --data {cache.name} and a new --out."
        raise UserError(error.problem, f"{error.remedy} {retry_hint}".strip()) from error


def _check_capture_sites(pretrained_origin: Origin, capture_config: CaptureConfig, allow_mismatch: bool) -> None:
    """Reject other sites than those of `--init` before the capture. Comparing the models needs their weights."""
    inputs = tuple(SiteOrigin(site=site) for site in capture_config.site)
    targets = tuple(SiteOrigin(site=site) for site in capture_config.target_site or ())
    check_data_origin(pretrained_origin, Origin(inputs, targets), "the capture", allow_mismatch)


def _build_trainers(
    spec: RunSpec,
    configs: Sequence[TrainConfig],
    buffer: ShuffleBuffer,
    distributed_context: DistributedContext,
    device: torch.device,
) -> list[Trainer]:
    if spec.settings.requires_target and not buffer.layout.is_transcoder:
        raise UserError("The config file describes a transcoder, but --data has no target.", "Pass --target too.")

    with distributed_context.propagate_errors():
        configs, buffers = assign_buffers(configs, buffer)
        resolved_configs = [_resolve_run_config(spec, *pair, device) for pair in zip(configs, buffers, strict=True)]
        model_layouts = [run_buffer.layout for run_buffer in buffers]
        check_memory(resolved_configs, buffer.layout, device, distributed_context.world_size, model_layouts)

    # Initialization exchanges weights between ranks, so a mismatch in their shapes must be caught first.
    for config in resolved_configs:
        signature = build_training_signature(config, pretrained_sae=None)
        distributed_context.check_equal_across_ranks(signature, RANK_MISMATCH_REMEDY)

    return [
        Trainer(run_buffer, config, spec.pretrained_sae, distributed_context)
        for config, run_buffer in zip(resolved_configs, buffers, strict=True)
    ]


def _resolve_run_config(
    spec: RunSpec, config: TrainConfig, buffer: ShuffleBuffer, device: torch.device
) -> ResolvedConfig:
    """Fill in every default. Fine-tuning keeps the L0 of the pretrained SAE unless the user set the sparsity."""
    pretrained_sae = spec.pretrained_sae
    if pretrained_sae is not None:
        check_data_compatible(pretrained_sae, buffer, bool(config.allow_mismatch))
        if config.l0 is None and config.coefficient is None:
            config = replace(config, l0=infer_target_l0(pretrained_sae, buffer))
    resolved_config = resolve_config(config, buffer, device, pretrained_sae, spec.settings.options)
    # A run that only fine-tunes on KL takes no step, so its schedule is that of the default `samples`, and is unused.
    return replace(resolved_config, samples=0) if config.samples == 0 else resolved_config
