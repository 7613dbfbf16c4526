"""Forward hooks that read or replace the value at a hook point."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from sae.errors import UserError
from sae.lm.hook_points import HookPoint

HookFunction = Callable[[Any], Tensor | None]
"""Receives the value at a hook point, and returns its replacement, or None to leave it unchanged."""


class StopForward(Exception):
    """Raised by a hook to skip the rest of a forward pass."""


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Put `model` in evaluation mode, and restore the previous mode of each submodule on exit."""
    previous_modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, was_training in previous_modes.items():
            module.training = was_training


def register_hook(model: nn.Module, hook_point: HookPoint, hook_fn: HookFunction) -> RemovableHandle:
    """Call `hook_fn` at `hook_point` in every forward pass. Use the handle in a `with` block to remove the hook."""
    module = model.get_submodule(hook_point.module)
    if hook_point.side == "normalised":
        return module.register_forward_pre_hook(partial(_hook_normalized_input, hook_fn))
    if hook_point.side == "input":
        return module.register_forward_pre_hook(partial(_hook_input, hook_fn), with_kwargs=True)
    return module.register_forward_hook(lambda _module, _args, output: _apply_hook(hook_fn, output))


@contextmanager
def register_indexed_hooks(
    model: nn.Module, hook_points: Sequence[HookPoint], hook_fn: Callable[[int, Any], None]
) -> Iterator[None]:
    """Within this context, call `hook_fn(index, value)` at each `hook_points[index]`."""
    with ExitStack() as handles:
        for index, hook_point in enumerate(hook_points):
            handles.enter_context(register_hook(model, hook_point, partial(hook_fn, index)))
        yield


def run_until_hook_points(
    model: nn.Module, hook_points: Sequence[HookPoint], /, *args: Any, **kwargs: Any
) -> list[Any]:
    """Call `model(*args, **kwargs)`, and stop as soon as every hook point has been reached.

    Returns:
        The value at each hook point, or None for one that the forward pass never reached.
    """
    values: dict[int, Any] = {}

    def store_value(index: int, value: Any) -> None:
        values[index] = value
        if len(values) == len(hook_points):
            raise StopForward
        if isinstance(value, Tensor):
            # The rest of the forward pass may modify the tensor in place.
            values[index] = value.clone()

    with register_indexed_hooks(model, hook_points, store_value), suppress(StopForward):
        model(*args, **kwargs)
    return [values.get(index) for index in range(len(hook_points))]


def _apply_hook(hook_fn: HookFunction, value: Any) -> Any:
    """Apply `hook_fn` to `value`, or to its first element if it is a tuple or a list."""
    if isinstance(value, tuple | list):
        return (_apply_hook(hook_fn, value[0]), *value[1:])
    replacement = hook_fn(value)
    return value if replacement is None else replacement


def _hook_input(
    hook_fn: HookFunction, _module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Apply `hook_fn` to the first positional argument, or to `hidden_states` if there is none."""
    if args:
        return _apply_hook(hook_fn, args), kwargs
    hidden_states = _apply_hook(hook_fn, kwargs.get("hidden_states"))
    if hidden_states is None:
        return args, kwargs
    return args, kwargs | {"hidden_states": hidden_states}


def _hook_normalized_input(hook_fn: HookFunction, norm: Any, args: tuple[Tensor, ...]) -> None:
    """Recompute the normalization without its gain and bias, because the module never exposes that tensor."""
    x = args[0].float()
    epsilon = getattr(norm, "variance_epsilon", None) or norm.eps
    normalize = nn.functional.layer_norm if isinstance(norm, nn.LayerNorm) else nn.functional.rms_norm
    replacement = hook_fn(normalize(x, x.shape[-1:], eps=epsilon))
    if replacement is not None:
        raise UserError(
            "A hook_normalized site is inside a normalization layer, so it can be read but not modified.",
            "Use an SAE that writes to another site.",
        )
