import pytest
import torch

from tests.gpu import INTERPRETED
from tests.helpers import fake_cuda


@pytest.fixture(autouse=True)
def emulate_gpu(monkeypatch):
    torch.manual_seed(0)
    if INTERPRETED:
        for module in ("sae.kernels.backend", "sae.training.trainer"):
            monkeypatch.setattr(f"{module}.is_triton_available", lambda _: True)
        monkeypatch.setattr("sae.training.cuda_graph.MIN_CAPACITY", 64)  # padding is slow in the interpreter
        fake_cuda.check_memory_accesses(monkeypatch)
        fake_cuda.emulate_bfloat16(monkeypatch)
        fake_cuda.patch_language_once_per_launch(monkeypatch)
        fake_cuda.skip_unused_overflow_checks(monkeypatch)
        fake_cuda.cache_type_metadata(monkeypatch)
        fake_cuda.install_fake_cuda(monkeypatch)
