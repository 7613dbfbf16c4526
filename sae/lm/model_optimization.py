"""What makes a language model cheaper to capture from: its precision, removal of unused blocks, and kernels."""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from sae.lm.hook_points import HookPoint

GELU_LINEAR_COEFFICIENT = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC_COEFFICIENT = 0.044715 * GELU_LINEAR_COEFFICIENT


class SigmoidGELU(nn.Module):
    """The tanh GELU, for inference on a CPU, where torch's tanh kernel takes twice as long as these five operations.

    x / 2 * (1 + tanh(u)) = x * sigmoid(2 * u), with u = sqrt(2 / pi) * (x + 0.044715 * x^3).
    """

    def forward(self, x: Tensor) -> Tensor:
        result = x * x
        result.mul_(GELU_CUBIC_COEFFICIENT).add_(GELU_LINEAR_COEFFICIENT).mul_(x)
        return result.sigmoid_().mul_(x)


def replace_tanh_gelu(model: nn.Module) -> None:
    """Replace each tanh GELU with `SigmoidGELU`. The model must be in float32, and no longer supports autograd."""
    from transformers.activations import GELUTanh

    for path, module in list(model.named_modules()):
        if isinstance(module, GELUTanh) or (isinstance(module, nn.GELU) and module.approximate == "tanh"):
            model.set_submodule(path, SigmoidGELU())


def resolve_model_dtype(requested_dtype: str | None, model_config: Any, device: torch.device, legacy: bool) -> str:
    """Return the dtype name for `load_model`. With `legacy`, the default is that of release 0.5."""
    if requested_dtype is not None:
        return requested_dtype
    if device.type == "cpu":
        return "float32"
    # float16 is as fast as bfloat16, and converting its weights would round them.
    if legacy or device.type != "cuda" or model_config.dtype == torch.float16:
        return "auto"
    return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "auto"


def remove_unused_blocks(model: Any, hook_points: Collection[HookPoint]) -> None:
    """Delete the blocks after the last one that has a hook point. Does nothing if a hook point is in no block.

    The config keeps its block count, because some models scale their residual stream by it.
    """
    for path, blocks in _find_block_lists(model).items():
        block_indices = [_get_block_index(path, hook_point) for hook_point in hook_points]
        if None not in block_indices:
            del blocks[max(index or 0 for index in block_indices) + 1 :]


def list_blocks_before(model: Any, hook_points: Collection[HookPoint]) -> list[nn.Module]:
    """Return the blocks that have finished before any of `hook_points` is reached, if those are all in blocks."""
    for path, blocks in _find_block_lists(model).items():
        block_counts = []
        for hook_point in hook_points:
            index = _get_block_index(path, hook_point)
            if index is not None:
                is_block_output = hook_point == HookPoint(f"{path}.{index}", "output")
                block_counts.append(index + is_block_output)
        if len(block_counts) == len(hook_points):
            return list(blocks)[: min(block_counts)]
    return []


def compile_blocks(model: Any, hook_points: Collection[HookPoint]) -> None:
    """Compile each block that has no hook point inside it. Identical blocks share their compiled code."""
    for path, blocks in _find_block_lists(model).items():
        for index, block in enumerate(blocks):
            if not any(hook_point.module.startswith(f"{path}.{index}.") for hook_point in hook_points):
                # Compiling `forward` leaves the block's own hooks outside the graph. The deterministic mode selects
                # kernels without timing them, so that a resumed run rounds identically.
                block.forward = torch.compile(block.forward, dynamic=True, options={"deterministic": True})


def _find_block_lists(model: nn.Module, prefix: str = "") -> dict[str, nn.ModuleList]:
    """Return the outermost module lists, by path."""
    block_lists = {}
    for name, child in model.named_children():
        if isinstance(child, nn.ModuleList):
            block_lists[prefix + name] = child
        else:
            block_lists |= _find_block_lists(child, f"{prefix}{name}.")
    return block_lists


def _get_block_index(list_path: str, hook_point: HookPoint) -> int | None:
    if not hook_point.module.startswith(f"{list_path}."):
        return None
    return int(hook_point.module.removeprefix(f"{list_path}.").partition(".")[0])
