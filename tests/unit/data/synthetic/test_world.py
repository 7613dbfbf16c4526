import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import sae
from tests.helpers.files import REPOSITORY_ROOT

INDEPENDENT_SETTINGS = {"features": 40, "width": 16, "factors": 0}
HIERARCHICAL_SETTINGS = {"features": 60, "width": 16, "roots": 2, "branching": 3, "depth": 2}
SAMPLE_COUNT = 50_000


def sample_strengths(world, row_count=SAMPLE_COUNT):
    return world.truth.strengths(np.arange(row_count))


def get_off_diagonal(matrix):
    return matrix[~torch.eye(len(matrix), dtype=torch.bool)]


@st.composite
def draw_world(draw):
    feature_count = draw(st.integers(1, 70))
    return sae.World(
        features=feature_count,
        width=draw(st.integers(2, 40)),
        factors=draw(st.integers(0, 3)),
        seed=draw(st.integers(0, 9)),
        roots=feature_count // 8,
        branching=2,
        depth=draw(st.integers(0, 2)),
        exclusive=draw(st.booleans()),
    )


@given(world=draw_world())
def test_world_row_is_bias_plus_sum_of_features(world):
    biases = world[:1500] - sample_strengths(world, 1500) @ world.truth.directions

    assert_close(biases, biases[0].expand_as(biases), rtol=0, atol=1e-4)
    assert biases[0].norm().item() == pytest.approx(0.5, abs=1e-3)


@given(world=draw_world())
def test_world_row_is_independent_of_read_order(world):
    assert torch.equal(world[1100:7:-13], world[:1101].flip(0)[:1093:13])


@pytest.mark.parametrize("factor_count", [0, 25])
def test_world_firing_rates_follow_power_law(factor_count):
    settings = INDEPENDENT_SETTINGS | {"factors": factor_count}
    world = sae.World(**settings, zipf=1, max_rate=0.5, min_rate=0.01, spread=0)
    expected = 0.01 + 0.49 * (1 / torch.arange(1, 41) - 1 / 40) / (1 - 1 / 40)

    actual = (sample_strengths(world) > 0).float().mean(0)

    standard_errors = (expected / SAMPLE_COUNT).sqrt()
    assert ((actual - expected).abs() < 4 * standard_errors).all()


def test_world_factors_correlate_firing():
    def measure_correlation_std(factor_count):
        world = sae.World(**INDEPENDENT_SETTINGS | {"factors": factor_count}, min_rate=0.3)
        active_mask = sample_strengths(world) > 0
        return get_off_diagonal(torch.corrcoef(active_mask.T.float())).std()

    independent_std = measure_correlation_std(0)

    assert independent_std == pytest.approx(SAMPLE_COUNT**-0.5, rel=0.2)
    assert measure_correlation_std(25) > 5 * independent_std


@pytest.mark.parametrize("exclusive", [False, True])
def test_world_child_fires_only_with_parent(exclusive):
    world = sae.World(**HIERARCHICAL_SETTINGS, exclusive=exclusive)
    children = np.flatnonzero(world.parents >= 0)

    active_mask = sample_strengths(world) > 0

    assert children.tolist() == list(range(2, 26))
    assert active_mask[:, children].any(0).all()
    assert not (active_mask[:, children] & ~active_mask[:, world.parents[children]]).any()


@pytest.mark.parametrize("exclusive, expected_count", [(False, 3), (True, 1)])
def test_world_exclusive_limits_active_siblings(exclusive, expected_count):
    active_mask = sample_strengths(sae.World(**HIERARCHICAL_SETTINGS, exclusive=exclusive)) > 0

    active_sibling_counts = active_mask[:, 2:26].view(-1, 8, 3).sum(2)

    assert active_sibling_counts.max() == expected_count


@pytest.mark.parametrize("scaled", [False, True])
def test_world_mean_magnitudes_are_linearly_spaced(scaled):
    world = sae.World(**HIERARCHICAL_SETTINGS, scaled=scaled, first_magnitude=9, last_magnitude=5)

    strengths = sample_strengths(world)

    means = strengths.sum(0) / (strengths > 0).sum(0)
    assert_close(means[:50], torch.linspace(9, 5, 60)[:50], rtol=0.05, atol=0)


@pytest.mark.parametrize("scaled", [False, True])
def test_world_scaled_correlates_child_and_parent_magnitudes(scaled):
    parent = 0
    child = 2
    world = sae.World(**HIERARCHICAL_SETTINGS, scaled=scaled, first_magnitude=9, last_magnitude=5)

    strengths = sample_strengths(world)

    pairs = strengths[strengths[:, child] > 0][:, [parent, child]]
    assert (torch.corrcoef(pairs.T)[0, 1] > 0.1) == scaled


def test_world_noise_has_requested_covariance():
    noise = sae.World(**INDEPENDENT_SETTINGS, noise=0.3)[:5000] - sae.World(**INDEPENDENT_SETTINGS)[:5000]

    assert_close(noise.T.cov(), 0.3**2 * torch.eye(16), rtol=0, atol=0.01)


def test_world_directions_reach_welch_bound():
    directions = sae.World(features=200, width=20).truth.directions

    overlaps = get_off_diagonal(directions @ directions.T)

    assert overlaps.square().mean().item() == pytest.approx((200 - 20) / (20 * 199), rel=0.01)


def test_world_directions_are_orthonormal_when_fewer_than_width():
    directions = sae.World(features=5, width=20).truth.directions

    assert_close(directions @ directions.T, torch.eye(5))


def test_world_depends_on_seed():
    first = sae.World(features=256, width=64, seed=0)
    second = sae.World(features=256, width=64, seed=1)

    assert (first.truth.directions @ second.truth.directions.T).max() < 0.7
    assert not torch.equal(sample_strengths(first, 100) > 0, sample_strengths(second, 100) > 0)


def test_benchmark_world_has_published_statistics():
    world = sae.open_activations(REPOSITORY_ROOT / "configs/worlds/synthsaebench-16k.toml")

    assert sample_strengths(world, 4000).count_nonzero() / 4000 == pytest.approx(34.5, abs=1)
    assert world[:4000].norm(dim=1).mean().item() == pytest.approx(28, abs=0.5)


def test_world_file_accepts_byte_order_mark_and_crlf(tmp_path):
    path = tmp_path / "WORLD.TOML"
    path.write_bytes(b"\xef\xbb\xbffeatures = 9\r\n\r\nwidth = 5\r\n")

    assert torch.equal(sae.open_activations(path)[:50], sae.World(features=9, width=5)[:50])


@pytest.mark.parametrize(
    "text, message",
    [
        ("featurs = 3", "Did you mean 'features'"),
        ("width = 0", "width must be at least 2"),
        ("roots = 100", "trees .* 8,500"),
        ("min_rate = 0.5", "min_rate.*max_rate"),
        ("features = 100_000_000", "Lower features"),
        ("arch = 'l1'", "before --data"),
    ],
)
def test_world_file_raises_when_invalid(text, message, tmp_path):
    path = tmp_path / "world.toml"
    path.write_text(text)

    with pytest.raises(sae.UserError, match=message):
        sae.open_activations(path)
