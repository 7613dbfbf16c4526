"""`World`, a synthetic dataset generated on demand from known features, after SynthSAEBench (Chanin et al.)."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from sae.config.fields import check_setting_names
from sae.config.schemas import WorldConfig
from sae.data.dataset import Activations, Segment
from sae.data.ground_truth import GroundTruth
from sae.data.synthetic.sampler_parameters import SamplerParameters
from sae.kernels.backend import uses_triton
from sae.utils.tensor_io import compute_json_checksum

SEED_SALT = 0x301D
"""Separates this random stream from an SAE's, which would otherwise be initialized to the true features."""
ROWS_PER_TASK = 1024
"""The number of rows that a CPU thread generates at a time."""

EVAL_FIRINGS_PER_FEATURE = 64
"""By default, evaluation uses enough rows for the rarest feature to fire this often."""
MIN_EVAL_ROWS = 2**15
MAX_EVAL_ROWS = 2**20

MAX_FACTOR_VARIANCE_FRACTION = 0.95
"""The largest fraction of the variance of a feature's firing variable that the shared factors may explain."""
MAX_FIRING_OFFSET = 1e3
"""Replaces the infinite offset of a feature that fires with probability 1."""
ORTHOGONALIZATION_STEPS = 3


class World(Activations):
    """A synthetic dataset with correlated and hierarchical features.

    No row is stored: each is a function of the settings and its index. `sampler_parameters` gives the formulas.

    Args:
        **settings: The fields of `WorldConfig`.

    Attributes:
        config: The validated settings.
        parents: The index of each feature's parent, or -1, [features].
        truth: The feature directions, and the features' values in any row.
    """

    truth: GroundTruth

    def __init__(self, **settings: Any) -> None:
        check_setting_names(settings, WorldConfig.get_field_names())
        config = WorldConfig.from_dict(settings)
        super().__init__([Segment((config.rows, config.width), torch.float32)], "The world")
        self.config = config
        self.default_eval_rows = _compute_default_eval_rows(config)
        self.parents = _assign_parents(config)
        self._sampler_parameters = _build_sampler_parameters(config, self.parents)
        self._device_parameters: dict[torch.device, Any] = {}
        self.truth = GroundTruth(torch.tensor(self._sampler_parameters.directions), self._sample_strengths)

    def compute_fingerprint(self) -> str:
        """Return a checksum of the settings. The rows are unsuitable, because machines round them differently."""
        return compute_json_checksum(asdict(self.config))

    def generate_on_device(self, indices: np.ndarray, device: torch.device) -> Tensor | None:
        if not uses_triton(device):
            return None
        from sae.data.synthetic import sampler_triton

        if device not in self._device_parameters:
            self._device_parameters[device] = sampler_triton.copy_parameters_to_device(self._sampler_parameters, device)
        row_indices = torch.tensor(indices, dtype=torch.int64, device=device)
        return sampler_triton.sample_rows(self._device_parameters[device], row_indices)

    def _read_into(self, indices: np.ndarray, out: Tensor) -> None:
        self._sample_on_cpu(indices, rows=out, strengths=torch.empty(0, 0))

    def _sample_strengths(self, indices: np.ndarray) -> Tensor:
        strengths = torch.zeros(len(indices), self.config.features)
        self._sample_on_cpu(indices, rows=torch.empty(0, 0), strengths=strengths)
        return strengths

    def _sample_on_cpu(self, indices: np.ndarray, rows: Tensor, strengths: Tensor) -> None:
        """Fill whichever of `rows` and `strengths` is not empty, on several threads."""
        from sae.data.synthetic.sampler_numba import sample_rows

        row_indices = np.ascontiguousarray(indices, np.int64)
        rows_array = rows.numpy()
        strengths_array = strengths.numpy()

        def sample_task(start: int) -> None:
            task = slice(start, start + ROWS_PER_TASK)
            sample_rows(self._sampler_parameters, row_indices[task], rows_array[task], strengths_array[task])

        with ThreadPoolExecutor(torch.get_num_threads()) as executor:
            # Consuming the results raises the threads' exceptions.
            list(executor.map(sample_task, range(0, len(indices), ROWS_PER_TASK)))


def orthonormalize_columns(matrix: Tensor) -> Tensor:
    """Return the Q of the QR decomposition in which R has a positive diagonal, which is the same in every library."""
    q, r = torch.linalg.qr(matrix)
    return q * r.diagonal().sign()


def _compute_default_eval_rows(config: WorldConfig) -> int:
    eval_rows = max(MIN_EVAL_ROWS, math.ceil(EVAL_FIRINGS_PER_FEATURE / config.min_rate))
    tenth_of_rows = max(2, config.rows // 10)
    return min(eval_rows, MAX_EVAL_ROWS, tenth_of_rows)


def _assign_parents(config: WorldConfig) -> np.ndarray:
    """Return each feature's parent, or -1. Trees are numbered breadth first, so parents have higher firing rates."""
    features = np.arange(config.features)
    has_parent = (config.roots <= features) & (features < config.tree_feature_count)
    return np.where(has_parent, (features - config.roots) // config.branching, -1)


def _build_sampler_parameters(config: WorldConfig, parents: np.ndarray) -> SamplerParameters:
    rngs = np.random.default_rng([config.seed, SEED_SALT]).spawn(5)
    direction_rng, bias_rng, loading_rng, magnitude_rng, key_rng = rngs
    features = np.arange(config.features)
    score_order = np.argsort(parents >= 0, kind="stable")
    loadings, offsets = _sample_firing_model(config, parents, loading_rng)
    bias_direction = bias_rng.standard_normal(config.width, np.float32)
    return SamplerParameters(
        directions=_sample_directions(config, direction_rng).numpy(),
        bias=bias_direction * np.float32(config.bias / np.linalg.norm(bias_direction)),
        noise_std=config.noise,
        parentless_features=features[parents < 0],
        score_indices=np.argsort(score_order),
        loadings=np.ascontiguousarray(loadings[:, score_order], np.float32),
        offsets=offsets[score_order].astype(np.float32),
        first_children=np.where(features <= parents.max(), config.roots + config.branching * features, 0),
        branching=config.branching,
        exclusive=config.exclusive,
        scaled=config.scaled,
        magnitude_means=np.linspace(config.first_magnitude, config.last_magnitude, config.features),
        magnitude_stds=config.spread * np.abs(1 + magnitude_rng.standard_normal(config.features)),
        key=key_rng.integers(2**64, dtype=np.uint64),
    )


def _sample_directions(config: WorldConfig, rng: np.random.Generator) -> Tensor:
    """Return unit-norm feature directions, [features, width].

    Alternating normalization and whitening converges to a tight frame, which minimizes the mean squared overlap.
    """
    directions = torch.from_numpy(rng.standard_normal((config.features, config.width), np.float32))
    if config.orthogonalise:
        for _ in range(ORTHOGONALIZATION_STEPS):
            directions = normalize(directions, dim=1)
            if config.features >= config.width:
                directions = orthonormalize_columns(directions)
            else:
                directions = orthonormalize_columns(directions.T).T
    return normalize(directions, dim=1).contiguous()


def _sample_firing_model(
    config: WorldConfig, parents: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the loadings, [factors, features], and the offsets, [features], of a low-rank Gaussian copula.

    Feature i fires if `factors @ loadings[:, i] + Phi^-1(p_i)` exceeds independent Gaussian noise, whose variance
    brings the total to 1, so that the marginal probability is p_i. Both results are in units of that noise.
    """
    loadings = config.correlation * rng.standard_normal((config.factors, config.features))
    loadings /= np.sqrt(np.maximum(1, (loadings**2).sum(0) / MAX_FACTOR_VARIANCE_FRACTION))
    noise_stds = np.sqrt(1 - (loadings**2).sum(0))
    probabilities = torch.from_numpy(_compute_firing_probabilities(config, parents))
    offsets = torch.special.ndtri(probabilities).numpy().clip(max=MAX_FIRING_OFFSET)
    return loadings / noise_stds, offsets / noise_stds


def _compute_firing_probabilities(config: WorldConfig, parents: np.ndarray) -> np.ndarray:
    """Return each feature's probability of firing, given that its parent is active, [features].

    The marginal rates follow `rank^-zipf`, rescaled to run from `max_rate` to `min_rate`. A child's probability is
    raised to compensate for its parent's rate and for the draws that it loses to mutually exclusive siblings.
    """
    decay = np.expm1(-config.zipf * np.log(np.arange(1, config.features + 1)))
    total_decay = decay[-1] or math.inf  # A single feature has no decay, and gets `max_rate`.
    probabilities = config.max_rate - (config.max_rate - config.min_rate) * decay / total_decay

    children = np.flatnonzero(parents >= 0)
    child_parents = parents[children]
    conditional_rates = probabilities[children] / probabilities[child_parents]
    if config.exclusive:
        sibling_rates = np.bincount(child_parents, conditional_rates)[child_parents] - conditional_rates
        conditional_rates = conditional_rates * (1 + sibling_rates)
    probabilities[children] = np.minimum(1, conditional_rates)
    return probabilities
