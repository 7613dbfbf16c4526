"""Training with each architecture, as an autoencoder, a transcoder and a crosscoder."""

import copy

import pytest
import torch
from torch.testing import assert_close

import sae
from sae.layout import Layout
from sae.training.resampling import RESAMPLED_RATE_FACTOR
from sae.training.trainer import Trainer
from tests.helpers.factories import ARCHITECTURE_VARIANTS, FAST_TRAIN_KWARGS, LAYOUTS, make_random_sae
from tests.helpers.training import resample_latents

parametrize_arch = pytest.mark.parametrize("arch", ["l1", "topk", "batchtopk", "matryoshka", "jumprelu", "gated"])


def make_training_data(activations, layout_name):
    """Return the data arguments of `sae.train`, and the SAE's input. The sites have large means and unequal scales."""
    x = 300 * activations + 1000
    second_site = 0.01 * activations[:, :20].relu() - 5
    if layout_name == "crosscoder":
        return {"data": {"a": x, "b": second_site}}, torch.cat([x, second_site], 1)
    data_arguments = {
        "autoencoder": {"data": x},
        "transcoder": {"data": x, "target": second_site},
        "skip": {"data": x, "target": second_site, "skip": True},
    }
    return data_arguments[layout_name], x


def call_before_finalize(monkeypatch, function):
    """Return a list that receives `function(trainer)` for each trainer, while its SAE is in normalized units."""
    original_finalize = Trainer.finalize
    results = []

    def finalize(trainer):
        results.append(function(trainer))
        return original_finalize(trainer)

    monkeypatch.setattr(Trainer, "finalize", finalize)
    return results


@parametrize_arch
@pytest.mark.parametrize("layout_name", LAYOUTS)
def test_saved_sae_on_raw_data_matches_trained_sae(arch, layout_name, activations, tmp_path, monkeypatch):
    snapshots = call_before_finalize(monkeypatch, lambda trainer: (copy.deepcopy(trainer.model), trainer.normalizer))
    data_arguments, x = make_training_data(activations[:4000], layout_name)

    run = sae.train(**data_arguments, arch=arch, out=tmp_path, unshrink=False, **FAST_TRAIN_KWARGS)
    saved_model = sae.load(tmp_path)

    [(normalized_model, normalizer)] = snapshots
    input_centre, output_centre = saved_model.layout.split(normalizer.centre)
    input_scale, output_scale = saved_model.layout.split(normalizer.scale)
    expected = normalized_model.double()((x.double() - input_centre) * input_scale)
    actual = (saved_model(x) - output_centre) * output_scale
    relative_errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    # A quantile, because rounding can move an entry across its threshold.
    assert relative_errors.quantile(0.995) < 2e-3

    assert torch.equal(saved_model(x), run.sae(x))
    assert saved_model.options == run.sae.options
    assert saved_model.gains == run.sae.gains
    # The decoder has unit norm with its sites at equal scale.
    output_gains = saved_model.layout.split(saved_model.layout.expand_to_columns(saved_model.gains).float())[1]
    assert_close((saved_model.w_dec * output_gains).norm(dim=1), torch.ones(64))
    assert_close(saved_model.site_norms().norm(dim=1), torch.ones(64))
    metrics = sae.evaluate(saved_model, data_arguments["data"], target=data_arguments.get("target"), rows=400)
    assert metrics.items() <= run.metrics.items()


@parametrize_arch
@pytest.mark.parametrize("layout_name", ["autoencoder", "transcoder"])
def test_resampled_latents_fire_at_target_rate(arch, layout_name, activations, monkeypatch):
    def measure_resampled_firing_rate(trainer):
        rows = trainer.normalizer(trainer.buffer.dataset[:4000])
        resample_latents(trainer, torch.arange(8), rows)
        x, _ = trainer.model.layout.split(rows)
        return (trainer.model.encode(x)[:, :8] > 0).float().mean()

    firing_rates = call_before_finalize(monkeypatch, measure_resampled_firing_rate)
    data_arguments, _ = make_training_data(activations, layout_name)

    sae.train(**data_arguments, arch=arch, **FAST_TRAIN_KWARGS | {"samples": 30_000})

    [firing_rate] = firing_rates
    mean_firing_rate = FAST_TRAIN_KWARGS["l0"] / FAST_TRAIN_KWARGS["latents"]
    # TopK applies no threshold, so a new latent is also selected in rows where all pre-activations are low.
    upper_bound = 1 if arch == "topk" else 1.1 * RESAMPLED_RATE_FACTOR
    assert 0.9 * RESAMPLED_RATE_FACTOR < firing_rate / mean_firing_rate < upper_bound


@pytest.mark.parametrize("variant", ARCHITECTURE_VARIANTS)
def test_saved_config_reproduces_run(variant, activations, tmp_path):
    settings = FAST_TRAIN_KWARGS | ARCHITECTURE_VARIANTS[variant]
    expected = sae.train(activations, out=tmp_path, dead_after=512, **settings)

    actual = sae.train(activations, config=tmp_path / "config.toml", quiet=True)

    assert_close(actual.sae.state_dict(), expected.sae.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "arch, option",
    [
        *((arch, {"auxk": 1}) for arch in ("topk", "batchtopk", "matryoshka", "jumprelu")),
        ("matryoshka", {"prefixes": [7]}),
        ("jumprelu", {"bandwidth": 0.1}),
        ("jumprelu", {"estimator": "threshold"}),
        ("l1", {"data_seed": 4}),
    ],
    ids=str,
)
def test_option_changes_trained_weights(arch, option, activations):
    settings = FAST_TRAIN_KWARGS | {"arch": arch, "latents": 512, "dead_after": 256}

    default_run = sae.train(activations, **settings)
    modified_run = sae.train(activations, **settings | option)

    assert not torch.equal(modified_run.sae.w_dec, default_run.sae.w_dec)


@pytest.mark.parametrize("arch", ["jumprelu", "gated"])
def test_larger_coefficient_lowers_l0(arch, activations):
    settings = FAST_TRAIN_KWARGS | {"arch": arch, "l0": None}

    weak_penalty_run = sae.train(activations, coefficient=0.3, **settings)
    strong_penalty_run = sae.train(activations, coefficient=3, **settings)

    assert weak_penalty_run.metrics["l0"] > 1.3 * strong_penalty_run.metrics["l0"]


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"arch": "topk", "l0": None, "coefficient": 1}, "--coefficient does not apply to topk"),
        ({"arch": "topk", "l0": 2.5}, "integer l0"),
        ({"arch": "l1", "auxk": 0.1}, "--auxk does not apply to l1"),
        ({"arch": "gated", "bandwidth": 1}, "--bandwidth does not apply to gated"),
        ({"arch": "batchtopk", "prefixes": [8]}, "--prefixes does not apply"),
        ({"arch": "matryoshka", "prefixes": [8, 65]}, "prefix of 65"),
        ({"arch": "matryoshka", "estimator": "full"}, "--estimator does not apply"),
        ({"skip": True}, "transcoders only"),
        ({"l0": [2, 3]}, "sae sweep"),
        ({"target": torch.ones(5, 3)}, "The target has 5 rows"),
        ({"target": iter([torch.ones(5, 3)])}, "streams"),
    ],
)
def test_train_rejects_inapplicable_setting(settings, message, activations, tmp_path):
    with pytest.raises(sae.UserError, match=message):
        sae.train(activations, out=tmp_path / "run", **FAST_TRAIN_KWARGS | settings)

    assert not (tmp_path / "run").exists()


def test_evaluate_rejects_transcoder_without_target(activations):
    transcoder = make_random_sae(Layout((32,), (12,)), 64, arch="topk", l0=3)

    with pytest.raises(sae.UserError, match=r"32 to 12.*--target"):
        sae.evaluate(transcoder, activations)
