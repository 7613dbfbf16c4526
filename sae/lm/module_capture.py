"""`sae.record`: activation capture from any `nn.Module`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from sae.errors import UserError, summarize_error
from sae.lm.hook_points import HookPoint, resolve_module_hook_point
from sae.lm.hooks import eval_mode, run_until_hook_points

MASK_KEY = "attention_mask"
SEQUENCE_LAYER_TYPES = (
    nn.MultiheadAttention,
    nn.RNNBase,
    nn.Transformer,
    nn.TransformerDecoder,
    nn.TransformerDecoderLayer,
    nn.TransformerEncoder,
    nn.TransformerEncoderLayer,
)


def record(
    module: nn.Module, site: int | str, inputs: Iterable[Any], *, skip_first: bool = False, axis: int | None = None
) -> Iterator[Tensor]:
    """Run `module` on each input as far as `site`, and yield the activations there.

    Args:
        module: Any module. It runs in evaluation mode, on the device of its parameters.
        site: A submodule path, with ":input" appended for its input. A Hugging Face model also accepts a block
            index or a TransformerLens name.
        inputs: Each is a tensor, a tuple of positional arguments, or a dict of keyword arguments. Positions at
            which an `attention_mask` argument is zero are omitted. Any other mask in a dict is an error.
        skip_first: Omit the first token of each sequence.
        axis: The feature axis. The default is the last, or the channels of `[batch, channels, height, width]`.

    Returns:
        An iterator with one `[rows, width]` tensor per input.
    """
    hook_point = resolve_module_hook_point(module, str(site))
    return (_record_batch(module, hook_point, batch, skip_first, axis) for batch in inputs)


@torch.no_grad()
def _record_batch(module: nn.Module, hook_point: HookPoint, batch: Any, skip_first: bool, axis: int | None) -> Tensor:
    device = next(module.parameters(), torch.empty(0)).device
    args, kwargs = _to_call_arguments(batch, device)
    attention_mask = _get_attention_mask(kwargs)
    value = _run_until_site(module, hook_point, args, kwargs, axis)

    input_values = (attention_mask, *args, *kwargs.values())
    input_tensors = [tensor for tensor in input_values if isinstance(tensor, Tensor) and tensor.ndim > 0]
    input_shape = input_tensors[0].shape if input_tensors else value.shape
    if value.ndim == 2 and len(input_shape) > 1 and len(value) == input_shape[:2].numel():
        # Some models flatten sequences and positions into one axis for their MLP.
        value = value.unflatten(0, input_shape[:2])
    elif value.ndim == 3:
        # Without a selection of positions, rows follow the input's order, so that those of two sites are aligned.
        selects_positions = attention_mask is not None or skip_first
        is_transposed = _is_declared_sequence_first(module, hook_point) if selects_positions else None
        if is_transposed is None:
            run_first_sample = partial(_run_first_sample, module, hook_point, args, kwargs, axis, input_shape[0])
            is_transposed = _is_batch_axis_second(value.shape, input_shape[0], run_first_sample)
        if is_transposed:
            value = rearrange(value, "position batch width -> batch position width")

    kept_mask = torch.ones(value.shape[:-1], dtype=torch.bool, device=value.device)
    if attention_mask is not None:
        if attention_mask.shape != kept_mask.shape:
            raise UserError(
                f"The site {hook_point.module!r} produced vectors for positions of shape {tuple(kept_mask.shape)}, "
                f"but attention_mask has shape {tuple(attention_mask.shape)}.",
                "Choose another site or axis.",
            )
        kept_mask = attention_mask.bool().to(value.device)
    if skip_first:
        if value.ndim != 3:
            raise UserError(
                f"The site {hook_point.module!r} has no first token: its value has shape {tuple(value.shape)}.",
                "Omit skip_first.",
            )
        # With left padding, the first token is not at position 0.
        kept_mask = kept_mask & (kept_mask.cumsum(-1) > 1)
    return value[kept_mask]


def _run_until_site(
    module: nn.Module, hook_point: HookPoint, args: list[Any], kwargs: dict[str, Any], axis: int | None
) -> Tensor:
    """Return the value at `hook_point`, with the feature axis last."""
    try:
        with eval_mode(module):
            [value] = run_until_hook_points(module, [hook_point], *args, **kwargs)
    except TypeError as error:
        raise UserError(
            f"The module does not accept this input: {summarize_error(error)}.", "Omit any labels from `inputs`."
        ) from error
    if not (isinstance(value, Tensor) and value.is_floating_point() and value.ndim > 1):
        raise UserError(f"The site {hook_point.module!r} produced no vectors on this input.", "Choose another site.")
    if axis is None:
        axis = 1 if value.ndim > 3 else -1
    return value.movedim(axis, -1)


def _run_first_sample(
    module: nn.Module, hook_point: HookPoint, args: list[Any], kwargs: dict[str, Any], axis: int | None, batch_size: int
) -> Tensor:
    """Like `_run_until_site`, with each batched argument reduced to its first sample."""

    def select_first_sample(value: Any) -> Any:
        return value[:1] if isinstance(value, Tensor) and value.shape[:1] == (batch_size,) else value

    sample_args = [select_first_sample(value) for value in args]
    sample_kwargs = {name: select_first_sample(value) for name, value in kwargs.items()}
    try:
        return _run_until_site(module, hook_point, sample_args, sample_kwargs, axis)
    except RuntimeError as error:
        raise UserError(
            f"The batch axis at the site {hook_point.module!r} is ambiguous: two axes have size {batch_size}, and the "
            f"module fails on a single sample ({summarize_error(error)}).",
            "Use a batch size that differs from the sequence length.",
        ) from error


def _is_declared_sequence_first(module: nn.Module, hook_point: HookPoint) -> bool | None:
    """Return whether the torch sequence layer around `hook_point` has `batch_first=False`. None if there is none."""
    path_components = hook_point.module.split(".")
    for depth in range(len(path_components), -1, -1):
        layer = module.get_submodule(".".join(path_components[:depth]))
        if isinstance(layer, SEQUENCE_LAYER_TYPES):
            return not all(getattr(submodule, "batch_first", True) for submodule in layer.modules())
    return None


def _is_batch_axis_second(value_shape: torch.Size, batch_size: int, run_first_sample: Callable[[], Tensor]) -> bool:
    """Return whether a value is [positions, batch, width], where `batch_size` is the input's first size."""
    if value_shape[0] == value_shape[1] == batch_size > 1:
        # Both axes have the batch's size, so find the one that follows the input.
        return len(run_first_sample()) > 1
    return value_shape[0] != batch_size and value_shape[1] == batch_size


def _get_attention_mask(kwargs: Mapping[str, Any]) -> Tensor | None:
    """Return the `attention_mask` argument. Raise UserError for another mask, whose padding would be recorded."""
    for name, value in kwargs.items():
        if name != MASK_KEY and name.lower().endswith(("mask", "masks")) and value is not None:
            raise UserError(
                f"An input has the key {name!r}, but only {MASK_KEY!r} selects the positions to record.",
                f"Wrap the module so that it takes {MASK_KEY}, which is zero at padding, and derives {name} itself.",
            )
    if kwargs.get(MASK_KEY) is None:
        return None
    attention_mask = torch.as_tensor(kwargs[MASK_KEY])
    if (attention_mask < 0).any():
        raise UserError(f"{MASK_KEY} has negative values.", "Pass a mask that is 1 at tokens and 0 at padding.")
    return attention_mask


def _to_call_arguments(batch: Any, device: torch.device) -> tuple[list[Any], dict[str, Any]]:
    """Convert one input to positional and keyword arguments, with their tensors on `device`."""

    def move_to_device(value: Any) -> Any:
        return value.to(device) if isinstance(value, Tensor) else value

    if isinstance(batch, Mapping) and batch:
        return [], {name: move_to_device(value) for name, value in batch.items()}
    if isinstance(batch, tuple | list):
        return [move_to_device(value) for value in batch], {}
    return [move_to_device(batch)], {}
