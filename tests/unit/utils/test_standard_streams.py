import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers.files import REPOSITORY_ROOT

PROGRAM = """
import os, sys
from sae.utils.standard_streams import ignore_stderr_errors

with ignore_stderr_errors(), open(sys.argv[1], "w") as file:
    for _ in range(2000):
        print("progress" * 10, file=sys.stderr, flush=True)
    print("unterminated", end="", file=sys.stderr)
    file.write(f"standard descriptor: {file.fileno() <= 2}")
"""


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="requires /dev/full")
@pytest.mark.parametrize("redirection", ["2>/dev/full", "2>&-", "<&- >&- 2>&-", "2>&1 | head -1"])
def test_ignore_stderr_errors_lets_program_exit_cleanly(redirection, tmp_path):
    script = f'set -o pipefail; unset PYTHONUNBUFFERED; "$@" {redirection}'
    command = ["bash", "-c", script, "bash", sys.executable, "-c", PROGRAM, tmp_path / "result"]

    result = subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True)

    assert result.returncode == 0
    assert (tmp_path / "result").read_text() == "standard descriptor: False"
