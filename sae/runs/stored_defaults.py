"""The defaults of a resumed run that come from its record.

Release 0.5 stored no `optimizer`, `betas` or `shuffle`, and releases before 0.7 no `unmerge`.
"""

from dataclasses import replace

from sae.config.schemas import CaptureConfig, TrainConfig
from sae.data.cache import CAPTURE_FILE
from sae.errors import UserError
from sae.kernels.optimizer import DEFAULT_BETAS
from sae.runs.resume_signature import Signature, is_legacy_capture, read_resume_record
from sae.runs.run_directory import RunDirectory
from sae.runs.run_spec import RunSpec


def apply_stored_defaults(spec: RunSpec, directory: RunDirectory | None) -> RunSpec:
    """Return `spec` with the defaults of the release that started the run in `directory`."""
    record = None if directory is None else read_resume_record(directory.record_path)
    if record is None:
        return spec
    configs = [
        _apply_to_config(config, record.signature, key_suffix)
        for config, key_suffix in zip(spec.configs, _get_key_suffixes(spec), strict=True)
    ]
    return replace(spec, configs=configs)


def apply_stored_stream_settings(spec: RunSpec, signature: Signature) -> RunSpec:
    """Return `spec` with the stored value of each default that depends on the machine or on a stream's start."""
    configs = []
    for config, key_suffix in zip(spec.configs, _get_key_suffixes(spec), strict=True):
        names = ["samples", "eval_rows", "buffer_rows"]
        if spec.pretrained_sae is not None and config.coefficient is None:
            names.append("l0")
        stored_values: Signature = {
            name: signature.get(name + key_suffix) for name in names if getattr(config, name) is None
        }
        configs.append(replace(config, **stored_values))
    return replace(spec, configs=configs)


def resolve_shuffling(capture: CaptureConfig, config: TrainConfig, directory: RunDirectory | None) -> CaptureConfig:
    """Return `capture` with a training run's defaults: shuffled by its data seed, unless release 0.5 started it."""
    record_paths = [] if directory is None else [directory.record_path, directory.cache_path / CAPTURE_FILE]
    if capture.shuffle is False or (not capture.shuffle and any(map(is_legacy_capture, record_paths))):
        return replace(capture, shuffle=False)
    seed = next(seed for seed in (capture.shuffle_seed, config.data_seed, config.seed) if seed is not None)
    return replace(capture, shuffle=True, shuffle_seed=seed)


def _get_key_suffixes(spec: RunSpec) -> list[str]:
    return [""] if spec.sweep_names is None else [f" of {name}" for name in spec.sweep_names]


def _apply_to_config(config: TrainConfig, signature: Signature, key_suffix: str) -> TrainConfig:
    if config.unmerge is None and f"unmerge{key_suffix}" not in signature:
        config = replace(config, unmerge=False)
    stored_batch_size = signature.get(f"batch{key_suffix}")
    if stored_batch_size is None or f"optimizer{key_suffix}" in signature:
        return config
    if config.optimizer not in (None, "adam") or config.betas not in (None, DEFAULT_BETAS):
        raise UserError(
            f"The run in --out was started with optimizer adam and betas {list(DEFAULT_BETAS)}.",
            "Omit --optimizer and --betas, or pass a new --out directory.",
        )
    # Release 0.5 did not compare the origin of `init` with that of the data.
    allow_mismatch = True if signature.get(f"init{key_suffix}") else config.allow_mismatch
    return replace(config, optimizer="adam", batch=config.batch or stored_batch_size, allow_mismatch=allow_mismatch)
