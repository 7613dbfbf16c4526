"""Corrupt caches and SAE files raise a UserError that names the file."""

import io
import json
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch

import sae
from sae.data import cache
from tests.helpers.files import REPOSITORY_ROOT, corrupt_byte
from tests.helpers.formats import FRAMEWORK_SAMPLE_DIRECTORIES

ROWS_PER_SHARD = 50
SECOND_SHARD_NAME = "shard-00001.safetensors"
CHECKSUM_ERROR = f"{SECOND_SHARD_NAME}: checksum mismatch"
BFLOAT16_BYTES = 2
ROW_CHECKSUM_BYTES = 4
HUGE_DIMENSION = 10**6

parametrize_width = pytest.mark.parametrize("width", [1, 7, 8])


def write_three_shard_cache(directory, width, monkeypatch):
    """Write a cache of random rows, and return them as float32."""
    monkeypatch.setattr(cache, "SHARD_BYTES", ROWS_PER_SHARD * width * BFLOAT16_BYTES)
    x = torch.randn(3 * ROWS_PER_SHARD, width).bfloat16()
    module = torch.nn.Sequential(torch.nn.Identity())
    sae.cache(module, "0", inputs=x.split(ROWS_PER_SHARD), out=directory, quiet=True)
    return x.float()


@parametrize_width
def test_open_activations_detects_corruption_when_cache_is_small(width, tmp_path, monkeypatch):
    write_three_shard_cache(tmp_path, width, monkeypatch)
    corrupt_byte(tmp_path / SECOND_SHARD_NAME)

    with pytest.raises(sae.UserError, match=CHECKSUM_ERROR):
        sae.open_activations(tmp_path)


@parametrize_width
def test_row_read_detects_corruption_when_cache_is_large(width, tmp_path, monkeypatch):
    expected = write_three_shard_cache(tmp_path, width, monkeypatch)
    monkeypatch.setattr(cache, "MAX_EAGER_VERIFICATION_BYTES", 0)
    dataset = sae.open_activations(tmp_path)
    corrupt_row = 2 * ROWS_PER_SHARD - 1  # The last bytes of the second shard.

    for offset in range(-width * BFLOAT16_BYTES, 0):
        corrupt_byte(tmp_path / SECOND_SHARD_NAME, offset)
        assert torch.equal(dataset[:corrupt_row], expected[:corrupt_row])
        with pytest.raises(sae.UserError, match=CHECKSUM_ERROR):
            dataset[corrupt_row]
        corrupt_byte(tmp_path / SECOND_SHARD_NAME, offset)  # The second bit flip restores the byte.


@parametrize_width
def test_row_read_detects_zero_filled_shard(width, tmp_path, monkeypatch):
    write_three_shard_cache(tmp_path, width, monkeypatch)
    monkeypatch.setattr(cache, "MAX_EAGER_VERIFICATION_BYTES", 0)
    dataset = sae.open_activations(tmp_path)
    # A crash can leave zeros in place of both the rows and their checksums.
    data_bytes = ROWS_PER_SHARD * (ROW_CHECKSUM_BYTES + width * BFLOAT16_BYTES)
    with (tmp_path / SECOND_SHARD_NAME).open("r+b") as file:
        file.seek(-data_bytes, io.SEEK_END)
        file.write(bytes(data_bytes))

    with pytest.raises(sae.UserError, match=SECOND_SHARD_NAME):
        dataset[ROWS_PER_SHARD]


def test_open_activations_detects_replaced_shard(tmp_path, monkeypatch):
    write_three_shard_cache(tmp_path, 4, monkeypatch)
    shutil.copy(tmp_path / "shard-00000.safetensors", tmp_path / SECOND_SHARD_NAME)

    with pytest.raises(sae.UserError, match=f"{SECOND_SHARD_NAME}: it was replaced by another file"):
        sae.open_activations(tmp_path)


def test_open_activations_detects_shard_missing_from_manifest(tmp_path, monkeypatch):
    write_three_shard_cache(tmp_path, 4, monkeypatch)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    del manifest["shards"][1]
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))

    with pytest.raises(sae.UserError, match="list of shards does not match its checksum"):
        sae.open_activations(tmp_path)


@pytest.fixture
def oversized_files_directory(tmp_path):
    """Small files whose headers declare terabytes of data."""
    huge_shape = (HUGE_DIMENSION, HUGE_DIMENSION)
    npy_header = io.BytesIO()
    np.lib.format.write_array_header_1_0(npy_header, {"descr": "<f4", "fortran_order": False, "shape": huge_shape})
    (tmp_path / "rows.npy").write_bytes(npy_header.getvalue())
    with zipfile.ZipFile(tmp_path / "params.npz", "w") as archive:
        archive.writestr("W_enc.npy", npy_header.getvalue())

    zero_stride_tensor = torch.zeros(1, 1).expand(huge_shape)
    torch.save(zero_stride_tensor, tmp_path / "rows.pt")
    torch.save({"encoder.weight": zero_stride_tensor}, tmp_path / "0.pt")

    (tmp_path / "rows.safetensors").write_bytes((2**60).to_bytes(8, "little") + b"{}")
    metadata = {"sae": json.dumps({"version": 1, "arch": "l1", "origin": {}})}
    mismatched_weights = {"w_enc": torch.zeros(HUGE_DIMENSION, 1), "w_dec": torch.zeros(1, HUGE_DIMENSION)}
    safetensors.torch.save_file(mismatched_weights, tmp_path / "mismatched.safetensors", metadata)
    safetensors.torch.save_file({"w_dec": torch.zeros(0, HUGE_DIMENSION**2)}, tmp_path / "empty.safetensors", metadata)
    return tmp_path


@pytest.mark.parametrize(
    "open_file, file_name, message",
    [
        (sae.open_activations, "rows.npy", "file size"),
        (sae.open_activations, "rows.pt", "declares a tensor of shape"),
        (sae.open_activations, "rows.safetensors", "too large"),
        (sae.load, "params.npz", "exceeds the file size"),
        (sae.load, "0.pt", "declares a tensor of shape"),
        (sae.load, "mismatched.safetensors", "empty or differ"),
        (sae.load, "empty.safetensors", "empty or differ"),
    ],
)
def test_reader_rejects_oversized_shape_before_allocating(oversized_files_directory, open_file, file_name, message):
    with pytest.raises(sae.UserError, match=f"{file_name}.*{message}"):
        open_file(oversized_files_directory / file_name)


@pytest.mark.skipif(sys.platform != "linux", reason="The script limits its memory with a Linux resource limit.")
def test_fuzzed_files_load_correctly_or_raise_user_error():
    case_count = "1500"
    seed = "0"
    script_path = REPOSITORY_ROOT / "scripts/fuzz_readers.py"

    result = subprocess.run(
        [sys.executable, script_path, case_count, seed, *FRAMEWORK_SAMPLE_DIRECTORIES], capture_output=True, text=True
    )

    assert result.returncode == 0, result.stderr
    assert " 0 faults" in result.stdout
