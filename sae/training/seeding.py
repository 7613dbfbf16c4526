"""The independent random number generators that a run derives from one seed."""

from typing import NamedTuple

import numpy as np


class RunGenerators(NamedTuple):
    """The field order is the spawn order, so changing it changes the result of every seed."""

    initialization: np.random.Generator
    data_order: np.random.Generator
    resampling: np.random.Generator
    distillation: np.random.Generator


def spawn_generators(seed: int) -> RunGenerators:
    return RunGenerators(*np.random.default_rng(seed).spawn(len(RunGenerators._fields)))
