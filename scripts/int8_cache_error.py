"""Measure what `--dtype int8` changes: the size, the read rate, and the explained variance of an SAE.

    python scripts/int8_cache_error.py CACHE [CACHE ...]

Each bfloat16 cache is converted to int8. One SAE, trained on the original, is evaluated on both. With `--retrain`, a
second SAE is trained on the int8 cache and evaluated on the original, which adds the noise between runs.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import sae
from sae.data.cache import CacheWriter
from sae.data.dataset import Activations

BATCH_SIZE = 8192


def convert_to_int8(dataset: Activations, cache_directory: Path) -> Activations:
    writer = CacheWriter(cache_directory, dtype="int8")
    for start in range(0, len(dataset), BATCH_SIZE):
        indices = np.arange(start, min(len(dataset), start + BATCH_SIZE))
        token_ids, positions = map(torch.from_numpy, dataset.tokens.read_tokens(indices))
        writer.add_batch({"activations": dataset.read_rows(indices), "token_ids": token_ids, "positions": positions})
    writer.finalize(dataset.origin_record.inputs[0])
    return sae.open_activations(cache_directory)


def measure_read_rate(dataset: Activations) -> int:
    """Return the rows per second of CPU time."""
    start_time = time.process_time()
    row_count = sum(map(len, dataset.iterate_batches(BATCH_SIZE)))
    return round(row_count / (time.process_time() - start_time))


def get_shard_bytes(cache_directory: Path) -> int:
    return sum(path.stat().st_size for path in cache_directory.glob("shard-*"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("caches", type=Path, nargs="+")
    parser.add_argument("--latents", type=int, default=1024)
    parser.add_argument("--samples", type=int, default=2**16)
    parser.add_argument("--retrain", action="store_true")
    arguments = parser.parse_args()
    settings = {"arch": "topk", "l0": 32, "latents": arguments.latents, "samples": arguments.samples, "quiet": True}

    for path in arguments.caches:
        with tempfile.TemporaryDirectory() as directory:
            int8_path = Path(directory) / "cache"
            original = sae.open_activations(path)
            converted = convert_to_int8(original, int8_path)
            model = sae.train(original, **settings).sae
            cases = {"bfloat16": (model, original), "int8": (model, converted)}
            if arguments.retrain:
                cases["trained_on_int8"] = (sae.train(converted, **settings).sae, original)
            result = {
                "cache": path.name,
                "explained_variance": {
                    name: round(sae.evaluate(*case, rows=2**14)["explained_variance"], 5)
                    for name, case in cases.items()
                },
                "size_ratio": round(get_shard_bytes(int8_path) / get_shard_bytes(path), 3),
                "rows_per_cpu_second": {"bfloat16": measure_read_rate(original), "int8": measure_read_rate(converted)},
            }
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
