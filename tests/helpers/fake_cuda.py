"""Mocks that enforce a GPU's rules on a machine without one."""

import contextlib
import dataclasses

import numpy as np
import torch
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle, interpreter_builder

from sae.kernels.gpu.jit import TritonKernel


def find_tensors(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


def check_memory_accesses(monkeypatch):
    """Fail a kernel that accesses memory outside its arguments, or in which two programs write one address.

    Several programs may clear the same one-byte flag.
    """
    launch = TritonKernel.__call__
    load = interpreter_builder.create_masked_load
    store = interpreter_builder.create_masked_store
    address_ranges = []
    writer_by_address = {}

    def checked_launch(kernel, grid, *arguments, **options):
        arguments = [value.contiguous() if isinstance(value, torch.Tensor) else value for value in arguments]
        tensors = find_tensors(arguments)
        address_ranges[:] = [(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in tensors]
        writer_by_address.clear()
        with np.errstate(all="ignore"):
            launch(kernel, grid, *arguments, **options)

    def get_checked_addresses(pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if addresses.size:
            assert any(low <= addresses.min() and addresses.max() < high for low, high in address_ranges), "bounds"
        return addresses

    def checked_load(pointers, mask, *arguments, **options):
        get_checked_addresses(pointers, mask)
        return load(pointers, mask, *arguments, **options)

    def checked_store(pointers, value, mask, *arguments, **options):
        program = interpreter_builder.grid_idx
        for address in get_checked_addresses(pointers, mask).tolist():
            is_flag = pointers.data.size == 1 and value.data.itemsize == 1 and not value.data.any()
            writer = "clears flag" if is_flag else program
            assert writer_by_address.setdefault(address, writer) == writer, "data race"
        return store(pointers, value, mask, *arguments, **options)

    monkeypatch.setattr(TritonKernel, "__call__", checked_launch)
    monkeypatch.setattr(interpreter_builder, "create_masked_load", checked_load)
    monkeypatch.setattr(interpreter_builder, "create_masked_store", checked_store)


def emulate_bfloat16(monkeypatch):
    """The interpreter truncates to bfloat16, and multiplies its bit patterns as integers. Do both as a GPU does."""
    cast = interpreter_builder.cast_impl
    dot = interpreter_builder.create_dot

    def cast_with_rounding(source, dtype):
        dtypes = (source.dtype.scalar, dtype.scalar)
        if dtypes == (tl.bfloat16, tl.float32):
            return TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
        if dtypes == (tl.float32, tl.bfloat16):
            return TensorHandle(torch.tensor(source.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)
        return cast(source, dtype)

    def dot_in_float32(left, right, *arguments):
        return dot(cast_with_rounding(left, tl.float32), cast_with_rounding(right, tl.float32), *arguments)

    monkeypatch.setattr(interpreter_builder, "cast_impl", cast_with_rounding)
    monkeypatch.setattr(interpreter_builder, "create_dot", dot_in_float32)


def patch_language_once_per_launch(monkeypatch):
    """The interpreter patches `triton.language` again for every nested call, which takes most of its time."""
    patch_language = interpreter._patch_lang
    launch = interpreter.GridExecutor.__call__
    patched_modules = set()

    def patch_if_new(function):
        if function.__module__ in patched_modules:
            return None
        patched_modules.add(function.__module__)
        return patch_language(function)

    def launch_with_new_patches(*arguments, **options):
        patched_modules.clear()
        launch(*arguments, **options)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_if_new)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_with_new_patches)


def skip_unused_overflow_checks(monkeypatch):
    """The interpreter repeats each 32-bit operation in 64 bits, for an assertion that only `debug` enables."""
    options = interpreter_builder.options
    monkeypatch.setattr(interpreter_builder, "options", dataclasses.replace(options, sanitize_overflow=options.debug))


def cache_type_metadata(monkeypatch):
    """Compute each block type, shape and NumPy dtype once. The interpreter does so for every intermediate value."""
    initialize_tensor = tl.tensor.__init__
    initialize_block_type = tl.block_type.__init__
    get_numpy_dtype = interpreter._get_np_dtype
    tensor_attributes = {}
    block_type_attributes = {}
    numpy_dtypes = {}

    def initialize_cached_tensor(tensor, handle, tensor_type):
        if tensor_type.name not in tensor_attributes:
            initialize_tensor(tensor, None, tensor_type)
            tensor_attributes[tensor_type.name] = dict(vars(tensor))
        vars(tensor).update(tensor_attributes[tensor_type.name], handle=handle)

    def initialize_cached_block_type(block_type, element_type, shape):
        key = (element_type.name, *(getattr(size, "value", size) for size in shape))
        if key not in block_type_attributes:
            initialize_block_type(block_type, element_type, shape)
            block_type_attributes[key] = dict(vars(block_type))
        vars(block_type).update(block_type_attributes[key])

    def get_cached_numpy_dtype(dtype):
        if dtype.name not in numpy_dtypes:
            numpy_dtypes[dtype.name] = get_numpy_dtype(dtype)
        return numpy_dtypes[dtype.name]

    monkeypatch.setattr(tl.tensor, "__init__", initialize_cached_tensor)
    monkeypatch.setattr(tl.block_type, "__init__", initialize_cached_block_type)
    monkeypatch.setattr(interpreter, "_get_np_dtype", get_cached_numpy_dtype)


def run_last_programs_only(monkeypatch, count):
    """Make the interpreter skip all but the last `count` programs of each launch."""
    launch = TritonKernel.__call__
    set_grid_index = interpreter_builder.set_grid_idx

    def truncated_launch(kernel, grid, *arguments, **options):
        skipped = max(0, grid[0] - count)
        monkeypatch.setattr(interpreter_builder, "set_grid_idx", lambda x, y, z: set_grid_index(x + skipped, y, z))
        monkeypatch.setattr(interpreter_builder, "set_grid_dim", lambda *_: None)
        interpreter_builder.grid_dim = (*grid, 1, 1)[:3]
        launch(kernel, (grid[0] - skipped, *grid[1:]), *arguments, **options)

    monkeypatch.setattr(TritonKernel, "__call__", truncated_launch)


def reverse_program_order(monkeypatch):
    """Make the interpreter run the programs of each launch backwards. A GPU runs them in any order."""
    set_grid_index = interpreter_builder.set_grid_idx

    def set_reversed_index(x, y, z):
        set_grid_index(interpreter_builder.grid_dim[0] - 1 - x, y, z)

    monkeypatch.setattr(interpreter_builder, "set_grid_idx", set_reversed_index)


class FakeCudaGraph(TorchDispatchMode):
    """Enforces the rules of a CUDA graph.

    Capture changes no tensor and may not read a value. A replay runs none of the step's Python, and uses the same
    memory and the same scalars.
    """

    def __init__(self):
        super().__init__()
        self.calls = []
        self.saved_storages = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        synchronizes = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)
        if op is torch.ops.aten.index.Tensor:
            synchronizes = any(index.dtype == torch.bool for index in find_tensors(args[1]))
        assert not synchronizes and op is not torch.ops.aten.lift_fresh.default, f"{op} would wait for the host"
        return self.record_call(op, args, kwargs or {})

    def record_call(self, op, args, kwargs):
        with _disable_current_modes():
            for storage in (tensor.untyped_storage() for tensor in find_tensors(args, kwargs)):
                self.saved_storages.setdefault(storage.data_ptr(), (storage, storage.clone()))
            result = op(*args, **kwargs)
        self.calls.append((op, args, kwargs, result))
        return result

    @contextlib.contextmanager
    def capture(self, monkeypatch, **_):
        launch = TritonKernel.__call__
        with monkeypatch.context() as patch, self:
            patch.setattr(TritonKernel, "__call__", lambda *args, **kwargs: self.record_call(launch, args, kwargs))
            patch.setattr(torch.Tensor, "tolist", None)
            yield
        for storage, saved in self.saved_storages.values():
            storage.copy_(saved)

    @torch.no_grad()
    def replay(self):
        for op, args, kwargs, result in self.calls:
            outputs = find_tensors(op(*args, **kwargs))
            for captured, output in zip(find_tensors(result), outputs, strict=True):
                if captured.data_ptr() != output.data_ptr():
                    captured.data.copy_(output)


class FakeStreamOrEvent:
    """Does nothing: on the CPU every operation has completed when it returns."""

    def __init__(self, *_, **__):
        self.synchronize = self.record = self.wait_stream = lambda *_: None


def install_fake_cuda(monkeypatch):
    for name in ("Stream", "Event", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, FakeStreamOrEvent)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: None, raising=False)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", FakeCudaGraph)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, **options: graph.capture(monkeypatch, **options))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    empty = torch.empty
    monkeypatch.setattr(torch, "empty", lambda *size, pin_memory=False, **options: empty(*size, **options))
