"""Trained toy models, and SAEs trained on them, reproduce the known results on superposition."""

import io
import json
import math
from contextlib import redirect_stdout

import pytest
import safetensors.torch
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

import sae
from sae import superposition
from sae.cli import main
from sae.superposition import Toy, train_toys
from sae.superposition.phase_transitions import PHASE_NAMES

pytestmark = pytest.mark.slow

PENTAGON_COSINES = [math.cos(math.radians(angle)) for angle in (144, 144, 72, 72)]


@pytest.mark.parametrize(
    "feature_count, dims, sparsity, polytope, expected_cosines",
    [
        (2, 1, 0.9, "antipodal pair", [-1.0]),
        (3, 2, 0.35, "triangle", [-1 / 2] * 2),
        (4, 3, 0.4, "tetrahedron", [-1 / 3] * 3),
        (5, 2, 0.95, "pentagon", PENTAGON_COSINES),
        (8, 3, 0.95, "square antiprism", [-0.79, -0.79, -0.44, 0.25, 0.25, 0.25, 0.25]),
    ],
)
def test_train_toys_converges_to_polytope(feature_count, dims, sparsity, polytope, expected_cosines):
    (toy,) = train_toys(feature_count, dims, [sparsity])

    assert superposition.polytopes(toy) == {polytope: feature_count}
    expected_dimensionality = torch.full((feature_count,), dims / feature_count)
    assert_close(superposition.dimensionality(toy), expected_dimensionality, atol=0.02, rtol=0)
    cosines_with_others = superposition.gram(normalize(toy.W.T, dim=1)).sort().values[:, :-1]
    assert_close(cosines_with_others, torch.tensor(expected_cosines).expand(feature_count, -1), atol=0.05, rtol=0)


def test_train_toys_dimensions_per_feature_plateaus_at_one_half():
    toys = train_toys(24, 6, [0.58, 0.64, 0.7, 0.97], starts=2)

    ratios = [superposition.dimensions_per_feature(toy) for toy in toys]
    assert ratios[:3] == pytest.approx([0.5] * 3, abs=0.015)
    assert ratios[3] < 0.25
    assert superposition.polytopes(toys[1]) == {"antipodal pair": 12, "dropped": 12}
    assert all(superposition.dimensionality(toy).sum() <= 6.0001 for toy in toys)


@pytest.mark.parametrize("variant, sparsity", [("relu", 0.0), ("linear", 0.95)])
def test_train_toys_keeps_most_important_features_when_dense_or_linear(variant, sparsity):
    (toy,) = train_toys(5, 2, [sparsity], [0.6 ** torch.arange(5)], variant=variant, starts=2)

    assert_close(superposition.gram(toy), torch.diag(torch.tensor([1.0, 1, 0, 0, 0])), atol=0.06, rtol=0)
    assert_close(toy.b[2:], torch.full((3,), (1 - sparsity) / 2), atol=0.02, rtol=0)


def test_toy_command_phase_diagram_matches_theory(run_cli, tmp_path):
    metrics = json.loads(run_cli("toy", "--phases", 8, "--out", tmp_path, "--json", "--quiet"))

    assert metrics["agreement_with_theory"] > 0.9
    assert min(metrics["cells"][name] for name in PHASE_NAMES) >= 4
    assert (tmp_path / "phases.png").read_bytes().startswith(b"\x89PNG")


def test_bias_and_noise_shows_that_negative_bias_suppresses_interference():
    (toy,) = train_toys(20, 8, [0.97], starts=2)

    metrics = superposition.bias_and_noise(toy)

    metrics_without_bias = superposition.bias_and_noise(Toy.of(toy.W, sparsity=0.97))
    assert (metrics["bias"] / metrics["noise"]).median() < -0.5
    assert metrics["leak"].mean() < metrics_without_bias["leak"].mean() / 2
    assert_close(metrics["shaved"], -metrics["bias"], atol=0.05, rtol=0)
    squared_overlap_sums = superposition.gram(toy).fill_diagonal_(0).square().sum(1)
    expected_noise = (squared_overlap_sums * toy.sample(2**17).var()).sqrt()
    assert_close(metrics["noise"], expected_noise, rtol=0.1, atol=0)


def test_rotation_change_is_zero_without_hidden_relu():
    (toy,) = train_toys(6, 4, [0.5], [0.6 ** torch.arange(6)], variant="relu")
    assert superposition.rotation_change(toy) < 1e-5


def test_hidden_relu_creates_privileged_basis():
    (toy,) = train_toys(6, 4, [0.5], [0.6 ** torch.arange(6)], variant="relu-hidden")

    assert superposition.rotation_change(toy) > 0.3
    assert superposition.basis_alignment(toy) > 0.9
    assert superposition.basis_alignment(superposition.rotated(toy)) < 0.9


@pytest.fixture(scope="module")
def eight_dimensional_toy():
    return train_toys(16, 8, [0.95], starts=2, steps=800)[0]


def test_feature_errors_increase_with_fewer_dimensions(eight_dimensional_toy):
    (four_dimensional_toy,) = train_toys(16, 4, [0.95], starts=2, steps=800)

    baseline_error = superposition.feature_errors(eight_dimensional_toy).mean()
    assert superposition.feature_errors(four_dimensional_toy).mean() > 2 * baseline_error


@pytest.mark.parametrize("parameter", ["weight_bits", "activation_bits"])
def test_feature_errors_increase_with_fewer_bits(eight_dimensional_toy, parameter):
    baseline_error = superposition.feature_errors(eight_dimensional_toy).mean().item()

    int8_error = superposition.feature_errors(eight_dimensional_toy, **{parameter: 8}).mean()
    int4_error = superposition.feature_errors(eight_dimensional_toy, **{parameter: 4}).mean()

    assert int8_error == pytest.approx(baseline_error, rel=0.02)
    assert int4_error > 1.1 * baseline_error


def test_find_planes_recovers_planted_circle():
    x, true_basis = superposition.planted_circle(50_000, 48, 24, 2, seed=5)
    model = sae.train(x, latents=48, l0=2.5, samples=2**18, device="cpu", quiet=True).sae

    best_plane = superposition.find_planes(model, x[:10_000])[0]

    assert torch.linalg.svdvals(best_plane.basis @ true_basis.T).min() > 0.98


@pytest.fixture(scope="module")
def recovery_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("toy")


@pytest.fixture(scope="module")
def recovery_metrics(recovery_directory):
    """The output of `sae toy --sae --json`, which writes to `recovery_directory`."""
    flags = ["--features", "32", "--dims", "12", "--sparsity", "0.97", "--sae", "--json", "--quiet"]
    with redirect_stdout(io.StringIO()) as stdout:
        main(["toy", *flags, "--out", str(recovery_directory)])
    return json.loads(stdout.getvalue())


def test_toy_command_sae_recovers_features(recovery_directory, recovery_metrics):
    weights = safetensors.torch.load_file(recovery_directory / "model.safetensors")["W"]
    model = sae.load(recovery_directory / "sae")

    assert recovery_metrics["mcc"] > 0.95
    assert recovery_metrics["mcc_chance"] < 0.6
    assert (model.directions @ normalize(weights, dim=0)).amax(0).mean() > 0.95
    assert sae.evaluate(model, recovery_directory)["mcc"] == pytest.approx(recovery_metrics["mcc"])


def test_toy_command_writes_model_plots_and_metrics(recovery_directory, recovery_metrics):
    tensors = safetensors.torch.load_file(recovery_directory / "model.safetensors")
    plot_names = {path.name for path in recovery_directory.glob("*.png")}

    assert tensors["W"].shape == (12, 32)
    assert tensors["b"].shape == (32,)
    assert plot_names == {"directions.png", "gram.png", "dimensionality.png"}
    assert json.loads((recovery_directory / "figures.json").read_text())["loss"] == recovery_metrics["loss"]


@pytest.mark.usefixtures("recovery_metrics")
def test_latents_are_monosemantic_when_neurons_are_polysemantic(recovery_directory):
    toy = Toy.load(recovery_directory)
    model = sae.load(recovery_directory / "sae")
    x = toy.sample(2**14)
    hidden = toy.hidden(x)

    neuron_tables = [superposition.unit_weights(hidden, x), superposition.neuron_damage(hidden, toy.read, x)]
    latent_tables = [
        superposition.unit_weights(model.encode(hidden), x),
        superposition.latent_damage(model, hidden, toy.read, x),
    ]

    for table in neuron_tables:
        assert superposition.features_per_unit(table).min() >= 4
    for table in latent_tables:
        assert superposition.features_per_unit(table).median() == 1
