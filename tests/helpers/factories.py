"""Small SAEs, sparse codes and settings for tests."""

import torch

from sae.kernels import reference
from sae.layout import Layout
from sae.models import get_architecture

FAST_TRAIN_KWARGS = {"latents": 64, "l0": 3, "samples": 8192, "device": "cpu", "quiet": True}
XSS_PAYLOAD = "</script><img src=x onerror=alert(1)>"
ARCHITECTURE_VARIANTS = {
    "l1": {"arch": "l1"},
    "topk": {"arch": "topk", "l0": 4},
    "topk+auxk": {"arch": "topk", "l0": 4, "auxk": 0.5},
    "batchtopk": {"arch": "batchtopk", "l0": 4},
    "matryoshka": {"arch": "matryoshka", "l0": 4, "auxk": 0.5},
    "jumprelu": {"arch": "jumprelu", "auxk": 0.5},
    "jumprelu-threshold": {"arch": "jumprelu", "estimator": "threshold"},
    "gated": {"arch": "gated"},
}
LAYOUTS = {
    "autoencoder": (Layout((19,)), False),
    "transcoder": (Layout((19,), (11,)), False),
    "skip": (Layout((19,), (11,)), True),
    "crosscoder": (Layout((12, 7)), False),
}
"""Each layout, and whether it has a skip connection."""


def make_random_sae(width, latents, bias=-1.0, seed=0, arch="l1", **options):
    """Return an SAE with unit-norm weight rows. For standard normal inputs, `-bias` is the threshold's z-score."""
    torch.manual_seed(seed)
    model = get_architecture(arch)(width, latents, **options)
    with torch.no_grad():
        for weight in (model.w_enc, model.w_dec):
            weight.copy_(torch.nn.functional.normalize(torch.randn_like(weight), dim=1))
        model.b_enc.copy_(bias + 0.1 * torch.randn(latents))
        for name, tensor in model.state_dict().items():
            if name == "threshold":
                tensor.uniform_(0.1, 0.6)
            elif name in ("b_dec", "w_skip", "r_mag", "b_mag"):
                tensor.normal_(0, 0.1)
    return model


def make_ragged_codes(rows, latents):
    """Return codes whose rows range from full to empty."""
    torch.manual_seed(1)
    dense = torch.rand(rows, latents) + torch.linspace(0, -1, rows)[:, None]
    return reference.select_threshold(dense, torch.eye(latents), torch.zeros(latents), torch.zeros(latents))
