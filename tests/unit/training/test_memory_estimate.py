import re
from dataclasses import replace

import pytest
import torch

import sae
from sae.config.schemas import TrainConfig
from sae.data.buffer import open_buffer
from sae.data.readers import open_data
from sae.kernels.cpu.quantized_weights import get_quantized_weight
from sae.layout import Layout
from sae.training import memory_estimate
from sae.training.memory_estimate import GIB, check_memory, estimate_peak_bytes
from sae.training.resolved_config import resolve_config
from tests.helpers.training import make_trainer

CPU = torch.device("cpu")
CUDA = torch.device("cuda")


def make_config(width, latent_count):
    buffer = open_buffer(open_data(torch.zeros(100, width)), None)
    return resolve_config(TrainConfig(latents=latent_count, batch=4096), buffer, CUDA)


@pytest.mark.parametrize(
    "width, latent_count, gpu_gib", [(768, 24576, 8), (2048, 65536, 16), (4096, 2**18, 78), (2304, 2**20, 78)]
)
def test_estimate_peak_bytes_admits_typical_runs(width, latent_count, gpu_gib):
    estimate = estimate_peak_bytes([make_config(width, latent_count)], Layout((width,)), CUDA)

    assert 12 * width * latent_count < estimate < gpu_gib * GIB


@pytest.mark.parametrize("optimizer", ["adam", "rowwise"])
@pytest.mark.parametrize("arch, skip", [("l1", False), ("l1", True), ("pursuit", False)])
def test_estimate_peak_bytes_matches_allocated_state_on_cpu(arch, skip, optimizer):
    x = torch.randn(300, 256)
    config = TrainConfig(arch=arch, skip=skip, latents=1024, l0=4, batch=8, optimizer=optimizer)
    trainer = make_trainer(x, config, target=-x if skip else None)
    state = trainer.fused_step.state_dict()
    allocated_bytes = sum(value.nbytes for value in state.values() if isinstance(value, torch.Tensor))
    if optimizer == "rowwise":
        allocated_bytes += get_quantized_weight(trainer.model.w_enc.detach()).integers.nbytes

    estimate = estimate_peak_bytes([trainer.config], trainer.buffer.layout, CPU)

    assert estimate == pytest.approx(allocated_bytes, rel=0.02)


@pytest.mark.parametrize("device", [CUDA, CPU])
def test_check_memory_suggests_largest_sizes_that_fit(device, monkeypatch):
    config = make_config(2048, 65536)
    layout = Layout((2048,))
    available_bytes = 0.99 * estimate_peak_bytes([config], layout, device)
    monkeypatch.setattr(memory_estimate, "get_available_bytes", lambda _: available_bytes)

    with pytest.raises(sae.UserError) as error:
        check_memory([config], layout, device)

    suggestions = re.findall(r"--(latents|batch) (\d+)", error.value.remedy)
    assert len(suggestions) == 2
    for name, size in suggestions:
        check_memory([replace(config, **{name: int(size)})], layout, device)
        with pytest.raises(sae.UserError, match="would fit"):
            check_memory([replace(config, **{name: int(size) + 1})], layout, device)
