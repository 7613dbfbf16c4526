"""Atomic file writes and exclusive access to an output directory."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sae.errors import UserError
from sae.utils.launcher import is_torchrun_worker

LOCK_FILE_NAME = "unfinished"
PARTIAL_SUFFIX = ".partial"
"""The suffix of a path that is still being written."""
STAGING_DIRECTORY_NAME = "output" + PARTIAL_SUFFIX
STAGING_JOURNAL_NAME = "journal"
"""Within the staging directory: the names of the entries that are being moved into place, one per line."""


@contextmanager
def lock_output_directory(directory: Path, resume: bool | None = None) -> Iterator[None]:
    """Create `directory` and lock it against other writers. Remove it on exit if it is new and still empty.

    Args:
        directory: The output directory.
        resume: True accepts existing contents. False and None require a new or empty directory; None means that
            the command has no --resume flag, so the error message does not suggest it.
    """
    existed = directory.exists()
    if existed:
        _check_no_overwrite(directory, resume)
    directory.mkdir(parents=True, exist_ok=True)
    try:
        with _hold_lock_file(directory):
            # Another process may have written its output between the first check and the lock.
            _check_no_overwrite(directory, resume)
            yield
    finally:
        if not existed:
            with suppress(OSError):
                directory.rmdir()


@contextmanager
def stage_output_directory(directory: Path) -> Iterator[Path]:
    """Lock a new or empty `directory`, and yield a temporary one whose entries are moved into it on success.

    A write that failed or was killed can be retried: its entries, and no others, are removed first.
    """
    staging_directory = directory / STAGING_DIRECTORY_NAME
    content_directory = staging_directory / "content"
    journal_path = staging_directory / STAGING_JOURNAL_NAME
    with lock_output_directory(directory, resume=True if staging_directory.is_dir() else None):
        _roll_back_staged_entries(staging_directory)
        _check_no_overwrite(directory, resume=None)
        try:
            content_directory.mkdir(parents=True)
            yield content_directory
            names = sorted(list_directory(content_directory))
            write_bytes_atomic(journal_path, "\n".join(names).encode())
            for name in names:
                rename_durable(content_directory / name, directory / name)
            journal_path.unlink()
        finally:
            _roll_back_staged_entries(staging_directory)


def list_directory(directory: Path) -> set[str]:
    """Return the names of the entries in `directory`, excluding its lock file."""
    return {path.name for path in directory.iterdir()} - {LOCK_FILE_NAME}


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write. On success, flush that file to disk and rename it to `path`."""
    # A directory is used because a library may create temporary files of its own beside the one it writes.
    temporary_directory = path.with_name(path.name + PARTIAL_SUFFIX)
    temporary_path = temporary_directory / path.name
    try:
        if not temporary_directory.is_dir():
            temporary_directory.unlink(missing_ok=True)
            temporary_directory.mkdir()
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        rename_durable(temporary_path, path)
    except OSError as error:
        message = f"Cannot write {path}: {error.strerror}. Previously saved files are intact"
        raise OSError(error.errno, message) from error
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)


def write_bytes_atomic(path: Path, content: bytes) -> None:
    """Write `content` so that `path` holds either all of it or its previous contents."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(content)


def rename_durable(source: Path, destination: Path) -> None:
    """Rename `source` to `destination` and flush the parent directory, so that the rename survives power loss."""
    source.replace(destination)
    # Not every platform can open or flush a directory.
    with suppress(OSError):
        descriptor = os.open(destination.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _roll_back_staged_entries(staging_directory: Path) -> None:
    """Remove `staging_directory`, and the entries that an incomplete commit has moved out of it."""
    journal_path = staging_directory / STAGING_JOURNAL_NAME
    if journal_path.exists():
        output_directory = staging_directory.parent
        for name in list_directory(output_directory) & set(journal_path.read_text(encoding="utf-8").splitlines()):
            (output_directory / name).replace(staging_directory / "content" / name)
        journal_path.unlink()
    shutil.rmtree(staging_directory, ignore_errors=True)


def _check_no_overwrite(directory: Path, resume: bool | None) -> None:
    if directory.is_dir() and (resume or not list_directory(directory)):
        return
    resume_hint = ", or add --resume to continue in this one" if resume is False else ""
    raise UserError(
        f"{directory} already exists and is never overwritten.", f"Pass a new --out directory{resume_hint}."
    )


@contextmanager
def _hold_lock_file(directory: Path) -> Iterator[None]:
    """Hold an operating system lock on the lock file. The system releases it if the process is killed."""
    import filelock

    lock_path = directory / LOCK_FILE_NAME
    lock_file_existed = lock_path.exists()
    # Where the system has no locks, filelock marks ownership by writing to the file.
    if lock_file_existed and lock_path.stat().st_size > 0:
        raise _build_locked_error(directory, may_be_stale=True)

    lock = filelock.FileLock(lock_path, timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise _build_locked_error(directory, may_be_stale=False) from None
    except (OSError, NotImplementedError):
        # The file system does not support locks, so the existence of the file is the only evidence of a writer.
        if lock_file_existed:
            raise _build_locked_error(directory, may_be_stale=True) from None
        lock_path.touch()
    try:
        yield
    finally:
        # Unlink before releasing: afterwards the file could belong to another process.
        with suppress(OSError):
            lock_path.unlink()
        lock.release()


def _build_locked_error(directory: Path, may_be_stale: bool) -> UserError:
    remedy = "Stop it, or pass a new --out directory."
    if is_torchrun_worker():
        remedy += " Under torchrun, pass distributed=True."
    if may_be_stale:
        remedy += f" If no such process is running, remove {directory / LOCK_FILE_NAME}."
    return UserError(f"Another process is writing {directory}.", remedy)
