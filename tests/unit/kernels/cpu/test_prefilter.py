import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sae.kernels.cpu.prefilter import compute_candidate_mask
from tests.helpers.factories import make_random_sae
from tests.helpers.kernels import EDGE_CASE_MATRICES, INT8_MATMULS

pytestmark = pytest.mark.parametrize("int8_kernel", INT8_MATMULS)


def unpack_mask(mask):
    """Convert `[rows, groups]` int32 words to `[rows, padded latents]` booleans."""
    return torch.from_numpy(np.unpackbits(mask.numpy().view(np.uint8), axis=1, bitorder="little")).bool()


@given(
    x_distribution=st.sampled_from(list(EDGE_CASE_MATRICES)),
    weight_distribution=st.sampled_from(list(EDGE_CASE_MATRICES)),
    row_count=st.integers(1, 20),
    width=st.integers(1, 1100),
    latent_count=st.integers(1, 70),
)
def test_candidate_mask_includes_entries_just_above_threshold(
    int8_kernel, x_distribution, weight_distribution, row_count, width, latent_count
):
    torch.manual_seed(width)
    x = EDGE_CASE_MATRICES[x_distribution](row_count, width)
    weight = EDGE_CASE_MATRICES[weight_distribution](latent_count, width)
    dot_products = x.double() @ weight.double().T
    # Each latent's threshold is one float32 step below its dot product with a random row.
    boundary_values = dot_products[torch.randint(row_count, (latent_count,)), torch.arange(latent_count)]
    threshold = boundary_values.float().nextafter(torch.tensor(-torch.inf))

    is_candidate = unpack_mask(compute_candidate_mask(x, weight, threshold, int8_kernel))

    assert is_candidate[:, :latent_count][dot_products > threshold].all()
    assert not is_candidate[:, latent_count:].any()


@pytest.mark.parametrize("distribution", ["normal", "constant", "two_hot"])
def test_candidate_mask_does_not_overflow_when_inputs_equal_weights(int8_kernel, distribution):
    """Parallel vectors give the largest possible sums in the int16 accumulators."""
    torch.manual_seed(0)
    x = torch.nn.functional.normalize(EDGE_CASE_MATRICES[distribution](32, 1024), dim=1)

    is_candidate = unpack_mask(compute_candidate_mask(x, x, torch.full((32,), 0.5), int8_kernel))

    assert torch.equal(is_candidate, x @ x.T > 0.5)


def test_candidate_mask_excludes_most_inactive_entries(int8_kernel):
    model = make_random_sae(768, 512, bias=-2.5).requires_grad_(False)
    x = torch.randn(64, 768)
    active_count = (x @ model.w_enc.T > -model.b_enc).sum()

    is_candidate = unpack_mask(compute_candidate_mask(x, model.w_enc, -model.b_enc, int8_kernel))

    assert is_candidate.sum() < 2.5 * active_count
