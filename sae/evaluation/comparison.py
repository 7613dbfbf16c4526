"""Metrics of decoder dictionaries that need neither data nor ground truth."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from sae.errors import UserError
from sae.evaluation.decomposition import MATCH_COSINE, PARTIAL_MATCH_COSINE, decompose_directions
from sae.evaluation.latent_metrics import to_optional_list
from sae.evaluation.matching import UNMATCHED, compute_chance_cosine, find_nearest, match_directions
from sae.models import SAE

DETAIL_KEYS = ("duplicates", "matches", "splits")


def compare_saes(model: SAE, other: SAE | None, details: bool) -> dict[str, Any]:
    """Return the agreement of `model` and `other`, or the duplicates within `model` if `other` is None."""
    device = model.w_dec.device
    directions = _get_unit_directions(model, device)
    if other is None:
        metrics = find_duplicates(directions)
    elif model.out_width != other.out_width:
        widths = sorted([model.out_width, other.out_width])
        raise UserError(f"The SAEs have widths {widths[0]} and {widths[1]}.", "Compare two SAEs of the same site.")
    else:
        smaller, larger = sorted([directions, _get_unit_directions(other, device)], key=len)
        metrics = compute_agreement(smaller, larger)
    return {name: value for name, value in metrics.items() if details or name not in DETAIL_KEYS}


def find_duplicates(directions: Tensor) -> dict[str, Any]:
    """Find the latents whose nearest other latent has a cosine of at least `MATCH_COSINE`.

    Args:
        directions: Unit decoder directions, [latents, width].

    Returns:
        `duplicate_fraction`, the fraction of such latents, and `duplicates`, their sorted index pairs.
    """
    # One of a latent's two nearest neighbors is normally the latent itself.
    cosines, neighbors = find_nearest(directions, directions, k=2)
    is_duplicate = (cosines >= MATCH_COSINE) & (neighbors != torch.arange(len(directions))[:, None])
    latents, neighbor_ranks = is_duplicate.nonzero(as_tuple=True)
    pairs = torch.stack([latents, neighbors[latents, neighbor_ranks]], dim=1)
    unique_pairs = pairs.sort(dim=1).values.unique(dim=0).tolist() if len(pairs) > 0 else []
    return {"duplicate_fraction": len(latents.unique()) / len(directions), "duplicates": unique_pairs}


def compute_agreement(smaller: Tensor, larger: Tensor) -> dict[str, Any]:
    """Measure how two dictionaries agree, and how latents of the smaller one split in the larger one.

    Args:
        smaller: Unit decoder directions, [smaller_latents, width].
        larger: Unit decoder directions, [larger_latents, width].

    Returns:
        The metrics of `sae compare`. `novel_fraction` is a fraction of `larger`; the others refer to `smaller`.
    """
    cosines, matches = match_directions(smaller, larger)

    # A latent splits into the features that it is a sum of, and into more specific variants of itself.
    children = [set(components) for components in decompose_directions(larger, smaller)]
    parent_cosines, parents = find_nearest(larger, smaller)
    for child in (parent_cosines[:, 0] >= PARTIAL_MATCH_COSINE).nonzero()[:, 0].tolist():
        children[int(parents[child, 0])].add(child)
    splits = [{"latent": latent, "into": sorted(group)} for latent, group in enumerate(children) if len(group) > 1]

    return {
        "agreement": cosines.mean().item(),
        "agreement_chance": compute_chance_cosine(smaller, len(larger)),
        "shared_fraction": (cosines >= MATCH_COSINE).float().mean().item(),
        "split_fraction": len(splits) / len(smaller),
        "novel_fraction": 1 - len(set().union(*children)) / len(larger),
        "matches": to_optional_list(matches, matches != UNMATCHED),
        "splits": splits,
    }


def _get_unit_directions(model: SAE, device: torch.device) -> Tensor:
    return normalize(model.directions.float().to(device), dim=1)
