import pytest
import torch

from sae.errors import UserError
from sae.kernels import cpu, reference
from sae.kernels.verification import verify_kernels


@pytest.fixture
def kernel_inputs():
    torch.manual_seed(0)
    return torch.randn(20, 16), torch.randn(40, 16), torch.randn(40)


def test_verify_kernels_accepts_cpu_backend(kernel_inputs):
    relative_errors = verify_kernels(*kernel_inputs, k=3)

    assert max(relative_errors.values()) < 1e-4


@pytest.mark.parametrize("factor", [1.1, torch.nan])
def test_verify_kernels_rejects_incorrect_kernel(kernel_inputs, factor, monkeypatch):
    monkeypatch.setattr(cpu, "decode", lambda *arguments: factor * reference.decode(*arguments))

    with pytest.raises(UserError, match="Kernel `decode` on cpu has relative error"):
        verify_kernels(*kernel_inputs, k=3)
