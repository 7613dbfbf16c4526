"""The phase diagram of two features in one dimension, by firing rate and by the second feature's importance."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from sae.data.synthetic.toy_model import compute_feature_variance
from sae.superposition.geometry import MIN_FEATURE_NORM
from sae.superposition.toy_training import train_toys

PHASE_NAMES = ("second dropped", "first dropped", "shared")
PHASE_TRAINING_DEFAULTS: dict[str, Any] = {"starts": 10, "steps": 1000, "batch": 128}


def phase_costs(rate: Any, importance: Any) -> Tensor:
    """Return the theoretical loss of each phase, [..., 3], in the order of PHASE_NAMES.

    A dropped feature is predicted by its mean, which costs its variance. The shared phase is `W = (1, −1)` without a
    bias. The first feature has importance 1.
    """
    rate, importance = torch.broadcast_tensors(torch.as_tensor(rate), torch.as_tensor(importance))
    variance = compute_feature_variance(rate)
    shared_loss = (1 + importance) * rate**2 / 6
    return torch.stack([importance * variance, variance, shared_loss], -1)


@dataclass(frozen=True)
class PhaseDiagram:
    rates: Tensor
    importances: Tensor
    W: Tensor
    """The trained weights, [rates, importances, 2]."""

    @property
    def trained(self) -> Tensor:
        """The phase of each trained model, [rates, importances], as an index into PHASE_NAMES."""
        norms = self.W.abs()
        has_dropped_feature = (norms.amin(2) < MIN_FEATURE_NORM) | (self.W.prod(2) > 0)
        return norms.argmax(2).where(has_dropped_feature, PHASE_NAMES.index("shared"))

    @property
    def theory(self) -> Tensor:
        """The phase with the lowest theoretical loss, in the format of `trained`."""
        return phase_costs(self.rates[:, None], self.importances).argmin(2)

    @property
    def agreement(self) -> float:
        """The fraction of cells in which `trained` equals `theory`."""
        return (self.trained == self.theory).float().mean().item()

    def compute_metrics(self) -> dict[str, Any]:
        """Return the metrics that `sae toy --phases` reports."""
        cell_counts = {name: int((self.trained == index).sum()) for index, name in enumerate(PHASE_NAMES)}
        return {"agreement_with_theory": self.agreement, "cells": cell_counts}


def phase_diagram(size: int = 30, advance: Callable[[int], None] = lambda _: None, **settings: Any) -> PhaseDiagram:
    """Train a `size` × `size` grid of models, with rates from 1 to 0.01 and importances from 0.1 to 10.

    `advance` and `settings` are passed to `train_toys`.
    """
    rates = torch.logspace(0, -2, size)
    importances = torch.logspace(-1, 1, size)
    toys = train_toys(
        features=2,
        dims=1,
        sparsities=(1 - rates).tolist(),
        importances=[(1.0, importance) for importance in importances.tolist()],
        advance=advance,
        **PHASE_TRAINING_DEFAULTS | settings,
    )
    weights = rearrange([toy.W for toy in toys], "(rate importance) 1 feature -> rate importance feature", rate=size)
    return PhaseDiagram(rates, importances, weights)
