"""The training step of a cross-layer transcoder on the Triton backend, eagerly and in a CUDA graph."""

import copy

import pytest
import torch
from torch.testing import assert_close

from sae.kernels import reference
from sae.layout import Layout
from sae.training import cuda_graph
from sae.training.executor import EagerExecutor, StepInput
from sae.training.optimizer import OptimizerConfig
from sae.training.step import FusedStep
from tests.gpu import DEVICE
from tests.helpers.cross_layer import ARCHITECTURE_OPTIONS, make_random_transcoder

pytestmark = pytest.mark.triton

LAYOUT = Layout((4, 4), (3, 3))


@pytest.mark.parametrize("arch", ARCHITECTURE_OPTIONS)
def test_step_matches_float64_reference(arch):
    model = make_random_transcoder(arch, layer_latents=3, skip=arch == "jumprelu", layout=LAYOUT).to(DEVICE)
    # Pre-activations that are exact in bfloat16 make both steps select the same entries, even at a tie.
    for parameter in (model.w_enc, model.b_enc):
        parameter.data.copy_(torch.randint_like(parameter, -1, 5) / 8)
    batch = torch.randint(-1, 5, (3, sum(LAYOUT.sites))).to(DEVICE) / 4
    step = FusedStep(model)
    reference_step = FusedStep(copy.deepcopy(model).double(), backend=reference)

    step.update_weights(batch, 1e-3, 0.7)
    reference_step.update_weights(batch.double(), 1e-3, 0.7)

    for name, expected_state in reference_step.optimizer.states.items():
        error = torch.dist(step.optimizer.states[name].exp_avg, expected_state.exp_avg)
        assert error < 0.02 * expected_state.exp_avg.norm(), name


def test_graph_matches_eager_steps_when_merged_layers_overflow(monkeypatch):
    monkeypatch.setattr(cuda_graph, "MIN_CAPACITY", 1)
    model = make_random_transcoder("jumprelu", layer_latents=2, layout=LAYOUT).to(DEVICE)
    model.w_enc.data.copy_(torch.eye(2, 4).repeat(2, 1))
    model.b_enc.data.zero_()
    # Four entries give a capacity of 6. The eight of `full_batch` fit in each layer, but not together.
    full_batch = torch.ones(2, sum(LAYOUT.sites), device=DEVICE)
    batch = full_batch.clone()
    batch[0, [0, 4, 5]] = -1
    batch[1, 1] = -1
    graph_step = FusedStep(copy.deepcopy(model), optimizer_config=OptimizerConfig("rowwise"))
    eager_step = FusedStep(model, optimizer_config=OptimizerConfig("rowwise"))
    graph_executor = cuda_graph.CudaGraphExecutor(graph_step, graph_step.backend, len(batch))

    def run_step(step_batch):
        for executor in (graph_executor, EagerExecutor(eager_step)):
            executor.submit(StepInput(step_batch, lr=0.002, log_record=None))
            executor.synchronize()
        assert_close(graph_step.state_dict(), eager_step.state_dict(), rtol=0, atol=0)

    run_step(batch)
    run_step(2 * batch)
    assert graph_executor._graph.capacity == 6
    run_step(full_batch)
    assert graph_executor._graph.capacity == 12
