"""Expansion of list-valued settings into the runs of a sweep."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from sae.config.schemas import ARCH_OPTIONS, SWEEPABLE_KEYS, TrainConfig
from sae.errors import UserError
from sae.training.resolved_config import get_architecture_settings


def expand_sweep_grid(settings: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the training settings of every combination of the list-valued `settings`, by run name.

    When `arch` is a list, an architecture-specific setting goes only to the architectures that take it. Combinations
    that differ in nothing else then have the same name and become one run.
    """
    axes = _get_axes(settings)
    settings_by_arch = {arch: get_architecture_settings(str(arch)) for arch in axes.get("arch", [])}
    # A setting that no listed architecture takes stays in every run, so that validation rejects it.
    arch_specific_keys = [
        key for key in (*ARCH_OPTIONS, "coefficient") if any(key in keys for keys in settings_by_arch.values())
    ]
    # All runs share one pass over the data, so by default the first seed determines its order.
    first_seed = axes["seed"][0] if "seed" in axes else settings.get("seed", 0)

    grid = {}
    for combination in itertools.product(*axes.values()):
        run_settings = {"data_seed": first_seed, **settings}
        run_settings.update(zip(axes, combination, strict=True))
        for key in arch_specific_keys:
            if key not in settings_by_arch[run_settings["arch"]]:
                run_settings.pop(key, None)
        varied_keys = [key for key, values in axes.items() if len(values) > 1 and key in run_settings]
        name = _format_run_name(run_settings, varied_keys)
        grid[name] = run_settings
    return grid


def _get_axes(settings: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Return the values of each sweepable setting that is a sequence."""
    axes = {}
    for key in SWEEPABLE_KEYS:
        if isinstance(settings.get(key), list | tuple | range | np.ndarray):
            axes[key] = list(settings[key])

    for key, values in axes.items():
        if not values:
            raise UserError(f"{key} is an empty list.", "Pass at least one value.")
        if any(values.count(value) > 1 for value in values):
            raise UserError(f"{key} lists a value twice.", "Pass each value once.")
    if all(len(values) == 1 for values in axes.values()):
        raise UserError("There is nothing to sweep.", f"Pass several values for any of: {', '.join(SWEEPABLE_KEYS)}.")
    return axes


def _format_run_name(run_settings: Mapping[str, Any], varied_keys: list[str]) -> str:
    """Return a name such as `topk_latents-4096_l0-32`. It is the run's directory and its key in checkpoints."""
    # Validation normalizes the values, so that 32, 32.0 and np.int64(32) give the same name.
    config = TrainConfig.from_dict({**run_settings, "init": None})
    labels = []
    for key in varied_keys:
        value = str(getattr(config, key))
        if key == "arch":
            labels.append(value.lower())
        else:
            labels.append(f"{key}-{value.removesuffix('.0')}")
    return "_".join(labels)
