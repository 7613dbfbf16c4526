"""Argument parsing, including positional arguments that follow a flag with several values.

In `sae train --data x.npy config.toml`, argparse assigns both paths to `--data`. The positional argument is allowed
in that position, so this module identifies it and moves it back.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sae.cli.parser import build_parser
from sae.config.schemas import ARRAY_SUFFIXES, DATA_KEYS

TRAINING_COMMANDS = ("train", "sweep")
SAE_FILE_NAME = "sae.safetensors"
"""The file that identifies a run directory. `sae.formats` defines it too, but importing that would import torch."""


def parse_arguments(argv: Sequence[str] | None) -> dict[str, Any]:
    """Return `command` and that command's options, named as the keyword arguments of its Python function."""
    parser = build_parser()
    arguments = list(sys.argv[1:] if argv is None else argv)
    if arguments and arguments[0] in TRAINING_COMMANDS:
        arguments = _move_toml_config_first(arguments)
    options = vars(parser.parse_args(arguments))

    if options["command"] in TRAINING_COMMANDS and options["config"] is None:
        options["config"] = _pop_config_path(options)
    if options["command"] == "eval" and options["sae"] is None:
        options["sae"] = _pop_sae_path(options)
        if options["sae"] is None:
            parser.error("name the SAE to evaluate")

    # In the Python interface, a list of paths means several sites.
    for key in DATA_KEYS:
        if options.get(key) and len(options[key]) == 1:
            options[key] = options[key][0]
    return options


def _move_toml_config_first(arguments: list[str]) -> list[str]:
    """Move a .toml argument to just after the command, unless it is the first value of a flag.

    This must precede parsing, because a numeric flag such as `--l0 1 2 config.toml` would reject the path.
    """
    command, *remaining = arguments
    config_paths = []
    other_arguments = []
    previous = command
    for argument in remaining:
        belongs_to_flag = argument.startswith("--") or previous.startswith("--")
        if argument.lower().endswith(".toml") and not belongs_to_flag:
            config_paths.append(argument)
        else:
            other_arguments.append(argument)
        previous = argument
    return [command, *config_paths, *other_arguments]


def _pop_config_path(options: dict[str, Any]) -> str | None:
    """Remove and return the last value of --data or --target if it is a file that is not an array."""
    for values in _get_multi_value_lists(options, DATA_KEYS):
        last_path = Path(values[-1])
        if last_path.is_file() and last_path.suffix.lower() not in ARRAY_SUFFIXES:
            return values.pop()
    return None


def _pop_sae_path(options: dict[str, Any]) -> str | None:
    """Remove and return the last value of --data, --target or --text, preferring one that is a run directory."""
    value_lists = _get_multi_value_lists(options, (*DATA_KEYS, "text"))
    for values in value_lists:
        if (Path(values[-1]) / SAE_FILE_NAME).exists():
            return values.pop()
    if value_lists:
        return value_lists[-1].pop()
    return None


def _get_multi_value_lists(options: dict[str, Any], keys: Sequence[str]) -> list[list[str]]:
    """Return the value lists of those `keys` that have more than one value, and so may end in a positional argument."""
    return [options[key] for key in keys if options[key] is not None and len(options[key]) > 1]
