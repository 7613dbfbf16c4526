"""Checkpoints, signals and `resume=True` for training runs and sweeps."""

import errno
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch

import sae
from sae.formats import checkpoint
from sae.formats.checkpoint import list_checkpoints
from sae.training.trainer import Trainer
from sae.utils.filesystem import lock_output_directory
from tests.helpers.factories import ARCHITECTURE_VARIANTS
from tests.helpers.files import REPOSITORY_ROOT, corrupt_byte
from tests.helpers.interrupts import retry_until_finished
from tests.helpers.resume_checks import RESUME_TRAIN_KWARGS, assert_runs_identical, shrink_shuffle_buffers

STREAM_TRAIN_KWARGS = RESUME_TRAIN_KWARGS | {"eval_rows": 1000}


@pytest.fixture
def interrupted_directory(activations, tmp_path, interrupt_at_steps):
    """The directory of an unfinished run with checkpoints at steps 20 and 50."""
    interrupt_at_steps(10, 20, 50)
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            sae.train(activations, out=tmp_path / "run", resume=True, **RESUME_TRAIN_KWARGS)
    return tmp_path / "run"


def make_stream(activations):
    return iter(activations.split(500))


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("variant", [*ARCHITECTURE_VARIANTS, "pursuit", "transcoder", "crosscoder"])
def test_resumed_run_is_bit_identical_to_uninterrupted_run(variant, activations, tmp_path, interrupt_at_steps):
    # Non-finite rows and outliers exercise the counters that a checkpoint must hold.
    data = activations[:12_000].clone()
    data[::300] = torch.nan
    data[1::300] *= 100
    variants = ARCHITECTURE_VARIANTS | {
        "pursuit": {"arch": "pursuit", "robust": True},
        "transcoder": {"target": data.relu(), "skip": True},
        "crosscoder": {"data": {"a": data, "b": 5 * data.relu()}},
    }
    settings = RESUME_TRAIN_KWARGS | {"data": data} | variants[variant]
    expected = sae.train(out=tmp_path / "expected", **settings)

    interrupt_at_steps(1, 9, 42, 59, 110, 125)
    actual, interruption_count = retry_until_finished(sae.train, out=tmp_path / "actual", resume=True, **settings)

    assert interruption_count == 6
    assert_runs_identical(actual.folder, expected.folder)
    assert actual.metrics == expected.metrics
    assert not any((actual.folder / "checkpoints").iterdir())


def test_resumed_run_is_bit_identical_when_killed_at_random_times(tmp_path):
    script = REPOSITORY_ROOT / "scripts/kill_and_resume.py"
    command = [sys.executable, script, tmp_path, "--kills", "4", "--samples", "300000"]

    process = subprocess.run(command, capture_output=True, text=True, check=True)

    assert "identical" in process.stdout


def test_stream_resumes_after_source_raises(activations, tmp_path, monkeypatch):
    shrink_shuffle_buffers(monkeypatch)

    def generate_then_fail():
        yield from activations[:20_000].split(500)
        raise ConnectionError

    with pytest.raises(ConnectionError):
        sae.train(generate_then_fail(), out=tmp_path / "actual", **STREAM_TRAIN_KWARGS)
    assert list_checkpoints(tmp_path / "actual")

    with pytest.raises(sae.UserError, match="the data was a stream"):
        sae.train(make_stream(activations.flip(0)), out=tmp_path / "actual", resume=True, **STREAM_TRAIN_KWARGS)

    for name in ("actual", "expected"):
        sae.train(make_stream(activations), out=tmp_path / name, resume=True, **STREAM_TRAIN_KWARGS)
    assert_runs_identical(tmp_path / "actual", tmp_path / "expected")


def test_stream_resumes_after_source_blocks_or_ends_early(activations, tmp_path, monkeypatch):
    shrink_shuffle_buffers(monkeypatch)
    settings = STREAM_TRAIN_KWARGS | {"resume": True}

    def generate_then_receive_sigterm():
        yield from activations[:20_000].split(500)
        signal.raise_signal(signal.SIGTERM)
        pytest.fail("SIGTERM was deferred while the run was waiting for data")

    with pytest.raises(SystemExit):
        sae.train(generate_then_receive_sigterm(), out=tmp_path / "actual", **settings)
    assert list_checkpoints(tmp_path / "actual")

    with pytest.raises(sae.UserError, match="ran out after 24,000 of 32,000"):
        sae.train(make_stream(activations[:25_000]), out=tmp_path / "actual", **settings)
    assert list_checkpoints(tmp_path / "actual")

    for name in ("actual", "expected"):
        sae.train(make_stream(activations), out=tmp_path / name, **settings)
    assert_runs_identical(tmp_path / "actual", tmp_path / "expected")


def test_resumed_sweep_keeps_last_finite_state_of_diverged_run(activations, tmp_path, interrupt_at_steps, monkeypatch):
    original_train_step = Trainer.train_step

    def inject_nan_then_step(self, batch):
        if self.config.seed == 1 and self.step_count == 30:
            self.model.w_dec.data[0] = torch.nan
        return original_train_step(self, batch)

    expected = sae.train(activations, out=tmp_path / "expected", **RESUME_TRAIN_KWARGS)
    monkeypatch.setattr(Trainer, "train_step", inject_nan_then_step)
    interrupt_at_steps(20, 50, 70, 90)

    # The second iteration finds the sweep finished and reads its results back.
    for _ in range(2):
        sweep, _ = retry_until_finished(
            sae.sweep, activations, seed=[0, 1], out=tmp_path / "sweep", resume=True, **RESUME_TRAIN_KWARGS
        )
        assert_runs_identical(sweep.runs["seed-0"].folder, expected.folder)
        _, _, last_good_checkpoint = sweep.table[1]["error"].rpartition("--init ")
        assert sae.load(last_good_checkpoint).w_dec.isfinite().all()


def test_divergence_error_names_last_finite_checkpoint(activations, tmp_path, monkeypatch):
    original_train_step = Trainer.train_step

    def step_then_inject_infinity(self, batch):
        records = original_train_step(self, batch)
        if self.step_count == 7:
            self.fused_step.optimizer.states["w_enc"].exp_avg_sq[3] = torch.inf
        return records

    monkeypatch.setattr(Trainer, "train_step", step_then_inject_infinity)

    with pytest.raises(sae.UserError, match=r"diverged by step 7.*--init .*step-000000006$"):
        sae.train(activations, out=tmp_path, checkpoint_every=1e-9, **RESUME_TRAIN_KWARGS)

    assert [path.name for path in list_checkpoints(tmp_path)] == ["step-000000005", "step-000000006"]
    assert not (tmp_path / "sae.safetensors").exists()


@pytest.mark.parametrize("arch", ["jumprelu", "pursuit"])
def test_checkpoint_loads_as_sae_for_raw_activations(arch, activations, tmp_path, interrupt_at_steps, monkeypatch):
    raw_activations = 1000 * activations + 5000
    settings = RESUME_TRAIN_KWARGS | {"arch": arch, "out": tmp_path, "resume": True}
    monkeypatch.setattr(checkpoint, "MAX_ROW_FILE_BYTES", 20_000)
    interrupt_at_steps(125)
    with pytest.raises(KeyboardInterrupt):
        sae.train(raw_activations, **settings)
    with pytest.raises(sae.UserError, match=r"has not finished.*step-000000125"):
        sae.load(tmp_path)

    actual = sae.load(list_checkpoints(tmp_path)[-1])

    expected = sae.train(raw_activations, **settings).sae
    assert torch.equal(actual(raw_activations[:99]), expected(raw_activations[:99]))


def test_sigterm_exits_with_code_143_after_saving(activations, tmp_path, interrupt_at_steps):
    interrupt_at_steps(5, signal_number=signal.SIGTERM)

    with pytest.raises(SystemExit, match="143"):
        sae.train(activations, out=tmp_path, **RESUME_TRAIN_KWARGS)

    assert [path.name for path in list_checkpoints(tmp_path)] == ["step-000000005"]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_sigterm_calls_user_handler_after_saving(activations, tmp_path, interrupt_at_steps):
    checkpoints_seen_by_handler = []

    def record_latest_checkpoint(signal_number, frame):
        checkpoints_seen_by_handler.append(list_checkpoints(tmp_path)[-1].name)

    interrupt_at_steps(8, signal_number=signal.SIGTERM)
    signal.signal(signal.SIGTERM, record_latest_checkpoint)
    try:
        sae.train(activations, out=tmp_path, **RESUME_TRAIN_KWARGS)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)

    assert checkpoints_seen_by_handler == ["step-000000008"]


def test_resume_rejects_changed_settings_without_modifying_files(activations, trained_run, interrupted_directory):
    expected_files = read_all_files(interrupted_directory)
    changed_data = activations.clone()
    changed_data[12_345, 6] += 1
    settings = RESUME_TRAIN_KWARGS | {"data": activations, "out": interrupted_directory, "resume": True}

    for changed_settings, expected_message in (
        ({"lr": 0.001}, "lr was 0.02.*, and is now 0.001"),
        ({"seed": 1}, "seed was 0"),
        ({"arch": "gated"}, "arch was l1"),
        ({"data": changed_data}, "the data was 40,000 rows"),
        ({"init": trained_run.sae, "latents": 64}, "latents was 200"),
        ({"resume": False}, "--resume"),
    ):
        with pytest.raises(sae.UserError, match=expected_message):
            sae.train(**settings | changed_settings)

    assert read_all_files(interrupted_directory) == expected_files


def test_resume_does_not_retrain_finished_run(activations, tmp_path, run_cli):
    data_path = tmp_path / "x.npy"
    np.save(data_path, activations)
    command = ["train", "--out", tmp_path / "run", "--resume", "--json"]
    expected_output = run_cli(*command, "--data", data_path, "--samples", 3000)
    expected_mtime = (tmp_path / "run/sae.safetensors").stat().st_mtime_ns

    assert run_cli(*command, "--data", data_path, "--samples", 3000) == expected_output
    assert run_cli(*command) == expected_output
    with pytest.raises(SystemExit, match="samples was 3000"):
        run_cli(*command, "--samples", 4000)

    assert (tmp_path / "run/sae.safetensors").stat().st_mtime_ns == expected_mtime


def test_resume_rejects_directory_without_run_record(activations, tmp_path, run_cli):
    np.save(tmp_path / "x.npy", activations)

    with pytest.raises(SystemExit, match="cannot be resumed"):
        run_cli("train", "--data", tmp_path / "x.npy", "--out", tmp_path, "--resume")


def test_resume_detects_corruption_of_every_checkpoint_file(activations, interrupted_directory):
    earlier_checkpoint, latest_checkpoint = list_checkpoints(interrupted_directory)
    expected_message = f"{latest_checkpoint.name}/.*safetensors: .*[Rr]emove {latest_checkpoint}"

    def truncate_file(path):
        path.write_bytes(path.read_bytes()[:-1])

    def replace_with_earlier_file(path):
        shutil.copy(earlier_checkpoint / path.name, path)

    for path in latest_checkpoint.iterdir():
        original_bytes = path.read_bytes()
        for corrupt_file in (corrupt_byte, truncate_file, replace_with_earlier_file):
            corrupt_file(path)
            with pytest.raises(sae.UserError, match=expected_message):
                sae.train(activations, out=interrupted_directory, resume=True, **RESUME_TRAIN_KWARGS)
            path.write_bytes(original_bytes)


def test_resume_uses_earlier_checkpoint_when_latest_is_partial(activations, interrupted_directory, tmp_path):
    latest_checkpoint = list_checkpoints(interrupted_directory)[-1]
    # This is what a process that is killed during a save leaves behind.
    latest_checkpoint.rename(latest_checkpoint.with_suffix(".partial"))

    for directory in (interrupted_directory, tmp_path / "expected"):
        sae.train(activations, out=directory, resume=True, **RESUME_TRAIN_KWARGS)

    assert_runs_identical(interrupted_directory, tmp_path / "expected")


def test_existing_checkpoints_survive_full_disk(activations, interrupted_directory, monkeypatch, capsys):
    expected_checkpoints = list_checkpoints(interrupted_directory)
    settings = RESUME_TRAIN_KWARGS | {"out": interrupted_directory, "resume": True}
    original_fsync = os.fsync

    def fsync_small_files_only(file_descriptor):
        if os.fstat(file_descriptor).st_size > 40_000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        original_fsync(file_descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync_small_files_only)
        with pytest.raises(OSError, match=r"sae\.safetensors: No space left"):
            sae.train(activations, checkpoint_every=0.05, **settings)

    assert "No checkpoint was saved" in capsys.readouterr().err
    assert sorted((interrupted_directory / "checkpoints").iterdir()) == expected_checkpoints
    assert not list(interrupted_directory.rglob("*.partial"))
    run = sae.train(activations, **settings)
    assert run.history[-1]["samples"] == settings["samples"]


def test_resume_rejects_directory_locked_by_another_writer(activations, interrupted_directory):
    with (
        lock_output_directory(interrupted_directory, resume=True),
        pytest.raises(sae.UserError, match="Another process is writing"),
    ):
        sae.train(activations, out=interrupted_directory, resume=True, **RESUME_TRAIN_KWARGS)
