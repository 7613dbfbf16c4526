"""A Numba type for vectors of `LANE_COUNT` numbers, for the short loops that LLVM does not vectorize by itself.

The operations are portable LLVM IR, which is split into the registers that the processor has. `+`, `-` and `*` apply
to float32 vectors, and `>>` to integer vectors. `<=` and `>=` return a uint32 whose bit `i` is the result in lane `i`.
The right operand may be a scalar.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANE_COUNT = 32

_INT32 = ir.IntType(32)


class Vector(types.Type):
    """The type of `LANE_COUNT` values of the Numba type `dtype`."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(name=f"Vector({dtype})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, model_manager: Any, vector_type: Vector) -> None:
        element_type = model_manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(model_manager, vector_type, ir.VectorType(element_type, LANE_COUNT))


@intrinsic
def load_vector(typing_context: Any, array: Any, index: Any) -> tuple[Any, Any]:
    """Return the elements of a C-contiguous `array` from `index` on. That integer or tuple is not checked."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_emit_pointer(context, builder, signature, arguments), align=1)

    return Vector(array.dtype)(array, index), generate_code


@intrinsic
def store_vector(typing_context: Any, array: Any, index: Any, vector: Any) -> tuple[Any, Any]:
    """Write an integer `vector` where `load_vector` would read, converted to the type of `array`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        convert = builder.trunc if array.dtype.bitwidth < vector.dtype.bitwidth else builder.sext
        stored_vector = convert(arguments[2], context.get_value_type(Vector(array.dtype)))
        builder.store(stored_vector, _emit_pointer(context, builder, signature, arguments), align=1)
        return context.get_dummy_value()

    return types.void(array, index, vector), generate_code


@intrinsic
def convert_to_float(typing_context: Any, vector: Any) -> tuple[Any, Any]:
    """Return an integer `vector` as float32."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.sitofp(arguments[0], context.get_value_type(signature.return_type))

    return Vector(types.float32)(vector), generate_code


@intrinsic
def compute_maximum(typing_context: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """Return the larger of two integer vectors in each lane."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.icmp_signed(">", *arguments), *arguments)

    return a(a, b), generate_code


@intrinsic
def reduce_max(typing_context: Any, vector: Any) -> tuple[Any, Any]:
    """Return the largest element of an int32 `vector`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function_type = ir.FunctionType(_INT32, [arguments[0].type])
        name = f"llvm.vector.reduce.smax.v{LANE_COUNT}i32"
        return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)

    return types.int32(vector), generate_code


@intrinsic
def count_set_bits(typing_context: Any, word: Any) -> tuple[Any, Any]:
    """Return the number of set bits of an integer, such as the result of a comparison."""
    return word(word), lambda context, builder, signature, arguments: builder.ctpop(arguments[0])


def _emit_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Emit the address of a vector, given an array and an index as the first two arguments."""
    array_type, index_type, *_ = signature.args
    array = context.make_array(array_type)(context, builder, arguments[0])
    is_tuple = isinstance(index_type, types.BaseTuple)
    index_values = cgutils.unpack_tuple(builder, arguments[1]) if is_tuple else [arguments[1]]
    typed_indices = zip(index_values, index_type if is_tuple else [index_type], strict=True)
    indices = [context.cast(builder, value, value_type, types.intp) for value, value_type in typed_indices]
    pointer = cgutils.get_item_pointer(context, builder, array_type, array, indices)
    return builder.bitcast(pointer, context.get_value_type(Vector(array_type.dtype)).as_pointer())


def _emit_comparison(builder: Any, symbol: str, a: Any, b: Any) -> Any:
    compare = builder.icmp_signed if isinstance(a.type.element, ir.IntType) else builder.fcmp_ordered
    return builder.bitcast(compare(symbol, a, b), _INT32)


def _define_operator(python_operator: Any, emit: Callable[[Any, Any, Any], Any], result_type: Any = None) -> None:
    """Implement `python_operator` for a vector on the left by `emit(builder, a, b)`, which gets two vectors."""

    @intrinsic
    def apply_operator(typing_context: Any, a: Any, b: Any) -> tuple[Any, Any]:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            left, right = arguments
            if not isinstance(b, Vector):
                scalar = context.cast(builder, right, b, a.dtype)
                first_lane = builder.insert_element(left, scalar, _INT32(0))
                right = builder.shuffle_vector(first_lane, first_lane, ir.VectorType(_INT32, LANE_COUNT)(None))
            return emit(builder, left, right)

        return (result_type or a)(a, b), generate_code

    @overload(python_operator)
    def select_implementation(a, b):  # type: ignore[no-untyped-def]  # Numba compares annotations with the lambda's.
        return (lambda a, b: apply_operator(a, b)) if isinstance(a, Vector) else None


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.rshift, ir.IRBuilder.ashr)
_define_operator(operator.le, lambda builder, a, b: _emit_comparison(builder, "<=", a, b), types.uint32)
_define_operator(operator.ge, lambda builder, a, b: _emit_comparison(builder, ">=", a, b), types.uint32)
