from unittest.mock import Mock

import pytest

from sae.runs.background_writer import BackgroundWriter


def test_background_writer_raises_failure_and_skips_later_calls():
    calls = []

    with pytest.raises(OSError, match="disk full"), BackgroundWriter() as writer:
        writer.submit(calls.append, "before")
        writer.submit(Mock(side_effect=OSError("disk full")))
        writer.submit(calls.append, "after")

    assert calls == ["before"]
