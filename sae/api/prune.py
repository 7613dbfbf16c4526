"""`sae.prune`."""

from pathlib import Path

from sae.analysis.pruning import check_prunable, prune_latents
from sae.config.fields import StrPath
from sae.data.dataset import Activations
from sae.data.origin_check import check_data_origin
from sae.data.readers import Data, open_data
from sae.errors import UserError
from sae.evaluation.metrics import select_eval_rows
from sae.evaluation.reconstruction import EVAL_BATCH_SIZE
from sae.formats import native
from sae.formats.loader import resolve_sae
from sae.models import SAE
from sae.utils.command_context import command_context

DEFAULT_ROW_COUNT = 2**16


@command_context("lower --rows")
def prune(
    model: SAE | StrPath,
    data: Data,
    latents: int,
    out: StrPath | None = None,
    *,
    target: Data | None = None,
    rows: int | None = None,
    allow_mismatch: bool = False,
) -> SAE:
    """Return a new SAE with only the latents that contribute most to the output of `model` on `data`.

    Args:
        model: An SAE, or anything that `sae.load` accepts. It is not modified.
        data: Stored activations, in any form that `sae.train` accepts.
        latents: The number of latents to keep.
        out: A new file to save the result to.
        target: The activations that a transcoder predicts.
        rows: The number of evenly spaced rows to read. The default is 65,536.
        allow_mismatch: Accept a cache of another model or site than the SAE was trained on.
    """
    if out is not None:
        native.check_new_path(Path(out).expanduser())
    model = resolve_sae(model)
    check_prunable(model, latents)
    source = None if data is None else open_data(data, target)
    if not isinstance(source, Activations):
        raise UserError("Pruning needs stored activations.", "Pass a cache, a file or an array as --data.")
    check_data_origin(model.origin_record, source.origin_record, source.name, allow_mismatch)
    dataset, row_indices = select_eval_rows(model.origin_record, source, DEFAULT_ROW_COUNT if rows is None else rows)
    batches = dataset.iterate_batches(EVAL_BATCH_SIZE, row_indices)
    pruned_model = prune_latents(model, batches, int(latents), dataset.name)
    if out is not None:
        native.save(pruned_model, out)
    return pruned_model
