"""Health checks of a training run. A failed check states a problem and the setting that addresses it."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from sae.utils.json_io import JsonDict

MAX_L0_RELATIVE_ERROR = 0.1
MAX_DEAD_FRACTION = 0.05
MAX_DENSE_FRACTION = 0.05
MIN_EXPLAINED_VARIANCE = 0.7
MAX_GENERALIZATION_GAP = 0.1
"""Explained variance on training rows minus explained variance on held-out rows."""
MAX_PER_DIMENSION_GAP = 0.4
"""Explained variance minus explained variance per dimension."""
MAX_SHRINKAGE_ERROR = 0.1
MAX_RELATIVE_CE_INCREASE = 0.1
"""`ce_increase` as a fraction of `ce_clean`."""
MIN_KL_RECOVERED = 0.5
"""Applies to a site, such as one MLP, whose ablation alone raises the loss by less than the limit above."""
MIN_STANDARD_ERRORS = 2
"""The distance of `ce_increase` from its limit below which the check is not judged."""
MIN_MCC = 0.8
MIN_FOUND_FRACTION = 0.75
MAX_PASSES = 500
MIN_PASSES_TO_OVERFIT = 10
MAX_OUTLIER_FRACTION = 0.05
"""Real activations have a few outliers. With --keep-special, attention sinks add one per sequence."""
NEGLIGIBLE_COEFFICIENT = 1e-2
"""A sparsity coefficient below this value no longer limits L0. Top-k architectures have none, and log 0."""
MIN_FIRINGS_PER_LATENT = 30
"""With fewer mean firings on the held-out rows, rare latents cannot be distinguished from dead ones."""
MAX_SPARSE_CODE_DENSITY = 0.03
"""Above this ratio of L0 to latents, some dense latents are expected, and the next limit applies."""
MAX_DENSE_FRACTION_OF_SMALL_DICTIONARY = 0.5


OUTLIER_CHECK_NAME = "Outliers"
CAPACITY_REMEDY = "Raise --l0, --latents or --samples."
DATA_REMEDY = "Use more data."


class Check(NamedTuple):
    """The result of one health check. `message` gives the measured value, or why there is none, or the remedy."""

    name: str
    status: Literal["passed", "failed", "not judged"]
    message: str


def get_last_record(history: Sequence[JsonDict], event: str) -> JsonDict:
    """Return the last log record of type `event`, or an empty dict if there is none."""
    return next((record for record in reversed(history) if record["event"] == event), {})


def check_run(config: JsonDict, history: Sequence[JsonDict]) -> Iterator[Check]:
    """Yield every check that applies to a finished or unfinished run."""
    metrics = get_last_record(history, "eval")
    train_record = get_last_record(history, "train")
    if not metrics:
        progress = f"its log ends at {train_record.get('samples', 0):,} of {config['samples']:,} samples"
        remedy = "Continue it with --resume. If it diverged, lower --lr."
        yield Check("Training", "failed", f"The run has not finished: {progress}. {remedy}")
        return
    if metrics["samples"] < config["samples"]:
        problem = "The data was exhausted before the learning rate had decayed."
        yield Check("Training", "failed", f"{problem} Set --samples {metrics['samples']}.")
    yield from check_data_and_l0(config, history)
    yield from check_quality(config, metrics, train_record)
    if config.get("kl_tokens"):
        yield _check_kl_fine_tuning(metrics)


def check_data_and_l0(config: JsonDict, history: Sequence[JsonDict]) -> Iterator[Check]:
    """Yield the checks of whether a finished run had usable data, and reached its target L0."""
    metrics = get_last_record(history, "eval")
    non_finite_count = metrics["non_finite_samples"] + metrics["non_finite_rows"]
    if non_finite_count:
        problem = f"Skipped {non_finite_count:,} samples that contain NaN or infinity."
        yield Check("Data", "failed", f"{problem} Remove those rows from the data.")
    if metrics["outlier_samples"]:
        yield _check_outliers(metrics)
    if "training_rows" in metrics:
        yield _check_passes(metrics)
    if config.get("l0"):
        yield _check_l0(config["l0"], metrics, get_last_record(history, "train"))


def check_quality(config: JsonDict, metrics: JsonDict, train_record: JsonDict) -> Iterator[Check]:
    """Yield the checks of an SAE's quality metrics.

    Args:
        config: The training settings. Only `latents` is required.
        metrics: The evaluation metrics on held-out rows.
        train_record: The last `train` log record, or an empty dict for an SAE without a log.
    """
    yield _check_dead_latents(config, metrics, train_record)
    yield _check_dense_latents(config, metrics)
    yield _check_reconstruction(metrics, train_record)
    yield _check_shrinkage(config, metrics)
    if "ce_increase" in metrics:
        yield _check_downstream_loss(metrics)
    elif "downstream_skipped" in metrics:
        yield Check("Downstream loss", "not judged", metrics["downstream_skipped"])
    if "mcc" in metrics:
        yield _check_recovery(metrics)


def _get_layer_l0(metrics: JsonDict) -> float:
    """Return the L0 that corresponds to the settings `l0` and `latents`, which count one layer's latents."""
    return metrics["l0"] / _get_layer_count(metrics)


def _get_layer_count(metrics: JsonDict) -> int:
    return len(metrics.get("l0_by_layer", [None]))


def _get_pass_count(metrics: JsonDict) -> float:
    """Return how often training used each row. Only a stream that is read once has no `training_rows`."""
    return metrics["samples"] / metrics["training_rows"] if "training_rows" in metrics else 1


def _check_outliers(metrics: JsonDict) -> Check:
    outlier_fraction = metrics["outlier_samples"] / metrics["samples"]
    summary = f"Scaled down {metrics['outlier_samples']:,} outlier samples ({outlier_fraction:.2%}) for training."
    if outlier_fraction <= MAX_OUTLIER_FRACTION:
        return Check(OUTLIER_CHECK_NAME, "passed", summary)
    problem = "The SAE does not reconstruct such rows, and its metrics omit them."
    return Check(OUTLIER_CHECK_NAME, "failed", f"{summary} {problem} Remove them from the data.")


def _check_passes(metrics: JsonDict) -> Check:
    pass_count = _get_pass_count(metrics)
    summary = f"Training made {pass_count:,.1f} passes over {metrics['training_rows']:,} rows."
    if pass_count > MAX_PASSES:
        return Check("Data", "failed", f"{summary} The SAE may have memorized them. {DATA_REMEDY}")
    return Check("Data", "passed", summary)


def _check_l0(target_l0: float, metrics: JsonDict, train_record: JsonDict) -> Check:
    def is_near_target(l0: float) -> bool:
        return abs(l0 / target_l0 - 1) <= MAX_L0_RELATIVE_ERROR

    l0 = _get_layer_l0(metrics)
    if is_near_target(l0):
        return Check("L0", "passed", f"L0 is {l0:.3g}, and its target is {target_l0:g}.")
    train_l0 = train_record.get("l0", 0) / _get_layer_count(metrics)
    if 0 < train_record.get("coefficient", 0) < NEGLIGIBLE_COEFFICIENT and l0 < target_l0:
        remedy = "The data needs fewer active latents, so lower --l0."
    elif is_near_target(train_l0) and _get_pass_count(metrics) >= MIN_PASSES_TO_OVERFIT:
        remedy = f"It is {train_l0:.3g} on training rows. {DATA_REMEDY}"
    else:
        remedy = "Raise --samples."
    return Check("L0", "failed", f"L0 is {l0:.3g} on held-out rows, not {target_l0:g}. {remedy}")


def _check_dead_latents(config: JsonDict, metrics: JsonDict, train_record: JsonDict) -> Check:
    name = "Dead latents"
    summary = f"{metrics['dead_fraction']:.0%} of the latents never fire on held-out rows."
    if metrics["dead_fraction"] <= MAX_DEAD_FRACTION:
        return Check(name, "passed", summary)
    # The training statistic only confirms the result: it omits dead latents that were recently resampled.
    is_confirmed_by_training = train_record.get("dead_fraction", 0) > MAX_DEAD_FRACTION
    firings_per_latent = metrics["rows"] * _get_layer_l0(metrics) / config["latents"]
    if firings_per_latent < MIN_FIRINGS_PER_LATENT and not is_confirmed_by_training:
        reason = f"{metrics['rows']:,} rows are too few to tell rare latents from dead ones."
        return Check(name, "not judged", f"{summary} {reason} Run `sae eval` on more rows.")
    if config.get("resample") == "none":
        return Check(name, "failed", f"{summary} Enable resampling with --resample residual.")
    return Check(name, "failed", f"{summary} Lower --latents or --lr.")


def _check_dense_latents(config: JsonDict, metrics: JsonDict) -> Check:
    is_small_dictionary = _get_layer_l0(metrics) / config["latents"] >= MAX_SPARSE_CODE_DENSITY
    limit = MAX_DENSE_FRACTION_OF_SMALL_DICTIONARY if is_small_dictionary else MAX_DENSE_FRACTION
    summary = f"{metrics['dense_fraction']:.0%} of the latents fire on more than 10% of the rows."
    if metrics["dense_fraction"] > limit:
        return Check("Dense latents", "failed", f"{summary} Lower --l0, or raise --latents.")
    return Check("Dense latents", "passed", summary)


def _check_reconstruction(metrics: JsonDict, train_record: JsonDict) -> Check:
    name = "Reconstruction"
    explained_variance = metrics["explained_variance"]
    if explained_variance is None:
        return Check(name, "not judged", "The held-out rows have no variance.")
    # More capacity or training would make an overfitted SAE worse, so that is checked first.
    # KL fine-tuning lowers the explained variance after the last `train` record.
    train_explained_variance = train_record.get("explained_variance")
    held_out_explained_variance = metrics.get("before_kl", metrics)["explained_variance"]
    if train_explained_variance and train_explained_variance - held_out_explained_variance > MAX_GENERALIZATION_GAP:
        problem = (
            f"The SAE overfits: it explains {train_explained_variance:.0%} of the variance of training rows but "
            f"{held_out_explained_variance:.0%} of held-out rows."
        )
        return Check(name, "failed", f"{problem} {DATA_REMEDY}")
    if explained_variance < MIN_EXPLAINED_VARIANCE:
        problem = f"The SAE explains only {explained_variance:.0%} of the variance."
        return Check(name, "failed", f"{problem} {CAPACITY_REMEDY}")

    per_dimension = metrics.get("explained_variance_per_dimension")
    if per_dimension is not None and explained_variance - per_dimension > MAX_PER_DIMENSION_GAP:
        problem = (
            f"A few large dimensions account for the explained variance of {explained_variance:.0%}: the mean "
            f"dimension has {per_dimension:.0%}."
        )
        return Check(name, "failed", f"{problem} {CAPACITY_REMEDY}")
    return Check(name, "passed", f"The SAE explains {explained_variance:.1%} of the variance.")


def _check_shrinkage(config: JsonDict, metrics: JsonDict) -> Check:
    name = "Centred shrinkage"
    shrinkage = metrics.get("shrinkage_centred")
    if shrinkage is None:
        return Check(name, "not judged", "The reconstructions do not vary with the inputs.")
    summary = f"Centred reconstructions have {shrinkage:.2f} times the correct norm."
    if abs(shrinkage - 1) <= MAX_SHRINKAGE_ERROR:
        return Check(name, "passed", summary)
    if shrinkage > 1:
        remedy = "Lower --lr, or use more data."
    elif config.get("unshrink") is False:
        remedy = "Pass --unshrink." if config.get("baseline") else "Omit --no-unshrink."
    else:
        remedy = "Raise --l0 or --samples."
    return Check(name, "failed", f"{summary} {remedy}")


def _check_downstream_loss(metrics: JsonDict) -> Check:
    name = "Downstream loss"
    increase = metrics["ce_increase"]
    standard_error = metrics["ce_increase_stderr"]
    sample_remedy = "Raise --downstream-tokens, or run `sae eval` with --text."
    if increase is None or not math.isfinite(increase):
        return Check(name, "not judged", "The model's loss is not finite. Pass --model-dtype float32.")
    if standard_error is None:
        return Check(name, "not judged", f"The loss was measured on only one sequence. {sample_remedy}")

    summary = (
        f"The SAE raises the model's loss of {metrics['ce_clean']:.2f} nats by {increase:.3f} ± {standard_error:.3f}."
    )
    limit = MAX_RELATIVE_CE_INCREASE * metrics["ce_clean"]
    margin = MIN_STANDARD_ERRORS * standard_error
    kl_recovered = metrics["kl_recovered_mean"]
    if increase > limit + margin:
        return Check(name, "failed", f"{summary} The limit is {limit:.2f}. {CAPACITY_REMEDY}")
    if kl_recovered is not None and kl_recovered < MIN_KL_RECOVERED:
        problem = f"It recovers only {kl_recovered:.0%} of the KL divergence of mean ablation."
        return Check(name, "failed", f"{summary} {problem} {CAPACITY_REMEDY}")
    if increase > limit - margin:
        return Check(name, "not judged", f"{summary} That is too near the limit of {limit:.2f}. {sample_remedy}")
    return Check(name, "passed", summary)


def _check_kl_fine_tuning(metrics: JsonDict) -> Check:
    name = "KL fine-tuning"
    if "before_kl" not in metrics:
        return Check(name, "failed", "It stopped with an error. To retry, pass this run to --init, with --kl-tokens.")
    kl_before = metrics["before_kl"].get("kl_sae")
    kl_after = metrics.get("kl_sae")
    if kl_before is None or kl_after is None:
        return Check(name, "not judged", "The downstream loss was not measured.")
    summary = f"The KL divergence on held-out text went from {kl_before:.3f} to {kl_after:.3f}."
    if kl_after < kl_before:
        return Check(name, "passed", summary)
    return Check(name, "failed", f"{summary} Use before_kl.safetensors.")


def _check_recovery(metrics: JsonDict) -> Check:
    verdict_counts = metrics["verdicts"]
    found_fraction = verdict_counts["found"] / sum(verdict_counts.values())
    summary = (
        f"{found_fraction:.0%} of the true features are found, and MCC is {metrics['mcc']:.2f}, where random "
        f"directions reach {metrics['mcc_chance']:.2f}."
    )
    if metrics["mcc"] >= MIN_MCC and found_fraction >= MIN_FOUND_FRACTION:
        return Check("Recovery", "passed", summary)
    remedy = "Set --latents and --l0 near the true values, and raise --samples."
    return Check("Recovery", "failed", f"Recovery is poor: {summary} {remedy}")
