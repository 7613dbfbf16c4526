"""The training step of a cross-layer transcoder, compared with autograd on its float64 formula, and its resampling."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from sae.config.schemas import TrainConfig
from sae.kernels import cpu, reference
from sae.kernels.optimizer import DEFAULT_BETAS
from sae.training.memory_estimate import estimate_peak_bytes
from sae.training.step import FusedStep
from tests.helpers import reference_losses
from tests.helpers.cross_layer import (
    ARCHITECTURE_OPTIONS,
    LAYER_COUNT,
    make_layer_data,
    make_random_transcoder,
    to_dense_matrices,
)
from tests.helpers.training import make_trainer, resample_latents

pytestmark = pytest.mark.usefixtures("force_int8_prefilter")

COEFFICIENT = 0.7


def make_cross_layer_trainer(**settings):
    layers = make_layer_data(2000)
    config = TrainConfig(**{"transcoders": "cross-layer", "arch": "jumprelu", "latents": 40, "l0": 3} | settings)
    trainer = make_trainer(layers["data"], config, target=layers["target"])
    return trainer, torch.cat([*layers["data"].values(), *layers["target"].values()], 1)


@pytest.mark.parametrize("backend, dtype, tolerance", [(cpu, torch.float, 1e-5), (reference, torch.double, 1e-12)])
@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize("arch", ARCHITECTURE_OPTIONS)
def test_step_matches_float64_formula(arch, skip, backend, dtype, tolerance):
    model = make_random_transcoder(arch, layer_latents=37, skip=skip).to(dtype)
    batch = torch.randn(23, sum(model.layout.sites))
    batch[4] = 0
    expected_model = copy.deepcopy(model).double()
    tensors = {"w_skip": None, **expected_model.state_dict(keep_vars=True), **to_dense_matrices(expected_model)}
    dense = SimpleNamespace(name=arch, options=model.options, latents=model.latents, **tensors)
    expected_loss = reference_losses.compute_loss(dense, *model.layout.split(batch.double()), COEFFICIENT, None)
    expected_loss.backward()
    step = FusedStep(model, backend=backend)

    output = step.update_weights(batch.to(dtype), 1e-3, COEFFICIENT)

    assert output.compute_l0() > 1
    assert output.compute_loss().item() == pytest.approx(expected_loss.item(), rel=1e-6)
    assert_close(output.squared_errors, output.residuals[0].square().sum(1))
    for name, parameter in expected_model.named_parameters():
        gradient = step.optimizer.states[name].exp_avg / (1 - DEFAULT_BETAS[0])
        # JumpReLU's estimator divides a boolean by the bandwidth, in float32.
        name_tolerance = max(tolerance, 1e-6) if arch == "jumprelu" else tolerance
        assert torch.dist(gradient.double(), parameter.grad) < name_tolerance * parameter.grad.norm(), name


def test_step_accepts_batch_without_active_latents():
    model = make_random_transcoder("jumprelu")
    model.b_enc.data.fill_(-50)
    initial_decoder = model.w_dec.detach().clone()

    output = FusedStep(model).update_weights(torch.randn(5, sum(model.layout.sites)), 1e-3, COEFFICIENT)

    assert len(output.codes.indices) == 0
    assert model.w_dec.equal(initial_decoder)


@pytest.mark.parametrize("arch", ARCHITECTURE_OPTIONS)
def test_initialization_gives_each_layer_the_target_l0(arch):
    trainer, rows = make_cross_layer_trainer(arch=arch)
    x, _ = trainer.model.layout.split(trainer.normalizer(rows))

    active_mask = trainer.model.encode(x).unflatten(1, (LAYER_COUNT, -1)) > 0

    assert active_mask.float().sum(2).mean(0).tolist() == pytest.approx([3] * LAYER_COUNT, rel=0.1)
    assert (trainer.model.threshold > 0).all()


def test_resampling_resets_all_rows_of_the_given_latents_only():
    trainer, rows = make_cross_layer_trainer()
    for batch in rows.split(500):
        trainer.train_step(batch)
    model = trainer.model
    latent_indices = torch.tensor([3, 41, 42, 119])
    resampled_mask = torch.isin(torch.arange(model.latents), latent_indices)
    initial_matrices = {name: matrix.detach() for name, matrix in to_dense_matrices(model).items()}

    assert resample_latents(trainer, latent_indices, trainer.normalizer(rows)) == 4

    for name, matrix in to_dense_matrices(model).items():
        assert (matrix != initial_matrices[name]).any(1).equal(resampled_mask), name
    assert_close(model.site_norms()[latent_indices], torch.eye(LAYER_COUNT)[[0, 1, 1, 2]])
    step_counts = trainer.fused_step.optimizer.states["w_dec"].step_counts
    assert (step_counts == 0).nonzero()[:, 0].tolist() == [3, 43, 81, 82, 123, 161, 162, 239]


def test_memory_estimate_counts_only_causal_blocks():
    trainer, _ = make_cross_layer_trainer(optimizer="adam", batch=1)
    model = trainer.model

    estimated_bytes = estimate_peak_bytes([trainer.config], model.layout, torch.device("cpu"))

    assert estimated_bytes == pytest.approx(3 * (model.w_enc.nbytes + model.w_dec.nbytes), rel=0.05)
