"""The inner loops that the CPU kernels share.

Gathered rows lie far apart in memory, so they are read four at a time: four concurrent streams hide most of the
memory latency. The other operand, one vector, stays in L1 cache.
"""

from sae.kernels.cpu.jit import F32, Array, jit_function


@jit_function
def dot(a: Array, b: Array) -> F32:
    """Return `a @ b` for two float32 vectors."""
    total = F32(0)
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@jit_function
def add_scaled_rows(out: Array, matrix: Array, row_indices: Array, scales: Array, first_column: int = 0) -> None:
    """Compute `out += scales @ matrix[row_indices, first_column : first_column + len(out)]`."""
    unrolled_count = len(row_indices) // 4 * 4
    for entry in range(0, unrolled_count, 4):
        row0 = matrix[row_indices[entry], first_column:]
        row1 = matrix[row_indices[entry + 1], first_column:]
        row2 = matrix[row_indices[entry + 2], first_column:]
        row3 = matrix[row_indices[entry + 3], first_column:]
        scale0 = scales[entry]
        scale1 = scales[entry + 1]
        scale2 = scales[entry + 2]
        scale3 = scales[entry + 3]
        for i in range(len(out)):
            out[i] += scale0 * row0[i] + scale1 * row1[i] + scale2 * row2[i] + scale3 * row3[i]
    for entry in range(unrolled_count, len(row_indices)):
        row = matrix[row_indices[entry], first_column:]
        scale = scales[entry]
        for i in range(len(out)):
            out[i] += scale * row[i]


@jit_function
def dot_rows(out: Array, matrix: Array, row_indices: Array, vector: Array) -> None:
    """Compute `out[:] = matrix[row_indices] @ vector`.

    An incomplete last group repeats its last row instead of using a remainder loop. Every dot product then runs the
    same instructions, so its rounding does not depend on its position in `row_indices`.
    """
    last_entry = len(row_indices) - 1
    for entry0 in range(0, len(row_indices), 4):
        entry1 = min(entry0 + 1, last_entry)
        entry2 = min(entry0 + 2, last_entry)
        entry3 = min(entry0 + 3, last_entry)
        row0 = matrix[row_indices[entry0]]
        row1 = matrix[row_indices[entry1]]
        row2 = matrix[row_indices[entry2]]
        row3 = matrix[row_indices[entry3]]
        sum0 = sum1 = sum2 = sum3 = F32(0)
        for i in range(len(vector)):
            sum0 += row0[i] * vector[i]
            sum1 += row1[i] * vector[i]
            sum2 += row2[i] * vector[i]
            sum3 += row3[i] * vector[i]
        out[entry0] = sum0
        out[entry1] = sum1
        out[entry2] = sum2
        out[entry3] = sum3
