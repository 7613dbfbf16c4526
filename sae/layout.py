"""The column layout of a row of activations: which columns an SAE reads, and which it predicts."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Layout:
    """The widths of the sites that are concatenated in a row: first the inputs, then the targets.

    An autoencoder has one input, a crosscoder has several, and a transcoder also has targets.
    The field names are keys of the SAE file's header.
    """

    inputs: tuple[int, ...]
    """The width of each site that the encoder reads."""
    targets: tuple[int, ...] = ()
    """The width of each site that a transcoder predicts."""

    @property
    def sites(self) -> tuple[int, ...]:
        """The widths of the inputs, followed by those of the targets."""
        return self.inputs + self.targets

    @property
    def outputs(self) -> tuple[int, ...]:
        """The widths of the sites that the decoder writes."""
        return self.targets or self.inputs

    @property
    def is_transcoder(self) -> bool:
        """Whether the decoder predicts other sites than the encoder reads."""
        return bool(self.targets)

    @property
    def column_slices(self) -> list[slice]:
        """The columns of each of `sites` within a row."""
        offsets = [0, *itertools.accumulate(self.sites)]
        return [slice(start, stop) for start, stop in itertools.pairwise(offsets)]

    def split(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Split `rows`, [..., sum(sites)], into views of the inputs, [..., d_in], and the outputs, [..., d_out]."""
        if not self.is_transcoder:
            return rows, rows
        input_width = sum(self.inputs)
        return rows[..., :input_width], rows[..., input_width:]

    def expand_to_columns(self, site_values: Sequence[float]) -> Tensor:
        """Repeat each site's value for all of its columns. Returns float64, [sum(sites)]."""
        return torch.tensor(site_values, dtype=torch.float64).repeat_interleave(torch.tensor(self.sites))

    def __str__(self) -> str:
        # Stored format: run.json holds this text in the data fingerprint, which --resume compares.
        groups = [" + ".join(map(str, widths)) for widths in (self.inputs, self.targets) if widths]
        return " to ".join(groups)
