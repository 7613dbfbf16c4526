"""Compare a default stream of N tokens with one pass over 3N tokens by another release, on held-out rows.

    python scripts/stream_reuse.py --cache CACHE --text corpus.jsonl --baseline CHECKOUT_OF_0.5
    python scripts/stream_reuse.py ... --arch topk --buffer-rows 16384

To save the forward passes, both read the model's output from CACHE, which `sae cache` must have made from the same
unshuffled text. The last rows of CACHE are the held-out rows. The baseline trains on all 3N rows, and holds out others.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np

import sae
from sae.lm.capture import ActivationCapture

TOKEN_RATIO = 3
HELD_OUT_ROWS = 2**14
BASELINE_PROGRAM = """
import json, sys, sae
cache = sae.open_activations(sys.argv[1])
batches = (cache[start : start + 1024].bfloat16() for start in range(0, len(cache) - int(sys.argv[2]), 1024))
sae.train(batches, out=sys.argv[3], eval_rows=2, report=False, quiet=True, **json.loads(sys.argv[4]))
"""


def train_stream(arguments: argparse.Namespace, settings: dict[str, object]) -> sae.Run:
    """Run `--stream` with a lookup in the cache in place of each forward pass."""
    cache = sae.open_activations(arguments.cache)
    row_count = 0

    def read_cached_batch(_capture, batch):
        nonlocal row_count
        indices = np.arange(row_count, row_count + batch.row_count)
        row_count += batch.row_count
        if not np.array_equal(cache.tokens.read_tokens(indices)[0], batch.get_token_ids()):
            sys.exit(f"{arguments.cache} was not captured from {arguments.text}.")
        return [{"activations": cache.read_rows(indices)}]

    capture_settings = {name: cache.origin[name] for name in ("model", "site", "context")}
    capture_settings |= {"text": arguments.text, "tokens": arguments.tokens, "shuffle": False}
    with patch.object(ActivationCapture, "capture_batch", read_cached_batch):
        return sae.train(**capture_settings, **settings, stream=True, buffer_rows=arguments.buffer_rows, quiet=True)


def train_baseline(arguments: argparse.Namespace, settings: dict[str, object]) -> sae.SAE:
    baseline_settings = json.dumps(settings | {"samples": TOKEN_RATIO * arguments.tokens})
    with tempfile.TemporaryDirectory() as directory:
        output_directory = Path(directory) / "run"
        program_arguments = [arguments.cache.resolve(), str(HELD_OUT_ROWS), output_directory, baseline_settings]
        subprocess.run(
            [sys.executable, "-c", BASELINE_PROGRAM, *program_arguments],
            cwd=arguments.baseline,
            env=os.environ | {"PYTHONPATH": str(arguments.baseline.resolve())},
            check=True,
        )
        return sae.load(output_directory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--text", required=True, nargs="+")
    parser.add_argument("--baseline", type=Path, help="The directory that holds the other release's `sae` package.")
    parser.add_argument("--tokens", type=int, default=2**17)
    parser.add_argument("--buffer-rows", type=int)
    parser.add_argument("--arch", default="l1")
    parser.add_argument("--latents", type=int, default=2048)
    parser.add_argument("--l0", type=int, default=32)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()

    settings = {name: getattr(arguments, name) for name in ("arch", "latents", "l0", "seed")}
    held_out_rows = sae.open_activations(arguments.cache)[-HELD_OUT_ROWS:]
    models = {"stream": train_stream(arguments, settings).sae}
    if arguments.baseline:
        models["baseline"] = train_baseline(arguments, settings)
    for name, model in models.items():
        metrics = sae.evaluate(model, held_out_rows)
        print(json.dumps({"job": name, "fvu": round(1 - metrics["explained_variance"], 5), "l0": metrics["l0"]}))


if __name__ == "__main__":
    main()
