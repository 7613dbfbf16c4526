import copy

import pytest
import torch
from torch.testing import assert_close

from sae.data.normalizer import Normalizer
from sae.training.drift import CHECK_INTERVAL_STEPS, DriftMonitor
from tests.helpers.factories import make_random_sae

BATCH_SIZE = 512


def make_rows(seed, sink_period=None):
    rows = torch.randn(2 * BATCH_SIZE, 16, generator=torch.Generator().manual_seed(seed))
    if sink_period:
        rows[::sink_period, 0] += 1e4
    return rows


def make_monitor(sink_period=None):
    sample = make_rows(0, sink_period)
    return DriftMonitor(Normalizer(sample, "The data", torch.device("cpu")), sample, BATCH_SIZE)


def check_rows(monitor, rows):
    assert monitor.check_batch(rows[:BATCH_SIZE], CHECK_INTERVAL_STEPS - 1) is None
    return monitor.check_batch(rows[BATCH_SIZE:], CHECK_INTERVAL_STEPS)


@pytest.mark.parametrize("sink_period", [None, 128, 5])
def test_check_batch_finds_no_drift_in_stationary_data(sink_period):
    assert check_rows(make_monitor(sink_period), make_rows(1, sink_period)) is None


@pytest.mark.parametrize("scale, shift", [(1, 1), (1, 30), (20, 0), (0.1, 0)])
@pytest.mark.parametrize("sink_period", [None, 5])
def test_update_normalizes_drifted_rows_and_still_clips_sinks(scale, shift, sink_period):
    monitor = make_monitor(sink_period)
    rows = make_rows(1, sink_period) * scale + shift

    monitor.update(check_rows(monitor, rows), make_random_sae(16, 24))

    x = monitor.normalizer(rows)
    assert len(x) == len(rows) - (len(rows[::sink_period]) if sink_period else 0)
    assert x.mean(dim=0).abs().max() < 0.01
    assert x.square().mean() == pytest.approx(1, rel=0.01)


@pytest.mark.parametrize("arch", ["l1", "batchtopk", "jumprelu", "gated", "pursuit"])
def test_update_preserves_raw_function(arch):
    monitor = make_monitor()
    normalizer = monitor.normalizer
    model = make_random_sae(16, 64, arch=arch).requires_grad_(False)
    rows = 3 * make_rows(1) + 2
    expected = model(normalizer.normalize(rows[:50])) / normalizer.scale + normalizer.centre

    monitor.update(check_rows(monitor, rows), model)

    actual = model(normalizer.normalize(rows[:50])) / normalizer.scale + normalizer.centre
    assert_close(actual, expected, rtol=1e-3, atol=1e-3)


def test_load_state_dict_restores_replay_and_pending_check():
    monitor = make_monitor()
    rows = make_rows(1) + 30
    monitor.update(check_rows(monitor, rows), make_random_sae(16, 24))
    monitor.check_batch(rows[:BATCH_SIZE], 2 * CHECK_INTERVAL_STEPS - 1)
    restored = DriftMonitor(copy.deepcopy(monitor.normalizer), make_rows(2), BATCH_SIZE)

    restored.load_state_dict(monitor.state_dict())

    batch = restored.mix_in_replay_rows(rows[BATCH_SIZE:], 2 * CHECK_INTERVAL_STEPS)
    assert torch.equal(batch, monitor.mix_in_replay_rows(rows[BATCH_SIZE:], 2 * CHECK_INTERVAL_STEPS))
    assert (batch.mean(dim=1) < 15).sum() == BATCH_SIZE // 8
    assert torch.equal(*(each.check_batch(batch, 2 * CHECK_INTERVAL_STEPS) for each in (monitor, restored)))


def test_load_state_dict_restores_replay_rows_when_drift_starts_after_checkpoint():
    monitor = make_monitor()
    restored = DriftMonitor(copy.deepcopy(monitor.normalizer), make_rows(2), BATCH_SIZE)
    rows = make_rows(1) + 30

    restored.load_state_dict(monitor.state_dict())
    for each in (monitor, restored):
        each.update(check_rows(each, rows), make_random_sae(16, 24))

    expected = monitor.mix_in_replay_rows(rows[:BATCH_SIZE], CHECK_INTERVAL_STEPS + 1)
    assert torch.equal(restored.mix_in_replay_rows(rows[:BATCH_SIZE], CHECK_INTERVAL_STEPS + 1), expected)
