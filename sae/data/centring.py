"""Per-row mean subtraction, for SAEs that were trained on centred activations.

TransformerLens subtracts the mean of each row, whereas a Hugging Face model does not. Centring is idempotent, so it
is also right for data of unknown origin.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from sae.data.dataset import Activations, Segment
from sae.layout import Layout
from sae.origin import Origin


@dataclass(frozen=True)
class _CentredSegment(Segment):
    source: Activations
    training_origin: Origin

    def read_into(self, indices: np.ndarray, out: Tensor) -> None:
        out.copy_(self.source.read_rows(indices))
        _centre_sites(out, self.source.layout, self.training_origin)


def apply_training_centring(training_origin: Origin, dataset: Activations) -> Activations:
    """Return `dataset` with the centring that an SAE's training data had."""
    # The numbers of sites may differ here. The caller reports that when it compares the layouts.
    site_pairs = list(zip(dataset.origin_record.sites, training_origin.sites, strict=False))
    if not any(expected.centred and not actual.centred for actual, expected in site_pairs):
        return dataset
    origin = dataset.origin_record
    if origin.inputs[0].site is not None:
        site_origins = tuple(replace(actual, centred=bool(expected.centred)) for actual, expected in site_pairs)
        input_count = len(dataset.layout.inputs)
        origin = Origin(site_origins[:input_count], site_origins[input_count:])
    segment = _CentredSegment((len(dataset), dataset.width), torch.float32, dataset, training_origin)
    centred_dataset = Activations([segment], dataset.name, origin, dataset.layout)
    centred_dataset.tokens = dataset.tokens
    centred_dataset.bos_interval = dataset.bos_interval
    centred_dataset.truth = dataset.truth
    centred_dataset.default_eval_rows = dataset.default_eval_rows
    return centred_dataset


def centre_batches(training_origin: Origin, layout: Layout, batches: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yield `batches`, [rows, columns], with the centring that the training data of an SAE with `layout` had."""
    has_centred_site = any(site.centred for site in training_origin.sites)
    for batch in batches:
        # The consumer reports a batch of the wrong width.
        if has_centred_site and batch.shape[1] == sum(layout.sites):
            batch = batch.to(torch.float32, copy=True)
            _centre_sites(batch, layout, training_origin)
        yield batch


def _centre_sites(rows: Tensor, layout: Layout, training_origin: Origin) -> None:
    """Subtract the row means from each centred site of `rows`, in place."""
    for columns, site in zip(rows.split(layout.sites, dim=1), training_origin.sites, strict=False):
        if site.centred:
            columns -= columns.mean(dim=1, keepdim=True)
