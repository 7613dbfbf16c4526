"""Validation of the latent indices that the user passes."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass

from sae.errors import UserError

Latent = int | tuple[int | str, int]
"""A latent's index, or `(layer, index)` in a set or a cross-layer transcoder."""


class LatentIndexError(UserError, IndexError):
    """A latent index is out of range. As an IndexError, it also ends iteration over an `ExampleIndex`."""


def check_latent_index(latent: object, latent_count: int) -> None:
    """Raise LatentIndexError unless `latent` is an integer in [0, latent_count)."""
    if not (isinstance(latent, numbers.Integral) and 0 <= int(latent) < latent_count):
        raise LatentIndexError(f"There is no latent {latent}.", f"Pass an index from 0 to {latent_count - 1}.")


@dataclass(frozen=True)
class LatentIndexer:
    """Converts between `(layer, index)` pairs and flat indices, which are the columns of the output of `encode`."""

    latents_by_layer: Mapping[int | str, range]
    """The flat indices of each layer, by its label, in ascending order."""

    @property
    def latent_count(self) -> int:
        return sum(map(len, self.latents_by_layer.values()))

    def to_flat_index(self, latent: Latent) -> int:
        """Return the flat index of `latent`. Raise LatentIndexError if there is no such latent."""
        if not isinstance(latent, tuple):
            check_latent_index(latent, self.latent_count)
            return int(latent)
        if len(latent) != 2 or latent[0] not in self.latents_by_layer:
            labels = ", ".join(map(repr, self.latents_by_layer))
            raise LatentIndexError(f"There is no latent {latent}.", f"Pass (layer, index), with a layer in: {labels}.")
        label, index = latent
        check_latent_index(index, len(self.latents_by_layer[label]))
        return self.latents_by_layer[label][index]

    def from_flat_index(self, flat_index: int) -> Latent:
        """Return `(layer, index)`, or `flat_index` itself if there is only one layer."""
        if len(self.latents_by_layer) == 1:
            return flat_index
        label = next(label for label, latents in self.latents_by_layer.items() if flat_index in latents)
        return label, flat_index - self.latents_by_layer[label].start
