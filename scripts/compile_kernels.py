"""Compile the GPU kernels as training and inference launch them, and print each one's resource usage. Needs no GPU.

python scripts/compile_kernels.py 90 768 24576
"""

import argparse
import json
import re
import subprocess
import tempfile
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from sae.data.synthetic import sampler_triton
from sae.data.synthetic.sampler_parameters import FACTOR_DRAW
from sae.data.synthetic.world import World
from sae.kernels.counters import ControllerParameters, StepCounters
from sae.kernels.gpu import TritonInferenceBackend, TritonTrainingBackend
from sae.kernels.gpu.cosine_penalty import apply_cosine_penalty
from sae.kernels.gpu.jit import WARP_SIZE, TritonKernel
from sae.kernels.gpu.snapshot import copy_if_enabled
from sae.kernels.optimizer import Adam, FactoredGradient, RowwiseRMSprop

ROW_COUNT = 128
TOP_K = 32
PURSUIT_CANDIDATE_COUNT = 4 * TOP_K
NONZERO_CAPACITY = 1024


def launch_backend_kernels(width: int, latent_count: int) -> None:
    """Call every operation of both backends. No kernel runs, so only the dtypes and shapes of the results are valid."""
    x = torch.zeros(ROW_COUNT, width)
    weight = torch.zeros(latent_count, width)
    bias = torch.zeros(latent_count)
    decoder_bias = torch.zeros(width)
    k = min(TOP_K, latent_count)
    optimizer = Adam(weight, torch.bfloat16)
    training = TritonTrainingBackend(x.device)
    inference = TritonInferenceBackend()

    with training.use_fixed_capacity(NONZERO_CAPACITY):
        scalar = torch.zeros(())
        normalizer = SimpleNamespace(
            centre=x[0], scale=x[0], outlier_norm=scalar, reference_norm=scalar, input_transform=None
        )
        training.normalize_batch(x.bfloat16(), normalizer, scalar.long())
        codes = training.select_threshold(x, optimizer.compute_weight, bias, bias)
        error = training.compute_residual(codes, optimizer.compute_weight, decoder_bias, x)
        for matrix_optimizer in (optimizer, RowwiseRMSprop(weight, torch.bfloat16)):
            for unit_norm, dense_gradient in ((False, None), (True, weight)):
                gradient = FactoredGradient(codes, [(codes.values, x.bfloat16())], dense_gradient)
                training.apply_factored_gradient(matrix_optimizer, gradient, 1.0, unit_norm)
        apply_cosine_penalty(matrix_optimizer, codes.indices, codes, weight, 0.05, 4, 1.0, training.step_enabled)
        counters = StepCounters(scalar, scalar, bias, bias, bias, bias.long(), bias.bool())
        firing_counts = training.update_counters(counters, codes, error.squared_errors)
        training.update_controller(scalar, scalar, firing_counts, ROW_COUNT, ControllerParameters(32, 0.2, 0.1, -9, 6))
        copy_if_enabled(training.step_enabled, counters, counters, codes.offsets[-1])
        bias_gradient = training.sum_by_latent(codes)
        training.apply_dense_gradient(Adam(bias), bias_gradient, 1.0)
    training.select_topk(x, optimizer.compute_weight, bias, k)

    for backend, backend_weight in ((training, optimizer.compute_weight), (inference, weight)):
        indices = torch.zeros(ROW_COUNT, PURSUIT_CANDIDATE_COUNT, dtype=torch.int64)
        values = torch.zeros(ROW_COUNT, PURSUIT_CANDIDATE_COUNT)
        backend.run_coordinate_descent(indices, values, backend_weight, x, bias[0])

    inference.select_topk(x, weight, bias, k)
    codes = inference.select_threshold(x, weight, bias, bias)
    inference.decode(codes, weight, decoder_bias)


def launch_sampler_kernels(width: int) -> None:
    """Launch each specialization of the synthetic data sampler.

    The public `sample_rows` would skip some, because its control flow depends on the results of earlier kernels.
    """
    factors = torch.zeros(ROW_COUNT, width)
    row_indices = torch.arange(ROW_COUNT)
    world = World(width=width, roots=2)
    parameters = sampler_triton.copy_parameters_to_device(world._sampler_parameters, factors.device)
    for first_draws, draw_count in ((None, 300), (row_indices, 4)):
        sampler_triton._draw_firing(parameters, row_indices, factors, draw_count, first_draws)
        sampler_triton._draw_random(parameters, row_indices, FACTOR_DRAW, draw_count, first_draws, first_draws)
    sampler_triton._draw_random(parameters, row_indices, FACTOR_DRAW, 1, row_indices)


def get_resource_usage(compiled: triton.compiler.CompiledKernel) -> dict[str, object]:
    """Return the kernel's registers and memory, and its counts of vectorized loads and floating-point atomics."""
    with tempfile.NamedTemporaryFile() as cubin_file:
        cubin_file.write(compiled.asm["cubin"])
        cubin_file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin_file.name]
        usage = subprocess.check_output(command, text=True)
    return {
        "kernel": compiled.name,
        "warps": compiled.metadata.num_warps,
        "registers": int(re.findall(r"REG:(\d+)", usage)[0]),
        "spilled_bytes": int(re.findall(r"STACK:(\d+)", usage)[0]),
        "shared_bytes": compiled.metadata.shared,
        "wide_loads": len(re.findall(r"ld\.global\S*\.v4", compiled.asm["ptx"])),
        "float_atomics": len(re.findall(r"\s(atom|red)\.\S*f(16|32|64)", compiled.asm["ptx"])),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("capability", type=int, help="The CUDA compute capability, such as 90 for an H100.")
    parser.add_argument("width", type=int)
    parser.add_argument("latents", type=int)
    args = parser.parse_args()

    mock_driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", args.capability, WARP_SIZE),
    )
    triton.runtime.driver.set_active(mock_driver)
    printed_hashes = set()

    def compile_kernel(kernel: TritonKernel, grid: tuple[int, ...], *arguments: object, num_warps: int = 4) -> None:
        compiled = kernel.jit_function.run(
            *arguments, grid=grid, warmup=True, num_warps=num_warps, enable_fp_fusion=True
        )
        # The kernel does not write its outputs, and uninitialized indices would be out of range.
        for argument in arguments:
            if isinstance(argument, torch.Tensor) and not argument.is_floating_point():
                argument.zero_()
        if compiled.hash not in printed_hashes:
            printed_hashes.add(compiled.hash)
            print(json.dumps(get_resource_usage(compiled)), flush=True)

    with patch.object(TritonKernel, "__call__", compile_kernel):
        launch_backend_kernels(args.width, args.latents)
        launch_sampler_kernels(args.width)


if __name__ == "__main__":
    main()
