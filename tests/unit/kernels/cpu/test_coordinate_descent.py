import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.nn.functional import normalize
from torch.testing import assert_close

from sae.kernels import cpu, reference

SHAPE_STRATEGIES = {
    "row_count": st.integers(0, 30),
    "width": st.integers(1, 70),
    "latent_count": st.integers(1, 150),
    "k": st.integers(1, 12),
}


def make_inputs(row_count, width, latent_count):
    torch.manual_seed(row_count + width)
    return torch.randn(row_count, width), torch.randn(latent_count, width)


def fit_values(backend, indices, weight, x):
    """Run coordinate descent from zero, and return the values and the residual."""
    values = torch.zeros(indices.shape)
    residual = x.clone()
    backend.run_coordinate_descent(indices, values, weight, residual, torch.tensor(0.2))
    return values, residual


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(**SHAPE_STRATEGIES)
def test_select_pursuit_candidates_matches_reference(force_int8_prefilter, row_count, width, latent_count, k):
    x, weight = make_inputs(row_count, width, latent_count)
    k = min(k, latent_count)

    actual = cpu.select_pursuit_candidates(x, weight, k)

    assert torch.equal(actual, reference.select_pursuit_candidates(x, weight, k))


@given(**SHAPE_STRATEGIES)
def test_run_coordinate_descent_matches_reference_when_candidates_repeat(row_count, width, latent_count, k):
    x, weight = make_inputs(row_count, width, latent_count)
    candidates = reference.select_pursuit_candidates(x, weight, min(k, latent_count))
    indices = torch.cat([candidates, candidates.flip(1)], 1)
    unit_weight = normalize(weight, dim=1)
    expected_values, expected_residual = fit_values(reference, indices, unit_weight, x)

    actual = fit_values(cpu, indices, unit_weight, x)

    assert_close(actual, (expected_values, expected_residual), rtol=1e-4, atol=1e-4)
    reconstruction = (expected_values[:, :, None] * unit_weight[indices]).sum(1)
    assert_close(reconstruction + expected_residual, x, rtol=1e-4, atol=1e-4)
