import pytest
import torch

import sae
from sae.data import cache
from tests.helpers.activations import write_activation_cache
from tests.helpers.files import corrupt_byte

ROW_COUNT = 3000


def make_rows(kind, width):
    """Return bfloat16 values as float32, [ROW_COUNT, width], and a mask of the rows that are not sink rows."""
    rows = torch.randn(ROW_COUNT, width, generator=torch.Generator().manual_seed(0))
    ordinary_mask = torch.ones(ROW_COUNT, dtype=torch.bool)
    if kind == "massive_variance":
        rows[:, 1:3] *= 1000
    elif kind == "massive_mean":
        rows[:, 1:3] = 3000 + 30 * rows[:, 1:3]
    elif kind == "sparse":
        rows = (rows - 1.5).relu() ** 2
    elif kind == "sink_rows":
        ordinary_mask[::5] = False
        rows[::5, 1:3] += 3000
    return rows.bfloat16().float(), ordinary_mask


@pytest.mark.parametrize("width", [7, 200])
@pytest.mark.parametrize("kind", ["gaussian", "massive_variance", "massive_mean", "sparse", "sink_rows"])
def test_int8_cache_keeps_variance_of_every_column(tmp_path, monkeypatch, kind, width):
    monkeypatch.setattr(cache, "SHARD_BYTES", 1)
    rows, ordinary_mask = make_rows(kind, width)

    dataset = sae.open_activations(write_activation_cache(tmp_path / "cache", rows, "int8"))

    squared_errors = (dataset[:] - rows).square()
    assert (squared_errors[ordinary_mask].mean(0) / rows[ordinary_mask].var(0)).max() < 5e-4
    assert (squared_errors.sum(1) <= 5e-4 * rows.square().sum(1))[~ordinary_mask].all()
    assert torch.equal(dataset[5::700], dataset[:][5::700])


def test_int8_cache_halves_size(tmp_path):
    rows, _ = make_rows("gaussian", 768)

    sizes = {
        dtype: sum(path.stat().st_size for path in write_activation_cache(tmp_path / dtype, rows, dtype).iterdir())
        for dtype in ("bfloat16", "int8")
    }

    assert sizes["int8"] < 0.53 * sizes["bfloat16"]


def test_int8_cache_keeps_non_finite_and_constant_rows(tmp_path):
    rows = torch.zeros(6, 4)
    rows[1, 2] = torch.nan
    rows[2, 0] = torch.inf

    actual = sae.open_activations(write_activation_cache(tmp_path / "cache", rows, "int8"))[:]

    assert actual.isfinite().all(dim=1).tolist() == [True, False, False, True, True, True]
    assert torch.equal(actual[3:], rows[3:])


def test_int8_cache_detects_corrupt_row_on_read(tmp_path):
    cache_directory = write_activation_cache(tmp_path / "cache", make_rows("gaussian", 200)[0], "int8")
    dataset = sae.open_activations(cache_directory)

    corrupt_byte(cache.get_shard_path(cache_directory, 0), 300_000)

    with pytest.raises(sae.UserError, match="checksum mismatch"):
        dataset[:]


def test_cache_stores_int8_for_model_and_module(tiny_lm_directory, tmp_path):
    (tmp_path / "text.txt").write_text("Superposition packs more features than dimensions. " * 20)
    sources = {
        "model": {"model": tiny_lm_directory / "gpt2", "site": [0, 1], "text": tmp_path / "text.txt"},
        "module": {"model": torch.nn.Sequential(torch.nn.ReLU()), "site": "0", "inputs": [make_rows("gaussian", 9)[0]]},
    }
    for name, settings in sources.items():
        expected = sae.cache(**settings, out=tmp_path / name, quiet=True)[:]

        actual = sae.cache(**settings, out=tmp_path / f"{name}-int8", dtype="int8", quiet=True)[:]

        assert 0 < (actual - expected).square().mean() < 5e-4 * expected.var(0).mean()
