import os

import h5py
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import sae
from sae.config.schemas import ARRAY_SUFFIXES
from sae.data.array_files import ARCHIVE_READERS, SEGMENT_READERS
from tests.helpers.activations import make_indexed_rows


def write_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array.numpy(), compression="gzip")


WRITERS = {
    ".npy": np.save,
    ".npz": np.savez,
    ".pt": lambda path, rows: torch.save(rows, path),
    ".safetensors": lambda path, rows: save_file({"rows": rows}, path),
    ".h5": lambda path, rows: write_hdf5(path, {"rows": rows}),
}


def test_segment_readers_cover_array_suffixes():
    assert (*SEGMENT_READERS, *ARCHIVE_READERS) == ARRAY_SUFFIXES


def test_open_activations_reads_each_array_format(tmp_path):
    expected = make_indexed_rows(60)
    np.save(tmp_path / "half.npy", expected.half())
    np.save(tmp_path / "fortran.npy", np.asfortranarray(expected.view(6, 10, 3).numpy().astype(">f8")))
    torch.save(expected.view(6, 10, 3).bfloat16(), tmp_path / "UPPER.PT")
    save_file({"any name": expected}, tmp_path / "rows.safetensors")
    np.savez(tmp_path / "stored.npz", labels=np.arange(60), rows=expected.view(6, 10, 3))
    np.savez(tmp_path / "fortran.npz", np.asfortranarray(expected))
    np.savez_compressed(tmp_path / "compressed.npz", activations=expected, other=-expected)
    write_hdf5(tmp_path / "nested.h5", {"layer/rows": expected.view(6, 10, 3), "labels": torch.arange(60)})
    write_hdf5(tmp_path / "flat.hdf5", {"rows": expected.half()})

    for path in tmp_path.iterdir():
        assert torch.equal(sae.open_activations(path)[:], expected), path
        assert torch.equal(sae.open_activations(path)[7::23], expected[7::23]), path


@pytest.mark.parametrize("name", ["rows.npz", "rows.h5"])
def test_open_activations_requires_column_for_ambiguous_archive(tmp_path, name):
    path = tmp_path / name
    arrays = {"first": torch.zeros(4, 3), "second": torch.ones(5, 2)}
    if path.suffix == ".npz":
        np.savez(path, **arrays)
    else:
        write_hdf5(path, arrays)

    assert torch.equal(sae.open_activations(path, column="second")[:], arrays["second"])
    for column in (None, "third"):
        with pytest.raises(sae.UserError, match="one of: first, second"):
            sae.open_activations(path, column=column)


@pytest.mark.parametrize("suffix", WRITERS)
def test_read_raises_when_file_is_rewritten(tmp_path, suffix):
    path = tmp_path / f"rows{suffix}"
    WRITERS[suffix](path, torch.zeros(4, 3))
    os.utime(path, (0, 0))  # Timestamps are coarser than the time between the two writes.
    dataset = sae.open_activations(path)

    WRITERS[suffix](path, torch.ones(4, 3))

    with pytest.raises(sae.UserError, match=f"{path.name} was modified while in use"):
        dataset[:]


def test_open_activations_names_invalid_file(tmp_path):
    torch.save({"a": torch.zeros(2, 2)}, tmp_path / "dict.pt")
    np.save(tmp_path / "integers.npy", np.zeros((4, 4), int))
    np.save(tmp_path / "one_dimension.npy", np.zeros(4))
    np.savez(tmp_path / "integers.npz", np.zeros((4, 4), int))
    np.save(tmp_path / "no_rows.npy", np.zeros((0, 4)))
    for name in ("empty.npy", "empty.pt", "empty.safetensors", "empty.npz", "empty.h5", "notes.txt"):
        (tmp_path / name).touch()

    for path in tmp_path.iterdir():
        with pytest.raises(sae.UserError, match=path.name):
            sae.open_activations(path)


def test_open_activations_does_not_execute_pickled_code(tmp_path):
    marker_directory = tmp_path / "executed"

    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(marker_directory),)

    torch.save(Payload(), tmp_path / "code.pt")
    np.save(tmp_path / "code.npy", np.array([Payload()]))
    np.savez_compressed(tmp_path / "code.npz", activations=np.array([[Payload()]]))

    for name in ("code.pt", "code.npy", "code.npz"):
        with pytest.raises(sae.UserError, match=name):
            sae.open_activations(tmp_path / name)
    assert not marker_directory.exists()


def test_open_activations_reads_directory_in_natural_order(tmp_path):
    expected = torch.randn(24, 4).half().float()
    with (tmp_path / "part-2.NPY").open("wb") as file:
        np.save(file, expected[:6].view(2, 3, 4))
    save_file({"x": expected[6:10].half()}, tmp_path / "part-9.safetensors")
    torch.save(expected[10:].clone(), tmp_path / "part-10.pt")
    (tmp_path / "notes.txt").touch()

    assert torch.equal(sae.open_activations(tmp_path)[:], expected)


def test_open_activations_raises_when_file_widths_differ(tmp_path):
    np.save(tmp_path / "part-2.npy", np.zeros((6, 4)))
    np.save(tmp_path / "part-11.npy", np.zeros((6, 3)))

    with pytest.raises(sae.UserError, match=r"part-11\.npy has width 3"):
        sae.open_activations(tmp_path)
