"""The life cycle of `run.json`: whether a directory can be resumed, starting or resuming it, and finishing it."""

from dataclasses import replace

from sae.errors import UserError
from sae.formats import checkpoint
from sae.runs.resume_signature import (
    NotResumableError,
    ResumeRecord,
    Signature,
    check_signature_matches,
    find_mismatches,
    read_resume_record,
    write_resume_record,
)
from sae.runs.run_directory import RunDirectory
from sae.utils.filesystem import PARTIAL_SUFFIX, list_directory
from sae.utils.tensor_io import compute_json_checksum


def check_resumable(directory: RunDirectory) -> None:
    """Raise `NotResumableError` if `directory` holds files that are not those of a run."""
    if directory.record_path.exists():
        return
    # Only the cache is written before the record.
    expected_names = {directory.cache_path.name, directory.record_path.name + PARTIAL_SUFFIX}
    if list_directory(directory.path) - expected_names:
        raise NotResumableError(directory.path, directory.record_path.name)


def start_or_resume(directory: RunDirectory, signature: Signature) -> ResumeRecord:
    """Return the record of `directory`, after writing a new one or checking the existing one against `signature`.

    An earlier attempt with another signature is replaced if it saved nothing, and otherwise raises `UserError`.
    Also creates the checkpoints directory and removes stale checkpoints.
    """
    record = read_resume_record(directory.record_path)
    if record is not None and find_mismatches(record, signature):
        if not _is_replaceable(directory, record, signature):
            check_signature_matches(directory.path, record, signature)
        # The new attempt must not append to the wandb runs of the old one.
        for name in signature["runs"]:
            directory.get_member(name).wandb_id_path.unlink(missing_ok=True)
        record = None

    if record is None:
        record = ResumeRecord(signature, identity=compute_json_checksum(signature))
        write_resume_record(directory.record_path, record)

    directory.checkpoints_path.mkdir(exist_ok=True)
    _prune_checkpoints(directory, record)
    return record


def check_visible(directory: RunDirectory) -> None:
    """Raise `UserError` unless this rank sees what `start_or_resume` created on the main rank."""
    if not directory.checkpoints_path.exists():
        raise UserError(
            f"{directory.path} is not visible to every process.",
            "Pass an --out directory on a file system that all the machines share.",
        )


def mark_finished(directory: RunDirectory, record: ResumeRecord, errors: dict[str, str | None]) -> None:
    """Record how each run ended, and remove the checkpoints. If every run diverged, leave the directory unfinished.

    Args:
        errors: By stored run name, the error message, or None for a run that succeeded.
    """
    if all(errors.values()):
        return
    finished_record = replace(record, errors=errors)
    write_resume_record(directory.record_path, finished_record)
    _prune_checkpoints(directory, finished_record)


def _is_replaceable(directory: RunDirectory, record: ResumeRecord, signature: Signature) -> bool:
    """Return whether starting afresh in `directory` would lose nothing and leave no stale run directories."""
    names = signature["runs"]
    if record.errors is not None or record.signature.get("runs") != names:
        return False
    has_checkpoint = bool(checkpoint.list_checkpoints(directory.path))
    has_sae = any(directory.get_member(name).sae_path.exists() for name in names)
    return not has_checkpoint and not has_sae


def _prune_checkpoints(directory: RunDirectory, record: ResumeRecord) -> None:
    if record.errors is None:
        keep_count = checkpoint.CHECKPOINTS_TO_KEEP
    elif any(record.errors.values()):
        # The error message of a run that diverged points to its last finite state.
        keep_count = 1
    else:
        keep_count = 0
    checkpoint.prune_checkpoints(directory.path, keep_count)
