"""`--baseline`, the settings that it consists of, and the list of methods that a run reports."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import sae
from sae.config.schemas import TrainConfig
from sae.config.user_settings import load_user_settings
from sae.runs.resume_signature import ResumeRecord, find_mismatches
from tests.helpers.interrupts import retry_until_finished
from tests.helpers.resume_checks import assert_runs_identical, shrink_shuffle_buffers
from tests.helpers.training import filter_records, make_trainer

SETTINGS = {"latents": 64, "samples": 2560, "batch": 64, "eval_rows": 200, "device": "cpu", "quiet": True}
"""40 steps."""
BASELINE_SETTINGS = SETTINGS | {"baseline": True, "report": False}
PUBLISHED_ARCHITECTURES = ("l1", "topk", "batchtopk", "matryoshka", "jumprelu", "gated")


@pytest.fixture(scope="module")
def rows(activations):
    return activations[:3000]


def get_methods(run):
    (record,) = filter_records(run.history, "methods")
    return record["methods"]


@pytest.mark.parametrize("arch", PUBLISHED_ARCHITECTURES)
def test_baseline_uses_no_method_and_resumes_bit_identically(arch, rows, tmp_path, interrupt_at_steps):
    schedules = {"coefficient_warmup": 0.5, "schedule": "cosine", "lr_floor": 0.1}
    settings = BASELINE_SETTINGS | schedules | {"arch": arch, "dead_after": 128}
    run = sae.train(rows, out=tmp_path / "expected", **settings)

    interrupt_at_steps(7)
    retry_until_finished(sae.train, rows, out=tmp_path / "resumed", resume=True, **settings)

    assert get_methods(run) == []
    assert_runs_identical(tmp_path / "resumed", tmp_path / "expected")
    assert_close(run.sae.w_dec.norm(dim=1), torch.ones(64))


@pytest.mark.parametrize("arch", ["l1", "topk"])
def test_saved_config_repeats_baseline(arch, rows, tmp_path):
    sae.train(rows, arch=arch, out=tmp_path / "expected", **BASELINE_SETTINGS)

    sae.train(rows, config=tmp_path / "expected/config.toml", out=tmp_path / "repeated", report=False, quiet=True)

    assert_runs_identical(tmp_path / "repeated", tmp_path / "expected")


def test_baseline_flag_overrides_values_of_saved_config(trained_run):
    config_path = trained_run.folder / "config.toml"

    settings = load_user_settings(config_path, {"baseline": True, "untangle": 2}).training

    assert (settings["untangle"], settings["l0"]) == (2, 3)
    assert not settings.keys() & {"optimizer", "recycle", "data_init", "dead_after"}
    assert load_user_settings(config_path, {"baseline": False}).training["optimizer"] == "rowwise"


@pytest.mark.parametrize(
    "override, expected_methods",
    [
        ({"l0": 3}, ["L0 controller"]),
        ({"data_init": True}, ["data initialization"]),
        ({"optimizer": "rowwise"}, ["row-wise optimizer"]),
        ({"scale_bias_lr": True}, ["bias learning rate"]),
        ({"resample": "residual", "dead_after": 64}, ["residual resampling", "resampling at a set firing rate"]),
        ({"robust": True}, ["Cauchy loss"]),
        ({"unshrink": True}, ["shrinkage correction"]),
        ({"scale_massive": True}, ["massive-dimension scaling"]),
        ({"clip_outliers": True}, ["outlier clipping"]),
        ({"clip_grad": 0}, []),
        ({"free_norms": False}, []),
        ({"pre_bias": True}, []),
    ],
    ids=str,
)
def test_setting_overrides_baseline_and_is_reported(override, expected_methods, rows):
    data = rows * torch.tensor([30.0] + [1.0] * 31)
    data[::300] *= 100
    settings = BASELINE_SETTINGS | {"samples": 1280, "lr": 0.05}

    run = sae.train(data, **settings | override)

    assert get_methods(run) == expected_methods
    assert not torch.equal(run.sae.w_enc, sae.train(data, **settings).sae.w_enc)


def test_default_run_states_methods_in_log_and_model_card(trained_run, tmp_path):
    methods = get_methods(trained_run)

    sae.export(trained_run.folder, format="sae", out=tmp_path / "export")

    assert {"L0 controller", "recycling", "absorption penalty", "shrinkage correction"} <= set(methods)
    assert not {"Cauchy loss", "drift correction"} & set(methods)
    assert ", ".join(methods) in (tmp_path / "export/README.md").read_text()


@pytest.mark.parametrize("baseline", [False, True])
def test_stream_corrects_drift_unless_baseline(baseline, rows, monkeypatch):
    shrink_shuffle_buffers(monkeypatch)

    run = sae.train(iter(rows.split(100)), **BASELINE_SETTINGS | {"baseline": baseline})

    assert ("drift correction" in get_methods(run)) != baseline


def test_sweep_compares_baseline_with_defaults(rows):
    sweep = sae.sweep(rows, **BASELINE_SETTINGS | {"baseline": [False, True], "arch": "topk", "l0": 3})

    assert [bool(get_methods(run)) for run in sweep.runs.values()] == [True, False]


def test_command_line_sweep_accepts_baseline(run_cli, rows, tmp_path):
    np.save(tmp_path / "rows.npy", rows.numpy())
    flags = ["--arch", "l1", "topk", "--samples", 512, "--no-report"]

    run_cli("sweep", "--baseline", "--data", tmp_path / "rows.npy", "--out", tmp_path / "sweep", *flags)

    assert load_user_settings(tmp_path / "sweep/topk/config.toml").training["auxk"] == 1


def test_baseline_trains_transcoder_without_pre_bias(rows):
    run = sae.train(rows, target=rows[:, :20].relu(), arch="topk", skip=True, **BASELINE_SETTINGS)

    losses = [record["squared_error"] for record in filter_records(run.history, "train")]
    assert not run.config.pre_bias
    assert losses[-1] < 0.7 * losses[0]


def test_fine_tuning_with_baseline_starts_from_pretrained_function(trained_run, rows):
    run = sae.train(rows, init=trained_run, **BASELINE_SETTINGS | {"lr": 1e-9, "pre_bias": True, "samples": 128})

    assert_close(run.sae(rows[:100]), trained_run.sae(rows[:100]), atol=1e-3, rtol=0)


def test_published_resampling_gives_zero_bias_and_small_encoder_row(rows):
    trainer = make_trainer(rows, TrainConfig(arch="gated", baseline=True, latents=64))
    trainer.model.b_enc.data.fill_(-1)
    trainer.fused_step.dead_latents.samples_since_fired[:4] = trainer.config.dead_after

    trainer.resampler.resample(trainer.normalizer(rows), sample_count=1)

    assert trainer.model.b_enc[:5].tolist() == [0, 0, 0, 0, -1]
    assert_close(trainer.model.w_enc[:4], 0.2 * trainer.model.w_dec[:4])


@pytest.mark.parametrize("sparsity", [{"coefficient": 2.0}, {"l0": 3}], ids=str)
def test_coefficient_rises_linearly_during_warmup(sparsity, rows):
    run = sae.train(rows, coefficient_warmup=0.25, **SETTINGS | sparsity)

    coefficients = [record["coefficient"] for record in filter_records(run.history, "train")]
    # The proportional term of the controller contributes a factor of at most exp(0.5).
    tolerance = 0.65 if "l0" in sparsity else 1e-6
    assert coefficients[:11] == pytest.approx([0.2 * step for step in range(11)], rel=tolerance)
    assert (coefficients[-1] == 2) == ("coefficient" in sparsity)


@pytest.mark.parametrize(
    "settings, expected_factors",
    [
        ({"schedule": "constant"}, [1, 1, 1, 1]),
        ({"lr_floor": 0.2}, [1, 0.8, 0.6, 0.4]),
        ({"schedule": "cosine", "lr_floor": 0.2}, [1, 0.6 + 0.4 * 0.5**0.5, 0.6, 0.6 - 0.4 * 0.5**0.5]),
    ],
    ids=str,
)
def test_learning_rate_follows_schedule(settings, expected_factors, rows):
    run = sae.train(rows, lr=0.01, warmup=0, decay=1, **SETTINGS | settings | {"samples": 256})

    assert [100 * record["lr"] for record in filter_records(run.history, "train")] == pytest.approx(expected_factors)


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"arch": "pursuit", "baseline": True}, "--baseline does not apply to pursuit"),
        ({"transcoders": "cross-layer", "clip_grad": 1}, "--clip-grad does not apply to a cross-layer"),
        ({"target": torch.ones(3000, 4), "pre_bias": True}, "--pre-bias does not apply to a transcoder"),
    ],
    ids=["pursuit", "cross-layer", "transcoder"],
)
def test_train_rejects_inapplicable_setting(settings, message, rows):
    with pytest.raises(sae.UserError, match=message):
        sae.train(rows, **SETTINGS | settings)


def test_resume_rejects_setting_that_earlier_release_did_not_store():
    record = ResumeRecord({"lr": 0.1})

    assert find_mismatches(record, {"lr": 0.1, "schedule": "linear", "correct_drift": None}) == []
    assert find_mismatches(record, {"lr": 0.1, "schedule": "cosine"}) == ["schedule was linear, and is now cosine"]
