"""The defaults that `--baseline` switches between: this project's recipe, and each architecture's published one.

docs/methods.md gives the source of each published value.
"""

from dataclasses import replace
from typing import Any

from sae.config.schemas import TrainConfig

DEFAULT_RECIPE: dict[str, Any] = {
    "baseline": False,
    "coefficient_warmup": 0.0,
    "warmup": 0.02,
    "decay": 0.8,
    "schedule": "linear",
    "lr_floor": 0.0,
    "resample": "residual",
    "linear_auxk": False,
    "clip_grad": 0.0,
    "free_norms": False,
    "pre_bias": False,
    "data_init": True,
    "scale_bias_lr": True,
    "scale_massive": True,
    "clip_outliers": True,
    "correct_drift": True,
}
"""The defaults that depend on neither the data nor the architecture. A run that stored no value had these."""

BASELINE_RECIPE: dict[str, Any] = {
    "warmup": 0.0,
    "decay": 0.2,
    "optimizer": "adam",
    "clip_grad": 1.0,
    "resample": "none",
    "recycle": 0.0,
    "untangle": 0.0,
    "unshrink": False,
    "data_init": False,
    "scale_bias_lr": False,
    "scale_massive": False,
    "clip_outliers": False,
    "correct_drift": False,
}
"""What `--baseline` sets for every architecture, including a custom one."""

PENALTY_RECIPE: dict[str, Any] = {"coefficient_warmup": 0.05}
"""What it adds for every architecture that has a sparsity penalty."""

TOPK_RECIPE: dict[str, Any] = {"free_norms": True, "pre_bias": True, "auxk": 1.0, "linear_auxk": True}
ARCHITECTURE_RECIPES: dict[str, dict[str, Any]] = {
    "l1": {"coefficient": 5.0, "free_norms": True},
    "topk": TOPK_RECIPE,
    "batchtopk": TOPK_RECIPE,
    "matryoshka": TOPK_RECIPE,
    "jumprelu": {"coefficient": 1.0, "free_norms": True, "pre_bias": True, "estimator": "threshold", "bandwidth": 1.0},
    "gated": {"coefficient": 1.0, "pre_bias": True, "resample": "published"},
}

BASELINE_KEYS = frozenset({"dead_after"}.union(BASELINE_RECIPE, PENALTY_RECIPE, *ARCHITECTURE_RECIPES.values()))
"""The settings whose defaults depend on `baseline`."""


def apply_recipe(config: TrainConfig, default_coefficient: float | None, is_transcoder: bool) -> TrainConfig:
    """Return `config` with the values of its recipe for the settings that are None.

    Args:
        config: The user's settings.
        default_coefficient: The coefficient of a baseline that has no published one, or None if the architecture has no
            sparsity penalty.
        is_transcoder: Whether the target differs from the input.
    """
    recipe = dict(DEFAULT_RECIPE)
    if config.baseline:
        recipe |= BASELINE_RECIPE
        if default_coefficient is not None:
            recipe |= PENALTY_RECIPE | {"coefficient": default_coefficient}
        recipe |= ARCHITECTURE_RECIPES.get(config.arch.lower(), {})
    if config.l0 is not None:
        recipe.pop("coefficient", None)
    if is_transcoder:
        recipe["pre_bias"] = False
    return replace(config, **{name: value for name, value in recipe.items() if getattr(config, name) is None})
