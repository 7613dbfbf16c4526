"""The program that each rank runs for tests/integration/test_distributed.py.

Usage: `python -m tests.helpers.distributed_worker OUTPUT_DIRECTORY TINY_LM_DIRECTORY`, with or without torchrun.
"""

import os
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import sae
from sae.data import buffer, cache
from sae.data.synthetic.planted import generate_sparse_dataset
from sae.lm import token_pipeline
from sae.lm.capture import ActivationCapture
from tests.helpers.cross_layer import make_layer_data
from tests.helpers.factories import ARCHITECTURE_VARIANTS, FAST_TRAIN_KWARGS
from tests.helpers.files import SAMPLES_DIRECTORY
from tests.helpers.interrupts import interrupt_at_steps

RANK = int(os.environ.get("RANK", 0))
WORLD_SIZE = int(os.environ.get("WORLD_SIZE", 1))
# The numbers of latents and of rows per batch are divisible by neither 2 nor 3, so the shards are uneven.
TRAIN_KWARGS = FAST_TRAIN_KWARGS | {
    "latents": 131,
    "samples": 15_000,
    "batch": 251,
    "dead_after": 2500,
    "report": False,
    "distributed": True,
}
INTERRUPTED_STEP = 45
TWO_RANK_CASES = ("l1", "topk", "world")
"""Three ranks run every case. To save time, two ranks run only these and the streams."""


class ShardUnawareSAE(sae.SAE, name="shard_unaware"):
    """Its penalty averages over the local shard of the encoder, and so differs between ranks."""

    def penalty(self, codes):
        return codes.values * self.w_enc.square().mean()


def build_training_cases():
    """Return the keyword arguments of `sae.train` for each case, by name."""
    x = generate_sparse_dataset(20_000, 31, 64, 3)[0]
    x[::500] = torch.nan
    world = sae.World(features=100, width=31, roots=4, depth=2, min_rate=0.01, noise=0.05, rows=20_000)
    cross_layer = {"latents": 43, "transcoders": "cross-layer"} | make_layer_data(5000)
    cases = {name: {"data": x} | options for name, options in ARCHITECTURE_VARIANTS.items()} | {
        "pursuit": {"data": x, "arch": "pursuit", "robust": True},
        "groupmax": {"data": x, "arch": "groupmax", "latents": 130, "l0": 5},
        "transcoder": {"data": x, "target": x.relu(), "skip": True},
        "crosscoder": {"data": {"a": x, "b": 5 * x.relu()}},
        "cross_layer": cross_layer | {"skip": True},
        "cross_layer_batchtopk": cross_layer | {"arch": "batchtopk", "latents": 23, "l0": 1, "dead_after": 251},
        "baseline": {"data": x, "arch": "topk", "baseline": True, "samples": 5000, "dead_after": 502},
        "dense": {"data": x, "l0": 60},
        "k_above_shard_size": {"data": x, "arch": "topk", "l0": 100},
        "fine_tuned": {"data": x[:, :8], "init": SAMPLES_DIRECTORY / "v5/sae.safetensors", "latents": None, "l0": None},
        "world": {"data": world, "l0": 5},
    }
    return {name: TRAIN_KWARGS | settings for name, settings in cases.items()}


def train_on_stream(activations, output_directory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(buffer, "STREAM_BUFFER_BYTES", 1)
        sae.train(iter(activations.split(999)), **TRAIN_KWARGS, eval_rows=500, out=output_directory / "stream")


def record_mismatch_errors(rank_specific_data, shared_data, output_directory):
    """Start runs whose data, seed or penalty differs between ranks, and write one error message per line."""
    messages = []
    for settings in (
        {"data": rank_specific_data},
        {"data": shared_data, "seed": RANK},
        {"data": sae.World(), "arch": "shard_unaware"},
    ):
        try:
            sae.train(**TRAIN_KWARGS | settings | {"samples": 500})
        except sae.UserError as error:
            messages.append(str(error))
    (output_directory / f"errors-{RANK}").write_text("\n".join(messages))


def capture_and_count_batches(tiny_lm_directory, output_directory):
    """Write a cache of several shards, and train on a stream. Record how many batches this rank computed for each."""
    captured_batches = []
    original_capture_batch = ActivationCapture.capture_batch

    def record_and_capture_batch(self, batch):
        captured_batches.append(batch)
        return original_capture_batch(self, batch)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(cache, "SHARD_BYTES", 60_000)
        monkeypatch.setitem(token_pipeline.BATCH_TOKENS, "cpu", 1024)
        monkeypatch.setattr(ActivationCapture, "capture_batch", record_and_capture_batch)
        sae.cache(
            tiny_lm_directory / "gpt2",
            site=1,
            text=tiny_lm_directory / "text.txt",
            out=output_directory / "cache",
            distributed=True,
            quiet=True,
        )
        (output_directory / f"batch-count-{RANK}").write_text(str(len(captured_batches)))

        captured_batches.clear()
        stream_settings = {"stream": True, "tokens": 12_000, "buffer_rows": 5500, "samples": 24_000}
        sae.train(
            model=tiny_lm_directory / "gpt2",
            site=1,
            text=tiny_lm_directory / "text.txt",
            out=output_directory / "model_stream",
            **TRAIN_KWARGS | stream_settings,
        )
        (output_directory / f"stream-batch-count-{RANK}").write_text(str(len(captured_batches)))


def train_until_interrupted(settings, output_directory):
    """Send SIGINT to the last rank only, which must make every rank write a checkpoint and stop."""
    with pytest.MonkeyPatch.context() as monkeypatch, suppress(KeyboardInterrupt):
        if RANK == WORLD_SIZE - 1:
            interrupt_at_steps(monkeypatch, INTERRUPTED_STEP)
        sae.train(**settings, out=output_directory / "interrupted")


def main(output_directory, tiny_lm_directory):
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")

    cases = build_training_cases()
    for name in TWO_RANK_CASES if WORLD_SIZE == 2 else cases:
        sae.train(**cases[name], out=output_directory / name)
    rank_specific_data = generate_sparse_dataset(40_000, 31, 64, 3, seed=RANK)[0]
    train_on_stream(rank_specific_data, output_directory)
    record_mismatch_errors(rank_specific_data, cases["l1"]["data"], output_directory)
    capture_and_count_batches(tiny_lm_directory, output_directory)
    train_until_interrupted(cases["l1"], output_directory)

    if torch.distributed.is_initialized():
        torch.distributed.barrier()


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
