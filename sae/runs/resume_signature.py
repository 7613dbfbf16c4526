"""Resume signatures: what a run or capture was started with, so that `--resume` accepts nothing else.

A signature is stored under "facts" in `run.json` or `capture.json` and compared by value. Its keys and its English
strings are therefore part of the file format: rewording one makes existing runs impossible to resume.
"""

import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from sae.config.recipes import DEFAULT_RECIPE
from sae.config.schemas import ARCH_OPTIONS, DEFAULT_CACHE_DTYPE, CaptureConfig
from sae.config.toml_io import RUN_KEYS
from sae.errors import UserError, check_format_version, translate_read_errors
from sae.models import SAE
from sae.training.resolved_config import ResolvedConfig
from sae.training.trainer import Trainer
from sae.utils.filesystem import write_bytes_atomic
from sae.utils.json_io import JsonDict, read_json
from sae.utils.tensor_io import compute_json_checksum, compute_tensor_checksum

Signature = dict[str, Any]

RECORD_FORMAT_VERSION = 1
SINGLE_RUN_STORED_NAME = ""
"""Resume records and checkpoints list their runs by name. This is the entry of a run that is not part of a sweep."""
CHANGEABLE_SETTINGS = ("device", "checkpoint_every", "stream", "allow_mismatch", "downstream_tokens")
"""Settings that the signature omits. A change of `stream` is detected as a change of the data."""
TEXT_PREFIX_BYTES = 2**20
"""How much of each text file is checksummed."""
MAX_REPORTED_MISMATCHES = 4


class NotResumableError(UserError):
    """The output directory has files in it, but no resume record."""

    def __init__(self, directory: Path, record_filename: str) -> None:
        super().__init__(
            f"{directory} has no {record_filename}, so it cannot be resumed.", "Pass a new --out directory."
        )


@dataclass(frozen=True)
class ResumeRecord:
    """The contents of `run.json` or `capture.json`."""

    signature: Signature
    identity: str | None = None
    """The checksum of the signature, which the run's checkpoints repeat. None for a capture."""
    errors: dict[str, str | None] | None = None
    """By stored run name, the error message, or None for a run that succeeded. None until all have finished."""

    def to_dict(self) -> JsonDict:
        stored: JsonDict = {"facts": self.signature}
        if self.identity is not None:
            stored["identity"] = self.identity
        if self.errors is not None:
            stored["finished"] = self.errors
        return stored

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "ResumeRecord":
        return cls(signature=dict(stored["facts"]), identity=stored.get("identity"), errors=stored.get("finished"))


def write_resume_record(path: Path, record: ResumeRecord) -> None:
    stored = {"format": RECORD_FORMAT_VERSION, **record.to_dict()}
    write_bytes_atomic(path, json.dumps(stored, indent=1).encode())


def read_resume_record(path: Path) -> ResumeRecord | None:
    """Return the record at `path`, or None if there is no such file."""
    if not path.exists():
        return None
    with translate_read_errors(f"Cannot read {path}", "Restore the file, or pass a new --out directory."):
        stored = read_json(path)
        check_format_version(path, stored["format"], RECORD_FORMAT_VERSION)
        return ResumeRecord.from_dict(stored)


def build_run_signature(
    trainers: Sequence[Trainer],
    member_names: Sequence[str] | None,
    pretrained_sae: SAE | None,
    streamed_capture: CaptureConfig | None,
) -> Signature:
    """Return the signature of a single run, a sweep or a set: its run names, its data and each run's settings.

    Args:
        trainers: One per run. They share a buffer.
        member_names: The name of each run or member, or None for a single run.
        pretrained_sae: The SAE that is fine-tuned, if any.
        streamed_capture: The capture settings, if activations are streamed from a model.
    """
    signature: Signature = {"runs": get_stored_names(member_names)}
    if streamed_capture is None:
        signature["the data"] = trainers[0].buffer.compute_fingerprint()
    else:
        # Another machine may round the activations differently, so the settings identify them, not a checksum.
        signature["the data"] = f"a model's stream on {trainers[0].device.type}"
        signature |= build_capture_signature(streamed_capture)

    if member_names is None:
        return signature | build_training_signature(trainers[0].config, pretrained_sae)
    run_signatures = [build_training_signature(trainer.config, pretrained_sae) for trainer in trainers]
    is_set = trainers[0].buffer is not trainers[0].buffer.shared_buffer
    for name, run_signature in zip(member_names, run_signatures, strict=True):
        for setting, value in run_signature.items():
            # A set has one config, so a value that all its members share is stored once, as for a single run.
            is_shared = is_set and all(other[setting] == value for other in run_signatures)
            signature[setting if is_shared else f"{setting} of {name}"] = value
    return signature


def get_stored_names(member_names: Sequence[str] | None) -> list[str]:
    """Return the names under which resume records and checkpoints list the runs."""
    return [SINGLE_RUN_STORED_NAME] if member_names is None else list(member_names)


def build_training_signature(config: ResolvedConfig, pretrained_sae: SAE | None) -> Signature:
    """Return the settings that determine one run's result. `init` is identified by its weights, so it may move."""
    omitted_names = (*CHANGEABLE_SETTINGS, "options", "init")
    settings = {name: value for name, value in config.to_dict().items() if name not in omitted_names}

    weights_checksum = None
    if pretrained_sae is not None:
        tensor_checksums = [compute_tensor_checksum(tensor) for tensor in pretrained_sae.state_dict().values()]
        weights_checksum = compute_json_checksum(tensor_checksums)
    # A custom option that has the name of another entry is stored under a prefixed key, so that both are compared.
    reserved_names = {*RUN_KEYS, "runs"} - {"l0", *ARCH_OPTIONS}
    prefixed_options = {f"options.{name}": value for name, value in config.options.items() if name in reserved_names}
    plain_options = {name: value for name, value in config.options.items() if name != "runs"}
    return {**plain_options, **prefixed_options, **settings, "init": weights_checksum}


def build_capture_signature(config: CaptureConfig) -> Signature:
    """Return the capture settings. A text file is identified by its size and its first bytes, so it may move."""
    signature = asdict(config)
    signature["dtype"] = config.dtype or DEFAULT_CACHE_DTYPE
    for key, name in (("model", config.model), ("dataset", config.dataset)):
        if name and Path(name).exists():
            signature[key] = str(Path(name).resolve())
    signature["text"] = [_compute_text_fingerprint(Path(name).expanduser()) for name in config.text or ()]
    return signature


def is_legacy_capture(record_path: Path) -> bool:
    """Return whether `record_path` is the record of a capture or a model stream that release 0.5 started."""
    record = read_resume_record(record_path)
    return record is not None and "keep_special" in record.signature and "shuffle" not in record.signature


def find_mismatches(record: ResumeRecord, signature: Mapping[str, Any]) -> list[str]:
    """Describe each entry of the stored signature that has another value in `signature`."""
    # The stored signature has been through JSON, which turns tuples into lists.
    current_signature = json.loads(json.dumps(signature))
    stored_signature = record.signature
    if "keep_special" in stored_signature:  # Release 0.5 stored no dtype for its captures.
        stored_signature = {"dtype": DEFAULT_CACHE_DTYPE} | stored_signature
    for name, current_value in current_signature.items():
        setting_name, _, _ = name.partition(" of ")
        # Releases before 0.7 stored few of these settings, and always trained with their defaults.
        if name not in stored_signature and setting_name in DEFAULT_RECIPE and current_value is not None:
            stored_signature = stored_signature | {name: DEFAULT_RECIPE[setting_name]}
    mismatches = []
    # Only stored keys are compared, because a later release may have more settings.
    for name, stored_value in stored_signature.items():
        current_value = current_signature.get(name)
        if stored_value != current_value:
            mismatches.append(f"{name} was {_format_value(stored_value)}, and is now {_format_value(current_value)}")
    return mismatches


def check_signature_matches(directory: Path, record: ResumeRecord, signature: Mapping[str, Any]) -> None:
    """Raise `UserError` unless the work in `directory` was started with `signature`."""
    mismatches = find_mismatches(record, signature)
    if mismatches:
        raise UserError(
            f"Cannot resume {directory}: {'; '.join(mismatches[:MAX_REPORTED_MISMATCHES])}.",
            "Pass the original settings and data, or a new --out directory.",
        )


def _compute_text_fingerprint(path: Path) -> str:
    if not path.exists():
        return f"{path}, which does not exist"
    if not path.is_file():
        # A pipe can be read only once.
        return "a pipe"
    with path.open("rb") as file:
        checksum = zlib.crc32(file.read(TEXT_PREFIX_BYTES))
    return f"{path.stat().st_size:,} bytes with checksum {checksum:08x}"


def _format_value(value: object) -> str:
    if value is None:
        return "not set"
    if isinstance(value, list):
        return ", ".join(str(item) for item in value)
    return str(value)
