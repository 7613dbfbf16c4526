import pytest
import torch
from torch.testing import assert_close

from sae.formats.first_position_latent import CalibrationRows, append_first_position_latents, compute_relative_error
from tests.helpers.formats import INPUTS, SAELENS_EXPORT_CASES, make_exportable_sae

SINK = torch.tensor([[300.0, -40.0, 5.0, 0.0, 1.0, 2.0]])


def make_rows(model, first_inputs):
    """Return calibration rows with standard normal ordinary rows. A transcoder's target is its reversed input."""
    inputs = (first_inputs, torch.randn(500, 6, generator=torch.Generator().manual_seed(0)))
    return CalibrationRows(*(torch.cat([x, x.flip(1)], 1) if model.layout.is_transcoder else x for x in inputs))


@pytest.mark.parametrize("arch, layout_name", SAELENS_EXPORT_CASES)
def test_first_position_latent_reconstructs_sink_and_preserves_ordinary_rows(arch, layout_name):
    model = make_exportable_sae(arch, layout_name)
    rows = make_rows(model, SINK)

    extended = append_first_position_latents(model, rows)

    assert compute_relative_error(model, rows.first) > 0.1
    assert compute_relative_error(extended, rows.first) < 1e-5
    assert_close(extended.encode(INPUTS), torch.nn.functional.pad(model.encode(INPUTS), (0, 1)))
    assert_close(extended(INPUTS), model(INPUTS))


@pytest.mark.parametrize("arch", ["l1", "topk", "batchtopk", "gated"])
def test_first_position_latents_reconstruct_sinks_of_varying_magnitude(arch):
    model = make_exportable_sae(arch, "autoencoder")
    rows = make_rows(model, SINK * torch.linspace(0.9, 1.1, 20)[:, None])

    extended = append_first_position_latents(model, rows)

    assert extended.latents == model.latents + 2
    assert compute_relative_error(extended, rows.first) < 1e-3
    assert_close(extended(INPUTS), model(INPUTS))


@pytest.mark.parametrize("row_norm", ["layer", "length"])
def test_first_position_latent_accounts_for_row_norm(row_norm):
    model = make_exportable_sae("topk", "autoencoder")
    model.row_norm = row_norm
    ordinary_rows = make_rows(model, SINK).ordinary - SINK / 30
    rows = CalibrationRows(SINK, ordinary_rows)

    extended = append_first_position_latents(model, rows)

    assert compute_relative_error(extended, SINK) < 1e-5
    assert_close(extended(ordinary_rows), model(ordinary_rows))


def test_first_position_latent_ignores_sinks_at_later_positions():
    model = make_exportable_sae("l1", "autoencoder")
    rows = make_rows(model, SINK)
    rows.ordinary[:3] = SINK

    assert compute_relative_error(append_first_position_latents(model, rows), SINK) < 1e-5


def test_first_position_latent_is_omitted_when_position_0_is_ordinary():
    model = make_exportable_sae("l1", "autoencoder")

    assert append_first_position_latents(model, make_rows(model, INPUTS)) is None
