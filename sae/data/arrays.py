"""Validation and conversion of the tensors and NumPy arrays that users pass as activations."""

import numpy as np
import torch
from torch import Tensor

from sae.errors import UserError

Array = Tensor | np.ndarray

NUMPY_FLOAT_TYPES = (np.float16, np.float32, np.float64)


def to_tensor(array: Array) -> Tensor:
    """Return `array` as a detached tensor, copying only if torch cannot share its memory."""
    if isinstance(array, Tensor):
        return array.detach()
    native_dtype = array.dtype.newbyteorder("=")
    return torch.from_numpy(np.require(array, native_dtype, ["C_CONTIGUOUS", "WRITEABLE", "ENSUREARRAY"]))


def get_torch_dtype(array: Array) -> torch.dtype:
    """Return the torch dtype of `array` without reading its elements."""
    return to_tensor(array[:0]).dtype


def is_float_array(array: object) -> bool:
    """Return whether `array` is a tensor or a NumPy array of a supported floating-point dtype."""
    if isinstance(array, Tensor):
        return array.is_floating_point()
    return isinstance(array, np.ndarray) and array.dtype.type in NUMPY_FLOAT_TYPES


def validate_activations(array: object, name: str, expected_width: int | None = None) -> Array:
    """Return `array` if it holds floats of shape [..., rows, width], and otherwise raise UserError.

    Args:
        array: The object to validate.
        name: What error messages call it.
        expected_width: The required size of the last dimension, if any.
    """
    if not isinstance(array, Tensor | np.ndarray):
        raise UserError(
            f"{name} has type {type(array).__name__}.", "Pass a tensor or NumPy array of shape [rows, width]."
        )
    if array.ndim < 2 or array.shape[-1] == 0:
        raise UserError(f"{name} has shape {tuple(array.shape)}.", "Pass activations of shape [rows, width].")
    if not is_float_array(array):
        raise UserError(f"{name} has dtype {array.dtype}.", "Pass activations as 16-, 32- or 64-bit floats.")
    if expected_width is not None and array.shape[-1] != expected_width:
        raise UserError(
            f"{name} has width {array.shape[-1]}, but the preceding rows have width {expected_width}.",
            "Pass the activations of a single site.",
        )
    return array
