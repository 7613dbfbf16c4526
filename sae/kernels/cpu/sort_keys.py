"""Integer sort keys for float32 values. Integer comparisons vectorize, and give NaN a defined rank.

A short key is the upper 16 bits of a key. Truncation is monotonic: `a <= b` implies `short_key(a) <= short_key(b)`.
"""

from typing import Any

from numba import types
from numba.extending import intrinsic

from sae.kernels.cpu.simd import Vector

SHORT_KEY_SHIFT = 16
MIN_KEY = -(2**31)
MAX_KEY = 2**31 - 1
MIN_SHORT_KEY = -(2**15)
MAX_SHORT_KEY = 2**15 - 1

MAGNITUDE_MASK = 0x7FFFFFFF
"""All bits of a float32 except the sign."""


@intrinsic
def to_sort_key(typing_context: Any, value: Any) -> tuple[Any, Any]:
    """Return an int32 that sorts in the same order as the float32 `value`, with NaN largest. It may be a vector."""
    is_vector = isinstance(value, Vector)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (number,) = arguments
        key_type = context.get_value_type(signature.return_type)
        bits = builder.bitcast(number, key_type)
        # Flip the magnitude bits of a negative number.
        sign_mask = builder.ashr(bits, key_type(31))
        key = builder.xor(bits, builder.and_(sign_mask, key_type(MAGNITUDE_MASK)))
        return builder.select(builder.fcmp_ordered("==", number, number), key, key_type(MAX_KEY))

    return (Vector(types.int32)(value) if is_vector else types.int32(types.float32)), generate_code
