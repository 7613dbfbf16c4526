import pytest
import torch
from torch.testing import assert_close

from sae.kernels import cpu, reference
from sae.kernels.cpu import threshold_selection
from tests.helpers.factories import make_random_sae
from tests.helpers.kernels import KERNEL_SHAPES

pytestmark = pytest.mark.usefixtures("force_int8_prefilter")


@pytest.mark.parametrize("row_count, width, latent_count", KERNEL_SHAPES)
@pytest.mark.parametrize("bias", [-100.0, -1.5, 100.0])
def test_select_threshold_matches_reference(row_count, width, latent_count, bias, monkeypatch):
    monkeypatch.setattr(threshold_selection, "MAX_SPARSE_DENSITY", 1.0)
    model = make_random_sae(width, latent_count, bias).requires_grad_(False)
    x = torch.randn(row_count, width)
    threshold = torch.rand(latent_count) - 0.5
    expected = reference.select_threshold(x.double(), model.w_enc.double(), model.b_enc.double(), threshold.double())

    actual = cpu.select_threshold(x, model.w_enc, model.b_enc, threshold)

    assert actual.offsets.tolist() == expected.offsets.tolist()
    assert actual.indices.tolist() == expected.indices.tolist()
    assert_close(actual.values, expected.values.float())


def test_select_threshold_confines_nan_to_its_row_or_latent():
    model = make_random_sae(40, 50).requires_grad_(False)
    x = torch.randn(30, 40)
    x[3, 5] = torch.nan
    x[9, 1] = torch.nan
    model.w_enc[7, 2] = torch.nan

    actual = cpu.select_threshold(x, model.w_enc, model.b_enc, model.floor())

    assert_close(actual.to_dense(), (x @ model.w_enc.T + model.b_enc).relu(), equal_nan=True)
