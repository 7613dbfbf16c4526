"""`lock_output_directory` on a file system that has no locks."""

import errno

import pytest

from sae.errors import UserError
from sae.utils.filesystem import lock_output_directory


def test_lock_file_excludes_second_writer_when_flock_is_unsupported(tmp_path, monkeypatch):
    def raise_no_locks(*args):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", raise_no_locks)

    with (
        lock_output_directory(tmp_path),
        pytest.raises(UserError, match=r"remove .*unfinished"),
        lock_output_directory(tmp_path, resume=True),
    ):
        pass

    assert not any(tmp_path.iterdir())
