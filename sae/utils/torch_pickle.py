"""Loading of untrusted `.pt` files."""

from pathlib import Path
from typing import Any

import torch

MAX_UNCHECKED_BYTES = 2**20
"""A tensor up to this size may be larger than its storage, as a small expanded constant is."""


def load_torch_file(path: Path, mmap: bool = False) -> Any:
    """Load a file from `torch.save` onto the CPU without executing code from it."""
    contents = torch.load(path, map_location="cpu", mmap=mmap, weights_only=True)
    _check_storage_sizes(contents)
    return contents


def _check_storage_sizes(value: Any) -> None:
    """Reject tensors that are larger than their storage: with zero strides, a few bytes can declare any shape."""
    if isinstance(value, dict):
        for item in value.values():
            _check_storage_sizes(item)
    elif isinstance(value, torch.Tensor):
        storage_bytes = value.untyped_storage().nbytes()
        if value.nbytes > max(MAX_UNCHECKED_BYTES, storage_bytes):
            raise ValueError(f"it declares a tensor of shape {tuple(value.shape)} but stores {storage_bytes:,} bytes")
