"""The interpreter accepts much that the compiler rejects, so every kernel is also compiled for real GPUs."""

import importlib
import json
import os
import pkgutil
import subprocess
import sys

import pytest

from sae.data.synthetic import sampler_triton
from sae.kernels import gpu
from sae.kernels.gpu.jit import TritonKernel
from tests.helpers.files import REPOSITORY_ROOT

pytestmark = pytest.mark.triton

SCRIPT = REPOSITORY_ROOT / "scripts/compile_kernels.py"
MAX_SPILLED_BYTES = 64


def list_kernel_names():
    modules = [importlib.import_module(info.name) for info in pkgutil.iter_modules(gpu.__path__, "sae.kernels.gpu.")]
    members = [member for module in (*modules, sampler_triton) for member in vars(module).items()]
    return {name for name, value in members if isinstance(value, TritonKernel)}


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("width, latents", [(768, 24576), (33, 70_001)])
def test_kernels_compile_without_float_atomics_or_large_spills(capability, width, latents):
    command = [sys.executable, SCRIPT, *map(str, (capability, width, latents))]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}, text=True)

    builds = [json.loads(line) for line in output.splitlines()]

    assert {build["kernel"] for build in builds} == list_kernel_names()
    assert [build for build in builds if build["float_atomics"] or build["spilled_bytes"] > MAX_SPILLED_BYTES] == []
