"""Count the launches and the bytes of one GPU step, as a CUDA graph would capture it. Needs no GPU.

python -m scripts.count_gpu_work --arch l1 --batch 512 --width 768 --latents 3072

The kernels run in Triton's interpreter, so keep the shape small. A PyTorch operation that is not a view counts as one
launch, although a few (top-k, sort) take several on a GPU. A launch moves each distinct byte that it reads or writes
once: repeated reads are assumed to hit the cache.
"""

import argparse
import json
import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from sae.config.schemas import TrainConfig
from sae.data.buffer import open_buffer
from sae.data.readers import open_data
from sae.data.synthetic.planted import generate_sparse_dataset
from sae.training.resolved_config import resolve_config
from sae.training.trainer import Trainer

ALLOCATIONS = ("empty", "empty_like", "new_empty", "empty_strided", "_unsafe_view")
"""Operations that launch nothing, although they are not views."""


class WorkCounter(TorchDispatchMode):
    """Records the name and the bytes of each PyTorch operation and Triton launch."""

    def __init__(self) -> None:
        super().__init__()
        self.launches: list[tuple[str, int]] = []
        self._addresses: dict[tuple[str, int], list[np.ndarray]] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = op(*args, **(kwargs or {}))
        name = op.overloadpacket.__name__
        if not op.is_view and name not in ALLOCATIONS:
            inputs = () if name.startswith("new_") or name.endswith("_like") else args
            tensors = [leaf for leaf in tree_leaves((inputs, result)) if isinstance(leaf, torch.Tensor)]
            self.launches.append((name, sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in tensors)))
        return result

    def wrap_access(self, kind: str, access: Callable, mask_position: int) -> Callable:
        """Return the interpreter's load or store function, extended to record the addresses that it touches."""

        def record_access(pointers: Any, *arguments: Any) -> Any:
            mask = np.broadcast_to(arguments[mask_position].data, pointers.data.shape).astype(bool)
            element_bytes = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
            self._addresses.setdefault((kind, element_bytes), []).append(pointers.data[mask])
            return access(pointers, *arguments)

        return record_access

    def wrap_launch(self, launch: Callable) -> Callable:
        """Return the interpreter's launch function, extended to record the launch."""

        def record_launch(executor: Any, *arguments: Any, **options: Any) -> None:
            self._addresses.clear()
            with _disable_current_modes(), np.errstate(all="ignore"):
                launch(executor, *arguments, **options)
            sizes = [size * len(np.unique(np.concatenate(arrays))) for (_, size), arrays in self._addresses.items()]
            self.launches.append((executor.fn.__name__, sum(sizes)))

        return record_launch


def count_work(function: Callable[[], object]) -> list[tuple[str, int]]:
    from triton.runtime.interpreter import GridExecutor, interpreter_builder

    counter = WorkCounter()
    with ExitStack() as stack:
        stack.enter_context(patch.object(GridExecutor, "__call__", counter.wrap_launch(GridExecutor.__call__)))
        for kind, mask_position in (("load", 0), ("store", 1)):
            name = f"create_masked_{kind}"
            access = counter.wrap_access(kind, getattr(interpreter_builder, name), mask_position)
            stack.enter_context(patch.object(interpreter_builder, name, access))
        with counter:
            function()
    return counter.launches


def count_step(config: TrainConfig, width: int) -> list[tuple[str, int]]:
    """Return the work of one step of a new run on synthetic activations."""
    from sae.kernels.gpu import TritonTrainingBackend
    from sae.training.cuda_graph import run_guarded_step

    assert config.batch and config.latents and config.l0
    activations, _ = generate_sparse_dataset(16 * config.batch, width, config.latents, round(config.l0))
    buffer = open_buffer(open_data(activations), None)
    device = torch.device("cpu")
    backend = TritonTrainingBackend(device)
    with patch("sae.training.step.get_training_backend", lambda _: backend):
        step = Trainer(buffer, resolve_config(config, buffer, device)).fused_step
    batch = activations[: config.batch].bfloat16()
    lr = torch.tensor(1e-3)
    saved_state = [tensor.clone() for tensor in step.get_rollback_tensors()]
    capacity = round(3 * config.l0 * config.batch)
    for length in (config.batch, config.latents):  # an eager step allocates these before a graph is captured
        backend._get_scratch_counts(length, device)
    return count_work(lambda: run_guarded_step(step, backend, capacity, batch, lr, saved_state))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--arch", nargs="+", default=["l1"])
    parser.add_argument("--batch", type=int, default=512)
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--latents", type=int, default=3072)
    parser.add_argument("--l0", type=int, default=32)
    args = parser.parse_args()

    os.environ["TRITON_INTERPRET"] = "1"
    from pytest import MonkeyPatch

    from tests.helpers.fake_cuda import emulate_bfloat16, patch_language_once_per_launch

    with MonkeyPatch.context() as monkeypatch:
        emulate_bfloat16(monkeypatch)
        patch_language_once_per_launch(monkeypatch)
        for arch in args.arch:
            config = TrainConfig(arch=arch, batch=args.batch, latents=args.latents, l0=args.l0)
            launches = count_step(config, args.width)
            total_bytes = sum(size for _, size in launches)
            print(json.dumps({"arch": arch, "launches": len(launches), "bytes": total_bytes, "each": launches}))


if __name__ == "__main__":
    main()
