"""Known ways in which SAE trainers give wrong results without raising an error."""

import pytest
import torch
from torch.testing import assert_close

import sae
from sae.kernels import reference
from sae.training.losses import compute_auxk_loss
from sae.training.step import FusedStep
from sae.utils import chunking
from tests.helpers.factories import ARCHITECTURE_VARIANTS, FAST_TRAIN_KWARGS, make_random_sae

ARCHITECTURES = ["l1", "topk", "batchtopk", "matryoshka", "jumprelu", "gated", "pursuit"]


@pytest.mark.parametrize("arch", ["l1", "jumprelu", "gated"])
def test_fold_decoder_norms_preserves_output_when_norms_are_unequal_or_zero(arch):
    model = make_random_sae(9, 30, arch=arch)
    x = torch.randn(200, 9)
    model.w_dec.data *= torch.linspace(0, 5, 30)[:, None]
    expected_active = model.encode(x) != 0
    expected_output = model(x)

    model.fold_decoder_norms()

    assert_close(model.w_dec.norm(dim=1), torch.ones(30))
    # Latent 0 had a zero decoder row, so its activation is arbitrary.
    assert torch.equal(model.encode(x)[:, 1:] != 0, expected_active[:, 1:])
    assert_close(model(x), expected_output, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("export_format", ["saelens", "sparsify"])
def test_exported_topk_selects_same_latents_when_decoder_norms_are_unequal(export_format, tmp_path):
    model = make_random_sae(9, 30, bias=0.0, arch="topk", l0=4)
    x = torch.randn(200, 9)
    model.w_dec.data *= torch.linspace(0, 5, 30)[:, None]

    export_path = sae.export(model, export_format, tmp_path)
    reloaded = sae.load(export_path)

    assert (reloaded.encode(x) != 0).sum(1).max() == 4
    assert_close(reloaded.encode(x), model.encode(x))
    assert_close(reloaded(x), model(x))


def test_evaluate_reports_zero_error_for_identity_sae_with_input_scale():
    model = make_random_sae(6, 12)
    signed_basis = torch.cat([torch.eye(6), -torch.eye(6)])
    model.w_enc.data[:] = signed_basis
    model.w_dec.data[:] = signed_basis
    model.b_enc.data.zero_()
    model.b_dec.data.zero_()
    model.fold_input_normalization(torch.zeros(6), 0.1)

    metrics = sae.evaluate(model, 10 * torch.randn(500, 6))

    assert metrics["squared_error"] == 0
    assert metrics["explained_variance"] == 1


@pytest.mark.parametrize("is_linear", [False, True])
def test_auxk_loss_ignores_decoder_bias(is_linear):
    model = make_random_sae(8, 30, bias=0.0)
    x = torch.randn(20, 8)
    residual = torch.randn(20, 8)
    dead_indices = torch.arange(3)
    expected = compute_auxk_loss(model, x, residual, dead_indices, is_linear)

    model.b_dec.data += 100

    assert compute_auxk_loss(model, x, residual, dead_indices, is_linear) == expected


def test_auxk_loss_is_summed_squared_residual_when_no_dead_latent_fires():
    model = make_random_sae(8, 30, bias=-100.0)
    x = torch.randn(20, 8)
    residual = torch.randn(20, 8)

    loss = compute_auxk_loss(model, x, residual, torch.arange(3), is_linear=False)

    assert_close(loss, residual.square().sum())


@pytest.fixture(scope="module", params=ARCHITECTURES)
def unscaled_run(request, activations):
    return sae.train(activations[:5000], arch=request.param, **FAST_TRAIN_KWARGS)


def test_trained_decoder_has_unit_norm_rows(unscaled_run):
    assert_close(unscaled_run.sae.w_dec.norm(dim=1), torch.ones(64))


def test_train_metrics_are_invariant_to_extreme_input_scale(unscaled_run, activations):
    settings = FAST_TRAIN_KWARGS | {"arch": unscaled_run.config.arch}

    tiny_run = sae.train(activations[:5000] * 2.0**-80, **settings)
    huge_run = sae.train(activations[:5000] * 2.0**80, **settings)

    for name in ("explained_variance", "l0", "dead_fraction"):
        assert tiny_run.metrics[name] == huge_run.metrics[name]
        assert tiny_run.metrics[name] == pytest.approx(unscaled_run.metrics[name])


def test_threshold_updates_survive_bfloat16_matmuls(activations, monkeypatch):
    def measure_threshold_change():
        model = make_random_sae(32, 64, arch="jumprelu")
        step = FusedStep(model, backend=reference)
        initial_threshold = model.threshold.detach().clone()
        for batch in activations[:12_800].split(64):
            step.update_weights(3 * batch, lr=1e-6, coefficient=1.0)
        return (model.threshold - initial_threshold).abs().mean().item()

    expected = measure_threshold_change()
    monkeypatch.setattr(reference, "COMPUTE_DTYPE", torch.bfloat16)
    actual = measure_threshold_change()

    assert actual == pytest.approx(expected, rel=0.05)
    # The change is below the resolution of bfloat16 at the initial thresholds.
    assert 0 < expected < 2**-10


@pytest.mark.parametrize("variant", ARCHITECTURE_VARIANTS)
def test_gradient_is_independent_of_chunk_size(variant, monkeypatch):
    def compute_first_moments():
        model = make_random_sae(9, 30, **ARCHITECTURE_VARIANTS[variant])
        step = FusedStep(model, backend=reference)
        step.update_weights(torch.randn(256, 9), lr=1e-3, coefficient=1.0)
        return {name: state.exp_avg for name, state in step.optimizer.states.items()}

    expected = compute_first_moments()
    monkeypatch.setattr(chunking, "CHUNK_ELEMENTS", 1)
    actual = compute_first_moments()

    assert chunking.get_chunk_size(torch.empty(30)) == 256 / 4
    assert_close(actual, expected)


def test_train_rejects_misspelled_custom_option_before_writing(activations, tmp_path):
    config_path = tmp_path / "config.toml"
    config_path.write_text("[options]\nsteepnes = 2\n")

    with pytest.raises(sae.UserError, match="steepnes"):
        sae.train(activations, config=config_path, out=tmp_path / "run")

    assert not (tmp_path / "run").exists()


def test_train_counts_skipped_rows_when_half_are_non_finite(activations):
    data = activations.clone()
    data[10_000:30_000] = torch.inf

    run = sae.train(data, **FAST_TRAIN_KWARGS | {"samples": 36_000})

    assert run.metrics["non_finite_samples"] + run.metrics["non_finite_rows"] == 20_000
    assert run.metrics["explained_variance"] > 0.6
