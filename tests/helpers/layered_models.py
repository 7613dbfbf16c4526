"""Random sets and cross-layer transcoders whose origin names the blocks of a language model."""

import torch

import sae
from sae.layout import Layout
from sae.models import get_cross_layer_architecture
from sae.origin import Origin, SiteOrigin
from tests.helpers.factories import make_random_sae

LAYER_LATENTS = 12
TRANSCODER_KINDS = ("per-layer", "cross-layer")


def make_mlp_origin(layers, model_name=None):
    inputs = tuple(SiteOrigin(model=model_name, site=f"blocks.{layer}.mlp.hook_in") for layer in layers)
    targets = tuple(SiteOrigin(model=model_name, site=f"blocks.{layer}.hook_mlp_out") for layer in layers)
    return Origin(inputs, targets)


@torch.no_grad()
def make_transcoders(kind, arch="jumprelu", skip=True, layer_count=3, width=16, model_name=None):
    """Return transcoders for every MLP, with a nonzero centre."""
    if kind == "per-layer":
        members = {}
        for layer in range(layer_count):
            member = make_random_sae(Layout((width,), (width,)), LAYER_LATENTS, 0, layer, arch, skip=skip)
            member.centre.normal_(0, 0.3)
            member.origin_record = make_mlp_origin([layer], model_name)
            members[f"blocks.{layer}.mlp.hook_in"] = member
        return sae.SAESet(members)

    torch.manual_seed(0)
    layout = Layout((width,) * layer_count, (width,) * layer_count)
    model = get_cross_layer_architecture(arch)(layout, layer_count * LAYER_LATENTS, skip=skip)
    for name, tensor in model.state_dict().items():
        if name == "threshold":
            tensor.uniform_(0.1, 0.6)
        else:
            tensor.normal_(0, width**-0.5)
    model.origin_record = make_mlp_origin(range(layer_count), model_name)
    return model


def make_residual_set(layers, width=16):
    """Return one SAE for the output of each of the blocks `layers`."""
    members = {str(layer): make_random_sae(width, LAYER_LATENTS, bias=0, seed=layer) for layer in layers}
    for name, member in members.items():
        member.origin = {"site": name}
    return sae.SAESet(members)
