"""`sae.evaluate` and `sae.compare`."""

from typing import Any

from sae.config.fields import StrPath
from sae.data.arrays import Array
from sae.data.centring import centre_batches
from sae.data.dataset import Activations
from sae.data.origin_check import check_data_origin
from sae.data.readers import ActivationSource, Data, open_data, open_ground_truth, select_column
from sae.errors import UserError
from sae.evaluation.comparison import compare_saes
from sae.evaluation.metrics import compute_metrics, evaluate_dataset
from sae.evaluation.set_metrics import check_set_layout, evaluate_set
from sae.formats.loader import resolve_sae, resolve_sae_or_set
from sae.models import SAE, SAESet
from sae.utils.command_context import command_context


@command_context("lower --rows")
def evaluate(
    model: SAE | SAESet | StrPath,
    data: Data,
    truth: ActivationSource | None = None,
    *,
    firing: StrPath | Array | None = None,
    target: Data | None = None,
    column: str | None = None,
    rows: int | None = None,
    details: bool = False,
    allow_mismatch: bool = False,
) -> dict[str, Any]:
    """Measure the reconstruction, sparsity and shrinkage of an SAE, and its feature recovery given a ground truth.

    Args:
        model: An SAE, a set, or anything that `sae.load` accepts. A set needs the sites of all its members.
        data: The activations, in any form that `sae.train` accepts.
        truth: The ground-truth feature directions, [features, width]. A `World` provides its own.
        firing: The strength of each ground-truth feature in each row, [rows, features]. It is needed for F1.
        target: The activations that a transcoder predicts.
        column: The column of `data`, if that is a saved dataset with several columns of vectors.
        rows: Evaluate this many evenly spaced rows, which are those that training holds out with `eval_rows=rows`.
        details: Add metrics for each latent and each ground-truth feature.
        allow_mismatch: Accept a cache of another model or site than the SAE was trained on.

    Returns:
        The metrics, as a dictionary that can be serialized as JSON.
    """
    model = resolve_sae_or_set(model)
    source = open_data(select_column(data, column), target)
    if isinstance(model, SAESet):
        if not isinstance(source, Activations) or truth is not None or firing is not None:
            raise UserError("A set cannot be evaluated on a stream or with a ground truth.", "Pass one of its members.")
        check_set_layout(model, source)
        check_data_origin(model.origin_record, source.origin_record, source.name, allow_mismatch)
        return evaluate_set(model, source, rows, details)
    if isinstance(source, Activations):
        check_data_origin(model.origin_record, source.origin_record, source.name, allow_mismatch)
        return evaluate_dataset(model, source, open_ground_truth(truth, firing, len(source)), rows, details)
    if rows is not None or firing is not None:
        raise UserError("rows and firing need data of known length.", "Pass a path or an array, not a stream.")
    batches = centre_batches(model.origin_record, model.layout, source)
    return compute_metrics(model, batches, open_ground_truth(truth), details)


@command_context()
def compare(model: SAE | StrPath, other: SAE | StrPath | None = None, *, details: bool = False) -> dict[str, Any]:
    """Find near-duplicate latents in one SAE, or measure agreement and feature splitting between two.

    Args:
        model: An SAE, or anything that `sae.load` accepts.
        other: A second SAE of the same site, such as one with another seed or number of latents.
        details: Add the indices of the duplicated, matched and split latents.

    Returns:
        The metrics, as a dictionary that can be serialized as JSON.
    """
    model = resolve_sae(model)
    other = None if other is None else resolve_sae(other)
    return compare_saes(model, other, details)
