from types import SimpleNamespace

import pytest
import torch

from sae.lm.model_optimization import SigmoidGELU, resolve_model_dtype


@pytest.mark.parametrize(
    "requested, stored, device, legacy, expected",
    [
        (None, torch.bfloat16, "cpu", False, "float32"),
        (None, torch.float32, "cuda", False, "bfloat16"),
        (None, torch.float16, "cuda", False, "auto"),
        (None, torch.float32, "cuda", True, "auto"),
        ("float32", torch.bfloat16, "cuda", False, "float32"),
    ],
)
def test_resolve_model_dtype(monkeypatch, requested, stored, device, legacy, expected):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: True)

    assert resolve_model_dtype(requested, SimpleNamespace(dtype=stored), torch.device(device), legacy) == expected


def test_sigmoid_gelu_matches_tanh_gelu():
    x = torch.cat([torch.linspace(-12, 12, 1001), torch.tensor([-1e20, 1e20])])
    expected = torch.nn.functional.gelu(x.double(), approximate="tanh").float()

    torch.testing.assert_close(SigmoidGELU()(x), expected, rtol=1e-6, atol=1e-7)
