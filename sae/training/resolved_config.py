"""The settings of a run with every default resolved, and the learning rate schedule."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch

from sae.config.fields import format_flag
from sae.config.recipes import apply_recipe
from sae.config.schemas import ARCH_OPTIONS, TrainConfig
from sae.data.shuffle_buffer import ShuffleBuffer
from sae.errors import UserError
from sae.kernels.optimizer import DEFAULT_BETAS
from sae.layout import Layout
from sae.models import L1, SAE, get_architecture, get_cross_layer_architecture
from sae.models.cross_layer import check_cross_layer_layout

REFERENCE_STEP_COUNT = 2048
"""The length of run at which the default learning rate and controller gain have their base values."""
DEFAULT_STEP_COUNT = 4096
"""The length of run that the default batch size aims for. More and smaller steps need fewer samples."""
DEFAULT_EXPANSION_FACTOR = 8
MAX_DEFAULT_L0 = 40
MIN_DEFAULT_SAMPLES = 2**21
MIN_DEFAULT_BATCH_SIZE = 256
MAX_DEFAULT_BATCH_SIZE = 4096
MAX_DEFAULT_DEAD_AFTER = 10**7
BASELINE_DEAD_AFTER_STEPS = 1000
"""SAELens' default."""
PUBLISHED_RESAMPLING_INTERVALS = 8
"""By default, `--resample published` divides the run into this many intervals."""
BASE_LR = 0.07
"""The default learning rate times sqrt(d_in), for a run of `REFERENCE_STEP_COUNT` steps."""
FINE_TUNING_LR_FACTOR = 0.25
MIN_DISTILLATION_SAMPLES = 2**14
DISTILLING_STREAM_MESSAGE = (
    "--distill reads the training rows again, which a stream does not allow.",
    "Train on a cache or an array, or pass --distill 0.",
)


@dataclass(frozen=True, kw_only=True)
class ResolvedConfig(TrainConfig):
    """A `TrainConfig` whose defaults have been derived from the data. Create it with `resolve_config`.

    The fields below and those of `DEFAULT_RECIPE` are never None, except that `recycle`, `unmerge`, `unshrink`,
    `data_init` and `correct_drift` are None where they do not apply.
    """

    latents: int
    l0: float
    """If `coefficient` is set, this is only the L0 at initialization."""
    samples: int
    batch: int
    lr: float
    warmup: float
    decay: float
    lr_floor: float
    coefficient_warmup: float
    resample: str
    linear_auxk: bool
    clip_grad: float
    free_norms: bool
    pre_bias: bool
    scale_bias_lr: bool
    clip_outliers: bool
    optimizer: str
    betas: tuple[float, ...]
    dead_after: int
    untangle: float
    eval_rows: int
    device: str
    options: dict[str, Any]
    """All constructor options of the architecture. Read these, not the inherited fields of `ARCH_OPTIONS`."""

    def __post_init__(self) -> None:
        """Skip the validation of user input, which would reject `l0` together with `coefficient`."""

    @property
    def total_steps(self) -> int:
        return math.ceil(self.samples / self.batch)

    def get_lr(self, step: int) -> float:
        """Return the learning rate of a step, counted from 0: linear warmup, constant, then decay."""
        warmup_factor = (step + 1) / max(1, self.warmup * self.total_steps)
        decay_factor = min(1, (self.total_steps - step) / max(1, self.decay * self.total_steps))
        if self.schedule == "cosine":
            decay_factor = (1 - math.cos(math.pi * decay_factor)) / 2
        elif self.schedule == "constant":
            decay_factor = 1
        return self.lr * min(warmup_factor, self.lr_floor + (1 - self.lr_floor) * decay_factor)

    def to_dict(self) -> dict[str, Any]:
        """Return the settings as a run's resume signature stores them, with architecture options only in "options"."""
        return {name: value for name, value in asdict(self).items() if name not in ARCH_OPTIONS}

    def to_train_config(self) -> TrainConfig:
        """Return the validated user-level settings that reproduce this run."""
        settings = self.to_dict() | {name: self.options.get(name) for name in ARCH_OPTIONS}
        if self.coefficient is not None:
            settings["l0"] = None
        return TrainConfig.from_dict(settings)


def resolve_config(
    config: TrainConfig,
    buffer: ShuffleBuffer,
    device: torch.device,
    pretrained_sae: SAE | None = None,
    custom_options: Mapping[str, Any] | None = None,
) -> ResolvedConfig:
    """Derive every setting that `config` leaves as None.

    Args:
        config: The user's settings.
        buffer: The training data, whose width and length determine the defaults.
        device: The training device.
        pretrained_sae: The SAE to fine-tune, if any.
        custom_options: The options of a custom architecture.
    """
    check_settings_apply(config)
    if config.skip and not buffer.layout.is_transcoder:
        raise UserError("--skip applies to transcoders only.", "Pass --target, or omit --skip.")
    if config.pre_bias and buffer.layout.is_transcoder:
        raise UserError("--pre-bias does not apply to a transcoder, whose output is another site.", "Omit --pre-bias.")
    if config.distill and buffer.is_streaming:
        raise UserError(*DISTILLING_STREAM_MESSAGE)
    sae_class = get_model_class(config)
    default_coefficient = None if sae_class.HAS_FIXED_L0 else sae_class.START_COEFFICIENT
    config = apply_recipe(config, default_coefficient, buffer.layout.is_transcoder)
    is_fine_tuning = pretrained_sae is not None
    layer_count = get_layer_count(config, buffer.layout)
    width = sum(buffer.layout.inputs) // layer_count

    latent_count = config.latents or DEFAULT_EXPANSION_FACTOR * width
    l0 = config.l0 or _compute_default_l0(width, latent_count)
    total_samples = config.samples or max(MIN_DEFAULT_SAMPLES, buffer.training_row_count or 0)
    batch_size = config.batch or _compute_default_batch_size(total_samples)
    recycle = _resolve_recycle(config, sae_class, is_fine_tuning)
    derived_settings = {
        "latents": latent_count,
        "l0": l0,
        "samples": total_samples,
        "batch": batch_size,
        "lr": config.lr or compute_default_lr(sae_class, width, total_samples, batch_size, is_fine_tuning),
        "optimizer": config.optimizer or sae_class.OPTIMIZER,
        "betas": config.betas or DEFAULT_BETAS,
        "dead_after": _resolve_dead_after(config, total_samples, batch_size, latent_count, l0),
        "recycle": recycle,
        "unmerge": _resolve_unmerge(config, sae_class, recycle),
        "untangle": _resolve_untangle(config, sae_class, is_fine_tuning),
        "unshrink": _resolve_unshrink(config, sae_class),
        "data_init": None if is_fine_tuning and config.data_init else config.data_init,
        "correct_drift": None if config.correct_drift and not buffer.is_streaming else config.correct_drift,
        "eval_rows": buffer.eval_row_count,
        "device": str(device),
    }
    settings: dict[str, Any] = asdict(config) | derived_settings

    # Later sources of options override earlier ones.
    options = dict(sae_class.OPTIONS)
    if pretrained_sae is not None:
        options.update(pretrained_sae.options)
    options.update(custom_options or {})
    for name in ("l0", *ARCH_OPTIONS):
        if name in sae_class.OPTIONS and settings[name] is not None:
            options[name] = settings[name]
    if "l0" in options:
        options["l0"] *= layer_count  # The setting counts one layer's latents, and the option those of all layers.

    resolved_config = ResolvedConfig(**settings, options=sae_class.resolve_options(latent_count, options))
    resolved_config.to_train_config()  # Validates the user's settings against the derived ones.
    return resolved_config


def get_model_class(config: TrainConfig) -> type[SAE]:
    """Return the class of the model that `config` trains."""
    return get_cross_layer_architecture(config.arch) if config.is_cross_layer else get_architecture(config.arch)


def get_layer_count(config: TrainConfig, layout: Layout) -> int:
    """Return the number of layers of one model, each of which has `config.latents` latents and an L0 of `config.l0`."""
    if not config.is_cross_layer:
        return 1
    check_cross_layer_layout(layout)
    if len(layout.inputs) == 1:
        raise UserError(
            f"A cross-layer transcoder needs several layers, but the data has one, of width {layout}.",
            "Pass one cache per layer, or a dictionary with one array per layer. A list of arrays counts as batches.",
        )
    return len(layout.inputs)


def get_architecture_settings(arch: str) -> set[str]:
    """Return which of the architecture-specific settings, `ARCH_OPTIONS` and "coefficient", apply to `arch`."""
    sae_class = get_architecture(arch)
    setting_names = {name for name in ARCH_OPTIONS if name in sae_class.OPTIONS}
    if not sae_class.HAS_FIXED_L0:
        setting_names.add("coefficient")
    return setting_names


def check_settings_apply(config: TrainConfig) -> None:
    """Raise `UserError` if the architecture is not trainable, or does not take one of the given settings."""
    if not get_architecture(config.arch).TRAINABLE:
        raise UserError(f"{config.arch} SAEs can be loaded and evaluated, but not trained.", "Pass another --arch.")
    if config.is_cross_layer:
        _check_cross_layer_settings(config)
    _check_published_settings(config)
    _check_pursuit_settings(config)
    applicable_names = get_architecture_settings(config.arch)
    for name in (*ARCH_OPTIONS, "coefficient"):
        value = getattr(config, name)
        # The config.toml of a topk run records auxk = 0, and must remain usable with another --arch.
        is_unset = value is None or (name == "auxk" and value == 0)
        if not is_unset and name not in applicable_names:
            flags = ", ".join(f"--{flag}" for flag in ["l0", *sorted(applicable_names)])
            raise UserError(f"--{name} does not apply to {config.arch}, which takes {flags}.", f"Omit --{name}.")


def check_custom_options(arch: str, options: object) -> None:
    """Raise `UserError` unless `options` is a mapping of options that `arch` declares and that have no flag."""
    valid_names = sorted(get_architecture(arch).OPTIONS.keys() - {"l0", *ARCH_OPTIONS})
    if not isinstance(options, Mapping) or options.keys() - valid_names:
        raise UserError(
            f"options is {options!r}.", f"Pass a mapping whose keys are among the options of {arch}: {valid_names}."
        )


def _check_cross_layer_settings(config: TrainConfig) -> None:
    if not get_cross_layer_architecture(config.arch).TRAINABLE:
        raise UserError(
            f"A cross-layer transcoder cannot be trained with --arch {config.arch}.",
            "Pass --arch jumprelu or --arch batchtopk.",
        )
    # These need one unit-norm decoder row per latent.
    for name in ("auxk", "recycle", "untangle"):
        if getattr(config, name):
            raise UserError(f"--{name} does not apply to a cross-layer transcoder.", f"Omit --{name}.")


def _check_published_settings(config: TrainConfig) -> None:
    """Reject the parts of the published recipes that need one encoder row and one decoder row per latent."""
    sae_class = get_model_class(config)
    subject = "a cross-layer transcoder" if config.is_cross_layer else config.arch
    is_set_by_flag = {"--free-norms": config.free_norms and not sae_class.HAS_UNIT_NORM_DECODER}
    if sae_class.TIED or config.is_cross_layer:
        names = ("baseline", "clip_grad", "free_norms", "pre_bias")
        is_set_by_flag |= {format_flag(name): bool(getattr(config, name)) for name in names}
        is_set_by_flag["--resample published"] = config.resample == "published"
        is_set_by_flag["--no-data-init"] = config.data_init is False
    for flag, is_set in is_set_by_flag.items():
        if is_set:
            raise UserError(f"{flag} does not apply to {subject}.", f"Omit {flag}.")


def _check_pursuit_settings(config: TrainConfig) -> None:
    for name in ("unmerge", "distill"):
        if getattr(config, name) and not get_architecture(config.arch).TIED:
            raise UserError(f"--{name} does not apply to {config.arch}.", f"Pass --arch pursuit, or omit --{name}.")
    if config.distill and config.distill < MIN_DISTILLATION_SAMPLES:
        raise UserError(
            f"--distill is {config.distill:,}, below the minimum of {MIN_DISTILLATION_SAMPLES:,} samples.",
            "Pass about 5,000 times latents / L0, or 0 to keep the iterative encoder.",
        )
    if config.distill and config.stream:
        raise UserError(*DISTILLING_STREAM_MESSAGE)


def _compute_default_l0(width: int, latent_count: int) -> float:
    small_model_l0 = max(1, min(width, latent_count) // 8)
    return float(min(MAX_DEFAULT_L0, small_model_l0, latent_count / 2))


def _compute_default_batch_size(total_samples: int) -> int:
    """Return the power of two, within limits, that gives about `DEFAULT_STEP_COUNT` steps."""
    batch_size = 2 ** round(math.log2(total_samples / DEFAULT_STEP_COUNT))
    return min(MAX_DEFAULT_BATCH_SIZE, max(MIN_DEFAULT_BATCH_SIZE, batch_size))


def compute_default_lr(
    sae_class: type[SAE], width: int, total_samples: int, batch_size: int, is_fine_tuning: bool
) -> float:
    # The elements of a unit row scale as 1 / sqrt(width), and a longer run can use a smaller learning rate.
    run_length_factor = min(2, (REFERENCE_STEP_COUNT * batch_size / total_samples) ** 0.25)
    lr = BASE_LR / math.sqrt(width) * run_length_factor * sae_class.LR_SHARE
    return lr * FINE_TUNING_LR_FACTOR if is_fine_tuning else lr


def _resolve_dead_after(
    config: TrainConfig, total_samples: int, batch_size: int, latent_count: int, target_l0: float
) -> int:
    if config.dead_after is not None:
        return config.dead_after
    if config.baseline and config.resample == "none":
        return BASELINE_DEAD_AFTER_STEPS * batch_size
    if config.resample == "published":
        return math.ceil(total_samples / PUBLISHED_RESAMPLING_INTERVALS)
    return _compute_default_dead_after(total_samples, latent_count, target_l0)


def _compute_default_dead_after(total_samples: int, latent_count: int, target_l0: float) -> int:
    """Return the default `dead_after`, which is also the resampling interval, in samples."""
    mean_firing_interval = latent_count / target_l0
    # Aim for 32 to 128 resampling events per run.
    interval = max(300 * mean_firing_interval, total_samples / 128)
    interval = min(interval, total_samples / 32)
    # A shorter interval would classify rare but live latents as dead.
    interval = max(interval, 100 * mean_firing_interval)
    return math.ceil(min(interval, MAX_DEFAULT_DEAD_AFTER))


def _resolve_recycle(config: TrainConfig, sae_class: type[SAE], is_fine_tuning: bool) -> float | None:
    if config.resample == "none":
        return None
    if config.recycle is not None:
        return config.recycle
    return 0.0 if is_fine_tuning else sae_class.RECYCLE


def _resolve_unmerge(config: TrainConfig, sae_class: type[SAE], recycle: float | None) -> bool | None:
    """Unmerging needs tied weights, and the latents that recycling frees."""
    if not (sae_class.TIED and recycle):
        return None
    return True if config.unmerge is None else config.unmerge


def _resolve_untangle(config: TrainConfig, sae_class: type[SAE], is_fine_tuning: bool) -> float:
    if config.untangle is not None:
        return config.untangle
    # Fine-tuning without resampling is a request to preserve the latents.
    if is_fine_tuning and config.resample == "none":
        return 0.0
    return sae_class.UNTANGLE


def _resolve_unshrink(config: TrainConfig, sae_class: type[SAE]) -> bool | None:
    if sae_class is not L1:
        return None
    return True if config.unshrink is None else config.unshrink
