"""Runs that release 0.5 interrupted at step 40, and a capture that it interrupted after one shard."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import sae
from tests.helpers.files import SAMPLES_DIRECTORY, read_log_without_timings

SETTINGS = {"latents": 16, "l0": 2, "samples": 2400, "batch": 32, "eval_rows": 200, "dead_after": 400}
SETTINGS |= {"device": "cpu", "quiet": True, "report": False, "resume": True}
INTERRUPTED_STEP = 40


@pytest.fixture
def samples(tmp_path):
    """A copy of the samples, whose records name the copied model."""
    directory = shutil.copytree(SAMPLES_DIRECTORY / "v5-unfinished", tmp_path / "samples")
    for path in (directory / "model-stream/run.json", directory / "capture/capture.json"):
        record = json.loads(path.read_text(encoding="utf-8"))
        record["facts"]["model"] = str((directory / "lm").resolve())
        path.write_text(json.dumps(record), encoding="utf-8")
    return directory


def assert_continues_released_run(run, name):
    """Check the log up to the interruption, and compare the SAE with that of 0.5's uninterrupted run."""
    released_directory = SAMPLES_DIRECTORY / "v5-unfinished"
    released_log = read_log_without_timings(released_directory / name)
    expected_directions = load_file(released_directory / "expected.safetensors")[name]

    assert released_log[-1]["step"] == INTERRUPTED_STEP
    assert read_log_without_timings(run.folder)[: len(released_log)] == released_log
    assert run.history[-1]["samples"] == SETTINGS["samples"]
    assert torch.cosine_similarity(run.sae.directions, expected_directions).median() > 0.99


def test_python_stream_resumes(samples):
    batches = iter(torch.from_numpy(np.load(samples / "activations.npy")).split(100))

    run = sae.train(batches, out=samples / "stream", **SETTINGS)

    assert_continues_released_run(run, "stream")


def test_sweep_resumes(samples):
    sweep = sae.sweep(samples / "activations.npy", arch=["jumprelu", "batchtopk"], out=samples / "sweep", **SETTINGS)

    assert list(sweep.runs) == ["jumprelu", "batchtopk"]
    for name, run in sweep.runs.items():
        assert_continues_released_run(run, f"sweep/{name}")


def test_synthetic_run_resumes(samples):
    run = sae.train(samples / "world.toml", arch="gated", out=samples / "synthetic", **SETTINGS)

    assert_continues_released_run(run, "synthetic")


def test_resume_restores_optimizer_and_batch_size(samples):
    run = sae.train(samples / "world.toml", arch="gated", out=samples / "synthetic", **SETTINGS | {"batch": None})

    assert (run.config.optimizer, run.config.batch) == ("adam", 32)


@pytest.mark.parametrize("setting", [{"optimizer": "rowwise"}, {"betas": (0, 0.999)}])
def test_resume_rejects_other_optimizer(samples, setting):
    with pytest.raises(sae.UserError, match="started with optimizer adam"):
        sae.train(samples / "world.toml", arch="gated", out=samples / "synthetic", **SETTINGS, **setting)


def test_model_stream_resumes(samples):
    capture_settings = {"model": samples / "lm", "site": "wte", "text": samples / "text.txt", "stream": True}

    run = sae.train(**capture_settings, arch="topk", out=samples / "model-stream", **SETTINGS)

    assert_continues_released_run(run, "model-stream")


def test_capture_resumes(samples, monkeypatch):
    monkeypatch.setattr("sae.data.cache.SHARD_BYTES", 2**16)  # the sample was made with one batch per shard
    first_shard = (samples / "capture/shard-00000.safetensors").read_bytes()
    settings = {"model": samples / "lm", "site": "wte", "text": samples / "text.txt", "quiet": True}

    resumed = sae.cache(**settings, out=samples / "capture", resume=True)

    expected = sae.cache(**settings, out=samples / "uninterrupted")
    assert (samples / "capture/shard-00000.safetensors").read_bytes() == first_shard
    assert len(resumed) == len((samples / "text.txt").read_bytes())
    assert torch.equal(resumed[:], expected[:])
