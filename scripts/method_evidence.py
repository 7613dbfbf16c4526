"""Measure each default training method on GPT-2, beside SAELens. Needs `pip install sae-probes`.

    python scripts/method_evidence.py CACHE HELD_OUT_JSONL OUTPUT_DIRECTORY

CACHE holds the output of one block of GPT-2. Prints the Markdown tables of docs/evidence.md. Every SAE and measurement
is stored in OUTPUT_DIRECTORY, so the same command resumes an interrupted study.
"""

import argparse
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from evidence import absorption, downstream, probing, tables
from evidence.split_model import SplitGPT2
from evidence.storage import load_or_compute
from evidence.training import Workload, train_sae, train_saelens

import sae

ABLATIONS = {
    "no-recycle": {"recycle": 0},
    "no-untangle": {"untangle": 0},
    "no-unshrink": {"unshrink": False},
    "adam": {"optimizer": "adam"},
    "no-resample": {"resample": "none"},
}
"""The settings that turn off one default method. `resample="none"` also turns off recycling."""
DEFAULT_PEER_SETTINGS = [(2e-3, 2.0), (4e-3, 2.0), (4e-3, 1.3)]
L0_EXPONENT = 0.25
"""SAELens' runs end at different L0s, so they are ranked by `(1 - explained_variance) * l0 ** L0_EXPONENT`."""


class Study:
    """Trains and evaluates named SAEs. Each result is computed once, and then read from the output directory."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.workload = Workload(cache=args.cache, latents=args.latents, samples=args.samples, batch=args.batch)
        self.directory = args.output_directory
        self.validation_metrics: tables.Results = {}

    @cached_property
    def lm(self) -> SplitGPT2:
        return SplitGPT2(self.args.model, int(sae.open_activations(self.args.cache).origin["site"]))

    def train(self, name: str, train_function: Callable[..., dict[str, float]], **settings: Any) -> str:
        """Train an SAE, record its validation metrics, and return `name`."""
        compute = partial(train_function, self.workload, settings, self.directory / name / "model")
        self.validation_metrics[name] = load_or_compute(self.directory / name / "training.json", compute)
        return name

    def tune_saelens(self) -> str:
        """Train SAELens with each of its settings, and return the name of the best run on the validation rows."""
        names = [
            self.train(f"saelens-lr{lr:g}-coefficient{coefficient:g}", train_saelens, lr=lr, coefficient=coefficient)
            for lr, coefficient in self.args.peer or DEFAULT_PEER_SETTINGS
        ]
        return min(names, key=self.compute_adjusted_error)

    def compute_adjusted_error(self, name: str) -> float:
        metrics = self.validation_metrics[name]
        return (1 - metrics["explained_variance"]) * metrics["l0"] ** L0_EXPONENT

    def evaluate(self, name: str) -> dict[str, Any]:
        """Return the training time and all test metrics of a trained SAE."""
        model = sae.load(self.directory / name / "model")
        measurements = {
            "downstream": lambda: downstream.measure_downstream(model, self.lm, self.load_sequences()),
            "probing": lambda: probing.measure_probing(model, list(map(self.load_dataset, probing.DATASETS))),
            "absorption": lambda: absorption.measure_absorption(model, self.load_letter_task()),
        }
        metrics = {"cpu_seconds": self.validation_metrics[name]["cpu_seconds"]}
        for measurement_name, measure in measurements.items():
            metrics |= load_or_compute(self.directory / name / f"{measurement_name}.json", measure)
        return metrics

    def load_sequences(self) -> dict[str, Any]:
        return load_or_compute(
            self.directory / "activations/sequences.pt",
            lambda: downstream.prepare_sequences(self.lm, self.args.held_out_text, self.args.sequences),
        )

    def load_dataset(self, name: str) -> dict[str, Any]:
        return load_or_compute(
            self.directory / f"activations/{name}.pt", lambda: probing.prepare_dataset(self.lm, name)
        )

    def load_letter_task(self) -> dict[str, Any]:
        return load_or_compute(
            self.directory / "activations/letters.pt", lambda: absorption.prepare_letter_task(self.lm)
        )


def train_all(study: Study) -> tuple[list[str], list[str]]:
    """Return the names of the runs with our defaults, and of the runs to compare with them."""
    saelens_name = study.tune_saelens()
    l0 = study.args.l0
    seeds = range(study.args.seeds)
    default_names = [study.train(f"defaults-seed{seed}", train_sae, l0=l0, seed=seed) for seed in seeds]
    other_names = [study.train(name, train_sae, l0=l0, **settings) for name, settings in ABLATIONS.items()]
    other_names.append(saelens_name)
    return default_names, other_names


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("cache", "held_out_text", "output_directory"):
        parser.add_argument(name, type=Path)
    for name, default, description in (
        ("model", "openai-community/gpt2", "The complete model"),
        ("latents", 2048, "Latents of every SAE"),
        ("samples", 2**18, "Training samples of every SAE"),
        ("batch", 256, "Batch size of every SAE"),
        ("l0", 28, "The target of our runs, which should be the L0 at which SAELens' best run ends"),
        ("seeds", 2, "Runs with our defaults"),
        ("sequences", 40, "Held-out sequences"),
    ):
        parser.add_argument(
            f"--{name}", type=type(default), default=default, help=f"{description}. Default: {default}."
        )
    parser.add_argument(
        "--peer",
        type=float,
        nargs=2,
        action="append",
        metavar=("LR", "COEFFICIENT"),
        help=f"A setting of SAELens to try; repeat it for several. Default: {DEFAULT_PEER_SETTINGS}.",
    )
    return parser


def main() -> None:
    parser = build_parser()
    args = parser.parse_args()
    names = ("cache", "held_out_text", "model", "latents", "samples", "batch", "l0", "sequences")
    settings = {name: str(getattr(args, name)) for name in names}
    stored_settings = load_or_compute(args.output_directory / "settings.json", lambda: settings)
    if stored_settings != settings:
        parser.error(f"{args.output_directory} holds results for {stored_settings}. Pass a new output directory.")

    study = Study(args)
    default_names, other_names = train_all(study)
    print(tables.format_means(study.validation_metrics, tables.VALIDATION_COLUMNS), end="\n\n", flush=True)
    results = {name: study.evaluate(name) for name in default_names + other_names}
    print(tables.format_means(results, tables.RESULT_COLUMNS), end="\n\n")
    print(tables.format_differences(results, default_names))


if __name__ == "__main__":
    main()
