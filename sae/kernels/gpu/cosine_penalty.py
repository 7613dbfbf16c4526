"""The absorption penalty's gradient and its row-wise update, in one launch.

`AbsorptionPenalty.apply_gradient` and `RowwiseRMSprop.apply_row_gradient` define the result.
"""

import triton.language as tl
from torch import Tensor

from sae.codes import Codes
from sae.kernels.gpu.fused_optimizer import ROWWISE_ELEMENTS_PER_WARP, compute_step_size, get_betas, get_row_tiling
from sae.kernels.gpu.jit import TritonKernel
from sae.kernels.optimizer import RowwiseRMSprop


def apply_cosine_penalty(
    optimizer: RowwiseRMSprop,
    children: Tensor,
    pairs: Codes,
    parent_rows: Tensor,
    margin: float,
    step_count: int,
    lr: float,
    enabled: Tensor | None,
) -> None:
    """Move unit-norm rows along the gradient of `sum(weight * softshrink(cosine, margin)^2)` over `pairs`.

    Args:
        optimizer: The optimizer of the decoder.
        children: [n]. Distinct rows of the decoder.
        pairs: [n, parents]. The weight of each pair of a child and a parent.
        parent_rows: [parents, width]. A copy, because a parent can also be a child.
        margin: Cosines of at most this magnitude are not penalized.
        step_count: The number of steps that this gradient represents.
        lr: The learning rate.
        enabled: A device flag. Nothing changes while it is false.
    """
    width = optimizer.weight.shape[1]
    padded_width, num_warps = get_row_tiling(width, ROWWISE_ELEMENTS_PER_WARP)
    state = (optimizer.weight, optimizer.low_precision_weight, optimizer.exp_avg_sq, optimizer.step_counts)
    inputs = (children, pairs.offsets, pairs.indices, pairs.values, parent_rows, enabled, float(lr))
    constants = (margin, step_count, *get_betas(optimizer)[1::2], width, padded_width)
    _cosine_penalty_kernel((len(children),), *state, *inputs, *constants, num_warps=num_warps)


@TritonKernel
def _cosine_penalty_kernel(
    weights: tl.tensor,
    low_precision_weights: tl.tensor,
    exp_avg_sqs: tl.tensor,
    step_counts: tl.tensor,
    children: tl.tensor,
    offsets: tl.tensor,
    parents: tl.tensor,
    pair_weights: tl.tensor,
    parent_rows: tl.tensor,
    enabled: tl.tensor,
    lr: tl.tensor,
    MARGIN: tl.constexpr,
    STEP_COUNT: tl.constexpr,
    BETA2: tl.constexpr,
    LOG_BETA2: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
) -> None:
    """One program updates one child, and writes nothing if all of its cosines are within the margin."""
    child = tl.load(children + tl.program_id(0))
    columns = tl.arange(0, PADDED_WIDTH)
    in_bounds = columns < WIDTH
    elements = child * WIDTH + columns
    weight = tl.load(weights + elements, in_bounds, other=0)
    exp_avg_sq = tl.load(exp_avg_sqs + child)
    step = tl.maximum(tl.load(step_counts + child), 1)

    gradient = tl.zeros([PADDED_WIDTH], tl.float32)
    for pair in range(tl.load(offsets + tl.program_id(0)), tl.load(offsets + tl.program_id(0) + 1)):
        parent = tl.load(parent_rows + tl.load(parents + pair) * WIDTH + columns, in_bounds, other=0)
        cosine = tl.sum(weight * parent)
        excess = cosine - tl.minimum(tl.maximum(cosine, -MARGIN), MARGIN)
        gradient += 2 * tl.load(pair_weights + pair) * excess * parent
    gradient -= tl.sum(gradient * weight) * weight
    mean_square = tl.sum(gradient * gradient) / WIDTH

    if enabled is not None:
        mean_square = tl.where(tl.load(enabled) != 0, mean_square, 0)
    if mean_square != 0:
        exp_avg_sq += STEP_COUNT * (1 - BETA2) * mean_square
        weight -= STEP_COUNT * compute_step_size(exp_avg_sq, step, lr, LOG_BETA2) * gradient
        weight *= 1 / tl.sqrt(tl.sum(weight * weight))
        tl.debug_barrier()  # every warp reads the second moment, and one writes it
        tl.store(exp_avg_sqs + child, exp_avg_sq)
        tl.store(weights + elements, weight, in_bounds)
        if low_precision_weights is not None:
            tl.store(low_precision_weights + elements, weight, in_bounds)
