"""Train the same SAEs with each optimizer, and print their held-out metrics as one JSON line per run.

    python scripts/optimizer_quality.py --data CACHE --latents 2048 --l0 32 --arch l1 batchtopk
    python scripts/optimizer_quality.py --data CACHE --samples 1048576 --batch 256 1024 --lr 0.001 0.002
    python scripts/optimizer_quality.py --data DIR/activations.npy --l0 12 --score "python referee.py score DIR"

The options that take several values span a grid. The `--score` command receives the path of each SAE as its last
argument, and must print a JSON object.
"""

import argparse
import itertools
import json
import shlex
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import sae

GRID_SETTINGS = {"arch": str, "batch": int, "lr": float, "untangle": float, "seed": int, "optimizer": str}
METRIC_NAMES = ("explained_variance", "l0", "dead_fraction")


def measure_run(arguments: argparse.Namespace, settings: dict[str, Any]) -> dict[str, Any]:
    """Train one SAE, and return its resolved settings, its metrics and the CPU time."""
    sizes = {"latents": arguments.latents, "l0": arguments.l0, "samples": arguments.samples}
    with tempfile.TemporaryDirectory() as directory:
        output_directory = Path(directory) / "run"
        start_time = time.process_time()
        run = sae.train(arguments.data, **sizes, **settings, out=output_directory, quiet=True, report=False)
        result = {name: getattr(run.config, name) for name in GRID_SETTINGS}
        result |= {name: round(run.metrics[name], 4) for name in METRIC_NAMES}
        result["cpu_seconds"] = round(time.process_time() - start_time)
        if arguments.score:
            output = subprocess.check_output([*shlex.split(arguments.score), output_directory], text=True)
            result["score"] = json.loads(output.splitlines()[-1])
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--latents", type=int, default=2048)
    parser.add_argument("--l0", type=float, default=32)
    parser.add_argument("--samples", type=int, default=2**23)
    parser.add_argument("--score", metavar="COMMAND", help="An external evaluation of each SAE.")
    for name, value_type in GRID_SETTINGS.items():
        parser.add_argument(f"--{name}", type=value_type, nargs="+", default=[None])
    parser.set_defaults(optimizer=["adam", "rowwise"])
    arguments = parser.parse_args()

    for values in itertools.product(*(getattr(arguments, name) for name in GRID_SETTINGS)):
        settings = dict(zip(GRID_SETTINGS, values, strict=True))
        print(json.dumps(measure_run(arguments, settings)), flush=True)


if __name__ == "__main__":
    main()
