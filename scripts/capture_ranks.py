"""Compare the capture rate of one rank and of several, at one thread per rank.

    python scripts/capture_ranks.py --model openai-community/gpt2 --site 3 --text corpus.jsonl
    python scripts/capture_ranks.py ... --mode cache --tokens 2e5

`stream` times one fill of the replay buffer: tokenization, the forward passes and the exchange of rows. `cache` times
`sae.cache`, whose ranks take whole shards of 64 MiB, so it needs enough tokens for several. Imports are not timed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from sae.config.schemas import CaptureConfig
from sae.data.replay_buffer import ROW_DTYPE
from sae.runs.cache_runner import run_capture
from sae.runs.capture_stream import CaptureStream
from sae.utils.console import ConsoleOutput
from sae.utils.distributed import init_distributed


def measure_rate(arguments: argparse.Namespace) -> None:
    """Capture as one of the ranks. The main process prints the rows per second."""
    config = CaptureConfig(model=arguments.model, site=arguments.site, text=arguments.text, tokens=arguments.tokens)
    with init_distributed(True, arguments.device) as (context, device):
        source = CaptureStream(config, context, device, legacy=False)
        start_time = time.perf_counter()
        if arguments.mode == "cache":
            row_count = len(run_capture(arguments.out, config, False, context, device, ConsoleOutput(quiet=True)))
        else:
            window = source.read_window(config.tokens)
            rows = torch.empty(window.row_count, sum(source.layout.sites), dtype=ROW_DTYPE, device=device)
            row_count = sum(source.compute_rows(window, rows))
            rows[-1].cpu()  # Waits for the device.
        if context.is_main_process:
            print(row_count / (time.perf_counter() - start_time))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--text", required=True, nargs="+")
    parser.add_argument("--site", default="3")
    parser.add_argument("--tokens", type=float, default=60_000)
    parser.add_argument("--mode", choices=("stream", "cache"), default="stream")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.out:
        measure_rate(arguments)
        return

    environment = os.environ | {"OMP_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1"}
    rates = {}
    for rank_count in (1, arguments.ranks):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
        with tempfile.TemporaryDirectory() as directory:
            command = [*torchrun, f"--nproc-per-node={rank_count}", __file__, *sys.argv[1:], f"--out={directory}/cache"]
            rates[rank_count] = float(subprocess.check_output(command, env=environment).splitlines()[-1])
    print(json.dumps({"rows_per_second_by_ranks": rates, "speedup": round(rates[arguments.ranks] / rates[1], 3)}))


if __name__ == "__main__":
    main()
