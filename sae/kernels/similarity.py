"""Maximum inner product search, on the top-k kernel of the tensors' device."""

import torch
from torch import Tensor

from sae.kernels.backend import get_inference_backend


def find_topk_similar(queries: Tensor, keys: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Find the `k` keys that have the largest dot product with each query.

    Args:
        queries: `[query_count, width]`.
        keys: `[key_count, width]`.
        k: At most `key_count`.

    Returns:
        dot_products: `[query_count, k]`, descending within a row.
        key_indices: `[query_count, k]`, in the same order.
    """
    zero_bias = torch.zeros_like(keys[:, 0])
    codes = get_inference_backend(keys).select_topk(queries.contiguous(), keys, zero_bias, k)
    dot_products, order = codes.values.view(-1, k).sort(dim=1, descending=True, stable=True)
    return dot_products, codes.indices.view(-1, k).gather(1, order)
