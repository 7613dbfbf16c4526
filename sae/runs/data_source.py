"""The source of a run's activations: `data`, or a model."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from sae.config.fields import format_flag
from sae.config.schemas import CaptureConfig, TrainConfig
from sae.config.user_settings import UserSettings
from sae.data.buffer import open_buffer
from sae.data.centring import apply_training_centring, centre_batches
from sae.data.dataset import Activations
from sae.data.readers import Data, open_data
from sae.data.set_members import check_site_counts
from sae.data.shuffle_buffer import ShuffleBuffer
from sae.data.stream import BatchStream
from sae.errors import UserError
from sae.lm.site_patterns import MLP_INPUT_PATTERN, MLP_OUTPUT_PATTERN, expand_site_patterns
from sae.models import SAE
from sae.utils.distributed import DistributedContext


def build_capture_config(
    settings: UserSettings, config: TrainConfig, *, has_output_directory: bool
) -> CaptureConfig | None:
    """Return the capture settings, or None if the run trains on `data`. Raises `UserError` if the two conflict."""
    is_streamed = bool(config.stream)
    if settings.data is not None:
        if is_streamed:
            raise UserError("--stream reads from a model, but --data is already captured.", "Pass only one of them.")
        if settings.capture:
            flag = next(iter(settings.capture)).replace("_", "-")
            raise UserError(f"--data is already captured, so --{flag} does not apply.", "Pass only one of them.")
        return None

    if not settings.capture:
        raise UserError("There is nothing to train on.", "Pass --data, or --model, --site and --text.")
    if settings.target is not None:
        raise UserError("--target applies only with --data.", "To capture a transcoder's target, pass --target-site.")
    capture_settings = _add_mlp_sites(settings.capture) if config.transcoders else settings.capture
    if config.skip and "target_site" not in capture_settings:
        raise UserError("--skip applies only to transcoders.", "To capture a transcoder's target, pass --target-site.")
    if not has_output_directory and not is_streamed:
        raise UserError("Captured activations need an output directory.", "Pass out=.")
    capture_config = expand_site_patterns(CaptureConfig.from_dict(capture_settings))
    if config.is_set or config.transcoders:
        check_site_counts(len(capture_config.site), len(capture_config.target_site or ()))
    return capture_config


def open_data_buffer(
    data: Data,
    target: Data | None,
    config: TrainConfig,
    pretrained_sae: SAE | None,
    distributed_context: DistributedContext,
) -> ShuffleBuffer:
    """Return a shuffle buffer over stored activations or over an iterator of batches."""
    source = open_data(data, target)
    if pretrained_sae is not None:
        source = _centre_for_fine_tuning(source, pretrained_sae, bool(config.allow_mismatch))
    if not isinstance(source, Activations):
        return open_buffer(BatchStream(source, distributed_context), config.eval_rows)
    return open_buffer(source, config.eval_rows)


def _add_mlp_sites(capture_settings: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the settings with the input and the output of every block's MLP, unless they name both kinds of site."""
    given_keys = [key for key in ("site", "target_site") if key in capture_settings]
    if len(given_keys) == 1:
        raise UserError(
            f"--transcoders selects the input and the output of every block's MLP, so {format_flag(given_keys[0])} "
            "does not apply.",
            "Omit it, or pass both --site and --target-site to select other tensors.",
        )
    return {"site": MLP_INPUT_PATTERN, "target_site": MLP_OUTPUT_PATTERN, **capture_settings}


def _centre_for_fine_tuning(
    source: Activations | Iterator[Tensor], pretrained_sae: SAE, allow_mismatch: bool
) -> Activations | Iterator[Tensor]:
    """Apply the centring of `pretrained_sae`. With `allow_mismatch`, data that names no site is used as given."""
    origin = pretrained_sae.origin_record
    if not isinstance(source, Activations):
        return source if allow_mismatch else centre_batches(origin, pretrained_sae.layout, source)
    if allow_mismatch and source.origin_record.inputs[0].site is None:
        return source
    return apply_training_centring(origin, source)
