"""The `SAE` base class and one module per architecture. Importing the package registers every architecture."""

from sae.models.base import ARCHITECTURES, SAE, WEIGHT_MATRIX_NAMES
from sae.models.batchtopk import BatchTopK
from sae.models.cross_layer import CrossLayerTranscoder, get_cross_layer_architecture
from sae.models.external import GroupMax, SignedTopK, TanhReLU
from sae.models.gated import Gated
from sae.models.jumprelu import JumpReLU
from sae.models.l1 import L1
from sae.models.matryoshka import Matryoshka
from sae.models.pursuit import PrunedPursuit, Pursuit
from sae.models.sae_set import SAESet
from sae.models.terms import Terms
from sae.models.topk import TopK

get_architecture = ARCHITECTURES.find

__all__ = [
    "L1",
    "SAE",
    "WEIGHT_MATRIX_NAMES",
    "BatchTopK",
    "CrossLayerTranscoder",
    "Gated",
    "GroupMax",
    "JumpReLU",
    "Matryoshka",
    "PrunedPursuit",
    "Pursuit",
    "SAESet",
    "SignedTopK",
    "TanhReLU",
    "Terms",
    "TopK",
    "get_architecture",
    "get_cross_layer_architecture",
]
