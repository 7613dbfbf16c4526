"""`sae.train(init=...)`."""

import pytest
import torch
from torch.testing import assert_close

import sae
from sae.models import batchtopk, topk
from tests.helpers.factories import FAST_TRAIN_KWARGS

ARCHITECTURES = ["l1", "topk", "batchtopk", "matryoshka", "jumprelu", "gated"]


def make_train_inputs(activations, layout):
    """Return the data arguments of `train` and the SAE's raw input, for sites of very different means and scales."""
    first_site = 300 * activations + 1000
    second_site = 0.01 * activations[:, :20].relu() - 5
    if layout == "skip":
        return {"data": first_site, "target": second_site, "skip": True}, first_site
    if layout == "crosscoder":
        return {"data": {"a": first_site, "b": second_site}}, torch.cat([first_site, second_site], 1)
    return {"data": first_site}, first_site


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize("layout", ["autoencoder", "skip", "crosscoder"])
def test_fine_tuning_starts_from_pretrained_function(arch, layout, activations, tmp_path, monkeypatch):
    original_arguments, x = make_train_inputs(activations[:4000], layout)
    shifted_arguments, _ = make_train_inputs(2 * activations[4000:8000] + 0.1, layout)
    pretrained = sae.train(**original_arguments, arch=arch, out=tmp_path, **FAST_TRAIN_KWARGS)

    # One step at a negligible learning rate, with the running threshold frozen, exposes the initial state.
    monkeypatch.setattr(topk, "THRESHOLD_EMA_RATE", 0.0)
    monkeypatch.setattr(batchtopk, "THRESHOLD_EMA_RATE", 0.0)
    fine_tuned = sae.train(**shifted_arguments, init=tmp_path, samples=1, lr=1e-12, device="cpu", quiet=True)

    assert fine_tuned.config.arch == arch
    assert fine_tuned.config.latents == 64
    # The centre and the biases differ, because fine-tuning centres on the new data.
    assert_close(fine_tuned.sae.w_enc, pretrained.sae.w_enc, rtol=1e-4, atol=1e-9)
    assert_close(fine_tuned.sae.w_dec, pretrained.sae.w_dec, rtol=1e-4, atol=1e-9)
    assert_close(fine_tuned.sae.encode(x), pretrained.sae.encode(x), rtol=1e-4, atol=1e-2)
    assert_close(fine_tuned.sae(x), pretrained.sae(x), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_fine_tuning_adapts_existing_latents_to_new_data(arch, activations):
    pretrained = sae.train(activations, **FAST_TRAIN_KWARGS | {"arch": arch, "samples": 100_000}).sae
    original_state = {name: tensor.clone() for name, tensor in pretrained.state_dict().items()}
    shifted_activations = activations + 0.4 * activations.roll(1, 1)

    fine_tuned = sae.train(shifted_activations, init=pretrained, l0=3, samples=60_000, device="cpu", quiet=True)

    pretrained_metrics = sae.evaluate(pretrained, shifted_activations)
    direction_cosines = (fine_tuned.sae.directions * pretrained.directions).sum(1)
    assert fine_tuned.metrics["explained_variance"] > pretrained_metrics["explained_variance"]
    assert fine_tuned.metrics["l0"] == pytest.approx(3, rel=0.1)
    assert direction_cosines.median() > 0.85
    assert_close(pretrained.state_dict(), original_state, rtol=0, atol=0)


@pytest.fixture(scope="module", params=["path", "object"])
def fine_tuned_run(request, trained_run, activations, tmp_path_factory):
    """`trained_run` fine-tuned with no sparsity setting, passed to `init` as a path or as an object."""
    init = trained_run if request.param == "object" else trained_run.folder
    output_directory = tmp_path_factory.mktemp("fine_tuned")
    return sae.train(activations, init=init, samples=20_000, out=output_directory, device="cpu", quiet=True)


def test_fine_tuning_keeps_pretrained_l0_by_default(fine_tuned_run, trained_run):
    assert fine_tuned_run.metrics["l0"] == pytest.approx(trained_run.metrics["l0"], rel=0.1)


def test_fine_tuning_is_reproducible_from_saved_config(fine_tuned_run, activations):
    repeated_run = sae.train(activations, config=fine_tuned_run.folder / "config.toml", quiet=True)

    assert torch.equal(repeated_run.sae.w_dec, fine_tuned_run.sae.w_dec)


@pytest.mark.parametrize(
    "settings, expected_message",
    [({"arch": "topk"}, "arch = l1"), ({"latents": 65}, "latents = 64"), ({"data": torch.randn(50, 5)}, "width 32")],
)
def test_fine_tuning_rejects_changed_shape(trained_run, activations, settings, expected_message):
    with pytest.raises(sae.UserError, match=expected_message):
        sae.train(**{"data": activations, "init": trained_run.folder} | settings)
