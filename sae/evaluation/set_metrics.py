"""The metrics of an `SAESet`: those of all sites together, as for a crosscoder, and those of each member."""

from typing import Any

from sae.data.dataset import Activations
from sae.data.set_members import list_set_members
from sae.errors import UserError
from sae.evaluation.metrics import evaluate_dataset, select_eval_rows
from sae.evaluation.reconstruction import EVAL_BATCH_SIZE, compute_reconstruction_metrics
from sae.models import SAESet

MEMBERS_KEY = "members"
"""The entry of a set's metrics that maps each member's name to its own metrics."""


def evaluate_set(sae_set: SAESet, dataset: Activations, row_count: int | None, details: bool) -> dict[str, Any]:
    """Like `evaluate_dataset`, for a dataset that has the layout of `sae_set`. `details` applies to the members."""
    metrics_by_name = {}
    members = list_set_members(dataset.layout, dataset.origin_record)
    for (name, model), member in zip(sae_set.items(), members, strict=True):
        metrics_by_name[name] = evaluate_dataset(model, member.select_dataset(dataset), None, row_count, details)

    dataset, row_indices = select_eval_rows(sae_set.origin_record, dataset, row_count)
    batches = dataset.iterate_batches(EVAL_BATCH_SIZE, row_indices)
    metrics = compute_reconstruction_metrics(sae_set, batches, dataset.origin_record, dataset.name)
    return metrics | {MEMBERS_KEY: metrics_by_name}


def check_set_layout(sae_set: SAESet, dataset: Activations) -> None:
    """Raise UserError unless `dataset` has the sites of every member."""
    if dataset.layout != sae_set.layout:
        raise UserError(
            f"{dataset.name} has width {dataset.layout}, but this set of {len(sae_set)} takes width {sae_set.layout}.",
            "Pass a cache of all its sites in order, or evaluate one member alone.",
        )
