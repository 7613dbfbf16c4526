"""Feature absorption on the first-letter task, with the definitions and thresholds of SAEBench."""

import random
import re
import string
from typing import Any

import numpy as np
import scipy.sparse
import torch
from evidence.split_model import SplitGPT2
from torch import Tensor
from torch.nn.functional import normalize, one_hot

import sae

EXAMPLE_COUNT = 10
TOKEN_COUNT = 30_000
TRAIN_FRACTION = 0.8
MIN_PROBE_F1 = 0.6
"""A letter is scored only if the probe on the model's activations exceeds this F1."""
MAX_MAIN_LATENTS = 10
MIN_F1_GAIN = 0.03
MIN_FULL_ABSORPTION_COSINE = 0.025
MIN_ABSORBER_COSINE = 0.1
MAX_ABSORBERS = 3
MIN_PROJECTION_FRACTION = 0.4
PROBE_BATCH_SIZE = 4096
PROBE_EPOCHS = 50


def prepare_letter_task(lm: SplitGPT2) -> dict[str, Tensor]:
    """Capture random alphabetic tokens after one few-shot prompt, and fit a probe for each first letter.

    Returns:
        x_train, x_test: Activations, [tokens, width]. y_train, y_test: Letter indices, [tokens].
        probe_weights: [width, 26]. probe_biases: [26].
    """
    words = lm.tokenizer.batch_decode([[token_id] for token_id in range(len(lm.tokenizer))])
    token_ids = [token_id for token_id, word in enumerate(words) if re.fullmatch(" ?[A-Za-z]+", word)]
    random.Random(0).shuffle(token_ids)
    examples = [words[token_id] for token_id in token_ids[:EXAMPLE_COUNT]]
    token_ids = token_ids[EXAMPLE_COUNT : EXAMPLE_COUNT + TOKEN_COUNT]
    prefix = "\n" + "".join(f"{word} has the first letter: {word.strip()[0].upper()}\n" for word in examples)

    x = lm.capture_continuations(prefix, torch.tensor(token_ids))
    y = torch.tensor([string.ascii_lowercase.index(words[token_id].strip()[0].lower()) for token_id in token_ids])
    train_count = int(TRAIN_FRACTION * len(x))
    weights, biases = fit_class_probes(x[:train_count].numpy(), y[:train_count], l1_coefficient=0.0)
    return {
        "x_train": x[:train_count],
        "x_test": x[train_count:],
        "y_train": y[:train_count],
        "y_test": y[train_count:],
        "probe_weights": weights,
        "probe_biases": biases,
    }


def fit_class_probes(features: Any, labels: Tensor, l1_coefficient: float) -> tuple[Tensor, Tensor]:
    """Fit class-balanced one-vs-rest logistic probes by Adam, with a learning rate that decays from 1e-2 to 1e-5.

    Args:
        features: A NumPy array or a SciPy CSR array, [rows, features], in random order.
        labels: Class indices, [rows].
        l1_coefficient: The weight of the mean L1 norm of the probes.

    Returns:
        The weights, [features, classes], and the biases, [classes].
    """
    targets = one_hot(labels).float()
    positive_weights = len(targets) / targets.sum(0) - 1
    class_count = targets.shape[1]
    weights = torch.zeros(features.shape[1], class_count)
    biases = torch.zeros(class_count)
    optimizer = torch.optim.Adam([weights, biases], lr=1e-2, weight_decay=1e-6)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=1e-3 ** (1 / PROBE_EPOCHS))
    slices = [slice(start, start + PROBE_BATCH_SIZE) for start in range(0, len(targets), PROBE_BATCH_SIZE)]
    batches = [(features[rows], targets[rows]) for rows in slices]
    for _ in range(PROBE_EPOCHS):
        # The gradients are explicit, because autograd cannot differentiate SciPy's sparse multiplication.
        for x, y in batches:
            probabilities = torch.sigmoid(torch.from_numpy(x @ weights.numpy()) + biases)
            logit_gradients = (probabilities - y) * torch.lerp(torch.ones(()), positive_weights, y) / y.numel()
            weights.grad = torch.from_numpy(x.T @ logit_gradients.numpy())
            weights.grad += l1_coefficient / class_count * weights.sign()
            biases.grad = logit_gradients.sum(0)
            optimizer.step()
        scheduler.step()
    return weights, biases


def compute_f1(predicted_mask: Tensor, label_mask: Tensor) -> float:
    return (2 * (predicted_mask & label_mask).sum() / (predicted_mask.sum() + label_mask.sum())).item()


def count_main_latents(z_train: Any, y_train: Tensor, z_test: Any, y_test: Tensor) -> tuple[int, float]:
    """Return how many leading columns of `z` are main latents, and the test F1 of a probe on them.

    Columns are added for as long as each raises that F1 by more than `MIN_F1_GAIN`. The labels are boolean.
    """
    from sklearn.linear_model import LogisticRegression

    best_count = 0
    best_f1 = -np.inf
    for count in range(1, z_train.shape[1] + 1):
        probe = LogisticRegression(max_iter=500, class_weight="balanced").fit(z_train[:, :count], y_train.numpy())
        f1 = compute_f1(torch.from_numpy(probe.predict(z_test[:, :count])), y_test)
        if f1 <= best_f1 + MIN_F1_GAIN:
            break
        best_count = count
        best_f1 = f1
    return best_count, best_f1


def score_absorption(z: Tensor, cosines: Tensor, projections: Tensor, main_latents: Tensor) -> tuple[Tensor, Tensor]:
    """Score the tokens that have one feature.

    Args:
        z: The tokens' codes for a unit-norm decoder, [tokens, latents].
        cosines: The cosine of each decoder direction with the feature's probe, [latents].
        projections: The projection of each token's activation on the probe's direction, [tokens].
        main_latents: The indices of the latents that represent the feature.

    Returns:
        fractions: [tokens]. The fraction of the feature's projection that a few other latents supply in place of the
            main ones, or 0 if they supply less than `MIN_PROJECTION_FRACTION` of `projections`.
        full_mask: [tokens]. Whether no main latent fires and one other latent supplies at least that fraction.
    """
    contributions = z * cosines
    main_sums = contributions[:, main_latents].sum(1)
    absorber_mask = cosines >= MIN_ABSORBER_COSINE
    absorber_mask[main_latents] = False
    absorber_sums = (contributions * absorber_mask).topk(MAX_ABSORBERS).values.sum(1)

    absorbed_sums = torch.minimum(absorber_sums, projections - main_sums)
    fractions = torch.where(main_sums > 0, absorbed_sums / (absorbed_sums + main_sums), 1.0)
    is_absorbed = (main_sums < projections) & (absorber_sums / projections >= MIN_PROJECTION_FRACTION)

    top_contributions, top_latents = contributions.max(1)
    full_mask = (
        (z[:, main_latents] == 0).all(1)
        & (cosines[top_latents] >= MIN_FULL_ABSORPTION_COSINE)
        & (top_contributions / projections >= MIN_PROJECTION_FRACTION)
        & (projections > 0)
    )
    return torch.where(is_absorbed, fractions, 0.0), full_mask


def encode_to_csr(model: sae.SAE, x: Tensor) -> scipy.sparse.csr_array:
    """Return the codes for a unit-norm decoder, [rows, latents]."""
    codes = model.encode_sparse(x)
    values = codes.values * model.w_dec.norm(dim=1)[codes.indices]
    return scipy.sparse.csr_array(
        (values.numpy(), codes.indices.numpy(), codes.offsets.numpy()), (len(x), model.latents)
    )


@torch.no_grad()
def measure_absorption(model: sae.SAE, task: dict[str, Tensor]) -> dict[str, list[float]]:
    """Return each scored letter's absorption over the test tokens that its probe detects, and its latents' F1."""
    z_train = encode_to_csr(model, task["x_train"])
    z_test = encode_to_csr(model, task["x_test"])
    latent_weights, _ = fit_class_probes(z_train, task["y_train"], l1_coefficient=0.01)
    detected_masks = task["x_test"] @ task["probe_weights"] + task["probe_biases"] > 0

    metrics = {"absorption_fraction": [], "full_absorption": [], "main_latent_f1": [], "probe_f1": []}
    for letter, direction in enumerate(normalize(task["probe_weights"].T)):
        label_mask = task["y_test"] == letter
        probe_f1 = compute_f1(detected_masks[:, letter], label_mask)
        if probe_f1 <= MIN_PROBE_F1:
            continue
        candidates = latent_weights[:, letter].topk(MAX_MAIN_LATENTS).indices
        train_columns = z_train[:, candidates.numpy()].toarray()
        test_columns = z_test[:, candidates.numpy()].toarray()
        main_count, main_f1 = count_main_latents(train_columns, task["y_train"] == letter, test_columns, label_mask)

        token_mask = label_mask & detected_masks[:, letter]
        z = torch.from_numpy(z_test[token_mask.numpy()].toarray())
        cosines = normalize(model.w_dec) @ direction
        projections = task["x_test"][token_mask] @ direction
        fractions, full_mask = score_absorption(z, cosines, projections, candidates[:main_count])
        metrics["absorption_fraction"].append(fractions.mean().item())
        metrics["full_absorption"].append(full_mask.float().mean().item())
        metrics["main_latent_f1"].append(main_f1)
        metrics["probe_f1"].append(probe_f1)
    return metrics
