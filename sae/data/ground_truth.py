"""The known features of a dataset. Evaluation reads them; training never does."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor


@dataclass(frozen=True)
class GroundTruth:
    """The features that generated some activations."""

    directions: Tensor
    """Unit-norm feature directions, [features, width]."""
    strengths: Callable[[np.ndarray], Tensor] | None = None
    """Maps ascending row indices to feature activations, [rows, features], which are zero for inactive features."""
