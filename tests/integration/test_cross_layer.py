"""Runs that train a cross-layer transcoder from arrays."""

import pytest
import torch
from torch.testing import assert_close

import sae
from sae.formats import checkpoint
from tests.helpers.cross_layer import ARCHITECTURE_OPTIONS, LAYER_COUNT, make_layer_data
from tests.helpers.interrupts import interrupt_at_steps

LAYERS = make_layer_data(6000)
INPUTS = torch.cat(list(LAYERS["data"].values()), 1)
SETTINGS = LAYERS | {"transcoders": "cross-layer", "latents": 48, "l0": 3, "batch": 128, "device": "cpu", "quiet": True}


@pytest.fixture(scope="module", params=ARCHITECTURE_OPTIONS)
def run(request, tmp_path_factory):
    return sae.train(**SETTINGS, arch=request.param, samples=50_000, out=tmp_path_factory.mktemp("cross_layer") / "run")


def test_train_explains_targets_that_depend_on_earlier_layers(run):
    # The last layer's own input explains a third of its target's variance.
    assert min(run.metrics["explained_variance_by_site"]) > 0.8
    assert run.sae.latents == LAYER_COUNT * 48
    assert run.metrics["l0"] == pytest.approx(LAYER_COUNT * 3, rel=0.1)
    assert sum(run.metrics["l0_by_layer"]) == pytest.approx(run.metrics["l0"])
    assert (run.folder / "report.html").exists()


def test_loaded_run_is_causal_on_raw_activations(run):
    model = sae.load(run.folder)
    changed_inputs = INPUTS.clone()
    changed_inputs[:, 32:] = 1000 * torch.randn(len(INPUTS), 16)

    assert model(INPUTS).equal(run.sae(INPUTS))
    assert model(changed_inputs)[:, :32].equal(model(INPUTS)[:, :32])
    assert sae.evaluate(model, LAYERS["data"], target=LAYERS["target"])["explained_variance"] > 0.8


def test_fine_tuning_starts_from_the_same_function(run):
    tuned_run = sae.train(**LAYERS, init=run.folder, samples=256, lr=1e-9, quiet=True, device="cpu")

    assert (tuned_run.config.transcoders, tuned_run.config.latents, tuned_run.config.l0) == ("cross-layer", 48, 3)
    assert_close(tuned_run.sae.w_dec, run.sae.w_dec)
    assert torch.dist(tuned_run.sae(INPUTS), run.sae(INPUTS)) < 0.02 * run.sae(INPUTS).norm()


@pytest.mark.parametrize("arch, optimizer", [("jumprelu", "rowwise"), ("batchtopk", "adam")])
def test_resume_is_bit_exact_across_resampling(arch, optimizer, tmp_path, monkeypatch):
    settings = SETTINGS | {"arch": arch, "optimizer": optimizer, "l0": 0.3, "samples": 5000, "dead_after": 256}
    settings |= {"skip": True, "report": False}
    expected_run = sae.train(**settings)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoint, "MAX_ROW_FILE_BYTES", 5000)
        interrupt_at_steps(patch, 21)
        sae.train(**settings, out=tmp_path / "run")
    checkpoint_model = sae.load(checkpoint.list_checkpoints(tmp_path / "run")[-1])

    resumed_run = sae.train(**settings, out=tmp_path / "run", resume=True)

    assert any(record["event"] == "resample" for record in expected_run.history)
    assert_close(resumed_run.sae.state_dict(), expected_run.sae.state_dict(), rtol=0, atol=0)
    expected_output = expected_run.sae(INPUTS)
    assert torch.dist(checkpoint_model(INPUTS), expected_output) < 0.3 * expected_output.norm()


def test_default_architecture_is_jumprelu():
    assert sae.train(**SETTINGS, samples=128).sae.name == "jumprelu"


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"arch": "topk"}, "topk has no cross-layer version"),
        ({"arch": "l1"}, "cannot be trained with --arch l1"),
        ({"auxk": 0.1}, "--auxk does not apply"),
        ({"recycle": 0.1}, "--recycle does not apply"),
        ({"untangle": 1}, "--untangle does not apply"),
        ({"target": None}, "one input and one target per layer"),
        ({name: list(sites.values()) for name, sites in LAYERS.items()}, "needs several layers"),
    ],
)
def test_train_rejects_unsupported_settings(settings, message):
    with pytest.raises(sae.UserError, match=message):
        sae.train(**SETTINGS | settings, samples=128)
