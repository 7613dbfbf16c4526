import json

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

import sae
from sae.formats import native
from sae.utils import tensor_io
from tests.helpers.factories import make_random_sae
from tests.helpers.files import SAMPLES_DIRECTORY, corrupt_byte


@pytest.fixture
def model():
    model = make_random_sae(21, 101)
    model.centre.normal_(0, 0.2)
    return model


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def test_save_round_trips_exactly(model, path):
    model.origin = {"model": "org/name"}

    sae.save(model, path)
    loaded = sae.load(path)

    assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert loaded.origin == {"model": "org/name"}


def test_save_rejects_existing_file(model, path):
    sae.save(model, path)

    with pytest.raises(sae.UserError, match="never overwritten"):
        sae.save(model, path)


def test_save_writes_nothing_when_tensor_contains_nan(model, path):
    model.b_enc.data[1] = torch.nan

    with pytest.raises(sae.UserError, match="b_enc contains NaN"):
        sae.save(model, path)

    assert list(path.parent.iterdir()) == []


def test_load_rejects_missing_file(path):
    with pytest.raises(sae.UserError, match=f"{path.name} does not exist"):
        sae.load(path)


def test_load_rejects_truncated_file(model, path):
    sae.save(model, path)
    path.write_bytes(path.read_bytes()[:-9])

    with pytest.raises(sae.UserError, match=f"Cannot load .*{path.name}"):
        sae.load(path)


def test_load_rejects_file_without_header(model, path):
    safetensors.torch.save_file(model.state_dict(), path)

    with pytest.raises(sae.UserError, match=f"{path.name} is in an unsupported format.*b_dec, b_enc"):
        sae.load(path)


@pytest.mark.parametrize("file_name", ["layer_3.safetensors", "params.safetensors", "model.pt", "model.bin"])
def test_load_identifies_native_file_under_any_name(model, tmp_path, file_name):
    sae.save(model, tmp_path / file_name)

    assert sae.load(tmp_path / file_name).w_dec.equal(model.w_dec)


def test_load_rejects_newer_format_version(model, path, monkeypatch):
    newer_version = native.FORMAT_VERSION + 1
    with monkeypatch.context() as patch:
        patch.setattr(native, "BASE_VERSION", newer_version)
        sae.save(model, path)

    with pytest.raises(sae.UserError, match=f"{path.name} has format version {newer_version}.*Upgrade sae"):
        sae.load(path)


@pytest.mark.parametrize(
    "header_overrides",
    [{"arch": None}, {"gains": []}, {"options": {}}, {"options": {"l0": None}}, {"inputs": [10**12]}, {"origin": 3}],
    ids=str,
)
def test_load_rejects_invalid_header(header_overrides, path):
    # Version 2 has no checksum, so the header's contents are what is validated.
    sample_path = SAMPLES_DIRECTORY / "v2/topk.safetensors"
    with safetensors.safe_open(sample_path, "pt") as file:
        header = json.loads(file.metadata()["sae"]) | header_overrides
    safetensors.torch.save_file(safetensors.torch.load_file(sample_path), path, {"sae": json.dumps(header)})

    with pytest.raises(sae.UserError, match="Cannot load"):
        sae.load(path)


def test_load_detects_corruption_of_any_byte(path):
    sae.save(make_random_sae(3, 4, arch="topk", l0=2), path)

    for offset in range(path.stat().st_size):
        corrupt_byte(path, offset)
        with pytest.raises(sae.UserError, match=path.name):
            sae.load(path)
        corrupt_byte(path, offset)  # The second bit flip restores the byte.


@pytest.mark.parametrize(("gain", "expected_version"), [(1.0, 5), (0.1, 6)])
def test_header_has_version_6_only_if_tied_sae_has_gains(gain, expected_version):
    model = make_random_sae(8, 16, arch="pursuit")

    model.fold_column_gains(torch.full((8,), gain))

    assert native.build_header(model)["version"] == expected_version


@pytest.mark.parametrize(
    "export_format, file_name", [("sae", native.FILE_NAME), ("saelens", "sae_weights.safetensors")]
)
def test_loaded_sae_is_unchanged_when_its_file_is_overwritten_in_place(model, tmp_path, export_format, file_name):
    directory = sae.export(model, export_format, tmp_path / "export")
    loaded = sae.load(directory)
    expected_state = {name: tensor.clone() for name, tensor in loaded.state_dict().items()}

    weights_path = directory / file_name
    with weights_path.open("r+b") as file:
        file.write(bytes(weights_path.stat().st_size))

    assert_close(loaded.state_dict(), expected_state, rtol=0, atol=0)


def test_load_verifies_every_block_of_a_tensor(model, path, monkeypatch):
    monkeypatch.setattr(tensor_io, "READ_BLOCK_BYTES", 1000)
    sae.save(model, path)
    assert torch.equal(sae.load(path).w_enc, model.w_enc)

    corrupt_byte(path, tensor_io.read_tensor_offsets(path)["w_enc"] + 2500)

    with pytest.raises(sae.UserError, match="checksum mismatch"):
        sae.load(path)
