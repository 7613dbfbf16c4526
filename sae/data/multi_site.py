"""Column-wise concatenation of the datasets of several sites, for transcoders and crosscoders."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from sae.data.dataset import Activations, ArraySegment, Segment, get_common_dtype
from sae.errors import UserError
from sae.layout import Layout
from sae.origin import Origin


@dataclass(frozen=True)
class _MultiSiteSegment(Segment):
    sites: Sequence[Activations]

    def read_into(self, indices: np.ndarray, out: Tensor) -> None:
        widths = [site.width for site in self.sites]
        for site, columns in zip(self.sites, out.split(widths, dim=1), strict=True):
            columns.copy_(site.read_rows(indices))


def join_sites(
    inputs: Sequence[Activations], targets: Sequence[Activations] = (), name: str | None = None
) -> Activations:
    """Return a dataset whose row i is the concatenation of row i of each of `inputs` and `targets`.

    Every argument must be a single-site dataset, and all must have been captured on the same tokens.
    """
    sites = [*inputs, *targets]
    if len(sites) == 1:
        return inputs[0]
    _check_sites_match(sites)
    layout = Layout(tuple(site.width for site in inputs), tuple(site.width for site in targets))
    origin = Origin(
        tuple(site.origin_record.inputs[0] for site in inputs),
        tuple(site.origin_record.inputs[0] for site in targets),
    )
    shape = (len(inputs[0]), sum(layout.sites))
    segment = _MultiSiteSegment(shape, get_common_dtype(site.dtype for site in sites), sites)
    dataset = Activations([segment], name or " + ".join(site.name for site in sites), origin, layout)
    dataset.tokens = inputs[0].tokens
    dataset.bos_interval = inputs[0].bos_interval
    return dataset


def split_sites(dataset: Activations) -> tuple[list[Activations], list[Activations]]:
    """Return a single-site dataset for each input and each target of `dataset`. This inverts `join_sites`."""
    first_segment = dataset.segments[0]
    if len(dataset.layout.sites) == 1:
        sites = [dataset]
    elif isinstance(first_segment, _MultiSiteSegment):
        sites = list(first_segment.sites)
    else:
        sites = _split_array_columns(dataset)
    input_count = len(dataset.layout.inputs)
    return sites[:input_count], sites[input_count:]


def _split_array_columns(dataset: Activations) -> list[Activations]:
    """Return views of each site of a dataset that consists of in-memory arrays, such as a stream's buffer."""
    arrays = []
    for segment in dataset.segments:
        assert isinstance(segment, ArraySegment), "every other multi-site dataset is a result of join_sites"
        arrays.append(segment.load_array())

    sites = []
    for columns, site_origin in zip(dataset.layout.column_slices, dataset.origin_record.sites, strict=True):
        site = Activations.from_arrays([array[..., columns] for array in arrays], dataset.name, Origin((site_origin,)))
        site.tokens = dataset.tokens
        sites.append(site)
    return sites


def _check_sites_match(sites: Sequence[Activations]) -> None:
    first = sites[0]
    for site in sites:
        if len(site.layout.sites) > 1:
            raise UserError(
                f"{site.name} already contains several sites.", "Pass it alone, or pass its subdirectories."
            )
        if len(site) != len(first):
            raise UserError(
                f"{site.name} has {len(site):,} rows, but {first.name} has {len(first):,}.",
                "Capture all sites on the same text, with the same --tokens and --context.",
            )
    token_checksums = {site.tokens.compute_checksum() for site in sites if site.tokens is not None}
    if len(token_checksums) > 1:
        raise UserError(
            f"{' and '.join(site.name for site in sites)} were not captured on the same tokens.",
            "Capture them on the same text, with models that share a tokenizer.",
        )
