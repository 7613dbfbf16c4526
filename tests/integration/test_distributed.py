"""Training and capture on several CPU processes, compared with a single process."""

import os
import shutil
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import sae
from sae.formats.checkpoint import list_checkpoints
from tests.helpers import distributed_worker
from tests.helpers.files import REPOSITORY_ROOT, read_log_without_timings

CURVE_METRICS = ("loss", "squared_error", "l0", "explained_variance", "coefficient")
STREAM_CASES = ("stream", "model_stream")
LOOPBACK_ADDRESS = "127.0.0.1"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1", f"--master-addr={LOOPBACK_ADDRESS}"]


def find_free_port():
    with socket.socket() as listener:
        listener.bind((LOOPBACK_ADDRESS, 0))
        return listener.getsockname()[1]


def run_process(command):
    result = subprocess.run(
        [str(argument) for argument in command],
        cwd=REPOSITORY_ROOT,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert result.returncode == 0, result.stderr
    return result


def run_torchrun(world_size, *arguments):
    return run_process([*TORCHRUN, f"--master-port={find_free_port()}", f"--nproc-per-node={world_size}", *arguments])


def read_events(run_directory, event):
    return [record for record in read_log_without_timings(run_directory) if record["event"] == event]


def assert_curves_close(actual_directory, expected_directory, record_count):
    def read_curve(run_directory):
        records = read_events(run_directory, "train")[:record_count]
        return torch.tensor([[record[name] for name in CURVE_METRICS] for record in records])

    assert_close(read_curve(actual_directory), read_curve(expected_directory), rtol=2e-4, atol=1e-5)


@pytest.fixture(scope="module")
def output_directories(tmp_path_factory, tiny_lm_directory):
    """The output of `distributed_worker` for each world size."""
    (tiny_lm_directory / "text.txt").write_text("".join(f"{n} is {n * n}\n" for n in range(1500)))
    directories = {world_size: tmp_path_factory.mktemp(f"world_size_{world_size}_") for world_size in (1, 2, 3)}
    worker = ["-m", distributed_worker.__name__]
    run_process([sys.executable, *worker, directories[1], tiny_lm_directory])
    for world_size in (2, 3):
        run_torchrun(world_size, *worker, directories[world_size], tiny_lm_directory)
    return directories


@pytest.mark.parametrize(
    "case, world_size",
    [(case, 2) for case in (*distributed_worker.TWO_RANK_CASES, *STREAM_CASES)]
    + [(case, 3) for case in (*distributed_worker.build_training_cases(), *STREAM_CASES)],
)
def test_distributed_train_matches_single_process(output_directories, case, world_size):
    expected_directory = output_directories[1] / case
    actual_directory = output_directories[world_size] / case

    # Rounding differences grow with training, so only the first records are compared tightly.
    assert_curves_close(actual_directory, expected_directory, record_count=8)
    expected = read_log_without_timings(expected_directory)[-1]
    actual = read_log_without_timings(actual_directory)[-1]
    assert actual["explained_variance"] == pytest.approx(expected["explained_variance"], abs=0.02)
    assert actual["l0"] == pytest.approx(expected["l0"], rel=0.05)
    assert actual["non_finite_samples"] == expected["non_finite_samples"]
    assert sae.load(actual_directory).w_dec.shape == sae.load(expected_directory).w_dec.shape
    assert {path.name for path in actual_directory.iterdir()} == {path.name for path in expected_directory.iterdir()}


@pytest.mark.parametrize("world_size", [2, 3])
def test_stream_divides_forward_passes_among_ranks(output_directories, world_size):
    def read_batch_counts(size):
        return [int((output_directories[size] / f"stream-batch-count-{rank}").read_text()) for rank in range(size)]

    assert read_batch_counts(world_size) == [read_batch_counts(1)[0] / world_size] * world_size


@pytest.mark.parametrize("world_size", [2, 3])
def test_snapshot_measures_recovery_over_all_ranks(output_directories, world_size):
    expected = read_events(output_directories[1] / "world", "snapshot")[0]
    actual = read_events(output_directories[world_size] / "world", "snapshot")[0]

    assert actual["mean_max_cosine"] == pytest.approx(expected["mean_max_cosine"], abs=1e-4)


@pytest.mark.parametrize("world_size", [2, 3])
def test_resampling_counts_dead_latents_over_all_ranks(output_directories, world_size):
    expected = read_events(output_directories[1] / "topk", "resample")[0]
    actual = read_events(output_directories[world_size] / "topk", "resample")[0]

    assert actual == expected


@pytest.mark.parametrize("rank", range(3))
def test_train_raises_on_every_rank_when_ranks_differ(output_directories, rank):
    data_error, seed_error, penalty_error = (output_directories[3] / f"errors-{rank}").read_text().splitlines()

    assert data_error.startswith("the data is")
    assert seed_error.startswith("seed is 0 on rank 0 but 1 on rank 1")
    assert "self.shard" in penalty_error


def test_distributed_cache_matches_single_process(output_directories):
    expected = sae.open_activations(output_directories[1] / "cache")
    actual = sae.open_activations(output_directories[3] / "cache")

    assert_close(actual[:], expected[:])


def test_distributed_cache_divides_batches_evenly(output_directories):
    batch_counts = [int((output_directories[3] / f"batch-count-{rank}").read_text()) for rank in range(3)]

    assert sum(batch_counts) == int((output_directories[1] / "batch-count-0").read_text())
    assert max(batch_counts) - min(batch_counts) <= 2


def test_single_process_resumes_checkpoint_of_three_ranks(output_directories, tmp_path):
    run_directory = tmp_path / "run"
    shutil.copytree(output_directories[3] / "interrupted", run_directory)
    assert len(list(list_checkpoints(run_directory)[-1].glob("latents-*"))) == 3

    sae.train(**distributed_worker.build_training_cases()["l1"], out=run_directory, resume=True)

    assert_curves_close(run_directory, output_directories[3] / "l1", record_count=50)


def test_run_resumes_with_another_world_size_when_a_rank_was_killed(activations, tmp_path):
    np.save(tmp_path / "x.npy", activations)
    run_directory = tmp_path / "run"
    train_arguments = ["-m", "sae", "train", "--data", tmp_path / "x.npy", "--out", run_directory, "--resume", "--json"]
    train_arguments += ["--device", "cpu", "--samples", "60000", "--latents", "101", "--l0", "3"]
    environment = os.environ | {
        "MASTER_ADDR": LOOPBACK_ADDRESS,
        "MASTER_PORT": str(find_free_port()),
        "WORLD_SIZE": "3",
        "OMP_NUM_THREADS": "1",
    }
    # The ranks are started without torchrun, which would terminate the surviving ranks itself.
    processes = [
        subprocess.Popen(
            [sys.executable, *train_arguments, "--checkpoint-every", "0.1"],
            cwd=REPOSITORY_ROOT,
            env=environment | {"RANK": str(rank)},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(3)
    ]
    try:
        while not list_checkpoints(run_directory) and all(process.poll() is None for process in processes):
            time.sleep(0.01)
        processes[2].kill()
        for process in processes[:2]:
            _, stderr = process.communicate(timeout=120)
            assert process.returncode == 1
            assert "Another process has stopped" in stderr
            assert "Traceback" not in stderr
    finally:
        for process in processes:
            process.kill()
            process.wait()

    result = run_torchrun(2, *train_arguments)

    assert "Resuming from" in result.stderr
    # Only rank 0 prints. Its metrics hold the key twice: at the top level and under `before_unshrinking`.
    assert result.stdout.count('"explained_variance"') == 2
    steps = [record["step"] for record in read_events(run_directory, "train")]
    assert steps == sorted(set(steps))
    assert sae.evaluate(run_directory, activations)["explained_variance"] > 0.6
    assert (run_directory / "report.html").exists()
