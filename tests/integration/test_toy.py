"""The `sae toy` command. tests/convergence/test_superposition.py checks what its models learn."""

import numpy as np
import pytest

import sae
from sae.superposition import Toy


@pytest.fixture(scope="module")
def sweep_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("toys")
    sae.toy(3, 1, [0, 0.9], importance=[0.5], variant="relu-hidden", steps=5, out=directory, quiet=True)
    return directory


def test_toy_command_prints_one_row_per_sparsity(run_cli):
    flags = "--features 3 --dims 1 --sparsity 0 0.9 --importance 0.5 --variant relu-hidden --steps 5 --quiet"
    _header, *rows = run_cli("toy", *flags.split()).splitlines()
    assert len(rows) == 2


def test_toy_saves_one_directory_per_sparsity(sweep_directory):
    toy = Toy.load(sweep_directory / "sparsity=0.9")
    assert toy.variant == "relu-hidden"
    assert toy.importance.tolist() == [1, 0.5, 0.25]
    assert sae.open_activations(sweep_directory / "sparsity=0.9/model.safetensors").width == 1


def test_toy_does_not_overwrite_output_directory(sweep_directory):
    with pytest.raises(sae.UserError, match="never overwritten"):
        sae.toy(2, 1, np.array([0.5]), out=sweep_directory)


def test_open_activations_rejects_directory_of_several_toys(sweep_directory):
    with pytest.raises(sae.UserError, match=r"such as .*sparsity=0\.0"):
        sae.open_activations(sweep_directory)


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--features 5 --dims 2 --sparsity 1", "sparsity must be below 1, not 1"),
        ("--features 5 --dims 2 --sparsity -0.1", "sparsity must be at least 0"),
        ("--features 5 --dims 2 --sparsity nan", "sparsity must be a .*number"),
        ("--features 5 --dims 2 --sparsity 0.5 0.5", "Pass each value once"),
        ("--features 5 --dims 0 --sparsity 0.5", "dims must be at least 1"),
        ("--features 5 --sparsity 0.5", "--dims is missing"),
        ("--features 5 --dims 2 --sparsity 0.5 --importance 1 2", "Pass 1, or 5"),
        ("--features 5 --dims 2 --sparsity 0.5 --importance 2", "decay ratio"),
        ("--features 5 --dims 2 --sparsity 0.9999999999", "at most 0.99999"),
        ("--features 16384 --dims 2048 --sparsity 0.9 --starts 256", "Lower --starts"),
        ("--phases 5 --variant linear", "--variant does not apply"),
        ("--phases 5 --dims 2", "--dims does not apply"),
    ],
)
def test_toy_command_rejects_invalid_flags_without_creating_output(run_cli, tmp_path, flags, message):
    with pytest.raises(SystemExit, match=message):
        run_cli("toy", *flags.split(), "--out", tmp_path / "toy")
    assert not (tmp_path / "toy").exists()
