"""Trains many toy models at once, stacked in batched tensors."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sae.data.synthetic.toy_model import Toy
from sae.errors import UserError
from sae.kernels.optimizer import Adam
from sae.superposition.importance_sampling import ImportanceSampler
from sae.utils.device import resolve_device, training_context, translate_oom_errors

DEFAULT_STEPS = 2000
DEFAULT_STARTS = 8
DEFAULT_BATCH_SIZE = 256
LEARNING_RATE = 0.02
INITIAL_FEATURE_NORM = 0.3
SELECTION_BATCH_COUNT = 64
"""Batches on which the random restarts are compared."""
MAX_TENSOR_ELEMENTS = 2**28
MAX_GROUP_ELEMENTS = 2**20
"""Activations in one group of models that train together. On a CPU, this many stay in the cache."""
ACCELERATOR_GROUP_FACTOR = 64


def train_toys(
    features: int,
    dims: int,
    sparsities: Sequence[Any] | float,
    importances: Sequence[Any] = (1.0,),
    *,
    variant: str = "relu",
    starts: int = DEFAULT_STARTS,
    steps: int = DEFAULT_STEPS,
    batch: int = DEFAULT_BATCH_SIZE,
    seed: int = 0,
    device: str | None = "cpu",
    advance: Callable[[int], None] = lambda _: None,
) -> list[Toy]:
    """Train one toy model for each pair of a sparsity and an importance, with importance varying fastest.

    Args:
        sparsities, importances: Each element is a number, or a sequence with one number per feature.
        starts: Random restarts per model. The one with the lowest loss is returned.
        advance: A progress callback. After each step it receives the number of models and restarts updated.
    """
    if isinstance(sparsities, int | float):
        sparsities = [sparsities]
    counts = {
        "features": features,
        "dims": dims,
        "starts": starts,
        "steps": steps,
        "batch": batch,
        "len(sparsities)": len(sparsities),
        "len(importances)": len(importances),
    }
    for name, count in counts.items():
        if count < 1:
            raise UserError(f"{name} is {count}.", "It must be at least 1.")
    if starts * max(features, dims) * max(batch, dims) > MAX_TENSOR_ELEMENTS:
        raise UserError(
            f"{starts} starts of {features:,} × {dims:,} are too large to train at once.", "Lower --starts."
        )

    torch_device = resolve_device(device)
    zero_weights = torch.zeros(dims, features)
    untrained_toys = [
        Toy.of(zero_weights, sparsity=sparsity, importance=importance, variant=variant)
        for sparsity in sparsities
        for importance in importances
    ]
    group_elements = MAX_GROUP_ELEMENTS if torch_device.type == "cpu" else MAX_GROUP_ELEMENTS * ACCELERATOR_GROUP_FACTOR
    group_size = max(1, group_elements // (starts * batch * max(features, dims)))

    trained_toys = []
    with training_context(torch_device), torch.enable_grad(), translate_oom_errors("lower --features or --starts"):
        for offset in range(0, len(untrained_toys), group_size):
            # All groups use the same random numbers, so the result does not depend on `group_size`.
            generator = torch.Generator(torch_device).manual_seed(seed)
            group = untrained_toys[offset : offset + group_size]
            trained_toys += _train_group(group, starts, steps, batch, generator, advance)
    return trained_toys


def _train_group(
    toys: list[Toy],
    restart_count: int,
    step_count: int,
    batch_size: int,
    generator: torch.Generator,
    on_progress: Callable[[int], None],
) -> list[Toy]:
    """Train `restart_count` restarts of each of `toys`, and return the best restart of each."""
    stacked = _initialize_stacked_model(toys, restart_count, generator)
    parameters = (stacked.W, stacked.b)
    optimizers = [Adam(parameter) for parameter in parameters]
    sampler = ImportanceSampler(stacked.sparsity, generator)

    # Each loss is divided by that of an all-zero output, so that Adam's epsilon is negligible at any sparsity.
    zero_output_loss = batch_size / 3 * ((1 - stacked.sparsity) * stacked.importance).sum(-1, keepdim=True)
    feature_weights = (stacked.importance / zero_output_loss.clamp_min(1e-30))[:, :, None]

    def compute_losses() -> Tensor:
        """Return the weighted squared error on a new batch, [toys, restarts]."""
        x, row_weights = sampler.sample_batch(batch_size)
        error = stacked(x) - x
        return (error * (row_weights * feature_weights) * error).sum((-2, -1))

    for step in range(step_count):
        # The learning rate is constant for the first half of the steps, then decays linearly to zero.
        lr = LEARNING_RATE * min(1, 2 * (1 - step / step_count))
        gradients = torch.autograd.grad(compute_losses().sum(), parameters)
        for optimizer, gradient in zip(optimizers, gradients, strict=True):
            optimizer.step(gradient, lr)
        on_progress(len(toys) * restart_count)

    with torch.no_grad():
        batch_count = SELECTION_BATCH_COUNT if restart_count > 1 else 1
        total_losses = torch.stack([compute_losses() for _ in range(batch_count)]).sum(0)
        best_restarts = total_losses.argmin(1).tolist()
        return [
            replace(toy, W=stacked.W[index, restart].cpu().clone(), b=stacked.b[index, restart].cpu().clone())
            for index, (toy, restart) in enumerate(zip(toys, best_restarts, strict=True))
        ]


def _initialize_stacked_model(toys: list[Toy], restart_count: int, generator: torch.Generator) -> Toy:
    """Return one `Toy` whose tensors have the leading dimensions [toys, restarts]. All toys share their initial `W`."""
    device = generator.device
    dims, features = toys[0].W.shape
    sparsity = torch.stack([toy.sparsity for toy in toys])[:, None].to(device)
    importance = torch.stack([toy.importance for toy in toys])[:, None].to(device)
    initial_weights = torch.randn(restart_count, dims, features, generator=generator, device=device)
    initial_weights = initial_weights * INITIAL_FEATURE_NORM / dims**0.5

    # Training rarely flips the sign of a feature, so it rarely reaches an arrangement whose mean is zero.
    # Every second restart therefore has centred weights, and each feature's mean value as its bias.
    is_centred = (torch.arange(restart_count, device=device) % 2 == 1)[:, None]
    centred_weights = initial_weights - initial_weights.mean(2, keepdim=True)
    weights = torch.where(is_centred[:, None], centred_weights, initial_weights).repeat(len(toys), 1, 1, 1)
    bias = torch.where(is_centred, (1 - sparsity) / 2, 0)
    return Toy(weights.requires_grad_(), bias.requires_grad_(), sparsity, importance, toys[0].variant)
