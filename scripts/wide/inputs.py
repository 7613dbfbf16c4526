"""The synthetic activations, SAEs and temporary paths on which the wide benchmark runs."""

import shutil
import tempfile
import uuid
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import sae
from sae.data.normalizer import Normalizer
from sae.data.synthetic.planted import generate_sparse_dataset
from sae.models import get_architecture
from sae.training.initialization import BIAS_SAMPLE_COUNT, initialize_model

MAX_FEATURE_COUNT = 16_384
CALIBRATION_ROW_COUNT = 64


class Shape(NamedTuple):
    width: int
    latent_count: int
    l0: int
    row_count: int

    def __str__(self) -> str:
        rows = "1 row" if self.row_count == 1 else f"{self.row_count:,} rows"
        return f"{self.width:,} × {self.latent_count:,}, L0 {self.l0}, {rows}"


@cache
def _get_scratch_directory() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory()


def create_scratch_path() -> Path:
    """Return an unused path in a directory that is deleted when the process exits."""
    return Path(_get_scratch_directory().name, uuid.uuid4().hex)


def clear_scratch_directory() -> None:
    directory = Path(_get_scratch_directory().name)
    shutil.rmtree(directory)
    directory.mkdir()


def generate_activations(shape: Shape, row_count: int) -> Tensor:
    feature_count = min(shape.latent_count, MAX_FEATURE_COUNT)
    activations, _ = generate_sparse_dataset(row_count, shape.width, feature_count, shape.l0, seed=1)
    return activations


def generate_layers(shape: Shape, row_count: int, layer_count: int) -> tuple[Tensor, Tensor]:
    """Return the inputs and the outputs of the random MLPs of a residual network, each [row_count, layers * width]."""
    generator = torch.Generator().manual_seed(1)
    residual = generate_activations(shape, row_count)
    inputs = []
    outputs = []
    for _ in range(layer_count):
        weight_in, weight_out = torch.randn(2, shape.width, shape.width, generator=generator) / shape.width**0.5
        inputs.append(residual)
        outputs.append((residual @ weight_in).relu() @ weight_out)
        residual = residual + outputs[-1]
    return torch.cat(inputs, 1), torch.cat(outputs, 1)


def fit_normalizer(activations: Tensor) -> Normalizer:
    return Normalizer(activations[:BIAS_SAMPLE_COUNT], "The benchmark data", torch.device("cpu"))


def save_activations(activations: Tensor) -> Path:
    path = create_scratch_path().with_suffix(".npy")
    np.save(path, activations)
    return path


def export_sae(model: sae.SAE, export_format: str) -> Path:
    return sae.export(model, export_format, create_scratch_path())


def create_sae_and_inputs(arch: str, shape: Shape) -> tuple[sae.SAE, Tensor]:
    """Return an untrained SAE whose L0 is about `shape.l0`, and normalized inputs for it, [row_count, width]."""
    split_sizes = [BIAS_SAMPLE_COUNT, CALIBRATION_ROW_COUNT, shape.row_count]
    activations = generate_activations(shape, sum(split_sizes))
    normalizer = fit_normalizer(activations)
    initialization_rows, calibration_rows, x = normalizer(activations).split(split_sizes)

    sae_class = get_architecture(arch)
    options = {"l0": shape.l0} if sae_class.HAS_FIXED_L0 else {}
    model = sae_class(shape.width, shape.latent_count, **options)
    initialize_model(model, initialization_rows, shape.l0, np.random.default_rng(0))
    if arch != "topk":
        # Initialization only approximates the lowest firing rates, so shift all biases to reach the L0.
        margins = calibration_rows @ model.w_enc.data.T + model.b_enc.data - model.floor()
        model.b_enc.data -= margins.flatten().topk(CALIBRATION_ROW_COUNT * shape.l0).values[-1]
    return model, x.clone()
