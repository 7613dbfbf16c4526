"""An int8 matmul tile for x86 processors that have AVX2 or AVX-512, but no VNNI dot product instruction.

`vpmaddubsw` multiplies two vectors of bytes and adds adjacent products, giving int16 sums. Libraries widen these to
int32 immediately, which halves the throughput. This kernel accumulates them in int16 over `CHUNK_WIDTH` dimensions,
for four times the multiplications per cycle of float32. An intermediate sum may wrap around, but the limits below
guarantee that the final sum of a chunk is in range, so the result is exact.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sae.kernels.cpu.jit import Array, jit_function

CHUNK_WIDTH = 128
"""Input dimensions that are accumulated in int16 before widening to int32."""

TILE_ROWS = 6
TILE_LATENTS = 32

# `vpmaddubsw` saturates above 32,767. With x offset to at most 255, a pair of products is at most 2 * 255 * 64.
MAX_X_MAGNITUDE = 127
MAX_WEIGHT_MAGNITUDE = 64

MAX_CHUNK_NORM = math.sqrt(32767)
"""If no chunk of either operand has a larger L2 norm, then by Cauchy-Schwarz the sum of a chunk fits in int16."""

UNSIGNED_OFFSET = 128
"""`vpmaddubsw` takes its first operand unsigned, so x is passed as `x + UNSIGNED_OFFSET`."""

_GROUP_WIDTH = 4
"""Consecutive int8 dimensions that share one 32-bit lane."""
_GROUPS_PER_CHUNK = CHUNK_WIDTH // _GROUP_WIDTH
_CACHE_LINE_BYTES = 64
_VECTORS_PER_PASS = 2
"""With `TILE_ROWS`, this makes 12 accumulators, which leaves four of AVX2's 16 registers for the operands."""

_INTRINSIC_NAMES = {
    32: ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
    64: ("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
}
"""LLVM's names of `vpmaddubsw` and `vpmaddwd`, by the size of a vector in bytes."""

_INT8 = ir.IntType(8)
_INT32 = ir.IntType(32)


@jit_function
def pack_weight_tile(weight: Array) -> tuple[Array, Array]:
    """Rearrange int8 `weight`, `[TILE_LATENTS, width]`, for `multiply_tile`. `width` is a multiple of `CHUNK_WIDTH`.

    Returns:
        packed_weight: `[width / 4, TILE_LATENTS]`, int32. Each element holds four consecutive dimensions of a latent.
        initial_sums: `[width / CHUNK_WIDTH, 2 * TILE_LATENTS]`, int16. The initial value of each accumulator lane in
            each chunk: `-UNSIGNED_OFFSET` times the sum of the lane's weights, which cancels the offset of x.
    """
    groups = weight.view(np.int32)
    # A vector that straddles two cache lines takes two loads.
    storage = np.empty(groups.size + _CACHE_LINE_BYTES // _GROUP_WIDTH, np.int32)
    start = -np.int64(storage.ctypes.data) % _CACHE_LINE_BYTES // _GROUP_WIDTH
    packed_weight = storage[start : start + groups.size].reshape(groups.shape[1], TILE_LATENTS)
    for group in range(groups.shape[1]):
        for latent in range(TILE_LATENTS):
            packed_weight[group, latent] = groups[latent, group]

    packed_bytes = packed_weight.view(np.int8)
    initial_sums = np.zeros((weight.shape[1] // CHUNK_WIDTH, 2 * TILE_LATENTS), np.int16)
    for group in range(len(packed_bytes)):
        chunk_sums = initial_sums[group // _GROUPS_PER_CHUNK]
        group_bytes = packed_bytes[group]
        for lane in range(2 * TILE_LATENTS):
            chunk_sums[lane] -= UNSIGNED_OFFSET * (group_bytes[2 * lane] + group_bytes[2 * lane + 1])
    return packed_weight, initial_sums


@intrinsic
def multiply_tile(typing_context: Any, x: Any, packed_weight: Any, initial_sums: Any, out: Any) -> tuple[Any, Any]:
    """Compute `out[:TILE_ROWS, :TILE_LATENTS] = (x[:TILE_ROWS] - UNSIGNED_OFFSET) @ weight.T`.

    Reads   x [>= TILE_ROWS, width]: uint8
            packed_weight, initial_sums: the result of `pack_weight_tile(weight)`
    Writes  out [>= TILE_ROWS, >= TILE_LATENTS]: int32

    The accumulators stay in registers for a whole chunk.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        arrays = [
            context.make_array(array_type)(context, builder, argument)
            for array_type, argument in zip(signature.args, arguments, strict=True)
        ]
        _, _, cpu_features = context.codegen().magic_tuple()
        vector_bytes = 64 if "+avx512bw" in cpu_features else 32
        _emit_tile(builder, vector_bytes, *arrays)
        return context.get_dummy_value()

    return types.void(x, packed_weight, initial_sums, out), generate_code


def _emit_tile(builder: Any, vector_bytes: int, x: Any, packed_weight: Any, initial_sums: Any, out: Any) -> None:
    """Emit the LLVM IR of `multiply_tile`: one pass over `x` for every `_VECTORS_PER_PASS` vectors of latents."""
    vector_offsets = range(0, TILE_LATENTS * _GROUP_WIDTH, vector_bytes)
    for first_vector in range(0, len(vector_offsets), _VECTORS_PER_PASS):
        byte_offsets = vector_offsets[first_vector : first_vector + _VECTORS_PER_PASS]
        _emit_pass(builder, vector_bytes, byte_offsets, x, packed_weight, initial_sums, out)


def _emit_pass(
    builder: Any, vector_bytes: int, byte_offsets: range, x: Any, packed_weight: Any, initial_sums: Any, out: Any
) -> None:
    """Emit the products of all tile rows with the vectors of latents at `byte_offsets`.

    Python loops are unrolled; `cgutils.for_range` emits a run-time loop.
    """
    intp = cgutils.intp_t
    int8_vector = ir.VectorType(_INT8, vector_bytes)
    int16_vector = ir.VectorType(ir.IntType(16), vector_bytes // 2)
    int32_vector = ir.VectorType(_INT32, vector_bytes // 4)
    vpmaddubsw, vpmaddwd = _INTRINSIC_NAMES[vector_bytes]

    def get_pointer(array: Any, row: Any, byte_offset: Any, value_type: Any) -> Any:
        row_stride = builder.extract_value(array.strides, 0)
        offset = builder.add(builder.mul(row, row_stride), byte_offset)
        base_pointer = builder.bitcast(array.data, _INT8.as_pointer())
        return builder.bitcast(builder.gep(base_pointer, [offset]), value_type.as_pointer())

    def load_unaligned(array: Any, row: Any, byte_offset: Any, value_type: Any) -> Any:
        return builder.load(get_pointer(array, row, byte_offset, value_type), align=1)

    def call_intrinsic(name: str, result_type: Any, a: Any, b: Any) -> Any:
        function_type = ir.FunctionType(result_type, [a.type, b.type])
        function = cgutils.get_or_insert_function(builder.module, function_type, name)
        return builder.call(function, [a, b])

    # There is one accumulator for each tile row and each vector of latents, identified by its byte offset.
    positions = [(row, offset) for row in range(TILE_ROWS) for offset in byte_offsets]
    accumulators = {position: cgutils.alloca_once(builder, int16_vector) for position in positions}
    outputs = {(row, offset): get_pointer(out, intp(row), intp(offset), int32_vector) for row, offset in positions}
    zero_vector = int32_vector(None)
    for output in outputs.values():
        builder.store(zero_vector, output, align=4)

    chunk_count = builder.extract_value(initial_sums.shape, 0)
    with cgutils.for_range(builder, chunk_count) as chunk_loop:
        for (_, offset), accumulator in accumulators.items():
            builder.store(load_unaligned(initial_sums, chunk_loop.index, intp(offset), int16_vector), accumulator)

        with cgutils.for_range(builder, intp(_GROUPS_PER_CHUNK)) as group_loop:
            group = builder.add(builder.mul(chunk_loop.index, intp(_GROUPS_PER_CHUNK)), group_loop.index)
            weights = [load_unaligned(packed_weight, group, intp(offset), int8_vector) for offset in byte_offsets]
            for row in range(TILE_ROWS):
                # Broadcast four dimensions of this row to all lanes.
                x_group = load_unaligned(x, intp(row), builder.mul(group, intp(_GROUP_WIDTH)), _INT32)
                x_vector = builder.insert_element(zero_vector, x_group, _INT32(0))
                x_broadcast = builder.bitcast(builder.shuffle_vector(x_vector, x_vector, zero_vector), int8_vector)
                for offset, weight_vector in zip(byte_offsets, weights, strict=True):
                    accumulator = accumulators[row, offset]
                    pair_sums = call_intrinsic(vpmaddubsw, int16_vector, x_broadcast, weight_vector)
                    builder.store(builder.add(builder.load(accumulator), pair_sums), accumulator)

        # `vpmaddwd` with ones adds each latent's two int16 lanes into one int32.
        for position, output in outputs.items():
            chunk_sums = builder.load(accumulators[position])
            widened_sums = call_intrinsic(vpmaddwd, int32_vector, chunk_sums, int16_vector([1] * int16_vector.count))
            builder.store(builder.add(builder.load(output, align=4), widened_sums), output, align=4)
