import pytest
import torch

from sae.errors import UserError
from sae.kernels import cpu, reference
from sae.kernels.backend import get_inference_backend, get_training_backend

pytestmark = pytest.mark.parametrize("get_backend", [get_inference_backend, get_training_backend])


def test_get_backend_returns_cpu_when_weight_is_float32(get_backend):
    assert get_backend(torch.zeros(4, 4)) is cpu


@pytest.mark.parametrize("dtype_or_device", [torch.float64, "meta"])
def test_get_backend_returns_reference_when_weight_is_unsupported(get_backend, dtype_or_device):
    assert get_backend(torch.zeros(4, 4).to(dtype_or_device)) is reference


def test_get_backend_returns_reference_when_environment_selects_it(get_backend, monkeypatch):
    monkeypatch.setenv("SAE_KERNELS", "reference")

    assert get_backend(torch.zeros(4, 4)) is reference


def test_get_backend_rejects_unknown_environment_value(get_backend, monkeypatch):
    monkeypatch.setenv("SAE_KERNELS", "fast")

    with pytest.raises(UserError, match="SAE_KERNELS is 'fast'"):
        get_backend(torch.zeros(4, 4))
