"""`sae.train`: its outputs, its settings, its data sources and its errors."""

import json
from contextlib import closing

import pytest
import torch
from torch.testing import assert_close

import sae
from sae.data.eval_split import EvalSplit
from tests.helpers.factories import FAST_TRAIN_KWARGS
from tests.helpers.training import filter_records


@pytest.fixture
def minimal_stream_buffer(monkeypatch):
    """Prevents a short stream from being read completely and treated as an array."""
    monkeypatch.setattr("sae.data.buffer.STREAM_BUFFER_BYTES", 1)


def test_train_keeps_decoder_rows_at_unit_norm(trained_run):
    assert_close(trained_run.sae.w_dec.detach().norm(dim=1), torch.ones(64))


def test_train_writes_documented_files(trained_run):
    assert {path.name for path in trained_run.folder.iterdir()} == {
        "checkpoints",
        "config.toml",
        "details.json",
        "metrics.jsonl",
        "report.html",
        "run.json",
        "sae.safetensors",
    }


def test_saved_sae_equals_returned_sae(trained_run, activations):
    assert torch.equal(sae.load(trained_run.folder)(activations), trained_run.sae(activations))


def test_metrics_log_equals_history(trained_run):
    lines = (trained_run.folder / "metrics.jsonl").read_text().splitlines()

    records = [json.loads(line) for line in lines]

    assert records == [{"format": 1, **record} for record in trained_run.history]
    assert records[-1]["samples"] == 200_000


def test_saved_config_reproduces_run_bit_for_bit(trained_run, activations):
    run = sae.train(activations, config=trained_run.folder / "config.toml", quiet=True)

    assert_close(run.sae.state_dict(), trained_run.sae.state_dict(), rtol=0, atol=0)


def test_saved_config_accepts_other_architecture_without_resampling(trained_run, activations):
    config_path = trained_run.folder / "config.toml"

    run = sae.train(activations, config=config_path, arch="topk", resample="none", samples=30_000, quiet=True)

    assert run.metrics["resampled"] == 0
    assert run.config.recycle is None
    assert run.config.unshrink is None


def test_train_logs_scheduled_learning_rate(activations):
    run = sae.train(activations, **FAST_TRAIN_KWARGS, batch=1024, lr=0.01, warmup=0.25, decay=0.5)

    rates = [record["lr"] for record in filter_records(run.history, "train")]

    assert rates == pytest.approx([0.005, 0.01, 0.01, 0.01, 0.01, 0.0075, 0.005, 0.0025])


FREQUENT_RESAMPLING = {"latents": 512, "dead_after": 256}
ENOUGH_STATISTICS = {"batch": 64, "dead_after": 2560}
"""Settings with which recycling and the absorption penalty start within a short run."""
WEIGHT_CHANGING_SETTINGS = [
    (FREQUENT_RESAMPLING, {"seed": 1}),
    (FREQUENT_RESAMPLING, {"data_seed": 1}),
    (FREQUENT_RESAMPLING, {"batch": 100}),
    (FREQUENT_RESAMPLING, {"lr": 1e-3}),
    (FREQUENT_RESAMPLING, {"warmup": 0.3}),
    (FREQUENT_RESAMPLING, {"decay": 0.1}),
    (FREQUENT_RESAMPLING, {"resample": "classic"}),
    (FREQUENT_RESAMPLING, {"resample": "none"}),
    (FREQUENT_RESAMPLING, {"dead_after": 512}),
    (FREQUENT_RESAMPLING, {"eval_rows": 100}),
    (FREQUENT_RESAMPLING | {"arch": "topk", "resample": "none"}, {"auxk": 0.5}),
    (ENOUGH_STATISTICS, {"recycle": 0.2}),
    (ENOUGH_STATISTICS, {"untangle": 0}),
    ({}, {"robust": True}),
    ({}, {"unshrink": False}),
    ({"arch": "matryoshka"}, {"prefixes": (8, 64)}),
    ({"arch": "jumprelu"}, {"estimator": "threshold"}),
    ({"arch": "jumprelu"}, {"bandwidth": 0.2}),
    ({"arch": "pursuit"}, {"pursuit_rounds": 1}),
]


@pytest.mark.parametrize("base_settings, change", WEIGHT_CHANGING_SETTINGS, ids=str)
def test_setting_changes_trained_weights(activations, base_settings, change):
    settings = FAST_TRAIN_KWARGS | base_settings

    baseline_run = sae.train(activations, **settings)
    run = sae.train(activations, **settings | change)

    assert {name: getattr(run.config, name) for name in change} == change
    assert not torch.equal(run.sae.w_enc, baseline_run.sae.w_enc)


@pytest.mark.parametrize("resample, recycle, untangle", [("residual", 0, 30), ("none", None, 0)])
def test_fine_tuning_defaults_preserve_latents(trained_run, activations, resample, recycle, untangle):
    run = sae.train(activations, init=trained_run, samples=9, resample=resample, quiet=True)

    assert run.config.recycle == recycle
    assert run.config.untangle == untangle


def test_train_excludes_eval_rows(activations):
    modified = activations.clone()
    modified[EvalSplit(len(activations), 4000).eval_indices] *= -1
    settings = FAST_TRAIN_KWARGS | {"samples": 80_000}

    original_run = sae.train(activations, **settings)
    modified_run = sae.train(modified, **settings)

    assert torch.equal(modified_run.sae.w_enc, original_run.sae.w_enc)
    assert modified_run.metrics["explained_variance"] < original_run.metrics["explained_variance"]


def test_train_result_is_independent_of_data_container(activations):
    expected = sae.train(activations, **FAST_TRAIN_KWARGS).sae.w_dec

    for data in (activations.numpy(), activations.split(333), iter(activations.view(40, 10, 100, 32))):
        assert torch.equal(sae.train(data, **FAST_TRAIN_KWARGS).sae.w_dec, expected)


def test_train_reports_number_of_passes(activations, capsys):
    sae.train(activations[:1000], **FAST_TRAIN_KWARGS | {"samples": 2700, "quiet": False})

    assert "3 passes over 900 rows" in capsys.readouterr().err


@pytest.mark.usefixtures("minimal_stream_buffer")
def test_train_is_unaffected_when_stream_enables_inference_mode_and_autocast(activations):
    def generate_batches():
        with torch.inference_mode(), torch.autocast("cpu"):
            yield from activations.split(500)

    settings = FAST_TRAIN_KWARGS | {"samples": 30_000, "eval_rows": 1000}
    expected = sae.train(iter(activations.split(500)), **settings)

    with closing(generate_batches()) as stream:
        actual = sae.train(stream, **settings)

    assert torch.equal(actual.sae.w_dec, expected.sae.w_dec)
    assert actual.metrics == expected.metrics


@pytest.mark.usefixtures("minimal_stream_buffer")
def test_train_warns_when_default_samples_truncate_stream(activations, monkeypatch, capsys):
    monkeypatch.setattr("sae.training.resolved_config.MIN_DEFAULT_SAMPLES", 2000)

    sae.train(iter(activations.split(500)), **FAST_TRAIN_KWARGS | {"samples": None, "eval_rows": 1000})

    assert "default 2,000 samples" in capsys.readouterr().err


@pytest.mark.usefixtures("minimal_stream_buffer")
def test_train_saves_sae_before_raising_when_stream_is_exhausted(activations, tmp_path):
    settings = FAST_TRAIN_KWARGS | {"samples": 50_000, "eval_rows": 1000}

    with pytest.raises(sae.UserError, match="39,000 of 50,000") as error:
        sae.train(iter(activations.split(500)), out=tmp_path, **settings)

    assert torch.equal(sae.load(tmp_path).w_dec, error.value.run.sae.w_dec)


@pytest.mark.parametrize(
    "data, message",
    [
        (torch.ones(100, 4), "differ"),
        (torch.full((100, 4), torch.nan), "finite"),
        (torch.randn(3, 4), "3 rows"),
        ([torch.ones(5, 4), torch.ones(5, 3)], "Batch 1 has width 3"),
        (iter([torch.ones(5, 4), "text"]), "Batch 1 has type str"),
        (iter([]), "no rows"),
        (3, "Pass a path"),
    ],
)
def test_train_creates_no_output_when_data_is_invalid(data, message, tmp_path):
    with pytest.raises(sae.UserError, match=message):
        sae.train(data, out=tmp_path / "run", **FAST_TRAIN_KWARGS)

    assert not (tmp_path / "run").exists()


def test_train_saves_no_sae_when_diverged(activations, tmp_path, monkeypatch):
    monkeypatch.setattr(sae.SAE, "constrain", lambda model: model.b_dec.fill_(torch.inf))

    with pytest.raises(sae.UserError, match="diverged by step 2,"):
        sae.train(activations, out=tmp_path, **FAST_TRAIN_KWARGS)

    assert not (tmp_path / "sae.safetensors").exists()


def test_train_raises_user_error_when_out_of_memory(activations, monkeypatch):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("sae.training.step.FusedStep.__call__", raise_out_of_memory)

    with pytest.raises(sae.UserError, match=r"ran out of memory.*--latents"):
        sae.train(activations, **FAST_TRAIN_KWARGS)
