"""Helpers for tests of the kernel backends."""

import pytest
import torch
from torch import Tensor

from sae.codes import Codes
from sae.kernels.cpu import prefilter
from sae.kernels.cpu.int8_kernels import Int8Kernel, run_avx_kernel, run_torch_kernel
from sae.kernels.optimizer import FactoredGradient

INT8_MATMULS: list[Int8Kernel] = [run_torch_kernel]
"""The int8 kernels that this processor can run."""
if torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512"):
    INT8_MATMULS.append(run_avx_kernel)


def make_factored_gradient(codes: Codes, source: Tensor) -> FactoredGradient:
    """Return the gradient `codes.T @ source` in factored form."""
    return FactoredGradient(codes, [(codes.values, source)])


def force_prefilter(monkeypatch: pytest.MonkeyPatch, matmul: Int8Kernel) -> None:
    """Make the CPU backend use the int8 prefilter with `matmul`, even on shapes for which it is slower."""
    monkeypatch.setattr(prefilter, "get_int8_kernel", lambda: matmul)
    monkeypatch.setattr(prefilter, "is_prefilter_faster", lambda *shape: True)


KERNEL_SHAPES = [(1, 1, 1), (7, 33, 129), (65, 127, 1001), (50, 300, 31), (25, 128, 64)]
"""(rows, width, latents), most of which are not multiples of a tile size."""

EDGE_CASE_MATRICES = {
    "normal": lambda row_count, width: torch.randn(row_count, width),
    "constant": lambda row_count, width: torch.randn(row_count, 1).expand(row_count, width),
    "zero": lambda row_count, width: torch.zeros(row_count, width),
    "one_hot": lambda row_count, width: torch.eye(width)[torch.randint(width, (row_count,))],
    "two_hot": lambda row_count, width: (torch.arange(width) < 2) * torch.randn(row_count, 1),
    "one_outlier": lambda row_count, width: 1 + 1000.0 * (torch.arange(width) == 0).expand(row_count, width),
    "mixed_scales": lambda row_count, width: torch.randn(row_count, width) * 10 ** (24 * torch.rand(row_count, 1) - 12),
}
"""Factories of matrices that are difficult to quantize."""
