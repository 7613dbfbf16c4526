"""The GPU sampler of synthetic rows.

It uses the same random numbers as `sampler_numba`, and samples one level of the feature trees at a time.
"""

import math
from types import SimpleNamespace

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from sae.codes import Codes
from sae.data.synthetic import sampler_parameters
from sae.data.synthetic.sampler_parameters import (
    FACTOR_DRAW,
    MAGNITUDE_DRAW,
    NOISE_DRAW,
    SIBLING_DRAW,
    SamplerParameters,
)
from sae.kernels.gpu.jit import TritonKernel
from sae.kernels.gpu.sparse_decode import decode

# These two bound the memory of the rows that are generated together.
MAX_CHUNK_DRAWS = 2**28
MAX_CHUNK_ROWS = 2**16

TILE_ELEMENTS = 2048
MAX_TILE_ROWS = 256
MAX_TILE_COLUMNS = 128

# A Triton function can read a global only if it is a `tl.constexpr`.
FIRING_DRAW = tl.constexpr(sampler_parameters.FIRING_DRAW)
SPLITMIX_INCREMENT = tl.constexpr(sampler_parameters.SPLITMIX_INCREMENT)
SPLITMIX_MULTIPLIER_1 = tl.constexpr(sampler_parameters.SPLITMIX_MULTIPLIER_1)
SPLITMIX_MULTIPLIER_2 = tl.constexpr(sampler_parameters.SPLITMIX_MULTIPLIER_2)
UINT32_TO_RADIANS = tl.constexpr(2 * math.pi / 2**32)

DeviceParameters = SimpleNamespace
"""The fields of `SamplerParameters`, with device tensors in place of the arrays and of the key."""


def copy_parameters_to_device(parameters: SamplerParameters, device: torch.device) -> DeviceParameters:
    fields = parameters._asdict()
    fields["key"] = np.array([parameters.key]).view(np.int64)  # The kernels cast it back to uint64.
    for name, value in fields.items():
        if isinstance(value, np.ndarray):
            fields[name] = torch.tensor(value, device=device)
    return DeviceParameters(**fields)


def sample_rows(parameters: DeviceParameters, row_indices: Tensor) -> Tensor:
    """Generate the rows at `row_indices`, int64, [rows]. Returns float32, [rows, width], on the same device."""
    feature_count, width = parameters.directions.shape
    chunk_size = min(MAX_CHUNK_ROWS, max(1, MAX_CHUNK_DRAWS // feature_count))
    rows = row_indices.new_empty(len(row_indices), width, dtype=torch.float32)
    for chunk_rows, chunk_indices in zip(rows.split(chunk_size), row_indices.split(chunk_size), strict=True):
        codes = _sample_active_features(parameters, chunk_indices)
        chunk_rows.copy_(decode(codes, parameters.directions, parameters.bias))
        if parameters.noise_std:
            noise = _draw_random(parameters, chunk_indices, NOISE_DRAW, width)
            chunk_rows.add_(noise, alpha=parameters.noise_std)
    return rows


def _sample_active_features(parameters: DeviceParameters, row_indices: Tensor) -> Codes:
    """Return the values of the active features, [rows, features].

    Each level of the trees is three parallel vectors, with one entry for each active feature: `rows`, which indexes
    `row_indices`, `features` and `values`.
    """
    factors = _draw_random(parameters, row_indices, FACTOR_DRAW, len(parameters.loadings))
    firing_mask = _draw_firing(parameters, row_indices, factors, len(parameters.parentless_features))
    rows, score_indices = firing_mask.nonzero(as_tuple=True)
    features = parameters.parentless_features[score_indices]
    inherited_scales = factors.new_ones(len(rows))

    levels = []
    while True:
        deviates = _draw_random(parameters, row_indices[rows], MAGNITUDE_DRAW, 1, first_draws=features)[:, 0]
        magnitudes = parameters.magnitude_means[features] + parameters.magnitude_stds[features] * deviates
        values = (inherited_scales * magnitudes.clamp_min(0)).float()
        levels.append((rows, features, values))
        parent_entries = ((parameters.first_children[features] > 0) & (values > 0)).nonzero()[:, 0]
        if len(parent_entries) == 0:
            break
        rows, features, inherited_scales = _sample_children(
            parameters, row_indices, factors, rows[parent_entries], features[parent_entries], values[parent_entries]
        )

    rows, features, values = (torch.cat(vectors) for vectors in zip(*levels, strict=True))
    rows, order = rows.sort(stable=True)
    offsets = torch.searchsorted(rows, torch.arange(len(row_indices) + 1, device=rows.device))
    return Codes(offsets, features[order], values[order], (len(row_indices), len(parameters.directions)))


def _sample_children(
    parameters: DeviceParameters,
    row_indices: Tensor,
    factors: Tensor,
    parent_rows: Tensor,
    parent_features: Tensor,
    parent_values: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the rows, the features and the inherited scales of the children that fire, each [children]."""
    parent_row_indices = row_indices[parent_rows]
    first_children = parameters.first_children[parent_features]
    firing_mask = _draw_firing(
        parameters,
        parent_row_indices,
        factors[parent_rows],
        parameters.branching,
        first_draws=parameters.score_indices[first_children],
    )
    if parameters.exclusive:
        sibling_counts = firing_mask.sum(1).clamp_min(1)
        selected = _draw_random(
            parameters, parent_row_indices, SIBLING_DRAW, 1, first_draws=parent_features, upper_bounds=sibling_counts
        )
        firing_ranks = firing_mask.T.cumsum(0).T
        firing_mask &= firing_ranks == selected + 1
    if parameters.scaled:
        scales = parent_values / parameters.magnitude_means[parent_features]
    else:
        scales = torch.ones_like(parent_values)
    parent_entries, child_offsets = firing_mask.nonzero(as_tuple=True)
    return parent_rows[parent_entries], first_children[parent_entries] + child_offsets, scales[parent_entries]


def _draw_random(
    parameters: DeviceParameters,
    row_indices: Tensor,
    draw_type: int,
    draw_count: int,
    first_draws: Tensor | None = None,
    upper_bounds: Tensor | None = None,
) -> Tensor:
    """Return consecutive draws for each row, [rows, draw_count].

    Args:
        parameters: Provides the key.
        row_indices: [rows].
        draw_type: One of the draw types of `sampler_parameters`.
        draw_count: The number of draws for each row.
        first_draws: The index of each row's first draw, [rows]. The default is 0.
        upper_bounds: If given, [rows], the draws are integers in [0, bound). Otherwise they are from N(0, 1).
    """
    dtype = torch.float32 if upper_bounds is None else torch.int64
    out = row_indices.new_empty(len(row_indices), draw_count, dtype=dtype)
    grid, tile_shape = _get_grid_and_tile_shape(out)
    _random_kernel(
        grid, row_indices, parameters.key, first_draws, upper_bounds, out, *out.shape, draw_type, *tile_shape
    )
    return out


def _draw_firing(
    parameters: DeviceParameters,
    row_indices: Tensor,
    factors: Tensor,
    draw_count: int,
    first_draws: Tensor | None = None,
) -> Tensor:
    """Return which of `draw_count` consecutive features fire in each row, [rows, draw_count].

    `factors` is [rows, factors]. `first_draws`, [rows], is the score index of each row's first feature, by default 0.
    """
    out = row_indices.new_empty(len(row_indices), draw_count, dtype=torch.bool)
    grid, tile_shape = _get_grid_and_tile_shape(out)
    _firing_kernel(
        grid,
        row_indices,
        parameters.key,
        first_draws,
        factors,
        parameters.loadings,
        parameters.offsets,
        out,
        *out.shape,
        *parameters.loadings.shape,
        *tile_shape,
    )
    return out


def _get_grid_and_tile_shape(out: Tensor) -> tuple[tuple[int, int], tuple[int, int]]:
    row_count, column_count = out.shape
    tile_columns = min(MAX_TILE_COLUMNS, triton.next_power_of_2(max(1, column_count)))
    tile_rows = min(MAX_TILE_ROWS, TILE_ELEMENTS // tile_columns)
    grid = (triton.cdiv(row_count, tile_rows), triton.cdiv(column_count, tile_columns))
    return grid, (tile_rows, tile_columns)


@triton.jit
def _mix_bits(bits: tl.tensor) -> tl.tensor:
    """Apply SplitMix64's output function."""
    bits = (bits ^ (bits >> 30)) * SPLITMIX_MULTIPLIER_1
    bits = (bits ^ (bits >> 27)) * SPLITMIX_MULTIPLIER_2
    return bits ^ (bits >> 31)


@triton.jit
def _draw_tile_bits(
    row_indices_ptr: tl.tensor,
    key_ptr: tl.tensor,
    first_draws_ptr: tl.tensor,
    row_count: tl.tensor,
    DRAW_TYPE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's output rows and columns, and the draw index and 64 random bits of each element."""
    row = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    column = tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
    draw_index = column
    if first_draws_ptr is not None:
        draw_index = column + tl.load(first_draws_ptr + row, row < row_count, other=0)
    row_index = tl.load(row_indices_ptr + row, row < row_count, other=0).to(tl.uint64)
    row_key = _mix_bits(tl.load(key_ptr).to(tl.uint64, bitcast=True) + _mix_bits(row_index))
    counter = draw_index.to(tl.uint64) + (DRAW_TYPE << 32)
    return row, column, draw_index, _mix_bits(row_key + counter * SPLITMIX_INCREMENT)


@TritonKernel
def _random_kernel(
    row_indices_ptr: tl.tensor,
    key_ptr: tl.tensor,
    first_draws_ptr: tl.tensor,
    upper_bounds_ptr: tl.tensor,
    out_ptr: tl.tensor,
    row_count: tl.tensor,
    count: tl.tensor,
    DRAW_TYPE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    """The kernel of `_draw_random`. `count` is the number of draws for each row."""
    row, column, _, bits = _draw_tile_bits(
        row_indices_ptr, key_ptr, first_draws_ptr, row_count, DRAW_TYPE, TILE_ROWS, TILE_COLUMNS
    )
    if upper_bounds_ptr is None:
        # The Box-Muller transform. In float32, a uniform draw close to 1 would round to 1 before the logarithm.
        radial_uniform = ((bits >> 32).to(tl.float64) + 0.5) / 2**32
        angle = bits.to(tl.uint32).to(tl.float32) * UINT32_TO_RADIANS
        draws = tl.sqrt(-2 * tl.log(radial_uniform).to(tl.float32)) * tl.cos(angle)
    else:
        draws = bits % tl.load(upper_bounds_ptr + row, row < row_count, other=1).to(tl.uint64)
    tl.store(out_ptr + row * count + column, draws, (row < row_count) & (column < count))


@TritonKernel
def _firing_kernel(
    row_indices_ptr: tl.tensor,
    key_ptr: tl.tensor,
    first_draws_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    loadings_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    out_ptr: tl.tensor,
    row_count: tl.tensor,
    DRAW_COUNT: tl.constexpr,
    FACTOR_COUNT: tl.constexpr,
    FEATURE_COUNT: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    """The kernel of `_draw_firing`."""
    row, column, score_index, bits = _draw_tile_bits(
        row_indices_ptr, key_ptr, first_draws_ptr, row_count, FIRING_DRAW, TILE_ROWS, TILE_COLUMNS
    )
    row_mask = row < row_count
    feature_mask = score_index < FEATURE_COUNT
    score = tl.zeros([TILE_ROWS, TILE_COLUMNS], tl.float32) + tl.load(offsets_ptr + score_index, feature_mask, other=0)
    for factor_index in range(FACTOR_COUNT):
        factor = tl.load(factors_ptr + row * FACTOR_COUNT + factor_index, row_mask, other=0)
        score += factor * tl.load(loadings_ptr + factor_index * FEATURE_COUNT + score_index, feature_mask, other=0)
    # uniform < Phi(score), with both sides doubled.
    fires = (bits >> 32).to(tl.uint32).to(tl.float32) * 2**-31 < 1 + tl.erf(score * 2**-0.5)
    tl.store(out_ptr + row * DRAW_COUNT + column, fires, row_mask & (column < DRAW_COUNT))
