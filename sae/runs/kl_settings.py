"""Validation of `--kl-tokens`, and the defaults that it changes together with `--init`."""

from dataclasses import replace
from pathlib import Path

from sae.config.schemas import TrainConfig
from sae.config.user_settings import UserSettings, load_user_settings
from sae.errors import UserError
from sae.models import SAE
from sae.runs.results import Run
from sae.runs.run_directory import RunDirectory

DATA_SETTINGS = ("eval_rows", "stream", "buffer_rows")


def apply_kl_defaults(settings: UserSettings) -> UserSettings:
    """With `init` and `kl_tokens`, let `samples` default to 0, and the data to that of the run that `init` names."""
    init = settings.training.get("init")
    if init is None or not settings.training.get("kl_tokens"):
        return settings
    settings = replace(settings, training={"samples": 0, **settings.training})
    if settings.data is not None or settings.capture:
        return settings

    path = init.folder if isinstance(init, Run) else init
    directory = RunDirectory(Path(path).expanduser()) if isinstance(path, str | Path) else None
    if directory is None or not directory.config_path.is_file():
        raise UserError(
            "--init is not a run directory, so --kl-tokens has no text.", "Pass --data, or --model, --site and --text."
        )
    stored = _read_data_settings(directory)
    return replace(stored, training={**stored.training, **settings.training}, options=settings.options)


def check_kl_settings(config: TrainConfig, pretrained_sae: SAE | None) -> None:
    """Raise `UserError` if the model of `config` cannot be fine-tuned on KL, or if the run would train nothing."""
    if config.samples == 0 and not (config.kl_tokens and pretrained_sae is not None):
        raise UserError("--samples can be 0 only with --init and --kl-tokens.", "Pass at least 1.")
    if config.kl_tokens and config.is_cross_layer:
        raise UserError("--kl-tokens does not apply to a cross-layer transcoder.", "Omit --kl-tokens.")
    if config.kl_tokens and pretrained_sae is not None and pretrained_sae.row_norm:
        raise UserError("--kl-tokens does not apply to an SAE that normalizes each input row.", "Omit --kl-tokens.")


def _read_data_settings(directory: RunDirectory) -> UserSettings:
    """Return the settings that select the data and the held-out rows of the run in `directory`."""
    stored = load_user_settings(directory.config_path)
    training = {name: stored.training[name] for name in DATA_SETTINGS if name in stored.training}
    if training.get("stream") and "tokens" not in stored.capture:
        token_count = stored.training["samples"] + stored.training["eval_rows"]
        return replace(stored, training=training, capture={**stored.capture, "tokens": token_count})

    parent = RunDirectory(directory.path.resolve().parent)
    cache_path = parent.cache_path if parent.sweep_table_path.exists() else directory.cache_path
    if stored.capture and cache_path.exists():
        return replace(stored, training=training, data=str(cache_path), capture={})
    return replace(stored, training=training)
