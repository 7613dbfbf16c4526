"""The buffer of a run with `stream`, and the defaults of its length, its reuse and its buffer size."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from sae.config.schemas import CaptureConfig, TrainConfig
from sae.data.buffer import open_buffer
from sae.data.dataset import Activations
from sae.data.eval_split import check_split_size, get_default_eval_count
from sae.data.replay_buffer import DATA_NAME, ROW_DTYPE, ReplayBuffer, ReplayPlan
from sae.data.shuffle_buffer import ShuffleBuffer
from sae.errors import UserError
from sae.formats.checkpoint import list_checkpoints
from sae.layout import Layout
from sae.origin import Origin, SiteOrigin
from sae.runs.capture_stream import CaptureStream
from sae.runs.resume_signature import Signature, is_legacy_capture, read_resume_record
from sae.runs.run_directory import RunDirectory
from sae.runs.run_spec import RunSpec
from sae.runs.set_setup import assign_buffers
from sae.runs.stored_defaults import apply_stored_stream_settings
from sae.training.memory_estimate import GIB, estimate_peak_bytes, get_available_bytes
from sae.training.resolved_config import ResolvedConfig, resolve_config
from sae.utils.console import ConsoleOutput
from sae.utils.distributed import DistributedContext

DEFAULT_PASS_COUNT = 8
"""How often each row is used. In one window of GPT-2, eight passes match three times the rows, and four do not."""
MIN_DEFAULT_SAMPLES = 2**18
MIN_BUFFER_ROWS = 2**14
MAX_BUFFER_ROWS = 2**23
MAX_HOST_BUFFER_BYTES = 2**30
"""Resuming computes the buffer's rows again, which for this size takes a CPU a few minutes."""
MAX_HOST_BUFFER_ROWS = 2**19
GPU_MEMORY_FRACTION = 1 / 2
"""The buffer's share of the memory that the model's weights and training leave. Forward passes need the rest."""
HOST_MEMORY_FRACTION = 1 / 4
PLACEHOLDER_ROWS = 2**8


def open_model_stream(
    spec: RunSpec,
    capture_config: CaptureConfig,
    directory: RunDirectory | None,
    distributed_context: DistributedContext,
    device: torch.device,
    console: ConsoleOutput,
) -> tuple[ShuffleBuffer, list[TrainConfig]]:
    """Load the model. Return the buffer, and the configs of `spec` with `samples` and `buffer_rows` resolved."""
    _check_streamable(spec, capture_config)
    is_legacy = directory is not None and is_legacy_capture(directory.record_path)
    source = CaptureStream(capture_config, distributed_context, device, is_legacy)
    if is_legacy:
        return _open_legacy_stream(source, capture_config, spec.configs)

    # All ranks follow the main process, so that they make the same collective calls.
    with distributed_context.propagate_errors():
        local_signature = _read_signature_with_progress(directory)
    stored_signature = distributed_context.all_gather_json(local_signature)[0]
    has_progress = stored_signature is not None
    if has_progress:
        spec = apply_stored_stream_settings(spec, stored_signature)

    config = spec.configs[0]
    eval_rows = config.eval_rows or get_default_eval_count(config.samples or capture_config.tokens or 0)
    row_limits = [capture_config.tokens, config.samples and config.samples + eval_rows]
    row_count = min(limit for limit in row_limits if limit)
    storage_device = device if device.type == "cuda" else torch.device("cpu")
    buffer_rows = config.buffer_rows
    if buffer_rows is None:
        estimated_configs, model_layouts = _estimate_configs(spec, source.layout, row_count, device)
        default_rows = compute_default_buffer_rows(
            estimated_configs, source.layout, device, distributed_context, model_layouts
        )
        buffer_rows = min(row_count, default_rows)
    with distributed_context.propagate_errors():
        _check_buffer_fits(min(row_count, buffer_rows), source.layout, storage_device)

    # With progress, the trainers' initial state is overwritten or unused, so a few rows suffice to construct them.
    first_window_rows = min(row_count, max(buffer_rows, 2 * (config.eval_rows or 0)))
    requested_count = PLACEHOLDER_ROWS if has_progress else first_window_rows
    window = source.read_window(requested_count)
    if window is None:
        raise UserError("The text produced no tokens to train on.", "Pass longer text, or see --keep-special.")
    if not has_progress:
        eval_rows = config.eval_rows or min(eval_rows, get_default_eval_count(window.row_count))
        check_split_size(DATA_NAME, window.row_count, eval_rows)
        if window.row_count < requested_count:
            row_count = window.row_count
            if capture_config.tokens:
                console.warn(f"The text ended after {row_count:,} of the {capture_config.tokens:,} requested tokens.")

    if config.samples and not capture_config.tokens:
        # `sae eval --dataset` skips this many rows. The last window is rounded up to a whole batch of the model.
        token_count = config.samples + eval_rows + source.max_batch_rows
        source.origin = source.origin.map_sites(lambda site: replace(site, token_count=token_count))

    training_rows = min(row_count - eval_rows, config.samples or row_count)
    samples = config.samples or max(MIN_DEFAULT_SAMPLES, DEFAULT_PASS_COUNT * training_rows)
    plan = ReplayPlan(
        window_rows=min(buffer_rows, row_count), eval_rows=eval_rows, training_rows=training_rows, samples=samples
    )
    buffer = ReplayBuffer(source, plan, window, storage_device, console, is_placeholder=has_progress)
    if config.samples == 0:  # The run only fine-tunes on KL.
        samples = 0
    return buffer, [replace(config, samples=samples, buffer_rows=buffer_rows) for config in spec.configs]


def compute_default_buffer_rows(
    configs: Sequence[ResolvedConfig],
    layout: Layout,
    device: torch.device,
    distributed_context: DistributedContext,
    model_layouts: Sequence[Layout] | None = None,
) -> int:
    """Return the buffer size that fits on every rank. It is a power of two, so it rarely varies with free memory."""
    world_size = distributed_context.world_size
    free_bytes = get_available_bytes(device) - estimate_peak_bytes(configs, layout, device, world_size, model_layouts)
    row_bytes = ROW_DTYPE.itemsize * sum(layout.sites)
    if device.type == "cuda":
        row_count = min(MAX_BUFFER_ROWS, GPU_MEMORY_FRACTION * free_bytes / row_bytes)
    else:
        byte_count = min(MAX_HOST_BUFFER_BYTES, HOST_MEMORY_FRACTION * free_bytes / world_size)
        row_count = min(MAX_HOST_BUFFER_ROWS, byte_count / row_bytes)
    local_rows = 2 ** math.floor(math.log2(max(MIN_BUFFER_ROWS, row_count)))
    return min(distributed_context.all_gather_json(local_rows))


def _check_buffer_fits(row_count: int, layout: Layout, device: torch.device) -> None:
    required_bytes = row_count * ROW_DTYPE.itemsize * sum(layout.sites)
    available_bytes = get_available_bytes(device)
    if required_bytes > available_bytes:
        raise UserError(
            f"A buffer of {row_count:,} rows needs {required_bytes / GIB:,.1f} GiB, "
            f"but {device} has {available_bytes / GIB:,.1f} GiB available.",
            "Lower --buffer-rows. A resumed run keeps its buffer size, and needs a device with enough memory.",
        )


def _check_streamable(spec: RunSpec, capture_config: CaptureConfig) -> None:
    if not capture_config.tokens and not spec.configs[0].samples:
        raise UserError(
            "The learning rate schedule of a streamed run needs the run's length.", "Pass --tokens or --samples."
        )
    if capture_config.dtype == "int8":
        raise UserError("--dtype int8 applies to a cache, and --stream stores none.", "Pass only one of them.")
    if spec.pretrained_sae is not None and any(site.centred for site in spec.pretrained_sae.origin_record.sites):
        raise UserError("The --init SAE reads centred activations, which only a cache provides.", "Omit --stream.")


def _read_signature_with_progress(directory: RunDirectory | None) -> Signature | None:
    """Return the signature of the run in `directory`, if it has a checkpoint or has finished."""
    record = None if directory is None else read_resume_record(directory.record_path)
    if directory is None or record is None:
        return None
    return record.signature if record.errors is not None or list_checkpoints(directory.path) else None


def _estimate_configs(
    spec: RunSpec, layout: Layout, row_count: int, device: torch.device
) -> tuple[list[ResolvedConfig], list[Layout]]:
    """Return each SAE's layout and its config, resolved approximately for a stream of `row_count` rows."""
    zeros = torch.zeros(()).expand(PLACEHOLDER_ROWS, sum(layout.sites))
    origin = Origin((SiteOrigin(),) * len(layout.inputs), (SiteOrigin(),) * len(layout.targets))
    buffer = open_buffer(Activations.from_arrays([zeros], DATA_NAME, origin, layout), eval_rows=None)
    configs = [replace(config, samples=config.samples or DEFAULT_PASS_COUNT * row_count) for config in spec.configs]
    configs, buffers = assign_buffers(configs, buffer)
    resolved_configs = [
        resolve_config(config, run_buffer, device, spec.pretrained_sae, spec.settings.options)
        for config, run_buffer in zip(configs, buffers, strict=True)
    ]
    return resolved_configs, [run_buffer.layout for run_buffer in buffers]


def _open_legacy_stream(
    source: CaptureStream, capture_config: CaptureConfig, configs: Sequence[TrainConfig]
) -> tuple[ShuffleBuffer, list[TrainConfig]]:
    """Open the stream of a run that release 0.5 started. By default it uses once each token that is not held out."""
    buffer = open_buffer(source.open_batch_stream(), configs[0].eval_rows, source.origin, source.layout)
    samples = configs[0].samples
    # Text that ends within the first fill of the buffer is kept in memory and reused, so the usual default applies.
    if samples is None and buffer.is_streaming and capture_config.tokens:
        samples = capture_config.tokens - buffer.eval_row_count
    return buffer, [replace(config, samples=samples) for config in configs]
