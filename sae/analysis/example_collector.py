"""Collection of each latent's largest activations, a random sample and a histogram, in one pass and bounded memory.

A position is the index of a row among all the rows that have been added.
"""

import torch
from torch import Tensor

from sae.codes import Codes

TOP_EXAMPLE_COUNT = 8
RANDOM_EXAMPLE_COUNT = 8
HISTOGRAM_BINS = 32
CONTEXT_LENGTH = 28
"""The number of rows in an example's context."""
CONTEXT_BEFORE = 20
"""The number of context rows before the row that fired, which is therefore at this index."""

FLOAT32_MANTISSA_BITS = 23
FLOAT32_MIN_EXPONENT = -126
FLOAT32_MAX_EXPONENT = 127


class CodesChunk:
    """The codes of consecutive rows, the first of which is at `first_position`."""

    def __init__(self, codes: Codes, first_position: int) -> None:
        self.codes = codes
        self.first_position = first_position
        self.row_indices = codes.rows
        # Each nonzero's index in the flattened dense matrix. CSR order makes these ascending.
        self._flat_indices = self.row_indices * codes.latents + codes.indices

    def gather_contexts(self, latent_indices: Tensor, row_indices: Tensor) -> Tensor:
        """Return each latent's values on the rows around the given row, [n, CONTEXT_LENGTH], for n index pairs."""
        latent_count = self.codes.latents
        # Sorted queries make the binary searches cache-friendly.
        centre_indices, order = (row_indices * latent_count + latent_indices).sort()
        row_offsets = torch.arange(CONTEXT_LENGTH, device=row_indices.device) - CONTEXT_BEFORE
        queries = (row_offsets * latent_count)[:, None] + centre_indices
        nonzero_indices = torch.searchsorted(self._flat_indices, queries).clamp_(max=len(self._flat_indices) - 1)
        is_nonzero = self._flat_indices.take(nonzero_indices) == queries
        sorted_contexts = self.codes.values.take(nonzero_indices).where(is_nonzero, 0).T
        return torch.empty_like(sorted_contexts).index_copy_(0, order, sorted_contexts)


class TopKTracker:
    """Tracks, for each latent, the `k` activations with the largest keys.

    Attributes:
        keys: [latents, k], descending in each row. Zero in an empty slot.
        positions: [latents, k]. -1 in an empty slot.
        contexts: [latents, k, CONTEXT_LENGTH], the latent's values on the surrounding rows.
    """

    def __init__(self, latent_count: int, k: int, device: torch.device) -> None:
        self.k = k
        self.keys = torch.zeros(latent_count, k, device=device)
        self.positions = torch.full((latent_count, k), -1, device=device)
        self.contexts = torch.zeros(latent_count, k, CONTEXT_LENGTH, device=device)

    def update(self, chunk: CodesChunk, keys: Tensor) -> None:
        """Merge the nonzeros of `chunk`. `keys` is [nnz] in float32, and non-positive keys are ignored."""
        latents, candidates = self._select_candidates(chunk.codes.indices, keys)
        candidate_keys = keys[candidates].where(candidates >= 0, 0)

        # Columns below k are the current entries, and the others are the candidates.
        merged_keys = torch.cat([self.keys[latents], candidate_keys], dim=1)
        source_columns = merged_keys.argsort(dim=1, descending=True, stable=True)[:, : self.k]
        self.keys[latents] = merged_keys.gather(1, source_columns)

        # Move the surviving entries to their new slots. Slots that candidates take are overwritten below.
        source_slots = (latents[:, None], source_columns.clamp_max(self.k - 1))
        self.positions[latents] = self.positions[source_slots]
        self.contexts[latents] = self.contexts[source_slots]

        groups, slots = (source_columns >= self.k).nonzero(as_tuple=True)
        inserted_latents = latents[groups]
        inserted_nonzeros = candidates[groups, source_columns[groups, slots] - self.k]
        inserted_rows = chunk.row_indices[inserted_nonzeros]
        self.positions[inserted_latents, slots] = chunk.first_position + inserted_rows
        self.contexts[inserted_latents, slots] = chunk.gather_contexts(inserted_latents, inserted_rows)

    def _select_candidates(self, latent_indices: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Find the nonzeros that can enter the top k of their latent.

        Returns:
            latents: [n], the latents that have a candidate.
            candidates: [n, k], indices of nonzeros in descending order of key, padded with -1.
        """
        min_keys = self.keys[:, -1].contiguous()
        nonzeros = (keys > min_keys.index_select(0, latent_indices)).nonzero()[:, 0]
        # Positive floats have the order of their bit patterns, so one integer sort orders by latent, then by key.
        sort_keys = (latent_indices[nonzeros] << 32) - keys[nonzeros].view(torch.int32)
        nonzeros = nonzeros[sort_keys.argsort(stable=True)]

        latents, groups, sizes = latent_indices[nonzeros].unique_consecutive(return_inverse=True, return_counts=True)
        group_offsets = sizes.cumsum(0) - sizes
        ranks = torch.arange(len(nonzeros), device=keys.device) - group_offsets[groups]
        is_top_k = ranks < self.k
        candidates = nonzeros.new_full((len(latents), self.k), -1)
        candidates[groups[is_top_k], ranks[is_top_k]] = nonzeros[is_top_k]
        return latents, candidates


class ExampleCollector:
    """Accumulates examples and histograms from the codes of consecutive rows.

    Attributes:
        top: Keyed by activation.
        random: Keyed by uniform random numbers, which makes it a reservoir sample.
        histograms: [latents, HISTOGRAM_BINS], counts of nonzero activations in equal bins.
    """

    def __init__(self, latent_count: int, device: torch.device) -> None:
        self.top = TopKTracker(latent_count, TOP_EXAMPLE_COUNT, device)
        self.random = TopKTracker(latent_count, RANDOM_EXAMPLE_COUNT, device)
        self.histograms = torch.zeros(latent_count, HISTOGRAM_BINS, dtype=torch.int64, device=device)
        self._row_count = 0
        self._range_exponents = torch.full((latent_count,), FLOAT32_MIN_EXPONENT, device=device)
        self._generator = torch.Generator(device).manual_seed(0)

    @property
    def histogram_ranges(self) -> Tensor:
        """The upper edge of each histogram, [latents]: the first power of two above the latent's maximum."""
        return self._range_exponents.float().exp2()

    def update(self, codes: Codes) -> None:
        """Add the next rows. Values that are not positive and finite are ignored."""
        codes = codes.with_values(codes.values.float())
        is_valid = (codes.values > 0) & codes.values.isfinite()
        if not is_valid.all():
            codes = codes.filter(is_valid)
        chunk = CodesChunk(codes, self._row_count)
        self._row_count += codes.row_count
        if len(codes.values) == 0:
            return

        self.top.update(chunk, codes.values)
        # 1 - rand is in (0, 1], and keys must be positive.
        random_keys = 1 - torch.rand(len(codes.values), generator=self._generator, device=codes.values.device)
        self.random.update(chunk, random_keys)
        self._extend_histogram_ranges(max_values=self.top.keys[:, 0])
        self._add_to_histograms(codes)

    def merge_examples(self) -> tuple[Tensor, Tensor]:
        """Concatenate the top examples with the random ones that are not among them, each in descending order.

        Returns:
            positions: [latents, slots], -1 in an empty slot. There are TOP_EXAMPLE_COUNT + RANDOM_EXAMPLE_COUNT slots.
            contexts: [latents, slots, CONTEXT_LENGTH].
        """
        is_duplicate = (self.random.positions[:, :, None] == self.top.positions[:, None]).any(2)
        random_values = self.random.contexts[..., CONTEXT_BEFORE].masked_fill(is_duplicate, 0)
        order = random_values.argsort(dim=1, descending=True, stable=True)
        random_positions = self.random.positions.masked_fill(is_duplicate, -1).gather(1, order)
        random_contexts = self.random.contexts.take_along_dim(order[..., None], 1)
        positions = torch.cat([self.top.positions, random_positions], dim=1)
        contexts = torch.cat([self.top.contexts, random_contexts], dim=1)
        return positions, contexts

    def _extend_histogram_ranges(self, max_values: Tensor) -> None:
        """Double each range until it covers `max_values`. A doubling merges pairs of bins, so counts stay exact."""
        # The exponent field of a float32 is floor(log2(value)) + 127, so this is floor(log2(value)) + 1.
        exponents = (max_values.view(torch.int32) >> FLOAT32_MANTISSA_BITS) + FLOAT32_MIN_EXPONENT
        exponents = exponents.clamp_max(FLOAT32_MAX_EXPONENT).long()
        # The clamp keeps the shift within the integer's width. All bins have merged into the first long before that.
        doubling_counts = (exponents - self._range_exponents).clamp_max(HISTOGRAM_BINS)
        new_bins = torch.arange(HISTOGRAM_BINS, device=max_values.device) >> doubling_counts[:, None]
        self.histograms = torch.zeros_like(self.histograms).scatter_add_(1, new_bins, self.histograms)
        self._range_exponents = exponents

    def _add_to_histograms(self, codes: Codes) -> None:
        fractions = codes.values / codes.lookup(self.histogram_ranges)
        bins = (fractions * HISTOGRAM_BINS).long().clamp_(max=HISTOGRAM_BINS - 1)
        counts = torch.bincount(codes.indices * HISTOGRAM_BINS + bins, minlength=self.histograms.numel())
        self.histograms += counts.view_as(self.histograms)
