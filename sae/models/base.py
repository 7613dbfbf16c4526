"""`SAE`, the base class of every architecture, used for both training and inference.

Shapes: `d_in` is `SAE.width`, `d_out` is `SAE.out_width`, and `nnz` is the number of entries in a `Codes`.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, TypeVar, cast

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from sae.codes import Codes
from sae.errors import UserError
from sae.kernels.autograd import sparse_decode, sparse_encode
from sae.kernels.backend import SelectionBackend
from sae.kernels.latent_shard import UNSHARDED, BackendT, LatentShard
from sae.kernels.reference import is_small_matmul
from sae.kernels.selection_rules import Above, SelectionRule, Top
from sae.layout import Layout
from sae.models.registry import MissingName, Registry
from sae.models.row_norms import normalize_rows
from sae.models.terms import Terms
from sae.origin import Origin
from sae.utils.tensors import allocate_zeros

ARCHITECTURES: Registry[type["SAE"]] = Registry()
"""Every subclass of `SAE` that has a name."""

WEIGHT_MATRIX_NAMES = ("w_enc", "w_dec")
"""The parameters with one row per latent, which distributed training shards."""

# threshold_backward(z, margins, 0) equals where(margins > 0, z, 0), but is vectorized on the CPU.
_threshold_backward = torch.ops.aten.threshold_backward.default
_ELEMENTWISE_ACTIVATIONS: set[Callable[..., Codes]] = set()

ActivationMethod = TypeVar("ActivationMethod", bound=Callable[..., Codes])


def elementwise(activate: ActivationMethod) -> ActivationMethod:
    """Mark an `activate` method whose result for an entry does not depend on the other entries.

    Small batches then take the dense path, which applies it to all pre-activations and masks the result.
    """
    _ELEMENTWISE_ACTIVATIONS.add(activate)
    return activate


class SAE(nn.Module):
    """A sparse autoencoder, transcoder or crosscoder.

        pre   = (x - centre) @ w_enc.T + b_enc
        z     = activate(pre) at the entries that rule() selects, and 0 elsewhere
        x_hat = z @ w_dec + b_dec                 (+ (x - centre) @ w_skip.T with a skip connection)

    The default activation is a ReLU. An architecture overrides the hooks from `floor` to `shift_encoder_bias`. They
    are plain PyTorch on the selected entries, and autograd differentiates them. docs/extending.md has an example.

    Args:
        width: `d_in`, or a `Layout` for a transcoder or crosscoder.
        latents: The number of latents, `d_sae`.
        skip: Whether to add a linear skip connection.
        **options: Overrides of `OPTIONS`.

    Attributes:
        w_enc: [latents, d_in].
        b_enc: [latents].
        w_dec: [latents, d_out].
        b_dec: [d_out].
        w_skip: [d_out, d_in], or None.
        centre: [d_in]. Not folded into `b_enc`, which would lose precision when the data's mean is much larger than
            its standard deviation.
        tied_gains: [d_in], or None. Tied weights cannot absorb the scaling of massive dimensions, so a tied SAE that
            was trained with it encodes `(x - centre) * tied_gains` with the weights `w_dec * tied_gains`.
    """

    name: ClassVar[str] = cast(str, MissingName())
    """The architecture's name in `--arch` and in SAE files."""
    OPTIONS: ClassVar[dict[str, Any]] = {}
    """The architecture's options and their defaults. The key "auxk" enables the AuxK loss."""
    HAS_FIXED_L0: ClassVar[bool] = False
    """Whether the architecture enforces L0 itself, without a sparsity penalty. Derived: `OPTIONS` has the key "l0"."""
    IN_ACTIVATION_UNITS: ClassVar[tuple[str, ...]] = ()
    """The names of additional parameters and buffers that scale with the data, as `b_enc` does."""
    START_COEFFICIENT: ClassVar[float] = 2.0
    """The sparsity controller's initial coefficient."""
    LR_SHARE: ClassVar[float] = 1.0
    """A multiplier on the default learning rate."""
    OPTIMIZER: ClassVar[str] = "rowwise"
    """The default of the `optimizer` setting."""
    RECYCLE: ClassVar[float] = 0.03
    """The default of the `recycle` setting."""
    UNTANGLE: ClassVar[float] = 10.0
    """The default of the `untangle` setting."""
    TIED: ClassVar[bool] = False
    """Whether the weights are tied: `w_enc` is `w_dec`, and `b_enc` is zero."""
    TRAINABLE: ClassVar[bool] = True
    """False for architectures that support only inference."""
    HAS_UNIT_NORM_DECODER: ClassVar[bool] = True
    """Whether training keeps the rows of `w_dec` at unit norm."""

    centre: Tensor
    tied_gains: Tensor | None
    shard: LatentShard = UNSHARDED
    """The rows of `w_enc` and `w_dec` that this process holds: all of them, except during distributed training."""

    def __init_subclass__(cls, name: str | None = None) -> None:
        """Register the subclass as the architecture `name`. An abstract base class omits it."""
        super().__init_subclass__()
        cls.HAS_FIXED_L0 = "l0" in cls.OPTIONS
        if name:
            cls.name = name.lower()
            ARCHITECTURES[cls.name] = cls
        else:
            cls.name = cast(str, MissingName())

    def __init__(self, width: int | Layout, latents: int, *, skip: bool = False, **options: Any) -> None:
        super().__init__()
        self.options = self._validate_options(latents, options)
        self.layout = width if isinstance(width, Layout) else Layout((width,))
        self.width = sum(self.layout.inputs)
        self.out_width = sum(self.layout.outputs)
        self.latents = latents

        shapes = self.get_weight_shapes(self.layout, latents)
        if self.TIED:
            self.register_buffer("b_enc", torch.zeros(latents), persistent=False)
        else:
            self.w_enc = nn.Parameter(allocate_zeros(*shapes["w_enc"]))
            self.b_enc = nn.Parameter(torch.zeros(latents))
        self.w_dec = nn.Parameter(allocate_zeros(*shapes["w_dec"]))
        self.b_dec = nn.Parameter(torch.zeros(self.out_width))
        self.w_skip = nn.Parameter(torch.zeros(shapes["w_skip"])) if skip else None
        self.register_buffer("centre", torch.zeros(self.width))
        self.register_buffer("tied_gains", None)

        self.gains = [1.0] * len(self.layout.sites)
        """Each site's normalization scale in training, relative to the first site's. The weights include it."""
        self.coefficient: float | None = None
        """The sparsity coefficient at the end of training."""
        self.trained_l0: float | None = None
        """The target L0 of training."""
        self.origin_record = Origin()
        """The model and sites that produced the training data, where known."""
        self.row_norm: str | None = None
        """The per-row input normalization: one of `ROW_NORMS`, or None. Only imported SAEs have one."""

    @classmethod
    def resolve_options(cls, latents: int, options: dict[str, Any]) -> dict[str, Any]:
        """Validate `options`, and return them with the defaults that depend on `latents` filled in."""
        return options

    # Hooks for architectures

    def floor(self) -> Tensor:
        """Return each latent's selection threshold on its pre-activation, [latents]."""
        return torch.zeros_like(self.b_enc)

    def rule(self) -> SelectionRule:
        """Return the rule that selects entries at inference."""
        return Above(self.floor())

    @elementwise
    def activate(self, selected: Codes) -> Codes:
        """Apply the activation function: return the entries of `selected`, with `z` in place of `pre`."""
        return selected

    def penalty(self, codes: Codes) -> Tensor | None:
        """Return each entry's sparsity loss, [nnz], before multiplication by the coefficient."""
        return None

    def training_rule(self) -> SelectionRule:
        """Return the rule that selects entries in training."""
        return self.rule()

    def terms(self, selected: Codes) -> Terms:
        """Return the loss terms, given the pre-activations that `training_rule` selected."""
        codes = self.activate(selected)
        return Terms(codes.values, self.penalty(codes))

    def start(self, latents: Tensor | slice, scores: Tensor) -> None:
        """Initialize latents so that each fires where `x @ w_enc.T` exceeds its score.

        Args:
            latents: The indices of resampled latents, or a slice of all latents at the start of a run.
            scores: One value for each of those latents.
        """
        self.b_enc[latents] = self.floor()[latents] - scores

    def constrain(self) -> None:
        """Project the parameters onto their constraints, in place. Called after each optimizer step.

        Do not write to a weight matrix through `.data` or NumPy. That bypasses the tensor's version counter, from which
        the CPU backend learns that its cached int8 copy of the encoder is stale.
        """

    def shift_encoder_bias(self, shift: Tensor) -> None:
        """Change the biases to compensate for a decrease of `x @ w_enc.T` by `shift`, [latents]."""
        self.b_enc.add_(shift)

    # Inference

    def forward(self, x: Tensor | ArrayLike) -> Tensor:
        """Return the output `x_hat`, [..., d_out], for `x`, [..., d_in]."""
        x = self._to_input_tensor(x, self.width, "activations")
        z = self._try_encode_dense(x)
        if z is None:
            _, x_hat = self.run(x)
            return x_hat
        return self._postprocess_output(x, self._decode_dense(z, x.shape))

    def run(self, x: Tensor | ArrayLike) -> tuple[Codes, Tensor]:
        """Return the sparse activations and the output, [..., d_out], for `x`, [..., d_in]."""
        x = self._to_input_tensor(x, self.width, "activations")
        codes = self.encode_sparse(x)
        return codes, self._postprocess_output(x, self._decode_codes(codes))

    def encode(self, x: Tensor | ArrayLike) -> Tensor:
        """Return the dense activations `z`, [..., latents], for `x`, [..., d_in]."""
        x = self._to_input_tensor(x, self.width, "activations")
        z = self._try_encode_dense(x)
        if z is None:
            return self.encode_sparse(x).to_dense()
        return z.view(*x.shape[:-1], self.latents)

    def encode_sparse(self, x: Tensor | ArrayLike) -> Codes:
        """Return the nonzero activations for `x`, [..., d_in], without allocating the dense array."""
        x = self._to_input_tensor(x, self.width, "activations")
        selected = self._select(self._preprocess_input(x), self.rule())
        codes = self.activate(selected)
        if codes is not selected and not codes.values.all():
            codes = codes.filter(codes.values != 0)
        return replace(codes, shape=(*x.shape[:-1], self.latents))

    def decode(self, z: Codes | Tensor | ArrayLike) -> Tensor:
        """Return `z @ w_dec + b_dec`, [..., d_out], for dense or sparse `z`, [..., latents].

        The skip connection and the inverse of `row_norm` depend on the input, so they are not applied.
        """
        if not isinstance(z, Codes):
            z = self._to_input_tensor(z, self.latents, "codes")
            return self._decode_dense(z.reshape(-1, self.latents), z.shape)
        z.validate(self.latents)
        return self._decode_codes(z.with_values(z.values.to(self.w_dec.dtype)))

    def compute_output_scale(self, x: Tensor) -> Tensor | float:
        """Return the factor between `decode` and the output: [..., 1] if `row_norm` is inverted, and otherwise 1."""
        if self.row_norm and not self.layout.is_transcoder:
            return normalize_rows(self.row_norm, x.to(self.w_dec)).scale
        return 1.0

    def apply_tied_gains(self, vectors: Tensor) -> Tensor:
        """Return `vectors`, [..., d_in], multiplied by `tied_gains` if there are any."""
        return vectors if self.tied_gains is None else vectors * self.tied_gains

    # Inspection

    @property
    def origin(self) -> dict[str, Any]:
        """`origin_record` as a read-only dictionary. Assign a dictionary to replace the record."""
        return self.origin_record.to_read_only_dict()

    @origin.setter
    def origin(self, origin: Mapping[str, Any]) -> None:
        self.origin_record = Origin.from_dict(origin)

    @property
    def directions(self) -> Tensor:
        """The rows of `w_dec` at unit norm, [latents, d_out], detached."""
        return nn.functional.normalize(self.w_dec.detach(), dim=1)

    def site_norms(self) -> Tensor:
        """Return each latent's decoder norm at each output site, [latents, sites], with the sites at equal scale."""
        site_decoders = self.w_dec.split(self.layout.outputs, 1)
        output_gains = self.gains[-len(self.layout.outputs) :]
        norms = [decoder.norm(dim=1) * gain for decoder, gain in zip(site_decoders, output_gains, strict=True)]
        return self.shard.whole(torch.stack(norms, 1))

    def compute_decoder_norms(self) -> Tensor:
        """Return the norm of each latent's whole output, [latents]."""
        return self.shard.whole(self.w_dec.norm(dim=1))

    def extra_repr(self) -> str:
        fields = {"width": self.layout, "latents": self.latents} | self.options
        return ", ".join(f"{name}={value}" for name, value in fields.items())

    # The structure of the matrices, which is block-sparse in a `CrossLayerTranscoder`

    @classmethod
    def get_weight_shapes(cls, layout: Layout, latents: int) -> dict[str, tuple[int, int]]:
        """Return the unsharded shapes of `w_enc`, `w_dec` and `w_skip`."""
        input_width = sum(layout.inputs)
        output_width = sum(layout.outputs)
        return {
            "w_enc": (latents, input_width),
            "w_dec": (latents, output_width),
            "w_skip": (output_width, input_width),
        }

    @property
    def layer_count(self) -> int:
        """The number of layers among which the latents are divided."""
        return 1

    def get_weight_shard(self, name: str) -> LatentShard:
        """Return the sharding of the rows of the matrix `name`, one of `WEIGHT_MATRIX_NAMES`."""
        return self.shard

    def get_weight_row_indices(self, name: str, latent_indices: Tensor) -> Tensor:
        """Return the rows of the unsharded matrix `name` that belong to the given latents."""
        return latent_indices

    def set_decoder_directions(self, latents: Tensor | slice, directions: Tensor) -> None:
        """Assign the decoder rows of some latents, with the arguments of `LatentShard.set_rows`."""
        self.shard.set_rows(self.w_dec, latents, directions)

    def wrap_backend(self, backend: BackendT) -> BackendT:
        """Return a backend that takes this SAE's matrices as they are stored on this rank."""
        return self.shard.wrap_backend(backend)

    def select_for_training(self, backend: SelectionBackend, x: Tensor, w_enc: Tensor) -> Codes:
        """Apply `training_rule` to normalized `x`, [batch, d_in], with `w_enc` in the backend's compute type."""
        return self.shard.select(self.training_rule(), backend, x, w_enc, self.b_enc)

    def apply_skip(self, x: Tensor) -> Tensor:
        """Return the skip connection's output, [..., d_out], for centred `x`, in the type of `x`."""
        assert self.w_skip is not None
        return x @ self.w_skip.to(x.dtype).T

    def compute_skip_gradient(self, output_gradient: Tensor, x: Tensor) -> Tensor:
        """Return the gradient of `w_skip`, given that of the output, [batch, d_out], and `x`, [batch, d_in]."""
        return output_gradient.T @ x

    # Reparameterization

    @torch.no_grad()
    def fold_input_normalization(self, centre: Tensor, scale: float | Sequence[float]) -> None:
        """Convert an SAE of `(row - centre) * scale` into the equivalent SAE of `row`, in place.

        Afterwards `z` is in the units of the first site.

        Args:
            centre: [sum(layout.sites)].
            scale: One value per site, or a number if there is one site.
        """
        site_scales = list(scale) if isinstance(scale, Sequence) else [scale]
        latent_scale = site_scales[0]
        relative_scales = [site_scale / latent_scale for site_scale in site_scales]
        self.gains = [gain * relative_scale for gain, relative_scale in zip(self.gains, relative_scales, strict=True)]

        column_scales = self.layout.expand_to_columns(site_scales).float().to(centre)
        input_scale, output_scale = self.layout.split(column_scales)
        input_centre, output_centre = self.layout.split(centre)
        self.centre.div_(input_scale).add_(input_centre)
        self.b_dec.div_(output_scale).add_(output_centre)
        # These are exactly 1 if all sites have the same scale, so the weight matrices are then unchanged.
        input_gains, output_gains = self.layout.split(self.layout.expand_to_columns(relative_scales).float().to(centre))
        self._fold_gains(input_gains, output_gains)
        for tensor in self._get_activation_unit_tensors():
            tensor.div_(latent_scale)

    @torch.no_grad()
    def fold_column_gains(self, column_gains: Tensor) -> None:
        """Convert an SAE of `row * column_gains`, [sum(layout.sites)], into the equivalent SAE of `row`, in place.

        `z` is unchanged, so the decoder rows lose their unit norm. Restoring it would change what top-k selects.
        """
        if (column_gains == 1).all():
            return
        input_gains, output_gains = self.layout.split(column_gains.to(self.centre))
        self.centre.div_(input_gains)
        self.b_dec.div_(output_gains)
        self._fold_gains(input_gains, output_gains)
        if self.TIED:
            self.tied_gains = self.apply_tied_gains(input_gains).clone()

    @torch.no_grad()
    def fold_centre(self) -> None:
        """Move `centre` into the biases and set it to zero, in place. A tied SAE has no encoder bias to change."""
        if not self.TIED:
            self.shift_encoder_bias(-self.shard.whole(self._project_centre()))
        if self.w_skip is not None:
            self.b_dec.sub_(self.apply_skip(self.centre))
        self.centre.zero_()

    @torch.no_grad()
    def fold_decoder_norms(self) -> None:
        """Scale the rows of `w_dec` to unit norm and multiply the encoder by their former norms, in place.

        The output is unchanged, unless the selection compares different latents' values, as top-k does.
        """
        local_norms = self.w_dec.norm(dim=1, keepdim=True)
        self.w_dec.div_(local_norms)
        # A zero row has no direction. Any unit vector is equivalent, because its encoder row becomes zero.
        self.w_dec.masked_fill_(local_norms == 0, self.out_width**-0.5)
        if not self.TIED:
            self.w_enc.mul_(local_norms)
        norms = self.shard.whole(local_norms[:, 0])
        for tensor in self._get_activation_unit_tensors():
            is_per_latent = tensor.ndim > 0
            tensor.mul_(norms if is_per_latent else norms.mean())

    # Implementation

    def _validate_options(self, latents: int, options: dict[str, Any]) -> dict[str, Any]:
        """Return all options after a JSON round trip, so that they equal those of the saved and reloaded SAE."""
        unknown_names = options.keys() - self.OPTIONS.keys()
        if unknown_names:
            raise UserError(
                f"The architecture {self.name} has no option {min(unknown_names)!r}.",
                f"Its options are: {', '.join(self.OPTIONS) or 'none'}.",
            )
        try:
            return dict(json.loads(json.dumps(self.resolve_options(latents, self.OPTIONS | options))))
        except TypeError as error:
            raise UserError(
                f"The options of {self.name} cannot be saved: {error}.", "Use JSON-serializable values."
            ) from error

    def _select(self, x: Tensor, rule: SelectionRule) -> Codes:
        return sparse_encode(x, self.apply_tied_gains(self.w_enc), self.b_enc, rule, self.shard)

    def _project_centre(self) -> Tensor:
        """Return what `centre` subtracts from the pre-activation of each of this rank's latents."""
        return self.w_enc @ self.centre

    def _fold_gains(self, input_gains: Tensor, output_gains: Tensor) -> None:
        """Multiply the matrices' input columns by `input_gains`, and divide their outputs by `output_gains`."""
        if not self.TIED:
            self.w_enc.mul_(input_gains)
        self.w_dec.div_(output_gains)
        if self.w_skip is not None:
            self.w_skip.mul_(input_gains).div_(output_gains[:, None])

    def _get_activation_unit_tensors(self) -> list[Tensor]:
        return [getattr(self, name) for name in ("b_enc", *self.IN_ACTIVATION_UNITS)]

    def _to_input_tensor(self, array: Tensor | ArrayLike, expected_width: int, description: str) -> Tensor:
        """Convert `array` to the dtype and device of the weights, and check its last dimension."""
        weight = self.w_dec
        tensor = torch.as_tensor(array, dtype=weight.dtype, device=weight.device)
        if tensor.shape[-1:] != (expected_width,):
            raise UserError(
                f"This SAE takes {description} of width {expected_width}, but these have shape {tuple(tensor.shape)}.",
                f"Use {description} from the model and site that it was trained on.",
            )
        return tensor

    def _preprocess_input(self, x: Tensor) -> Tensor:
        """Apply `row_norm`, flatten to [batch, d_in] and subtract `centre`."""
        if self.row_norm:
            x = normalize_rows(self.row_norm, x).rows
        if x.ndim != 2:
            x = x.reshape(-1, self.width)
        return self.apply_tied_gains(x - self.centre)

    def _postprocess_output(self, x: Tensor, x_hat: Tensor) -> Tensor:
        """Invert `row_norm` (a transcoder's target was never normalized) and add the skip connection."""
        if self.row_norm and not self.layout.is_transcoder:
            normalized = normalize_rows(self.row_norm, x)
            x_hat = x_hat * normalized.scale + normalized.shift
        if self.w_skip is not None:
            x_hat = x_hat + self.apply_skip(x - self.centre)
        return x_hat

    def _decode_codes(self, codes: Codes) -> Tensor:
        # A small batch takes the same path as in `forward`, so that the results are bit-identical.
        if self._is_small_batch(codes.row_count):
            return self._decode_dense(codes.to_dense().view(-1, self.latents), codes.shape)
        x_hat = sparse_decode(codes, self.w_dec, self.b_dec, self.shard)
        return x_hat.view(*codes.shape[:-1], self.out_width)

    # The dense path, for batches so small that the call overhead of the sparse kernels would dominate

    def _is_small_batch(self, row_count: int) -> bool:
        return (
            is_small_matmul(row_count, self.w_enc)
            and self.shard is UNSHARDED
            and not torch.is_autocast_enabled(self.w_enc.device.type)
        )

    def _try_encode_dense(self, x: Tensor) -> Tensor | None:
        """Return `z`, [batch, latents], or None if the batch is large or an override requires the sparse path."""
        if not self._is_small_batch(x.numel() // self.width) or self.tied_gains is not None:
            return None
        overrides = self._find_encoder_overrides()
        if not overrides:
            return nn.functional.linear(self._preprocess_input(x), self.w_enc, self.b_enc).relu_()
        if "encode_sparse" in overrides or "run" in overrides:
            return None
        if "activate" in overrides and overrides["activate"] not in _ELEMENTWISE_ACTIVATIONS:
            return None
        rule = self.rule()
        if not isinstance(rule, (Above, Top)):
            return None

        pre_activations = nn.functional.linear(self._preprocess_input(x), self.w_enc, self.b_enc)
        z = pre_activations
        if "activate" in overrides:
            z = self.activate(Codes.from_dense(pre_activations)).values.view_as(pre_activations)
        return _threshold_backward(z, rule.compute_margins(pre_activations), 0)

    def _find_encoder_overrides(self) -> dict[str, Any]:
        """Map the name of each encoder method that a subclass or this instance overrides to its function."""
        overrides = {}
        for name, default_function in _DEFAULT_ENCODER_METHODS.items():
            function = getattr(getattr(self, name), "__func__", None)
            if function is not default_function:
                overrides[name] = function
        return overrides

    def _decode_dense(self, z: Tensor, input_shape: Sequence[int]) -> Tensor:
        """Decode `z`, [batch, latents], and restore the leading dimensions of `input_shape`."""
        x_hat = torch.addmm(self.b_dec, z, self.w_dec)
        if len(input_shape) == 2:
            return x_hat
        return x_hat.view(*input_shape[:-1], self.out_width)


_DEFAULT_ENCODER_METHODS = {name: getattr(SAE, name) for name in ("encode_sparse", "run", "activate", "rule", "floor")}
"""If none of these is overridden, the encoder is a plain ReLU."""
