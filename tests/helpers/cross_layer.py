"""Small cross-layer transcoders, data for them, and their dense equivalent."""

import torch
from torch.nn.functional import pad

from sae.data.synthetic.planted import generate_sparse_dataset
from sae.layout import Layout
from sae.models import get_architecture, get_cross_layer_architecture

LAYER_COUNT = 3
INPUT_WIDTH = 7
OUTPUT_WIDTH = 5
LAYOUT = Layout((INPUT_WIDTH,) * LAYER_COUNT, (OUTPUT_WIDTH,) * LAYER_COUNT)
ARCHITECTURE_OPTIONS = {"jumprelu": {}, "batchtopk": {"l0": 4}}


def make_random_transcoder(arch, layer_latents=11, skip=False, layout=LAYOUT):
    torch.manual_seed(0)
    options = ARCHITECTURE_OPTIONS.get(arch, {})
    model = get_cross_layer_architecture(arch)(layout, len(layout.inputs) * layer_latents, skip=skip, **options)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name == "threshold":
                tensor.uniform_(0.3, 0.6)
            elif name != "centre":
                tensor.normal_(0, 0.3)
    return model


def to_dense_matrices(model):
    """Return `w_enc`, `w_dec` and any `w_skip` with their zero blocks, differentiable in the model's parameters."""
    layer_latents = model.latents // LAYER_COUNT
    target_blocks = model.w_dec.split([(layer + 1) * layer_latents for layer in range(LAYER_COUNT)])
    matrices = {
        "w_enc": torch.block_diag(*model.w_enc.chunk(LAYER_COUNT)),
        "w_dec": torch.cat([pad(rows, (0, 0, 0, model.latents - len(rows))) for rows in target_blocks], 1),
    }
    if model.w_skip is not None:
        matrices["w_skip"] = torch.block_diag(*model.w_skip.chunk(LAYER_COUNT))
    return matrices


def to_dense_sae(model):
    """Return the ordinary SAE that computes the same function."""
    dense = get_architecture(model.name)(model.layout, model.latents, skip=model.w_skip is not None, **model.options)
    dense.load_state_dict(model.state_dict() | to_dense_matrices(model))
    return dense


def make_layer_data(row_count, width=16):
    """Return `data` and `target` for `sae.train`. A layer's target includes the inputs of all earlier layers."""
    inputs = [generate_sparse_dataset(row_count, width, 24, 2, seed=layer)[0] for layer in range(LAYER_COUNT)]
    targets = torch.stack(inputs).cumsum(0)
    return {
        "data": {f"input {layer}": 3**layer * x + layer for layer, x in enumerate(inputs)},
        "target": {f"target {layer}": target / 2**layer - 1 for layer, target in enumerate(targets)},
    }
