import pytest
import torch

from sae.kernels.backend import is_triton_available


def test_is_triton_available_warns_when_gpu_is_too_old(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))

    with pytest.warns(UserWarning, match="Ampere.*plain PyTorch"):
        assert not is_triton_available.__wrapped__(torch.device("cuda"))
