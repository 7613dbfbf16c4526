"""Inputs and SAEs for the tests of other frameworks' formats."""

import json

import safetensors.torch
import torch
import yaml
from torch.testing import assert_close

from sae.layout import Layout
from sae.models import get_architecture
from tests.helpers.factories import make_random_sae
from tests.helpers.files import SHARED_DIRECTORY

FRAMEWORK_SAMPLE_DIRECTORIES = [
    path for path in sorted((SHARED_DIRECTORY / "fixtures").glob("*-*")) if not path.name.startswith("cache")
]
"""SAEs that other frameworks saved, each with that framework's outputs in `expected.safetensors`."""

TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}
INPUTS = torch.randn(40, 6, generator=torch.Generator().manual_seed(1))
SKIP_WEIGHT = torch.arange(36.0).view(6, 6) / 36

LAYOUT_NAMES = ("autoencoder", "transcoder", "skip")
SAELENS_EXPORT_CASES = [
    *((arch, layout) for arch in ("l1", "topk", "batchtopk", "matryoshka", "jumprelu") for layout in LAYOUT_NAMES),
    ("gated", "autoencoder"),
]
SPARSIFY_EXPORT_CASES = [(arch, layout) for arch in ("topk", "groupmax") for layout in LAYOUT_NAMES]


def make_random_weights():
    """Return the weights of an SAE for `INPUTS`, with SAELens' names and shapes."""
    torch.manual_seed(0)
    return {"W_enc": torch.randn(6, 8), "b_enc": torch.randn(8), "W_dec": torch.randn(8, 6), "b_dec": torch.randn(6)}


def make_weights_with_names(encoder, encoder_bias, decoder, decoder_bias, *, transposed=()):
    """Return `make_random_weights()` under the given names. The matrices named in `transposed` are transposed."""
    names = (encoder, encoder_bias, decoder, decoder_bias)
    weights = dict(zip(names, make_random_weights().values(), strict=True))
    return weights | {name: weights[name].T.contiguous() for name in transposed}


def write_files(directory, contents_by_path):
    """Write each dictionary in the format that its path's suffix names, and return the last path."""
    for relative_path, contents in contents_by_path.items():
        path = directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".safetensors":
            safetensors.torch.save_file(contents, path)
        elif path.suffix in (".json", ".yaml"):
            path.write_text(json.dumps(contents) if path.suffix == ".json" else yaml.dump(contents))
        else:
            torch.save(contents, path)
    return path


def compute_pre_activations(x):
    """Return `x @ W_enc + b_enc` for `make_random_weights()`."""
    weights = make_random_weights()
    return x @ weights["W_enc"] + weights["b_enc"]


def decode(z):
    """Return `z @ W_dec + b_dec` for `make_random_weights()`."""
    weights = make_random_weights()
    return z @ weights["W_dec"] + weights["b_dec"]


def keep_top_k(pre_activations, k):
    top = pre_activations.topk(k)
    return torch.zeros_like(pre_activations).scatter(1, top.indices, top.values)


def list_sites(model):
    return [site.site for site in model.origin_record.sites]


def make_exportable_sae(arch, layout_name):
    """Return an SAE for `INPUTS` with a nonzero `centre`, which an export must fold into the biases."""
    layout = Layout((6,)) if layout_name == "autoencoder" else Layout((6,), (6,))
    options = {"l0": 4} if get_architecture(arch).HAS_FIXED_L0 else {}
    model = make_random_sae(layout, 32, bias=0.0, arch=arch, skip=layout_name == "skip", **options)
    model.centre.normal_()
    return model


def assert_same_outputs(actual_model, expected_model):
    assert_close(actual_model.encode(INPUTS), expected_model.encode(INPUTS), **TOLERANCE)
    assert_close(actual_model(INPUTS), expected_model(INPUTS), **TOLERANCE)
