import numpy as np
import pytest
import torch

import sae


@pytest.mark.parametrize("stride", [1, 2, 7, 400])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_read_rows_skips_small_and_large_gaps(tmp_path, stride, dtype):
    rows = np.random.default_rng(0).normal(size=(2000, 9)).astype(dtype)
    np.save(tmp_path / "rows.npy", rows)
    indices = np.arange(3, 1990, stride)

    actual = sae.open_activations(tmp_path / "rows.npy").read_rows(indices)

    assert torch.equal(actual, torch.from_numpy(rows[indices]))
