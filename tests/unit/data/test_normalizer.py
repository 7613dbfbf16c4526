import pytest
import torch

from sae.data.normalizer import Normalizer


def create_normalizer(rows):
    return Normalizer(rows, "The data", torch.device("cpu"))


@pytest.fixture
def clean_rows():
    return 3 * torch.randn(4000, 20, generator=torch.Generator().manual_seed(0)) + 50


@pytest.fixture
def contaminated_rows(clean_rows):
    """`clean_rows` with 200 outliers and 2 non-finite rows."""
    rows = clean_rows.clone()
    rows[::20] *= 100
    rows[1] = torch.nan
    rows[2, 0] = torch.inf
    return rows


def test_normalizer_gives_unit_mean_square(clean_rows):
    assert create_normalizer(clean_rows)(clean_rows).square().mean() == pytest.approx(1, rel=1e-3)


def test_normalizer_statistics_ignore_outliers(clean_rows, contaminated_rows):
    expected = create_normalizer(clean_rows)

    actual = create_normalizer(contaminated_rows)

    assert actual.scale == pytest.approx(expected.scale, rel=0.01)
    assert (actual.centre - expected.centre).abs().max() < 0.1


def test_normalizer_clips_outliers(contaminated_rows):
    x, finite_mask, _ = create_normalizer(contaminated_rows).normalize_and_clip(contaminated_rows)

    assert x[finite_mask].norm(dim=1).max() < 10


def test_normalize_and_clip_flags_outliers_and_non_finite_rows(contaminated_rows):
    _, finite_mask, outlier_mask = create_normalizer(contaminated_rows).normalize_and_clip(contaminated_rows)

    assert outlier_mask.sum() == 200
    assert finite_mask.sum() == 3998


def test_normalizer_finds_no_outliers_when_most_rows_are_zero():
    torch.manual_seed(0)
    rows = torch.randn(4000, 2) * (torch.rand(4000, 1) < 0.03)
    normalizer = create_normalizer(rows)

    _, _, outlier_mask = normalizer.normalize_and_clip(rows)

    assert not outlier_mask.any()
    assert normalizer(rows).square().mean() == pytest.approx(1, rel=1e-3)


def test_load_state_dict_restores_normalization(clean_rows, contaminated_rows):
    original = create_normalizer(clean_rows)
    restored = create_normalizer(clean_rows.square())

    restored.load_state_dict(original.state_dict())

    assert torch.equal(restored(contaminated_rows), original(contaminated_rows))


def test_replace_excess_outliers_keeps_ordinary_rows_and_a_few_outliers(contaminated_rows):
    normalizer = create_normalizer(contaminated_rows)
    batch = contaminated_rows[20:660]
    ordinary_mask = torch.arange(640) % 20 > 0

    new_batch, replaced_count = normalizer.replace_excess_outliers(batch)

    assert torch.equal(new_batch[ordinary_mask], batch[ordinary_mask])
    assert len(normalizer(new_batch)) == 630
    assert replaced_count == 22


def test_normalize_and_clip_clips_row_far_beyond_a_light_tail(clean_rows):
    normalizer = create_normalizer(clean_rows)
    batch = clean_rows.clone()
    batch[0] = normalizer.centre + 4 * normalizer.reference_norm / (20**0.5 * normalizer.scale)

    _, _, outlier_mask = normalizer.normalize_and_clip(batch)

    assert outlier_mask.nonzero().tolist() == [[0]]
