"""The argparse grammar. Each `dest` is the name of a keyword argument of the command's Python function."""

from argparse import ArgumentParser, BooleanOptionalAction, _ActionsContainer
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, NoReturn

import sae
from sae.config.fields import Settings, format_flag, get_item_type, is_list_field
from sae.config.schemas import DEVICE_HELP, EXPORT_FORMATS, SWEEPABLE_KEYS, BenchConfig, CaptureConfig, TrainConfig
from sae.config.superposition import CapacityConfig, CircuitsConfig, ToyConfig

DATA_HELP = (
    "A cache directory, a toy model directory, a .npy, .safetensors or .pt array, or the .toml of a synthetic "
    "dataset. Pass several for a crosscoder."
)
TARGET_HELP = "The activations that a transcoder predicts, for the same tokens as --data."
SAE_HELP = "A run directory, an SAE file, another framework's SAE, or owner/repository/directory on the Hub."
OUT_HELP = "The output directory, which must be new or empty."

MULTIPLE_VALUES: dict[str, Any] = {"nargs": "+", "action": "extend"}
COMMON_FLAGS: dict[str, dict[str, Any]] = {
    "--json": {"action": "store_true", "help": "Print the metrics as one JSON object."},
    "--quiet": {"action": "store_true", "help": "Hide progress output."},
    "--details": {"action": "store_true", "help": "Add metrics for each latent or feature."},
    "--device": {"help": DEVICE_HELP},
    "--allow-mismatch": {"action": "store_true", "help": "Accept --data of another model or site than the SAE's."},
}
USAGE_EXIT_CODE = 2


class _ConciseErrorParser(ArgumentParser):
    """A parser that reports an error in one line, without the usage text."""

    def error(self, message: str) -> NoReturn:
        self.exit(USAGE_EXIT_CODE, f"Error: {message}. See `{self.prog} --help`.\n")


def build_parser() -> ArgumentParser:
    """Return the parser of the `sae` command and all its subcommands."""
    parser = _ConciseErrorParser(prog="sae", description="Train sparse autoencoders on cached activations, fast.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {sae.__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)

    def add_command(name: str, summary: str) -> ArgumentParser:
        return subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    _add_demo_arguments(add_command("demo", "Train an SAE on a synthetic dataset and measure its feature recovery."))
    _add_cache_arguments(add_command("cache", "Capture a language model's activations on text and store them."))
    _add_training_arguments(add_command("train", "Train an SAE and evaluate it on held-out rows."))
    _add_training_arguments(
        add_command("sweep", "Train a grid of settings in one pass over the data, and compare the runs."),
        list_valued_keys=SWEEPABLE_KEYS,
    )
    _add_eval_arguments(add_command("eval", "Measure reconstruction, sparsity, shrinkage and feature recovery."))
    _add_export_arguments(add_command("export", "Convert an SAE for another framework, and optionally upload it."))
    _add_prune_arguments(add_command("prune", "Make a smaller SAE from the most important latents of a larger one."))
    _add_report_arguments(add_command("report", "Write a run's report.html, or a comparison of several runs."))
    _add_compare_arguments(
        add_command("compare", "Find near-duplicate latents in one SAE, or agreement and splitting between two.")
    )
    _add_experiment_arguments(
        add_command("toy", "Train and plot toy models of superposition, and measure what an SAE recovers."), ToyConfig
    )
    _add_experiment_arguments(
        add_command("circuits", "Find a language model's induction circuit, and test it by ablation."), CircuitsConfig
    )
    _add_capacity_arguments(
        add_command("capacity", "Estimate how many features fit in a space, and their interference.")
    )
    _add_bench_arguments(add_command("bench", "Verify the kernels on this machine, then time training and inference."))
    return parser


def number(text: str) -> float:
    """Parse "2_000_000" or "2e6". The function's name appears in argparse's "invalid number value" message."""
    # Digits are parsed as an int, because a float cannot hold every 63-bit seed.
    return int(text) if text.isdigit() else float(text)


def integer(text: str) -> int:
    """Parse like `number`, but reject a fractional part."""
    value = number(text)
    if value % 1 != 0:
        raise ValueError(f"{text} is not an integer")
    return int(value)


def _add_demo_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--out", metavar="DIR", help="A new or empty directory in which to save the run.")
    _add_common_flags(parser, "--device", "--json", "--quiet")


def _add_cache_arguments(parser: ArgumentParser) -> None:
    _add_config_flags(parser, CaptureConfig)
    _add_resumable_output_flags(parser)
    _add_common_flags(parser, "--device", "--quiet")


def _add_training_arguments(parser: ArgumentParser, list_valued_keys: Sequence[str] = ()) -> None:
    parser.add_argument("config", nargs="?", metavar="CONFIG.toml", help="A config file. Flags override its settings.")
    _add_data_flags(parser)
    _add_resumable_output_flags(parser)
    parser.add_argument("--wandb", metavar="PROJECT", help="Also log to this wandb project, or entity/project.")
    parser.add_argument("--tensorboard", action="store_true", help="Also log to DIR/tensorboard.")
    parser.add_argument("--no-report", dest="report", action="store_false", help="Do not write report.html.")
    _add_common_flags(parser, "--json", "--quiet")
    _add_config_flags(parser.add_argument_group("training"), TrainConfig, list_valued_keys)
    _add_config_flags(parser.add_argument_group("activation capture, instead of --data"), CaptureConfig)


def _add_eval_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("sae", nargs="?", metavar="SAE", help=SAE_HELP)
    _add_data_flags(parser)
    parser.add_argument(
        "--rows",
        type=integer,
        help="The number of rows to evaluate, selected as --eval-rows selects them. "
        "Default: all, or a synthetic dataset's evaluation size.",
    )
    parser.add_argument("--truth", metavar="FEATURES.npy", help="The ground-truth directions, [features, width].")
    parser.add_argument("--firing", metavar="FIRING.npy", help="The ground-truth firing, [rows, features], for F1.")
    parser.add_argument(
        "--centred",
        action=BooleanOptionalAction,
        help="Whether the SAE was trained on TransformerLens's centred activations.",
    )
    _add_common_flags(parser, "--allow-mismatch", "--details", "--device", "--json", "--quiet")

    group = parser.add_argument_group("evaluation with the language model")
    group.add_argument(
        "--text", metavar="FILE", help="Text on which to measure the loss with the SAE spliced in.", **MULTIPLE_VALUES
    )
    group.add_argument("--dataset", help="A `datasets` name or directory, instead of --text.")
    group.add_argument("--subset", help="The dataset's configuration, if it has several.")
    group.add_argument("--split", help="The dataset's split. Default: text that the SAE was not trained on.")
    group.add_argument("--tokens", type=number, help="The number of tokens to evaluate. Default: 8,192.")
    group.add_argument("--probe", metavar="FILE", help="Labeled texts for sparse probing: JSONL, CSV or Parquet.")
    group.add_argument("--column", help="The column of text (default: text), or with only --data, of activations.")
    group.add_argument("--label-column", help="The column of labels. Default: label.")
    group.add_argument("--model", help="The language model. Default: the one that the SAE's file names.")
    group.add_argument("--site", help="The hook point. Default: the one that the SAE's file names.")


def _add_export_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="SAE", help=SAE_HELP)
    parser.add_argument("--format", required=True, choices=EXPORT_FORMATS, help="The format to write.")
    parser.add_argument("--out", required=True, metavar="DIR", help=OUT_HELP)
    parser.add_argument("--model", dest="lm", metavar="NAME", help="The language model, if it has moved.")
    parser.add_argument("--upload", metavar="OWNER/REPOSITORY", help="Upload to this new Hugging Face Hub repository.")
    parser.add_argument("--public", action="store_true", help="Make that repository public.")


def _add_prune_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="SAE", help=SAE_HELP)
    _add_data_flags(parser)
    parser.add_argument("--latents", type=integer, required=True, help="The number of latents to keep.")
    parser.add_argument("--out", required=True, metavar="FILE", help="A new .safetensors file.")
    parser.add_argument("--rows", type=integer, help="The number of evenly spaced rows to read. Default: 65,536.")
    _add_common_flags(parser, "--allow-mismatch")


def _add_report_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="Run directories, or a sweep's directory.")
    parser.add_argument(
        "--out", metavar="FILE", help="The output file. Default: RUN/report.html, or comparison.html for several runs."
    )
    parser.add_argument(
        "--data", metavar="PATH", help="The activations to search for examples. Default: the run's.", **MULTIPLE_VALUES
    )
    parser.add_argument("--rows", type=integer, help="The maximum number of rows to search. Default: 1,048,576.")
    _add_common_flags(parser, "--allow-mismatch", "--device", "--quiet")


def _add_compare_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="SAE", help="A run directory or an SAE file.")
    parser.add_argument("other", nargs="?", metavar="OTHER", help="A second SAE, with another seed or size.")
    _add_common_flags(parser, "--details", "--json")


def _add_experiment_arguments(parser: ArgumentParser, config_class: type[Settings]) -> None:
    _add_config_flags(parser, config_class)
    parser.add_argument("--out", metavar="DIR", help="A new or empty directory for the results and plots.")
    _add_common_flags(parser, "--json", "--quiet")


def _add_capacity_arguments(parser: ArgumentParser) -> None:
    _add_config_flags(parser, CapacityConfig)
    parser.add_argument("--sae", metavar="SAE", help="A run directory or an SAE file to compare with the theory.")
    parser.add_argument("--data", metavar="PATH", help="The activations on which to measure it.", **MULTIPLE_VALUES)
    _add_common_flags(parser, "--allow-mismatch", "--json")


def _add_bench_arguments(parser: ArgumentParser) -> None:
    _add_config_flags(parser, BenchConfig)
    _add_common_flags(parser, "--json")


def _add_common_flags(parser: ArgumentParser, *flags: str) -> None:
    for flag in flags:
        parser.add_argument(flag, **COMMON_FLAGS[flag])


def _add_data_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--data", metavar="PATH", help=DATA_HELP, **MULTIPLE_VALUES)
    parser.add_argument("--target", metavar="PATH", help=TARGET_HELP, **MULTIPLE_VALUES)


def _add_resumable_output_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--out", required=True, metavar="DIR", help=OUT_HELP)
    parser.add_argument("--resume", action="store_true", help="Resume the work in DIR, or start it if there is none.")
    # `distributed` has no effect outside torchrun.
    parser.set_defaults(distributed=True)


def _add_config_flags(
    parser: _ActionsContainer, config_class: type[Settings], list_valued_keys: Sequence[str] = ()
) -> None:
    """Add one flag per field of `config_class`. Every default is None, so that explicit flags can be identified."""
    for config_field in fields(config_class):
        item_type = get_item_type(config_field)
        flag_options: dict[str, Any] = {"help": config_field.metadata["description"]}
        if item_type is bool:
            flag_options["action"] = BooleanOptionalAction
        else:
            # `Settings` checks that an integer setting has no fractional part.
            flag_options["type"] = number if item_type in (int, float) else item_type
            flag_options["choices"] = config_field.metadata.get("choices")
        if is_list_field(config_field) or (config_field.name in list_valued_keys and item_type is not bool):
            flag_options.update(MULTIPLE_VALUES)
        parser.add_argument(format_flag(config_field.name), **flag_options)
