"""A single SAE, a set or a cross-layer transcoder as a list of layers, each with one input and one output site.

The language model computes its sites one after another, so an intervention can use only one layer at a time.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from sae.codes import Codes
from sae.errors import UserError
from sae.lm.hook_points import split_block_site
from sae.models import SAE, CrossLayerTranscoder, SAESet
from sae.origin import SiteOrigin


@dataclass(frozen=True)
class Layer(ABC):
    """The latents that read one input site, and the computation of one output site."""

    index: int
    """The index of the layer's sites in `layout.inputs` and `layout.outputs`."""
    label: int | str
    """What the user calls the layer: its block index or, if that is ambiguous, its name in the set."""
    latents: range
    """The layer's columns in the output of the whole model's `encode`."""

    @abstractmethod
    def encode(self, x: Tensor) -> Codes:
        """Return the activations, [tokens, len(latents)], for the value `x` at the input site, [tokens, d_in]."""

    @abstractmethod
    def get_decoders(self) -> dict[int, Tensor]:
        """Map the index of each layer that writes to this layer's output to its weights, [its latents, d_out]."""

    @abstractmethod
    def compute_output(self, x: Tensor, codes_by_layer: dict[int, Codes]) -> Tensor:
        """Return the reconstruction, [tokens, d_out], and store what later layers need in `codes_by_layer`."""

    def compute_contribution(self, x: Tensor, codes_by_layer: Mapping[int, Codes]) -> Tensor:
        """Return the part of the reconstruction that is due to `codes_by_layer`, without bias or skip connection."""
        contributions = [
            _multiply_sparse(codes_by_layer[source], decoder)
            for source, decoder in self.get_decoders().items()
            if source in codes_by_layer
        ]
        return sum(contributions[1:], contributions[0])


@dataclass(frozen=True)
class IndependentLayer(Layer):
    """A single SAE or transcoder, or one member of a set."""

    sae: SAE

    def encode(self, x: Tensor) -> Codes:
        return self.sae.encode_sparse(x)

    def get_decoders(self) -> dict[int, Tensor]:
        return {self.index: self.sae.w_dec}

    def compute_output(self, x: Tensor, codes_by_layer: dict[int, Codes]) -> Tensor:
        return self.sae(x)

    def compute_contribution(self, x: Tensor, codes_by_layer: Mapping[int, Codes]) -> Tensor:
        return super().compute_contribution(x, codes_by_layer) * self.sae.compute_output_scale(x)


@dataclass(frozen=True)
class CrossLayer(Layer):
    """One layer of a cross-layer transcoder, whose output also depends on the latents of all earlier layers."""

    transcoder: CrossLayerTranscoder

    def encode(self, x: Tensor) -> Codes:
        z = self.transcoder.encode_layer(x, self.index)
        rows, indices = z.nonzero(as_tuple=True)
        offsets = torch.searchsorted(rows.contiguous(), torch.arange(len(z) + 1, device=z.device))
        return Codes(offsets, indices.contiguous(), z[rows, indices], z.shape)

    def get_decoders(self) -> dict[int, Tensor]:
        return {source: self.transcoder.get_decoder(source, self.index) for source in range(self.index + 1)}

    def compute_output(self, x: Tensor, codes_by_layer: dict[int, Codes]) -> Tensor:
        codes_by_layer[self.index] = self.encode(x)
        return self.compute_contribution(x, codes_by_layer) + self.transcoder.compute_layer_offset(x, self.index)


def split_layers(model: SAE | SAESet) -> list[Layer]:
    """Return the layers of `model`. Raise UserError for a crosscoder, whose latents read several sites."""
    if isinstance(model, CrossLayerTranscoder):
        return _split_cross_layer_transcoder(model)
    members = dict(model.items()) if isinstance(model, SAESet) else {"0": model}
    if any(len(member.layout.inputs) > 1 or len(member.layout.outputs) > 1 for member in members.values()):
        raise UserError(
            "This SAE spans several sites.", "Pass an autoencoder, a transcoder, a set or a cross-layer transcoder."
        )
    labels: Sequence[int | str] = _get_block_indices(model.origin_record.inputs) or list(members)
    layers: list[Layer] = []
    first_latent = 0
    for index, (label, member) in enumerate(zip(labels, members.values(), strict=False)):
        layers.append(IndependentLayer(index, label, range(first_latent, first_latent + member.latents), member))
        first_latent += member.latents
    return layers


def _split_cross_layer_transcoder(model: CrossLayerTranscoder) -> list[Layer]:
    labels = _get_block_indices(model.origin_record.inputs)
    if len(labels) != model.layer_count or labels != sorted(labels):
        raise UserError(
            "This cross-layer transcoder does not record one block for each layer, in ascending order.",
            "Set its model and sites in its `origin`.",
        )
    latents = range(model.latents)
    return [
        CrossLayer(index, label, latents[model.get_latent_slice(index)], model) for index, label in enumerate(labels)
    ]


def _get_block_indices(sites: Sequence[SiteOrigin]) -> list[int]:
    """Return the block index of each site, or an empty list unless they are all known and distinct."""
    block_sites = [split_block_site(str(site.site)) for site in sites]
    block_indices = [block_site[0] for block_site in block_sites if block_site is not None]
    return block_indices if len(set(block_indices)) == len(sites) else []


def _multiply_sparse(codes: Codes, weight: Tensor) -> Tensor:
    """Return `codes @ weight`, [rows, d_out]. Unlike the decoding kernels, this accepts a strided `weight`."""
    values = codes.values.to(weight.dtype)
    return nn.functional.embedding_bag(
        codes.indices, weight, codes.offsets, mode="sum", per_sample_weights=values, include_last_offset=True
    )
