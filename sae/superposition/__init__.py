"""Superposition experiments on toy models, SAEs and language models. docs/lab.md describes each function.

`pictures` is not imported here, because it imports Matplotlib.
"""

from sae.data.synthetic.toy_model import Toy
from sae.superposition import limits
from sae.superposition.circular_features import find_planes, mixture, planted_circle, separability
from sae.superposition.geometry import (
    basis_alignment,
    dimensionality,
    dimensions_per_feature,
    gram,
    overlaps,
    polytopes,
    readout,
)
from sae.superposition.perturbation import bias_and_noise, feature_errors, latent_errors, rotated, rotation_change
from sae.superposition.phase_transitions import phase_costs, phase_diagram
from sae.superposition.polysemanticity import features_per_unit, latent_damage, neuron_damage, unit_weights
from sae.superposition.toy_training import train_toys

__all__ = [
    "Toy",
    "basis_alignment",
    "bias_and_noise",
    "dimensionality",
    "dimensions_per_feature",
    "feature_errors",
    "features_per_unit",
    "find_planes",
    "gram",
    "latent_damage",
    "latent_errors",
    "limits",
    "mixture",
    "neuron_damage",
    "overlaps",
    "phase_costs",
    "phase_diagram",
    "planted_circle",
    "polytopes",
    "readout",
    "rotated",
    "rotation_change",
    "separability",
    "train_toys",
    "unit_weights",
]
