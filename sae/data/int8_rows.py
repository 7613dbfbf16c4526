"""The int8 encoding of a cache shard's activations.

    x[i, j] = centre[j] + scale[j] * step[i, j // GROUP_SIZE] * code[i, j]

The statistics of each column are medians, so attention-sink rows do not affect them. They bring massive dimensions to
the size of the others. The step of each group of columns then adapts to the row, so no value is clipped, and the
squared error is at most about GROUP_SIZE / (12 * 127^2) = 0.0003 of the group's squared norm.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

GROUP_SIZE = 64
MAX_CODE = 127
STATISTICS_DTYPE = torch.bfloat16
MAX_STATISTICS_ROWS = 1024
BLOCK_ELEMENTS = 2**18
"""Rows are converted in blocks of about this size, whose temporaries stay in the CPU's cache."""


def get_packed_width(width: int) -> int:
    """Return the bytes per row: the steps, and then the codes, padded so that the next row's steps are aligned."""
    return _get_step_bytes(width) + width + width % STATISTICS_DTYPE.itemsize


def compute_column_statistics(rows: Tensor) -> Tensor:
    """Return the centre and the scale of each column of `rows`, [2, width]."""
    generator = torch.Generator().manual_seed(0)
    # A random sample, because a constant stride could select only the first position of each sequence.
    sample = rows[torch.randperm(len(rows), generator=generator)[:MAX_STATISTICS_ROWS]].float()
    sample = sample.nan_to_num(0, 0, 0).T.contiguous()
    centre = sample.median(dim=1).values
    deviations = (sample - centre[:, None]).abs().median(dim=1).values
    # Only large columns are scaled, because a sparse column has a deviation of zero.
    typical_deviation = deviations.median()
    scale = (deviations / typical_deviation).clamp_min(1) if typical_deviation > 0 else torch.ones_like(centre)
    return torch.stack([centre, scale]).to(STATISTICS_DTYPE)


def quantize_rows(rows: Tensor, statistics: Tensor) -> Tensor:
    """Encode `rows`, [rows, width], as uint8, [rows, get_packed_width(width)]. Non-finite rows stay non-finite."""
    width = rows.shape[1]
    centre, scale = statistics.float()
    packed_rows = torch.zeros(len(rows), get_packed_width(width), dtype=torch.uint8)
    block_size = math.ceil(BLOCK_ELEMENTS / width)
    for block, packed_block in zip(rows.split(block_size), packed_rows.split(block_size), strict=True):
        steps, codes = _split_packed_rows(packed_block, width)
        groups = _split_groups((block - centre).div_(scale))
        steps.copy_(groups.abs().amax(dim=2) / MAX_CODE)
        # A step of zero, NaN or infinity gives NaN here.
        groups.div_(steps[:, :, None]).nan_to_num_(0).round_().clamp_(-MAX_CODE, MAX_CODE)
        codes.copy_(groups.flatten(1)[:, :width])
    return packed_rows


def dequantize_rows(packed_rows: Tensor, statistics: Tensor, out: Tensor) -> None:
    """Decode the result of `quantize_rows` into `out`, [rows, width]."""
    width = out.shape[1]
    centre, scale = statistics.float()
    block_size = math.ceil(BLOCK_ELEMENTS / width)
    for packed_block, out_block in zip(packed_rows.split(block_size), out.split(block_size), strict=True):
        steps, codes = _split_packed_rows(packed_block, width)
        values = _split_groups(codes.float()).mul_(steps.float()[:, :, None]).flatten(1)[:, :width]
        out_block.copy_(torch.addcmul(centre, values, scale, out=values))


def _get_step_bytes(width: int) -> int:
    return math.ceil(width / GROUP_SIZE) * STATISTICS_DTYPE.itemsize


def _split_packed_rows(packed_rows: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Return views of the steps, [rows, groups], and of the codes, [rows, width]."""
    step_bytes = _get_step_bytes(width)
    steps = packed_rows[:, :step_bytes].view(STATISTICS_DTYPE)
    codes = packed_rows[:, step_bytes : step_bytes + width].view(torch.int8)
    return steps, codes


def _split_groups(rows: Tensor) -> Tensor:
    """Reshape [rows, width] to [rows, groups, GROUP_SIZE], padding with zeros."""
    padding = -rows.shape[1] % GROUP_SIZE
    padded_rows = pad(rows, (0, padding)) if padding else rows
    return padded_rows.unflatten(1, (-1, GROUP_SIZE))
