"""Settings and checks shared by the tests of resuming."""

from sae.data import buffer, device_transfer
from tests.helpers.factories import FAST_TRAIN_KWARGS
from tests.helpers.files import read_log_without_timings

RESUME_TRAIN_KWARGS = FAST_TRAIN_KWARGS | {
    "latents": 200,
    "samples": 32_000,
    "batch": 256,
    "dead_after": 2500,
    "report": False,
}
"""125 steps, with resampling, recycling and the absorption penalty."""


def assert_runs_identical(actual_directory, expected_directory):
    """Assert that two run directories have the same SAE file, byte for byte, and the same log."""
    actual_bytes = (actual_directory / "sae.safetensors").read_bytes()
    expected_bytes = (expected_directory / "sae.safetensors").read_bytes()
    assert actual_bytes == expected_bytes
    assert read_log_without_timings(actual_directory) == read_log_without_timings(expected_directory)


def shrink_shuffle_buffers(monkeypatch, min_rows=64):
    """Make a small dataset span many shuffle chunks, and a short stream too long to be kept in memory."""
    buffer_size = device_transfer.ShuffleBufferSize(min_rows)
    monkeypatch.setattr(buffer, "STREAM_BUFFER_BYTES", 1)
    monkeypatch.setattr(buffer, "HOST_BUFFER_SIZE", buffer_size)
    monkeypatch.setattr(device_transfer.DeviceTransfer, "buffer_size", buffer_size)
