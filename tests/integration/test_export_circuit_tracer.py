import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

import sae
from tests.helpers.formats import TOLERANCE
from tests.helpers.layered_models import TRANSCODER_KINDS, make_mlp_origin, make_residual_set, make_transcoders


@pytest.mark.parametrize("kind", TRANSCODER_KINDS)
@pytest.mark.parametrize("arch, skip", [("jumprelu", True), ("batchtopk", False), ("l1", False)])
def test_export_loads_back_with_same_outputs(tmp_path, kind, arch, skip):
    model = make_transcoders(kind, arch, skip, model_name="openai-community/gpt2")
    x = torch.randn(20, 3 * 16)

    loaded = sae.load(sae.export(model, "circuit-tracer", tmp_path / "export"))

    assert_close(loaded.encode(x), model.encode(x), **TOLERANCE)
    assert_close(loaded(x), model(x), **TOLERANCE)
    assert loaded.origin_record == model.origin_record
    assert 'ReplacementModel.from_pretrained("gpt2"' in (tmp_path / "export" / "README.md").read_text()


def test_export_command_omits_local_paths(run_cli, tmp_path):
    sae.save(make_transcoders("cross-layer", model_name=str(tmp_path / "lm")), tmp_path / "clt.safetensors")

    run_cli("export", tmp_path / "clt.safetensors", "--format", "circuit-tracer", "--out", tmp_path / "export")

    assert str(tmp_path) not in (tmp_path / "export" / "config.yaml").read_text()
    assert safetensors.torch.load_file(tmp_path / "export" / "W_dec_1.safetensors")["W_dec_1"].shape == (12, 2, 16)


def make_transcoders_of_later_blocks():
    model = make_transcoders("cross-layer")
    model.origin_record = make_mlp_origin([1, 2, 3])
    return model


@pytest.mark.parametrize(
    "make_model, message",
    [
        (lambda: make_transcoders("per-layer", "topk"), "activations of topk"),
        (lambda: make_transcoders("per-layer", "gated"), "activations of gated"),
        (lambda: make_transcoders("per-layer")[0], "every block's MLP"),
        (lambda: make_residual_set([0, 1]), "every block's MLP"),
        (make_transcoders_of_later_blocks, "for every N from 0"),
    ],
)
def test_export_rejects_what_circuit_tracer_would_misread(tmp_path, make_model, message):
    with pytest.raises(sae.UserError, match=message):
        sae.export(make_model(), "circuit-tracer", tmp_path / "export")
