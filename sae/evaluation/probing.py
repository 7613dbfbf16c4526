"""Sparse probing: how well a linear classifier on a few latents separates the classes of labeled texts."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from sae.errors import UserError

PROBE_SIZES = (1, 2, 5)
"""The numbers of latents, or of neurons, that a sparse probe reads."""
MIN_TEXTS_PER_CLASS = 5
TEST_STRIDE = 5
"""One in this many texts of each class belongs to the test set."""
WEIGHT_DECAY = 1e-3
MIN_STANDARD_DEVIATION = 1e-12


def check_class_counts(labels: Sequence[str]) -> None:
    """Raise `UserError` unless there are at least two classes, each with `MIN_TEXTS_PER_CLASS` texts."""
    counts = Counter(labels)
    if len(counts) >= 2 and min(counts.values()) >= MIN_TEXTS_PER_CLASS:
        return
    smallest_classes = counts.most_common()[-3:]
    summary = ", ".join(f"{label!r} has {count}" for label, count in smallest_classes) or "there are none"
    raise UserError(
        f"Probing needs two labels or more, each with at least {MIN_TEXTS_PER_CLASS} texts, but {summary}.",
        "Add more labeled texts.",
    )


def compute_probe_metrics(latents: Tensor, neurons: Tensor, labels: Sequence[str]) -> dict[str, Any]:
    """Train one-versus-rest probes for each class, and measure their balanced accuracy on a test set.

    Args:
        latents: The mean SAE activations of each text, as a sparse tensor, [texts, latents].
        neurons: The mean model activations of each text, [texts, width]. They are the baseline.
        labels: The class of each text.

    Returns:
        `classes`, one record of accuracies per class, and the mean of each accuracy under `probe_<name>`.
    """
    class_names = sorted(set(labels))
    class_indices = torch.tensor([class_names.index(label) for label in labels])
    test_mask = _build_stratified_test_mask(class_indices, len(class_names))

    records = []
    for class_index, class_name in enumerate(class_names):
        positive_mask = class_indices == class_index
        latent_accuracies, best_latents = _run_sparse_probes(latents, "latents", positive_mask, test_mask)
        neuron_accuracies, _ = _run_sparse_probes(neurons, "neurons", positive_mask, test_mask)
        records.append(
            {
                "label": class_name,
                **latent_accuracies,
                "best_latents": best_latents,
                **neuron_accuracies,
                "neurons_all": _compute_probe_accuracy(neurons, positive_mask, test_mask),
            }
        )

    metrics: dict[str, Any] = {
        f"probe_{name}": torch.tensor([record[name] for record in records]).mean().item()
        for name, value in records[0].items()
        if isinstance(value, float)
    }
    metrics["classes"] = records
    return metrics


def _build_stratified_test_mask(class_indices: Tensor, class_count: int) -> Tensor:
    test_mask = torch.zeros(len(class_indices), dtype=torch.bool)
    permutation = torch.randperm(len(class_indices), generator=torch.Generator().manual_seed(0))
    for class_index in range(class_count):
        class_members = permutation[class_indices[permutation] == class_index]
        test_mask[class_members[::TEST_STRIDE]] = True
    return test_mask


def _run_sparse_probes(
    activations: Tensor, name: str, positive_mask: Tensor, test_mask: Tensor
) -> tuple[dict[str, float], list[int]]:
    """Probe the k columns whose training means differ most between the classes, for each k in `PROBE_SIZES`.

    Returns:
        The accuracies under the keys `<name>_<k>`, and the indices of the selected columns, best first.
    """
    positive_weights = (positive_mask & ~test_mask).float()
    negative_weights = (~positive_mask & ~test_mask).float()
    contrast = positive_weights / positive_weights.sum() - negative_weights / negative_weights.sum()
    mean_differences = (activations.t() @ contrast).abs()
    best_columns = mean_differences.topk(min(max(PROBE_SIZES), len(mean_differences))).indices
    selected = activations.index_select(1, best_columns).to_dense()
    accuracies = {
        f"{name}_{k}": _compute_probe_accuracy(selected[:, :k], positive_mask, test_mask) for k in PROBE_SIZES
    }
    return accuracies, best_columns.tolist()


def _compute_probe_accuracy(inputs: Tensor, positive_mask: Tensor, test_mask: Tensor) -> float:
    """Fit logistic regression to `inputs` [texts, columns] and return its balanced test accuracy. Chance is 0.5."""
    train_mask = ~test_mask
    inputs = inputs.double()
    train_inputs = inputs[train_mask]
    standardized = (inputs - train_inputs.mean(dim=0)) / train_inputs.std(dim=0).clamp_min(MIN_STANDARD_DEVIATION)
    # Append a bias column and multiply by the label's sign, so that `signed_inputs @ weights` is the margin.
    signs = 2.0 * positive_mask.double() - 1
    signed_inputs = pad(standardized, (0, 1), value=1) * signs[:, None]

    train_weights = _compute_balanced_weights(positive_mask[train_mask])
    weights = _fit_logistic_regression(signed_inputs[train_mask], train_weights)

    test_margins = signed_inputs[test_mask] @ weights
    test_weights = _compute_balanced_weights(positive_mask[test_mask])
    # A positive margin scores 1, a negative margin 0, and a tie 0.5.
    return (test_weights @ (test_margins.sign() + 1) / 2).item()


def _compute_balanced_weights(positive_mask: Tensor) -> Tensor:
    """Return sample weights that sum to 0.5 within each of the two classes."""
    class_sizes = torch.where(positive_mask, positive_mask.sum(), (~positive_mask).sum())
    return 0.5 / class_sizes.double()


def _fit_logistic_regression(signed_inputs: Tensor, sample_weights: Tensor) -> Tensor:
    """Return the w that minimizes `sample_weights @ softplus(-signed_inputs @ w) + WEIGHT_DECAY / 2 * |w|^2`."""
    from scipy.optimize import minimize

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        weights = torch.from_numpy(parameters)
        margins = signed_inputs @ weights
        loss = sample_weights @ softplus(-margins) + WEIGHT_DECAY / 2 * weights @ weights
        gradient = WEIGHT_DECAY * weights - (sample_weights * (-margins).sigmoid()) @ signed_inputs
        return loss.item(), gradient.numpy()

    solution = minimize(compute_loss_and_gradient, np.zeros(signed_inputs.shape[1]), jac=True, method="L-BFGS-B")
    return torch.from_numpy(solution.x)
