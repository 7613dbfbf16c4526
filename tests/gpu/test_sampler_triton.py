import numpy as np
import pytest
import torch
from torch.testing import assert_close

import sae
from sae.data.device_transfer import CudaTransfer
from sae.data.synthetic import sampler_triton
from tests.gpu import DEVICE, INTERPRETED

pytestmark = pytest.mark.triton

HIERARCHICAL_SETTINGS = {"features": 150, "roots": 3, "branching": 3, "depth": 2, "max_rate": 0.6, "min_rate": 0.1}
WORLD_SETTINGS = [
    {"features": 1, "roots": 0, "factors": 0},
    {"features": 131, "roots": 0, "factors": 0, "noise": 0.3},
    HIERARCHICAL_SETTINGS | {"factors": 3, "correlation": 0.4, "exclusive": True, "scaled": True, "spread": 2.0},
    HIERARCHICAL_SETTINGS | {"factors": 1, "exclusive": False, "scaled": False, "seed": 2},
]


@pytest.mark.parametrize("settings", WORLD_SETTINGS)
def test_triton_sampler_matches_numba_sampler(settings, monkeypatch):
    monkeypatch.setattr(sampler_triton, "MAX_CHUNK_ROWS", 17)
    world = sae.World(width=9, rows=2**34, **settings)
    indices = np.append(np.arange(20 if INTERPRETED else 300), 2**34 - 1)
    expected = world.read_rows(indices)
    monkeypatch.setattr(world, "_read_into", None)  # A fallback to the CPU sampler would now raise.

    actual = CudaTransfer(torch.device(DEVICE), free_bytes=0).fetch_rows(world, indices)

    assert_close(actual.cpu(), expected, rtol=1e-4, atol=1e-4)
