import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sae.data.site_statistics import (
    MAX_EXCESS_VARIANCE,
    compute_column_gains,
    estimate_site_statistics,
    may_have_outliers,
)

ROW_INDICES = torch.arange(2000)


@pytest.fixture
def rows():
    return torch.randn(2000, 32, generator=torch.Generator().manual_seed(0)) + 7


@pytest.mark.parametrize("period", [128, 5, 3])
@pytest.mark.parametrize("massive_scale", [1, 1000])
def test_estimate_site_statistics_excludes_exactly_the_sink_rows(rows, period, massive_scale):
    rows[:, -2:] *= massive_scale
    sink_mask = ROW_INDICES % period == 0
    rows[sink_mask, :2] += 300

    statistics = estimate_site_statistics(rows)

    assert torch.equal(statistics.outlier_mask, sink_mask)
    assert torch.allclose(statistics.centre, rows[~sink_mask].mean(dim=0))
    assert (statistics.column_gains < 1).nonzero()[:, 0].tolist() == ([] if massive_scale == 1 else [30, 31])


@pytest.mark.parametrize("period", [1000, 128, 3])
@pytest.mark.parametrize("massive_scale", [1, 1000])
@pytest.mark.parametrize("shifted_columns", [slice(2), slice(None)])
def test_may_have_outliers_passes_ordinary_rows_and_no_sink(rows, period, massive_scale, shifted_columns):
    assert not may_have_outliers(rows)
    rows[:, -2:] *= massive_scale
    rows[ROW_INDICES % period == 0, shifted_columns] += 300

    assert estimate_site_statistics(rows).outlier_mask.any()
    assert may_have_outliers(rows)


@pytest.mark.parametrize("shifted_count", [100, 400, 1000])
def test_estimate_site_statistics_finds_no_outliers_in_consecutive_shifted_rows(rows, shifted_count):
    rows[-shifted_count:] += 100

    assert not estimate_site_statistics(rows).outlier_mask.any()


def test_estimate_site_statistics_finds_no_outliers_in_sparse_signal_with_noise(rows):
    rows -= 7
    rows[ROW_INDICES % 4 > 0] *= 0.01

    assert not estimate_site_statistics(rows).outlier_mask.any()


def test_compute_column_gains_keeps_moderately_large_and_constant_columns():
    variances = torch.tensor([1.0] * 100 + [0.0] * 400 + [10.0])

    assert (compute_column_gains(variances) == 1).all()


def test_compute_column_gains_caps_massive_columns_at_the_budget():
    variances = torch.tensor([1.0] * 100 + [5.0, 1e4, 1e8], dtype=torch.float64)

    scaled_variances = variances * compute_column_gains(variances).square()

    assert torch.equal(scaled_variances[:101], variances[:101])
    assert scaled_variances[101].item() == pytest.approx(scaled_variances[102].item())
    assert scaled_variances.sum().item() == pytest.approx((1 + MAX_EXCESS_VARIANCE) * (100 + 3 * 4))


@given(
    width=st.integers(2, 80),
    sink_fraction=st.floats(0.001, 0.39),
    relative_distance=st.floats(3, 20),
    seed=st.integers(0, 1000),
)
def test_may_have_outliers_misses_no_sink_rows(width, sink_fraction, relative_distance, seed):
    torch.manual_seed(seed)
    rows = torch.randn(1000, width)
    rows[torch.rand(1000) < sink_fraction] += relative_distance * torch.randn(width).sign()

    assert may_have_outliers(rows) or not estimate_site_statistics(rows).outlier_mask.any()
