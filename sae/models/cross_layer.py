"""The cross-layer transcoder (Ameisen et al., 2025), for the activation functions of JumpReLU, BatchTopK and L1.

    z_l     = activate((x_l - centre_l) @ get_encoder(l).T + b_enc_l)
    x_hat_t = sum over l <= t of z_l @ get_decoder(l, t) + b_dec_t    (+ (x_t - centre_t) @ get_skip(t).T)

Inputs, activations, outputs and all vectors hold the layers side by side. `sae.kernels.cross_layer` gives the layout
of the matrices. The decoder's norms are unconstrained, because a latent's output spans several of its rows.
"""

from collections.abc import Sequence
from typing import cast

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from sae.codes import Codes
from sae.errors import UserError
from sae.kernels.autograd import sparse_decode, sparse_encode
from sae.kernels.backend import SelectionBackend, get_inference_backend
from sae.kernels.cross_layer import CausalBlocks, CrossLayerBackend
from sae.kernels.latent_shard import UNSHARDED, BackendT, LatentShard
from sae.kernels.selection_rules import Above, SelectionRule
from sae.layout import Layout
from sae.models.base import SAE
from sae.models.batchtopk import BatchTopK
from sae.models.jumprelu import JumpReLU
from sae.models.l1 import L1

_ARCHITECTURES: dict[str, type["CrossLayerTranscoder"]] = {}


class CrossLayerTranscoder(SAE, name=None):
    """A latent reads the input of its own layer, and writes to the output of that layer and of every later one.

    A subclass also inherits from an architecture whose inference applies a threshold to each latent separately.

    Args:
        width: A `Layout` with one input and one target per layer.
        latents: The number of latents of all layers together. Latent `l * layer_latents + j` belongs to layer `l`.

    Attributes:
        w_enc: [latents, one layer's d_in].
        w_dec: [layers * (layers + 1) / 2 * layer_latents, one layer's d_out]. Only the causal blocks.
        w_skip: [d_out, one layer's d_in], or None. Each layer's skip connection stays within that layer.
    """

    HAS_UNIT_NORM_DECODER = False
    RECYCLE = 0.0
    UNTANGLE = 0.0

    def __init_subclass__(cls, name: str | None = None) -> None:
        """Register the subclass as the cross-layer version of the architecture `name`."""
        super().__init_subclass__()
        if name:
            cls.name = name
            _ARCHITECTURES[name] = cls

    @staticmethod
    @torch.no_grad()
    def from_layers(
        w_enc: Sequence[Tensor],
        b_enc: Sequence[Tensor],
        w_dec: Sequence[Tensor],
        b_dec: Sequence[Tensor],
        threshold: Sequence[Tensor] | None = None,
        w_skip: Sequence[Tensor] | None = None,
    ) -> "CrossLayerTranscoder":
        """Build a float32 transcoder from one tensor per layer `l` of `L`. Raise ValueError if their shapes disagree.

        Args:
            w_enc: Each [n, d_in].
            b_enc: Each [n].
            w_dec: Each [n, L - l, d_out], whose index `j` writes to layer `l + j`.
            b_dec: Each [d_out].
            threshold: Each [n], for JumpReLU. None gives a ReLU.
            w_skip: Each [d_out, d_in].
        """
        layer_count = len(w_enc)
        layer_latents, input_width = w_enc[0].shape
        output_width = w_dec[0].shape[-1]
        decoder_shapes = [(layer_latents, layer_count - layer, output_width) for layer in range(layer_count)]
        _check_shapes("w_dec", w_dec, decoder_shapes)
        stacked_tensors = {
            "w_enc": (w_enc, (layer_latents, input_width)),
            "b_enc": (b_enc, (layer_latents,)),
            "b_dec": (b_dec, (output_width,)),
            "threshold": (threshold, (layer_latents,)),
            "w_skip": (w_skip, (output_width, input_width)),
        }

        layout = Layout((input_width,) * layer_count, (output_width,) * layer_count)
        model_class = CrossLayerL1 if threshold is None else CrossLayerJumpReLU
        model = model_class(layout, layer_count * layer_latents, skip=w_skip is not None)
        for name, (tensors, shape) in stacked_tensors.items():
            if tensors is not None:
                _check_shapes(name, tensors, [shape] * layer_count)
                model.get_parameter(name).copy_(torch.cat(list(tensors)))
        for layer, decoder in enumerate(w_dec):
            for target_layer, block in enumerate(decoder.unbind(1), start=layer):
                model.get_decoder(layer, target_layer).copy_(block)
        return model

    @classmethod
    def get_weight_shapes(cls, layout: Layout, latents: int) -> dict[str, tuple[int, int]]:
        check_cross_layer_layout(layout)
        layer_count = len(layout.inputs)
        if latents % layer_count != 0:
            raise UserError(
                f"{latents:,} latents cannot be divided among {layer_count} layers.",
                f"Pass a multiple of {layer_count}.",
            )
        return {
            "w_enc": (latents, layout.inputs[0]),
            "w_dec": (CausalBlocks(layer_count, latents // layer_count).decoder_row_count, layout.targets[0]),
            "w_skip": (sum(layout.targets), layout.inputs[0]),
        }

    # One layer at a time

    @property
    def layer_count(self) -> int:
        return len(self.layout.inputs)

    @property
    def layer_latents(self) -> int:
        """The number of latents of one layer."""
        return self.latents // self.layer_count

    def get_latent_slice(self, layer: int) -> slice:
        """Return the range of the latents of `layer`, for `z`, `b_enc` and `floor()`."""
        self._check_layer(layer)
        return slice(layer * self.layer_latents, (layer + 1) * self.layer_latents)

    def get_encoder(self, layer: int) -> Tensor:
        """Return a view of the encoder of `layer`, [layer_latents, one layer's d_in]."""
        return self.w_enc[self.get_latent_slice(layer)]

    def get_decoder(self, layer: int, target_layer: int) -> Tensor:
        """Return a view of the block from `layer` to `target_layer`, [layer_latents, one layer's d_out]."""
        self._check_layer(target_layer)
        if layer > target_layer:
            raise UserError(
                f"Layer {layer} does not write to the earlier layer {target_layer}.", "Pass layer <= target_layer."
            )
        return self.w_dec[self._blocks.get_decoder_start(target_layer) :][self.get_latent_slice(layer)]

    def get_skip(self, layer: int) -> Tensor | None:
        """Return a view of the skip connection of `layer`, [one layer's d_out, one layer's d_in], if there is one."""
        self._check_layer(layer)
        return None if self.w_skip is None else self.w_skip.chunk(self.layer_count)[layer]

    def encode_layer(self, x: Tensor | ArrayLike, layer: int) -> Tensor:
        """Return the dense activations of `layer`, [..., layer_latents], for its input, [..., one layer's d_in]."""
        latents = self.get_latent_slice(layer)
        x = self._centre_layer_input(x, layer)
        pre_activations = nn.functional.linear(x, self.w_enc[latents], self.b_enc[latents])
        return pre_activations.masked_fill(pre_activations <= self.floor()[latents], 0)

    def decode_layer(self, z: Tensor | ArrayLike, layer: int) -> Tensor:
        """Return what the activations of `layer`, [..., layer_latents], add to that layer and to the later ones.

        Returns:
            [..., layer_count - layer, one layer's d_out], whose index `j` belongs to layer `layer + j`. No bias.
        """
        self._check_layer(layer)
        z = self._to_input_tensor(z, self.layer_latents, "codes")
        return torch.stack([z @ self.get_decoder(layer, target) for target in range(layer, self.layer_count)], -2)

    def compute_layer_offset(self, x: Tensor | ArrayLike, layer: int) -> Tensor:
        """Return the part of the output of `layer` that no latent writes: its bias and its skip connection."""
        w_skip = self.get_skip(layer)
        bias = self.b_dec.chunk(self.layer_count)[layer]
        return bias if w_skip is None else nn.functional.linear(self._centre_layer_input(x, layer), w_skip, bias)

    # Inspection

    @property
    def directions(self) -> Tensor:
        """Each latent's outputs side by side at unit norm, [latents, d_out], with zeros at the earlier layers."""
        directions = self.w_dec.new_zeros(self.latents, self.layer_count, self.w_dec.shape[1])
        for target_layer, rows in enumerate(self._blocks.split_decoder(self.w_dec.detach())):
            directions[: len(rows), target_layer] = rows
        return nn.functional.normalize(directions.flatten(1), dim=1, out=directions.flatten(1))

    def site_norms(self) -> Tensor:
        return self._compute_block_norms() * self.w_dec.new_tensor(self.gains[self.layer_count :])

    def compute_decoder_norms(self) -> Tensor:
        return self._compute_block_norms().norm(dim=1)

    def fold_decoder_norms(self) -> None:
        raise UserError(
            "The decoder of a cross-layer transcoder has no unit-norm form.", "Use its weights as they are."
        )

    # The structure of the matrices

    def get_weight_shard(self, name: str) -> LatentShard:
        return self._blocks.decoder_shard if name == "w_dec" else self.shard

    def wrap_backend(self, backend: BackendT) -> BackendT:
        return cast(BackendT, CrossLayerBackend(backend, self._blocks, self.w_dec))

    def select_for_training(self, backend: SelectionBackend, x: Tensor, w_enc: Tensor) -> Codes:
        return self.training_rule().select(self.wrap_backend(backend), x, w_enc, self.b_enc)

    def get_weight_row_indices(self, name: str, latent_indices: Tensor) -> Tensor:
        if name != "w_dec":
            return latent_indices
        target_layers = torch.arange(self.layer_count, device=latent_indices.device)
        row_indices = latent_indices[:, None] + self._blocks.get_decoder_start(target_layers)
        return row_indices[latent_indices[:, None] // self.layer_latents <= target_layers]

    def set_decoder_directions(self, latents: Tensor | slice, directions: Tensor) -> None:
        """Make each latent write `directions`, [count, one layer's d_out], to its own layer, and zero to the others."""
        assert isinstance(latents, Tensor)
        shard = self._blocks.decoder_shard
        _, local_indices = shard.get_local_indices(self.get_weight_row_indices("w_dec", latents))
        self.w_dec[local_indices] = 0
        own_layer_rows = latents + self._blocks.get_decoder_start(latents // self.layer_latents)
        shard.set_rows(self.w_dec, own_layer_rows, directions)

    def apply_skip(self, x: Tensor) -> Tensor:
        assert self.w_skip is not None
        w_skip = self.w_skip.to(x.dtype).unflatten(0, (self.layer_count, -1))
        return torch.einsum("...li,loi->...lo", x.unflatten(-1, (self.layer_count, -1)), w_skip).flatten(-2)

    def compute_skip_gradient(self, output_gradient: Tensor, x: Tensor) -> Tensor:
        layers = (self.layer_count, -1)
        return torch.einsum("blo,bli->loi", output_gradient.unflatten(1, layers), x.unflatten(1, layers)).flatten(0, 1)

    # Implementation

    @property
    def _blocks(self) -> CausalBlocks:
        return CausalBlocks(self.layer_count, self.layer_latents, self.shard)

    def _check_layer(self, layer: int) -> None:
        if not 0 <= layer < self.layer_count:
            raise UserError(f"This transcoder has no layer {layer}.", f"Pass a layer from 0 to {self.layer_count - 1}.")

    def _centre_layer_input(self, x: Tensor | ArrayLike, layer: int) -> Tensor:
        centre = self.centre.chunk(self.layer_count)[layer]
        return self._to_input_tensor(x, len(centre), "activations") - centre

    def _compute_block_norms(self) -> Tensor:
        """Return the norm of each latent's output at each layer, [latents, layers]."""
        row_norms = self._blocks.decoder_shard.whole(self.w_dec.norm(dim=1))
        norms_by_target = CausalBlocks(self.layer_count, self.layer_latents).split_decoder(row_norms)
        return torch.stack([nn.functional.pad(norms, (0, self.latents - len(norms))) for norms in norms_by_target], 1)

    def _select(self, x: Tensor, rule: SelectionRule) -> Codes:
        assert isinstance(rule, Above)

        def select_in_layer(layer_x: Tensor, weight: Tensor, bias: Tensor, threshold: Tensor) -> Codes:
            return sparse_encode(layer_x, weight, bias, Above(threshold))

        return self._blocks.select_threshold(select_in_layer, x, self.w_enc, self.b_enc, rule.floor)

    def _is_small_batch(self, row_count: int) -> bool:
        return False

    def _decode_codes(self, codes: Codes) -> Tensor:
        if self.shard is not UNSHARDED:
            return self.wrap_backend(get_inference_backend(self.w_dec)).decode(codes, self.w_dec, self.b_dec)
        # One call per target layer limits the dense matmuls of the backward pass to the causal blocks.
        outputs = []
        for rows, bias in zip(self._blocks.split_decoder(self.w_dec), self.b_dec.chunk(self.layer_count), strict=True):
            prefix = codes.filter(codes.indices < len(rows))
            prefix = Codes(prefix.offsets, prefix.indices, prefix.values, (codes.row_count, len(rows)))
            outputs.append(sparse_decode(prefix, rows, bias))
        return torch.cat(outputs, 1).view(*codes.shape[:-1], self.out_width)

    def _decode_dense(self, z: Tensor, input_shape: Sequence[int]) -> Tensor:
        outputs = [z[:, : len(rows)] @ rows for rows in self._blocks.split_decoder(self.w_dec)]
        return (torch.cat(outputs, 1) + self.b_dec).view(*input_shape[:-1], self.out_width)

    def _project_centre(self) -> Tensor:
        layers = zip(self._blocks.split_encoder(self.w_enc), self.centre.chunk(self.layer_count), strict=True)
        return torch.cat([rows @ centre for rows, centre in layers])

    def _fold_gains(self, input_gains: Tensor, output_gains: Tensor) -> None:
        input_gains = input_gains.view(self.layer_count, 1, -1)
        output_gains = output_gains.view(self.layer_count, 1, -1)
        for rows, gains in zip(self._blocks.split_encoder(self.w_enc.detach()), input_gains, strict=True):
            rows.mul_(gains)
        for rows, gains in zip(self._blocks.split_decoder(self.w_dec.detach()), output_gains, strict=True):
            rows.div_(gains)
        if self.w_skip is not None:
            self.w_skip.unflatten(0, (self.layer_count, -1)).mul_(input_gains).div_(output_gains.mT)


class CrossLayerJumpReLU(CrossLayerTranscoder, JumpReLU, name="jumprelu"):
    """One threshold per latent, and a penalty on the L0 of all layers together."""


class CrossLayerBatchTopK(CrossLayerTranscoder, BatchTopK, name="batchtopk"):
    """All layers compete for `l0` entries per row in training. Inference uses a fixed threshold, so it is causal."""


class CrossLayerL1(CrossLayerTranscoder, L1, name="l1"):
    """A ReLU, as in transcoders that other frameworks trained without thresholds."""

    TRAINABLE = False


def get_cross_layer_architecture(name: str) -> type[CrossLayerTranscoder]:
    """Return the cross-layer version of the architecture `name`, ignoring case. Raise UserError if there is none."""
    if name.lower() not in _ARCHITECTURES:
        raise UserError(f"{name} has no cross-layer version.", "Pass --arch jumprelu or --arch batchtopk.")
    return _ARCHITECTURES[name.lower()]


def check_cross_layer_layout(layout: Layout) -> None:
    """Raise `UserError` unless `layout` has as many targets as inputs, and all layers have the same widths."""
    if len(layout.inputs) != len(layout.targets) or len(set(zip(layout.inputs, layout.targets, strict=True))) != 1:
        raise UserError(
            f"A cross-layer transcoder needs one input and one target per layer, with the same widths in every layer, "
            f"but the widths are {layout}.",
            "Pass each layer's MLP input as --data and its MLP output as --target, in the order of the layers.",
        )


def _check_shapes(name: str, tensors: Sequence[Tensor], expected_shapes: Sequence[tuple[int, ...]]) -> None:
    shapes = [tuple(tensor.shape) for tensor in tensors]
    if shapes != list(expected_shapes):
        raise ValueError(f"the layers' {name} have shapes {shapes}, but {list(expected_shapes)} are expected")
