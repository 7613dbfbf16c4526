import json
import math

import pytest
import torch
from torch.nn.functional import normalize

import sae
from sae.superposition import readout
from tests.helpers.factories import make_random_sae


def test_capacity_interference_matches_formula():
    metrics = sae.capacity(768, 0.95, features=1000, magnitude=0.5)
    assert metrics["active"] == pytest.approx(50)
    assert round(metrics["random_interference"], 2) == 0.13
    assert metrics["interference"] == pytest.approx(0.5 * 0.1 * 50**0.5)


def test_capacity_random_interference_matches_simulation():
    torch.manual_seed(0)
    directions = normalize(torch.randn(1000, 768), dim=1)
    _, interference = readout(directions, 0.5 * (torch.rand(300, 1000) < 0.05))

    metrics = sae.capacity(768, 0.95, features=1000, magnitude=0.5)

    assert interference.std() == pytest.approx(metrics["random_interference"], rel=0.03)


@pytest.mark.parametrize(
    "width, sparsity, constant, expected_limit, expected_capacity",
    [
        pytest.param(512, 0.99, 1, "geometry", 512, id="width_exceeds_guarantee"),
        pytest.param(1000, 0.99, 1, "decoding", 10_000, id="guarantee_exceeds_ceiling"),
        pytest.param(768, 0, 0.25, "decoding", 768, id="dense"),
    ],
)
def test_capacity_reports_binding_limit(width, sparsity, constant, expected_limit, expected_capacity):
    metrics = sae.capacity(width, sparsity, 0.1, constant=constant)
    assert metrics["binds"] == expected_limit
    assert metrics["capacity"] == pytest.approx(expected_capacity)


def test_capacity_one_step_limit_is_tighter_than_sparsity_budget():
    metrics = sae.capacity(768, 0.999, features=100_000)
    assert metrics["active"] == pytest.approx(100)
    assert metrics["sparsity_budget"] == pytest.approx(768_000)
    assert metrics["one_step_active"] == pytest.approx(768 / (2 * math.log(1e5)))
    assert metrics["silencing_bias"] > 1


def test_capacity_measurements_of_sae_match_theory(trained_run, activations):
    metrics = sae.capacity(sae=trained_run.folder, data=activations)

    measured = metrics["measured"]
    assert metrics["features"] == 64
    assert metrics["active"] == pytest.approx(trained_run.metrics["l0"], rel=0.1)
    assert measured["overlap_spread"] == pytest.approx(32**-0.5, rel=0.2)
    assert measured["interference"] == pytest.approx(measured["independent_interference"], rel=0.25)
    assert measured["interference"] == pytest.approx(metrics["random_interference"], rel=0.25)


def test_capacity_uses_trained_l0_when_data_is_omitted(trained_run):
    assert sae.capacity(sae=trained_run.sae)["active"] == pytest.approx(3)


def test_capacity_rejects_width_that_conflicts_with_sae(trained_run):
    with pytest.raises(sae.UserError, match="has width 32, not 5"):
        sae.capacity(5, sae=trained_run.sae)


def test_capacity_requires_sparsity_when_sae_has_no_l0():
    with pytest.raises(sae.UserError, match="--sparsity is missing"):
        sae.capacity(sae=make_random_sae(4, 8))


def test_capacity_command_prints_infinity_as_json_null(run_cli):
    output = run_cli("capacity", "--width", 100_000, "--sparsity", 0.99, "--tolerance", 0.5, "--json")

    metrics = json.loads(output, parse_constant=pytest.fail)
    assert metrics["guaranteed"] is None
    assert metrics["welch_limit"] is None
    assert metrics["binds"] == "decoding"


def test_capacity_command_prints_measured_metrics(run_cli, trained_run):
    assert "largest_overlap" in run_cli("capacity", "--sae", trained_run.folder)


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--width 0 --sparsity 0.5", "width must be at least 1"),
        ("--width 8 --sparsity 1", "sparsity must be below 1"),
        ("--width 8 --sparsity 0.5 --tolerance 0", "tolerance must be at least"),
        ("--sparsity 0.5", "--width is missing"),
        ("--width 8 --sparsity 0.5 --data x.npy", "--data requires an SAE"),
    ],
)
def test_capacity_command_rejects_invalid_flags(run_cli, flags, message):
    with pytest.raises(SystemExit, match=message):
        run_cli("capacity", *flags.split())
