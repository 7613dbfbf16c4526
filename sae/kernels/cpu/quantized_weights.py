"""The int8 copy of an encoder weight, cached during training.

Quantizing reads the whole float32 weight, but a row-wise step changes only some rows. Its kernel therefore requantizes
those rows in the cached copy. Any in-place torch operation on the weight, as in resampling or in loading a checkpoint,
increments the tensor's version counter, and the next selection then quantizes all rows again. So does an Adam
step, after which the cache serves only the repeated selections of pursuit.
"""

from typing import NamedTuple

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sae.kernels.cpu.avx_matmul import MAX_WEIGHT_MAGNITUDE
from sae.kernels.cpu.int8_kernels import GROUP_SIZE
from sae.kernels.cpu.quantization import QuantizedMatrix, get_dithers, quantize_rows


class _CacheEntry(NamedTuple):
    quantized_weight: QuantizedMatrix
    version: int
    """The weight's version counter when it was quantized."""


_cache = WeakIdKeyDictionary()
"""Maps each weight for which caching is enabled to a `_CacheEntry`, or to None if no selection has used it."""


def enable_caching(weight: Tensor) -> None:
    """Keep the int8 copy of this tensor object, but not of its views, from its next selection on."""
    _cache.setdefault(weight, None)


def get_cached_copy(weight: Tensor) -> QuantizedMatrix | None:
    """Return the cached copy of `weight` if it is current. A kernel that writes to `weight` must also update it."""
    entry = _cache.get(weight)
    if entry is None or entry.version != weight._version:
        return None
    return entry.quantized_weight


def get_quantized_weight(weight: Tensor) -> QuantizedMatrix:
    """Return the int8 copy of `weight`, `[latents, width]`: the cached one if it is current, or else a new one."""
    quantized_weight = get_cached_copy(weight)
    if quantized_weight is None:
        x_dither, weight_dither = get_dithers(weight.shape[1])
        quantized_weight = quantize_rows(weight, MAX_WEIGHT_MAGNITUDE, GROUP_SIZE, weight_dither, x_dither)
        if weight in _cache:
            _cache[weight] = _CacheEntry(quantized_weight, weight._version)
    return quantized_weight
