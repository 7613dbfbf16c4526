"""`--distill`: a one-pass encoder for the dictionary of a `pursuit` SAE. This method is specific to this package.

The decoder is kept. Each latent's encoder row is a logistic regression that predicts, from the whitened input `u`,
whether pursuit activates that latent. With `z_j` pursuit's activation:

    logit_j = w_j @ u + b_j
    loss    = sum_j binary cross-entropy(sigmoid(logit_j), z_j > 0)

A reconstruction loss would instead reward a latent for firing wherever its direction happens to fit the residual. The
regression starts from linear discriminant analysis, because a rare latent has too few firings to learn from zero:

    w_j = mean(u | z_j > 0) / (1 - P(z_j > 0))
    b_j = logit(P(z_j > 0)) - |mean(u | z_j > 0)|^2 / 2

Finally, least squares fits `z_j = slope_j * logit_j + threshold_j` on the samples with `logit_j > 0`. That expression
is the latent's pre-activation, and it exceeds `threshold_j` on exactly those samples.
"""

import math
from collections.abc import Iterable, Iterator
from itertools import islice

import torch
from torch import Tensor

from sae.codes import Codes
from sae.models import SAE
from sae.models.jumprelu import JumpReLU
from sae.utils.chunking import get_chunk_size

BATCH_SIZE = 1024
INITIALIZATION_FRACTION = 0.25
"""The fraction of the batches from which the discriminants are estimated."""
CALIBRATION_FRACTION = 0.15
"""The fraction of the regression's steps, at its end, in which the slopes and thresholds are fitted."""
MIN_RELATIVE_VARIANCE = 1e-3
"""Whitening treats a direction as having at least this fraction of the mean variance."""
INITIAL_LOGIT_SCALE = 0.7
"""The discriminants assume Gaussian noise, and are overconfident if it is sparse."""
WEIGHT_LR = 0.16
"""Adam's peak learning rate for `w` times sqrt(d_in), in a run of up to `REFERENCE_STEP_COUNT` steps."""
BIAS_LR = 0.1
REFERENCE_STEP_COUNT = 512
MIN_LOGIT = -30
"""The sigmoid of a much lower logit is a subnormal number, which is slow to multiply."""
PRIOR_FIRINGS = 2
"""The ridge that pulls a latent's slope to the mean slope equals this many firings of average logit variance."""
MIN_SLOPE_FRACTION = 0.05
"""The lowest slope, relative to the latent's mean activation over its mean logit. It must be positive."""


@torch.no_grad()
def distill_encoder(teacher: SAE, sample: Tensor, batches: Iterator[Tensor], batch_count: int) -> JumpReLU:
    """Return a JumpReLU SAE with the decoder of `teacher`, whose encoder imitates that of `teacher`.

    Args:
        teacher: An unsharded SAE of normalized activations.
        sample: [samples, d_in]. Normalized activations, from which the whitening is estimated.
        batches: Normalized activations, each [at most BATCH_SIZE, d_in].
        batch_count: The number of batches to read.
    """
    mean = sample.mean(dim=0)
    whitening = _compute_whitening(sample - mean)
    labelled_batches = (((x - mean) @ whitening, teacher.encode_sparse(x)) for x in batches)

    initialization_count = math.ceil(INITIALIZATION_FRACTION * batch_count)
    weight, bias = _compute_discriminants(islice(labelled_batches, initialization_count), teacher)
    moments = _fit_logistic_regression(weight, bias, labelled_batches, batch_count - initialization_count)
    slopes, thresholds = _fit_activations(moments)

    student = JumpReLU(teacher.layout, teacher.latents).to(weight.device)
    student.w_dec = teacher.w_dec
    student.b_dec = teacher.b_dec
    student.centre.copy_(mean)
    student.w_enc.copy_(slopes[:, None] * weight @ whitening.T)
    student.b_enc.copy_(slopes * bias + thresholds)
    student.threshold.copy_(thresholds)
    student.origin_record = teacher.origin_record
    student.trained_l0 = teacher.trained_l0
    return student


def _compute_whitening(centred_sample: Tensor) -> Tensor:
    """Return the matrix, [d_in, d_in], that gives `centred_sample @ matrix` the identity as its covariance."""
    covariance = centred_sample.T @ centred_sample / len(centred_sample)
    variances, axes = torch.linalg.eigh(covariance.cpu().double())
    variances = variances.clamp_min(MIN_RELATIVE_VARIANCE * variances.mean())
    return (axes * variances.rsqrt()).to(centred_sample)


def _compute_discriminants(labelled_batches: Iterable[tuple[Tensor, Codes]], teacher: SAE) -> tuple[Tensor, Tensor]:
    """Return the initial `w`, [latents, d_in], and `b`, [latents], from pairs of `u` and the teacher's codes."""
    input_sums = torch.zeros_like(teacher.w_dec)
    firing_counts = torch.zeros_like(teacher.b_enc)
    sample_count = 0
    for u, codes in labelled_batches:
        # Unlike index_add_, this sums in a deterministic order on a GPU.
        input_sums.index_put_((codes.indices,), u[codes.rows], accumulate=True)
        firing_counts += codes.count_firings()
        sample_count += len(u)

    means = input_sums.div_(firing_counts.clamp_min(1)[:, None])
    firing_rates = (firing_counts + 0.5) / (sample_count + 1)
    bias = firing_rates.logit() - means.square().sum(dim=1) / 2
    weight = means.div_(1 - firing_rates[:, None])
    return weight.mul_(INITIAL_LOGIT_SCALE), bias.mul_(INITIAL_LOGIT_SCALE)


def _fit_logistic_regression(
    weight: Tensor, bias: Tensor, labelled_batches: Iterable[tuple[Tensor, Codes]], step_count: int
) -> Tensor:
    """Train `weight` and `bias` in place, and return `_compute_moments` summed over the last steps, [5, latents]."""
    run_length_factor = min(1, math.sqrt(REFERENCE_STEP_COUNT / step_count))
    parameter_groups = [
        {"params": [weight], "lr": run_length_factor * WEIGHT_LR / math.sqrt(weight.shape[1])},
        {"params": [bias], "lr": run_length_factor * BIAS_LR},
    ]
    optimizer = torch.optim.Adam(parameter_groups, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, 2 * (1 - step / step_count)))
    weight.grad = torch.empty_like(weight)
    bias.grad = torch.empty_like(bias)
    moments = torch.zeros(5, len(bias), dtype=torch.float64)

    for step, (u, codes) in enumerate(islice(labelled_batches, step_count)):
        is_calibrating = step + 1 > (1 - CALIBRATION_FRACTION) * step_count
        chunk_size = get_chunk_size(u)
        for start in range(0, len(bias), chunk_size):
            latents = slice(start, start + chunk_size)
            logits = torch.addmm(bias[latents], u, weight[latents].T)
            labels = codes.slice_latents(start, logits.shape[1])
            if is_calibrating:
                moments[:, latents] += _compute_moments(logits, labels.to_dense()).cpu()
            # d loss / d logit = sigmoid(logit) - label
            logit_gradients = logits.clamp_min_(MIN_LOGIT).sigmoid_()
            logit_gradients[labels.rows, labels.indices] -= 1
            torch.mm(logit_gradients.T, u, out=weight.grad[latents])
            torch.sum(logit_gradients, dim=0, out=bias.grad[latents])
        optimizer.step()
        schedule.step()
    return moments.to(bias)


def _compute_moments(logits: Tensor, z: Tensor) -> Tensor:
    """Return the sums of 1, logit, logit^2, z and logit * z over the samples with a positive logit, [5, latents]."""
    logits = logits.relu()
    fired = logits.sign()
    return torch.stack([term.sum(dim=0) for term in (fired, logits, logits.square(), fired * z, logits * z)])


def _fit_activations(moments: Tensor) -> tuple[Tensor, Tensor]:
    """Return the slopes and the thresholds, each [latents], from the sums of `_compute_moments`."""
    # One pseudo-firing with the mean moments gives finite values to a latent that never fired.
    total_count = moments[0].sum().clamp_min(1)
    moments = moments + moments.sum(dim=1, keepdim=True) / total_count
    counts, logit_sums, squared_logit_sums, z_sums, product_sums = moments
    logit_variations = squared_logit_sums - logit_sums.square() / counts
    covariations = product_sums - logit_sums * z_sums / counts

    ridge = PRIOR_FIRINGS * logit_variations.sum() / total_count
    mean_slope = covariations.sum() / logit_variations.sum()
    slopes = (covariations + ridge * mean_slope) / (logit_variations + ridge)
    # At this slope the threshold is 0. A steeper one would give some firings a negative activation.
    max_slopes = z_sums / logit_sums
    slopes = slopes.clamp(MIN_SLOPE_FRACTION * max_slopes, max_slopes)
    thresholds = (z_sums - slopes * logit_sums) / counts
    return slopes.nan_to_num(nan=0), thresholds.nan_to_num(nan=0).clamp_min(0)
