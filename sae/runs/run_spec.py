"""Validation of the user's settings into the `TrainConfig` of each SAE to train."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sae.config.schemas import CROSS_LAYER_DEFAULT_ARCH, TrainConfig
from sae.config.user_settings import UserSettings
from sae.errors import UserError
from sae.formats.loader import load_single_sae
from sae.models import SAE
from sae.runs.kl_settings import apply_kl_defaults, check_kl_settings
from sae.runs.results import Run
from sae.runs.sweep_grid import expand_sweep_grid
from sae.training.fine_tuning import inherit_settings
from sae.training.resolved_config import check_custom_options, check_settings_apply


@dataclass(frozen=True, kw_only=True)
class RunSpec:
    """What one call of `train` or `sweep` is to train. It is validated before any data is opened."""

    settings: UserSettings
    """The data sources, capture settings and custom options, which all runs share."""
    configs: list[TrainConfig]
    """One per SAE, or one for all members of a set. Defaults that depend on the data are still None."""
    sweep_names: list[str] | None
    """The name of each config in a sweep. None for a single run."""
    pretrained_sae: SAE | None
    """The SAE to fine-tune, if any."""

    @property
    def is_set(self) -> bool:
        """Whether each site has its own SAE. The number of sites is known only after the data is opened."""
        return self.configs[0].is_set


def build_run_spec(settings: UserSettings) -> RunSpec:
    """Validate the settings of a single run or a set."""
    if _is_set(settings) and settings.training.get("init") is not None:
        raise UserError("--init applies to one SAE, not to a set.", "Fine-tune each member in a run of its own.")
    settings = apply_kl_defaults(settings)
    pretrained_sae = _load_pretrained_sae(settings.training.get("init"))
    config = _build_train_config(settings.training, settings.options, pretrained_sae)
    return RunSpec(settings=settings, configs=[config], sweep_names=None, pretrained_sae=pretrained_sae)


def build_sweep_spec(settings: UserSettings) -> RunSpec:
    """Validate the settings of every run in the grid that the lists in `settings` span."""
    if _is_set(settings):
        raise UserError(
            "A sweep cannot be combined with --per-site or --transcoders per-layer.",
            "Sweep the settings at one site, then train the set with `sae train`.",
        )
    settings = apply_kl_defaults(settings)
    grid = expand_sweep_grid(settings.training)
    pretrained_sae = _load_pretrained_sae(settings.training.get("init"))
    configs = [_build_train_config(values, settings.options, pretrained_sae) for values in grid.values()]
    return RunSpec(settings=settings, configs=configs, sweep_names=list(grid), pretrained_sae=pretrained_sae)


def _is_set(settings: UserSettings) -> bool:
    config = TrainConfig(per_site=settings.training.get("per_site"), transcoders=settings.training.get("transcoders"))
    return config.is_set


def _load_pretrained_sae(init: Any) -> SAE | None:
    """Return the SAE that the `init` setting refers to: an SAE, a `Run`, a path or a hub id."""
    if init is None or isinstance(init, SAE):
        return init
    if isinstance(init, Run):
        return init.sae
    validated_path = TrainConfig(init=init).init
    return load_single_sae(validated_path or "")


def _build_train_config(
    values: Mapping[str, Any], custom_options: Mapping[str, Any], pretrained_sae: SAE | None
) -> TrainConfig:
    values = dict(values)
    if isinstance(values.get("init"), SAE | Run):
        # `TrainConfig.init` holds only a path.
        del values["init"]
    if pretrained_sae is not None:
        values = inherit_settings(pretrained_sae, values)
    if values.get("transcoders") == "cross-layer":
        values.setdefault("arch", CROSS_LAYER_DEFAULT_ARCH)

    config = TrainConfig.from_dict(values)
    check_settings_apply(config)
    check_kl_settings(config, pretrained_sae)
    check_custom_options(config.arch, custom_options)
    return config
