import numpy as np
import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

import sae
from sae.models import Pursuit
from tests.helpers.cross_layer import make_random_transcoder
from tests.helpers.factories import make_random_sae

FEATURE_COUNT = 512
FREQUENT_COUNT = 64


@pytest.fixture(scope="module")
def planted():
    """Return a pursuit SAE with the true dictionary, rows, and their firing. Every eighth feature is frequent."""
    generator = torch.Generator().manual_seed(0)
    model = Pursuit(256, FEATURE_COUNT, l0=6).requires_grad_(False)
    model.w_dec.copy_(normalize(torch.randn(FEATURE_COUNT, 256, generator=generator), dim=1))
    model.threshold.fill_(0.2)
    rates = torch.where(torch.arange(FEATURE_COUNT) % 8 == 0, 0.04, 0.008)
    firing_mask = torch.rand(3000, FEATURE_COUNT, generator=generator) < rates
    magnitudes = 1 + 0.2 * torch.rand(firing_mask.shape, generator=generator)
    return model, (firing_mask * magnitudes) @ model.w_dec, firing_mask


def count_firing_errors(model, x, firing_mask):
    return int(((model.encode(x) > 0) != firing_mask).sum())


def test_pruned_pursuit_detects_the_frequent_features_among_the_removed_ones(planted):
    model, x, firing_mask = planted
    held_out = (x[2000:], firing_mask[2000:, ::8])

    pruned = sae.prune(model, x[:2000], FREQUENT_COUNT)

    assert torch.equal(pruned.w_dec, model.w_dec[::8])
    assert model.threshold == 0.2
    firing_count = held_out[1].sum()
    assert count_firing_errors(pruned, *held_out) < 0.02 * firing_count
    pruned.threshold.copy_(model.threshold)
    pruned.options["min_snr"] = 0
    assert count_firing_errors(pruned, *held_out) > 0.1 * firing_count


def test_prune_command_saves_what_the_function_returns(planted, run_cli, tmp_path):
    model, x, _ = planted
    sae.save(model, tmp_path / "large.safetensors")
    np.save(tmp_path / "x.npy", x)
    output_path = tmp_path / "small.safetensors"
    flags = ["--data", tmp_path / "x.npy", "--latents", 100, "--rows", 500, "--out", output_path]

    run_cli("prune", tmp_path / "large.safetensors", *flags)

    assert torch.equal(sae.load(output_path)(x), sae.prune(model, x, 100, rows=500)(x))
    with pytest.raises(sae.UserError, match="never overwritten"):
        sae.prune(model, x, 100, output_path)


def test_pruned_pursuit_encodes_a_row_without_noise(planted):
    model, x, _ = planted
    pruned = sae.prune(model, x[:500], FREQUENT_COUNT)
    z = torch.zeros(2, FREQUENT_COUNT)
    z[1, 3] = 1

    assert_close(pruned.encode(pruned.decode(z)), z)


@pytest.mark.parametrize("arch", ["l1", "jumprelu", "gated", "batchtopk"])
def test_pruning_keeps_the_largest_contributions_and_the_mean_output(arch):
    model = make_random_sae(20, 20, arch=arch).requires_grad_(False)
    model.w_dec *= torch.rand(20, 1)
    x = torch.randn(300, 20)
    z = model.encode(x)
    kept_indices = (z.square().sum(0) * model.w_dec.square().sum(1)).topk(7).indices.sort().values
    original_output = model(x)

    pruned = sae.prune(model, torch.cat([x, torch.full((1, 20), torch.nan)]), 7)

    assert pruned.name == arch
    assert_close(pruned.encode(x), z[:, kept_indices])
    assert_close(pruned(x).mean(0), original_output.mean(0))
    assert pruned.trained_l0 == pytest.approx(z[:, kept_indices].count_nonzero().item() / 300)
    assert torch.equal(model(x), original_output)


@pytest.mark.parametrize(
    "make_model, width, latent_count, message",
    [
        (lambda: make_random_sae(8, 20, arch="topk", l0=2), 8, 5, "topk SAE cannot be pruned"),
        (lambda: make_random_transcoder("l1"), 8, 5, "cross-layer transcoder cannot be pruned"),
        (lambda: make_random_sae(8, 20), 8, 20, "from 1 to 19"),
        (lambda: make_random_sae(8, 20), 8, 2.5, "from 1 to 19"),
        (lambda: make_random_sae(8, 20), 9, 5, "has width 9"),
        (lambda: make_random_sae(8, 20, bias=-1000.0), 8, 5, "No latent fires"),
    ],
)
def test_prune_rejects_bad_input(make_model, width, latent_count, message):
    with pytest.raises(sae.UserError, match=message):
        sae.prune(make_model(), torch.randn(50, width), latent_count)
