"""Vectorized searches among the sort keys of one row (see `sort_keys`), shared by the selection kernels."""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from sae.kernels.cpu.jit import Array, jit_function
from sae.kernels.cpu.simd import LANE_COUNT, count_set_bits, load_vector
from sae.kernels.cpu.sort_keys import MAX_KEY, MIN_KEY

ROWS_PER_BLOCK = 16
"""In a top-k kernel, the rows that share one allocation of scratch arrays."""


@jit_function
def find_kth_largest(keys: Array, k: int) -> np.int32:
    """Return the k-th largest of the int32 `keys`, of which there are at least `k`.

    This bisects on the value until exactly `k` keys reach the midpoint. On short arrays, vectorized counting is faster
    than quickselect, which mispredicts branches.
    """
    min_key = np.int32(MAX_KEY)
    max_key = np.int32(MIN_KEY)
    for i in range(len(keys)):
        min_key = min(min_key, keys[i])
        max_key = max(max_key, keys[i])

    lower_bound = np.int64(min_key)
    upper_bound = np.int64(max_key)
    reaching_count = len(keys)
    tail_start = len(keys) // LANE_COUNT * LANE_COUNT
    while reaching_count > k and lower_bound < upper_bound:
        midpoint = np.int32((lower_bound + upper_bound + 1) >> 1)
        count = 0
        for start in range(0, tail_start, LANE_COUNT):
            count += count_set_bits(load_vector(keys, start) >= midpoint)
        for i in range(tail_start, len(keys)):
            count += keys[np.uint64(i)] >= midpoint
        is_reached = count >= k
        lower_bound = np.int64(midpoint) if is_reached else lower_bound
        reaching_count = count if is_reached else reaching_count
        upper_bound = upper_bound if is_reached else np.int64(midpoint) - 1

    cutoff = np.int32(lower_bound)
    kth_key = np.int32(MAX_KEY)
    for i in range(len(keys)):
        kth_key = min(kth_key, keys[i] if keys[i] >= cutoff else np.int32(MAX_KEY))
    return kth_key


@jit_function
def append_set_bits(word: np.uint32, first_index: int, out: Array, count: int) -> int:
    """Write `first_index + i` for each set bit `i` of `word` to `out[count:]`, ascending. Return the new count."""
    bits = np.int64(word)
    while bits:
        out[count] = first_index + trailing_zeros(bits)
        bits &= bits - 1  # Clear the lowest set bit.
        count += 1
    return count


@jit_function
def merge_topk(candidates: Array, exact_values: Array, keys: Array, split: int, indices: Array, values: Array) -> None:
    """Write the `k` candidates with the largest keys to `indices` and `values`, both `[k]`, in latent order.

    `candidates[:split]` and `candidates[split:]` are each ascending. Ties go to the lower latent.
    """
    k = len(indices)
    kth_key = find_kth_largest(keys, k)
    remaining_ties = k
    for i in range(len(keys)):
        remaining_ties -= int(keys[i] > kth_key)

    # The comparisons are unpredictable, so they advance counters instead of branching.
    left = 0
    right = split
    selected_count = 0
    while selected_count < k:
        take_left = right == len(candidates) or (left < split and candidates[left] < candidates[right])
        position = left if take_left else right
        left += int(take_left)
        right += int(not take_left)
        indices[selected_count] = candidates[position]
        values[selected_count] = exact_values[position]
        selected_count += int(keys[position] > kth_key or (keys[position] == kth_key and remaining_ties > 0))
        remaining_ties -= int(keys[position] == kth_key)
