"""Commands on machines with a broken stderr, schedulers' signals, memory limits and inherited variables."""

import errno
import io
import json
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch

import sae
from sae.formats.checkpoint import list_checkpoints
from sae.training import memory_estimate
from sae.utils.host_memory import MemoryLimit
from tests.helpers.factories import FAST_TRAIN_KWARGS
from tests.helpers.files import REPOSITORY_ROOT

TRAIN_FLAGS = ("--latents", 64, "--l0", 3, "--samples", 1024, "--no-report")


class FullDiskStream(io.StringIO):
    def write(self, text):
        raise OSError(errno.ENOSPC, "No space left on device")


@pytest.fixture
def data_path(activations, tmp_path):
    np.save(tmp_path / "x.npy", activations[:4000])
    return tmp_path / "x.npy"


def test_commands_finish_with_stderr_on_full_disk(data_path, tmp_path, monkeypatch):
    stream = FullDiskStream()
    monkeypatch.setattr(sys, "stderr", stream)

    run = sae.train(data_path, out=tmp_path / "run", report=False, **FAST_TRAIN_KWARGS | {"quiet": False})
    report_path = sae.report(run.folder)
    toy_run = sae.toy(4, 2, 0.9, steps=10, starts=1)

    assert run.history[-1]["samples"] == FAST_TRAIN_KWARGS["samples"]
    assert report_path.exists()
    assert len(toy_run.models) == 1
    assert sys.stderr is stream


@pytest.mark.skipif(sys.platform == "win32", reason="requires POSIX signals")
@pytest.mark.parametrize("signal_name", ["SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU"])
def test_signal_saves_checkpoint_and_exits(signal_name, data_path, tmp_path, interrupt_at_steps, request):
    signal_number = signal.Signals[signal_name]
    original_handler = signal.signal(signal_number, signal.SIG_DFL)  # nohup ignores SIGHUP
    request.addfinalizer(lambda: signal.signal(signal_number, original_handler))
    interrupt_at_steps(3, signal_number=signal_number)

    with pytest.raises(SystemExit, match=str(128 + signal_number)):
        sae.train(data_path, out=tmp_path / "run", **FAST_TRAIN_KWARGS)

    assert [path.name for path in list_checkpoints(tmp_path / "run")] == ["step-000000003"]


def test_checkpoint_slower_than_torchrun_shutdown_timeout_is_reported(data_path, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "test")
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "0")
    settings = FAST_TRAIN_KWARGS | {"samples": 1024, "checkpoint_every": 1e-6, "report": False}

    sae.train(data_path, out=tmp_path / "run", **settings)

    assert capsys.readouterr().err.count("TORCH_ELASTIC_SHUTDOWN_TIMEOUT") == 1


def test_size_check_names_memory_limit(data_path, monkeypatch):
    monkeypatch.setattr(memory_estimate, "find_host_memory_limit", lambda: MemoryLimit(2**20, "ulimit -v"))

    with pytest.raises(sae.UserError, match=r"available under ulimit -v.*--latents \d+"):
        sae.train(data_path, **FAST_TRAIN_KWARGS | {"latents": 100_000})


@pytest.mark.parametrize("allocate", [torch.empty, np.empty])
def test_failed_host_allocation_raises_user_error(allocate, trained_run, data_path, monkeypatch):
    monkeypatch.setattr("sae.api.evaluate.evaluate_dataset", lambda *arguments: allocate(2**58))

    with pytest.raises(sae.UserError, match=r"ran out of memory.*--rows"):
        sae.evaluate(trained_run.sae, data_path)


@pytest.mark.skipif(sys.platform != "linux", reason="requires Linux's ulimit -v")
def test_memory_limit_below_size_of_libraries_is_named(data_path, tmp_path):
    command = [sys.executable, "-m", "sae", "train", "--data", data_path, "--out", tmp_path / "run"]

    result = subprocess.run(
        ["bash", "-c", 'ulimit -v 200000; "$@"', "bash", *command], cwd=REPOSITORY_ROOT, capture_output=True, text=True
    )

    assert result.stderr.strip() == "Error: There is not enough memory to load the libraries. Raise ulimit -v."


def test_inherited_world_size_trains_in_one_process(run_cli, data_path, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")

    output = run_cli("train", "--data", data_path, "--out", tmp_path / "run", "--json", *TRAIN_FLAGS)

    assert "explained_variance" in json.loads(output)


def test_batch_above_samples_is_reported(data_path, capsys):
    sae.train(data_path, **FAST_TRAIN_KWARGS | {"samples": 1000, "batch": 4096})

    assert "--batch is 4,096 but --samples is only 1,000" in capsys.readouterr().err
