import shutil

import pytest

from sae.errors import UserError
from sae.utils import filesystem
from sae.utils.filesystem import list_directory, stage_output_directory, write_bytes_atomic


def write_staged_files(directory, *names):
    with stage_output_directory(directory) as staging_directory:
        for name in names:
            write_bytes_atomic(staging_directory / name, b"content")


@pytest.fixture
def killed_directories(tmp_path, monkeypatch):
    """Copies of an output directory as a kill would leave it, before and after each rename."""
    original_rename = filesystem.rename_durable
    snapshots = []

    def take_snapshot():
        snapshots.append(shutil.copytree(tmp_path / "output", tmp_path / f"snapshot-{len(snapshots)}"))

    def rename_between_snapshots(source, destination):
        take_snapshot()
        original_rename(source, destination)
        take_snapshot()

    with monkeypatch.context() as patch:
        patch.setattr(filesystem, "rename_durable", rename_between_snapshots)
        write_staged_files(tmp_path / "output", "config", "weights")
    assert len(snapshots) == 10
    return snapshots


def test_stage_output_directory_can_be_retried_after_kill(killed_directories):
    for directory in killed_directories:
        write_staged_files(directory, "other_format")

        assert [path.name for path in directory.iterdir()] == ["other_format"]


def test_stage_output_directory_keeps_files_that_it_did_not_write(killed_directories):
    directory = killed_directories[-1]
    (directory / "notes.txt").write_text("notes")

    with pytest.raises(UserError, match="never overwritten"):
        write_staged_files(directory, "config")

    assert (directory / "notes.txt").read_text() == "notes"


def test_stage_output_directory_never_overwrites_complete_output(tmp_path):
    write_staged_files(tmp_path, "config", "weights")

    with pytest.raises(UserError, match="never overwritten"):
        write_staged_files(tmp_path, "config")

    assert list_directory(tmp_path) == {"config", "weights"}


def test_stage_output_directory_leaves_nothing_after_error(tmp_path):
    with pytest.raises(OSError):
        write_staged_files(tmp_path / "output", "config", "missing/weights")

    assert not (tmp_path / "output").exists()
