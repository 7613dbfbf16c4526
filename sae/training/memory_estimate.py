"""An estimate of a run's peak memory, so that a run that cannot fit fails before it starts.

The public functions take `configs`, the SAEs that train together on one pass over the data, and `world_size`, the
number of ranks across which their latents are sharded. `layout` is that of a row of the data. `model_layouts` has the
layout of each SAE if they are the members of a set, and is otherwise None. All sizes are in bytes per rank.
"""

import bisect
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from sae.data.device_transfer import DEVICE_BUFFER_SIZE
from sae.data.shuffle_buffer import INITIALIZATION_SAMPLE_ROWS
from sae.errors import UserError
from sae.layout import Layout
from sae.models import get_architecture
from sae.training.initialization import BIAS_SAMPLE_COUNT
from sae.training.resolved_config import ResolvedConfig, get_layer_count, get_model_class
from sae.utils.host_memory import find_host_memory_limit

GIB = 2**30
FLOAT32_BYTES = 4
ADAM_BYTES_PER_WEIGHT = 12
"""A weight and its two Adam moments. On a GPU, the 16-bit first moment leaves room for the 16-bit weight copy."""
GPU_COPY_BYTES_PER_WEIGHT = 2
"""The row-wise optimizer's 16-bit copy of both matrices."""
CPU_COPY_BYTES_PER_WEIGHT = 1
"""The row-wise optimizer's int8 copy of the encoder."""
CUDA_RUNTIME_BYTES = GIB / 4
"""Compiled kernels and cuBLAS workspaces."""


def check_memory(
    configs: Sequence[ResolvedConfig],
    layout: Layout,
    device: torch.device,
    world_size: int = 1,
    model_layouts: Sequence[Layout] | None = None,
) -> None:
    """Raise `UserError`, with the largest `--latents` and `--batch` that would fit, if the runs do not fit."""
    available_bytes = get_available_bytes(device)
    required_bytes = estimate_peak_bytes(configs, layout, device, world_size, model_layouts)
    if required_bytes <= available_bytes:
        return

    def find_largest_fitting_value(setting_name: str) -> int:
        def estimate_with_limit(limit: int) -> float:
            limited_configs = [_limit_setting(config, setting_name, limit) for config in configs]
            return estimate_peak_bytes(limited_configs, layout, device, world_size, model_layouts)

        current_value = max(getattr(config, setting_name) for config in configs)
        return bisect.bisect(range(1, current_value), available_bytes, key=estimate_with_limit)

    suggestions = []
    max_latent_count = find_largest_fitting_value("latents")
    if max_latent_count > configs[0].l0:
        suggestions.append(f"--latents {max_latent_count}")
    max_batch_size = find_largest_fitting_value("batch")
    if max_batch_size > 0:
        suggestions.append(f"--batch {max_batch_size}")

    limit_name = None if device.type == "cuda" else find_host_memory_limit().name
    limit_description = f" under {limit_name}" if limit_name else ""
    total_latent_count = sum(config.latents for config in configs)
    raise UserError(
        f"{total_latent_count:,} latents of width {layout} in batches of {configs[0].batch:,} need "
        f"{required_bytes / GIB:,.1f} GiB, but {device} has {available_bytes / GIB:,.1f} GiB available"
        f"{limit_description}.",
        f"{' or '.join(suggestions)} would fit." if suggestions else "Free memory, or lower --latents and --batch.",
    )


def estimate_peak_bytes(
    configs: Sequence[ResolvedConfig],
    layout: Layout,
    device: torch.device,
    world_size: int = 1,
    model_layouts: Sequence[Layout] | None = None,
) -> float:
    """Estimate the peak on a GPU. Other devices can swap, so for them this counts only what every run needs."""
    local_configs = [replace(config, latents=math.ceil(config.latents / world_size)) for config in configs]
    local_models = list(zip(local_configs, model_layouts or [layout] * len(configs), strict=True))
    batch_size = min(configs[0].batch, configs[0].samples)
    row_bytes = FLOAT32_BYTES * sum(layout.sites)
    model_width = max(sum(model_layout.sites) for _, model_layout in local_models)
    model_row_bytes = FLOAT32_BYTES * model_width

    weight_bytes = sum(_get_weight_bytes(config, model_layout, device) for config, model_layout in local_models)
    if world_size > 1:
        # For a tied SAE, each rank selects latents from a temporary copy of the unsharded decoder.
        tied_latent_counts = [config.latents for config in configs if get_architecture(config.arch).TIED]
        output_width = max(sum(model_layout.outputs) for _, model_layout in local_models)
        weight_bytes += FLOAT32_BYTES * max(tied_latent_counts, default=0) * output_width
    if device.type != "cuda":
        return weight_bytes + 3 * batch_size * row_bytes

    # Each CUDA graph keeps its own memory pool, and one step at a time may run eagerly.
    bytes_by_step = [_estimate_step_bytes(config, batch_size, model_layout) for config, model_layout in local_models]
    step_bytes = sum(bytes_by_step) + max(bytes_by_step)

    max_latent_count = max(config.latents for config in local_configs)
    dense_temporary_bytes = 3 * model_row_bytes * max_latent_count  # A dense weight gradient, or resampling.
    whitening_bytes = 3 * model_row_bytes * (model_width + INITIALIZATION_SAMPLE_ROWS)
    bias_estimation_bytes = min(GIB, 2 * FLOAT32_BYTES * BIAS_SAMPLE_COUNT * max_latent_count)
    data_bytes = row_bytes * (3 * DEVICE_BUFFER_SIZE.get_row_count(batch_size, row_bytes) + 10 * batch_size)
    return (
        weight_bytes
        + step_bytes
        + dense_temporary_bytes
        + whitening_bytes
        + bias_estimation_bytes
        + data_bytes
        + CUDA_RUNTIME_BYTES
    )


def estimate_free_bytes(
    configs: Sequence[ResolvedConfig],
    layout: Layout,
    device: torch.device,
    world_size: int = 1,
    model_layouts: Sequence[Layout] | None = None,
) -> float:
    """Estimate the memory that stays unused at the peak, for runs whose weights are already allocated."""
    models = zip(configs, model_layouts or [layout] * len(configs), strict=True)
    allocated_bytes = sum(_get_weight_bytes(config, model_layout, device) for config, model_layout in models)
    peak_bytes = estimate_peak_bytes(configs, layout, device, world_size, model_layouts)
    return get_available_bytes(device) - peak_bytes + allocated_bytes / world_size


def get_available_bytes(device: torch.device) -> float:
    """Return the memory that PyTorch can still allocate on a GPU, or else the tightest limit on host memory."""
    if device.type == "cuda":
        free_bytes, _ = torch.cuda.mem_get_info(device)
        return free_bytes + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return find_host_memory_limit().available_bytes


def _get_weight_bytes(config: ResolvedConfig, layout: Layout, device: torch.device) -> int:
    """Return the size of the weight matrices with their optimizer state, stored gradients and low-precision copies."""
    sae_class = get_model_class(config)
    shapes = sae_class.get_weight_shapes(layout, config.latents * get_layer_count(config, layout))
    sizes = {name: math.prod(shape) for name, shape in shapes.items()}
    weight_count = sizes["w_dec"] + (0 if sae_class.TIED else sizes["w_enc"])
    if config.optimizer == "adam":
        matrix_bytes = ADAM_BYTES_PER_WEIGHT * weight_count
    elif device.type == "cuda":
        matrix_bytes = (FLOAT32_BYTES + GPU_COPY_BYTES_PER_WEIGHT) * weight_count
    else:
        matrix_bytes = FLOAT32_BYTES * weight_count + CPU_COPY_BYTES_PER_WEIGHT * sizes["w_enc"]
    if config.clip_grad or config.free_norms:
        matrix_bytes += FLOAT32_BYTES * weight_count  # The gradients.
    skip_bytes = ADAM_BYTES_PER_WEIGHT * sizes["w_skip"] if config.skip and not sae_class.TIED else 0
    return matrix_bytes + skip_bytes


def _estimate_step_bytes(config: ResolvedConfig, batch_size: int, layout: Layout) -> float:
    """Estimate the temporary tensors of one step on a GPU."""
    # Entries outnumber L0: the graph's capacity has headroom, some architectures select entries below their
    # threshold, and L0 can double before the controller responds.
    entries_per_active_latent = max(4, config.options.get("pursuit_rounds", 0) + 1)
    entry_count = batch_size * entries_per_active_latent * min(config.l0, config.latents)
    # A cross-layer transcoder reserves one copy of each layer's entries for every layer, at one layer's width.
    width = sum(layout.sites)
    layer_count = get_layer_count(config, layout)
    entry_bytes = entry_count * layer_count**2 * (100 + width / layer_count / 16)
    pre_activation_bytes = 2.2 * batch_size * config.latents  # 16-bit values and a selection mask.
    activation_bytes = 10 * FLOAT32_BYTES * batch_size * width
    return pre_activation_bytes + entry_bytes + activation_bytes


def _limit_setting(config: ResolvedConfig, setting_name: str, limit: int) -> ResolvedConfig:
    changes: dict[str, Any] = {setting_name: min(limit, getattr(config, setting_name))}
    return replace(config, **changes)
