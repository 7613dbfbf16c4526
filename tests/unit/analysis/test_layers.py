"""Interventions with a whole set or a cross-layer transcoder, and attribution."""

from contextlib import ExitStack, nullcontext

import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

import sae
from tests.helpers.factories import make_random_sae
from tests.helpers.language_models import make_byte_tokenizer, make_tiny_config
from tests.helpers.layered_models import LAYER_LATENTS, TRANSCODER_KINDS, make_residual_set, make_transcoders

TEXT = "abcdefg"
TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.fixture(scope="module")
def lm():
    torch.manual_seed(0)
    config = make_tiny_config("llama")
    config.num_hidden_layers = 3
    return transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)


def make_model(kind):
    if kind == "per-site":
        return make_residual_set([0, 2])
    if kind == "single":
        model = make_random_sae(16, LAYER_LATENTS, bias=0)
        model.origin = {"site": "blocks.1.hook_resid_mid"}
        return model
    return make_transcoders(kind)


def attach_model(model, lm):
    return sae.attach(model, lm, make_byte_tokenizer("<s> $A", bos_token="<s>"))


def tokenize_text(attached):
    return torch.tensor([attached.chunker.tokenize_prompt(TEXT)])


@torch.no_grad()
def compute_logits(attached):
    return attached.lm(tokenize_text(attached)).logits[0]


def capture_mlp_values(attached, intervention):
    """Return the MLPs' inputs, their modified outputs and their own outputs, each [positions, layers * width]."""
    mlps = [block.mlp for block in attached.lm.model.layers]
    values = []
    with intervention, ExitStack() as stack:
        for mlp in mlps:
            stack.enter_context(mlp.register_forward_hook(lambda _, args, output: values.append((args[0], output))))
        compute_logits(attached)
    inputs, outputs = zip(*values, strict=True)
    own_outputs = [mlp(x) for mlp, x in zip(mlps, inputs, strict=True)]
    return [torch.cat(tensors, -1)[0] for tensors in (inputs, outputs, own_outputs)]


@pytest.mark.parametrize("kind", TRANSCODER_KINDS)
def test_replacing_sets_every_mlp_output_after_first_token(lm, kind):
    attached = attach_model(make_model(kind), lm)

    inputs, outputs, own_outputs = capture_mlp_values(attached, attached.replacing())

    assert_close(outputs[1:], attached.sae(inputs[1:]), **TOLERANCE)
    assert_close(outputs[0], own_outputs[0])


@pytest.mark.parametrize("kind", TRANSCODER_KINDS)
def test_steering_adds_decoder_output_to_every_written_layer(lm, kind):
    attached = attach_model(make_model(kind), lm)
    z = torch.zeros(attached.sae.latents)
    z[LAYER_LATENTS + 5] = 2.5
    expected = attached.sae.decode(z) - attached.sae.b_dec

    _, outputs, own_outputs = capture_mlp_values(attached, attached.steering((1, 5), 2.5))

    assert_close((outputs - own_outputs)[1:], expected.expand(len(TEXT), -1), **TOLERANCE)


@pytest.mark.parametrize("kind", TRANSCODER_KINDS)
def test_ablating_subtracts_contributions_of_several_layers(lm, kind):
    attached = attach_model(make_model(kind), lm)
    latents = [(layer, index) for layer in (0, 2) for index in range(4)]
    mask = torch.zeros(attached.sae.latents)
    mask[[layer * LAYER_LATENTS + index for layer, index in latents]] = 1

    inputs, outputs, own_outputs = capture_mlp_values(attached, attached.ablating(*latents))

    expected = attached.sae.decode(attached.sae.encode(inputs) * mask) - attached.sae.b_dec
    assert expected.abs().max() > 0.1
    assert_close((own_outputs - outputs)[1:], expected[1:], **TOLERANCE)


@pytest.mark.parametrize("kind", [*TRANSCODER_KINDS, "per-site"])
def test_downstream_reports_loss_with_all_layers_replaced(lm, kind, tmp_path):
    attached = attach_model(make_model(kind), lm)
    (tmp_path / "text.txt").write_text(TEXT)
    x, _ = attached.capture_text(TEXT)
    labels = tokenize_text(attached)[0, 2:]
    interventions = {"clean": nullcontext(), "sae": attached.replacing(), "zero": attached.replacing(torch.zeros_like)}

    metrics = sae.downstream(attached, tmp_path / "text.txt", quiet=True)

    for name, intervention in interventions.items():
        with intervention:
            expected = cross_entropy(compute_logits(attached)[1:-1], labels).item()
        assert metrics[f"ce_{name}"] == pytest.approx(expected, rel=1e-4)
    layer_firing_counts = [z.count_nonzero().item() for z in attached.sae.encode(x).split(LAYER_LATENTS, 1)]
    assert metrics["l0_by_layer"] == pytest.approx([count / len(x) for count in layer_firing_counts])


@pytest.mark.parametrize("kind", [*TRANSCODER_KINDS, "per-site", "single"])
@pytest.mark.parametrize("decoder_scale, max_relative_error", [(0.003, 0.01), (0.1, 0.2)])
def test_attribute_agrees_with_measured_ablation(lm, kind, decoder_scale, max_relative_error):
    """The estimate is of first order, so its relative error is proportional to the latents' contributions."""
    model = make_model(kind)
    for name, tensor in model.state_dict().items():
        if name.endswith("w_dec"):
            tensor.mul_(decoder_scale)
    attached = attach_model(model, lm)
    clean_logit = compute_logits(attached)[-1, 70]
    expected = torch.zeros(model.latents)
    for latent in range(model.latents):
        with attached.ablating(latent):
            expected[latent] = clean_logit - compute_logits(attached)[-1, 70]

    with torch.no_grad():
        attribution = attached.attribute(TEXT, 70)

    assert attribution.logit == pytest.approx(clean_logit.item(), abs=1e-5)
    assert (attribution.effects - expected).norm() < max_relative_error * expected.norm()


def test_attribute_subtracts_baseline_or_mean_logit(lm):
    attached = attach_model(make_model("cross-layer"), lm)
    expected = attached.attribute(TEXT, "a").effects - attached.attribute(TEXT, "b").effects
    logits = compute_logits(attached)[-1]

    assert_close(attached.attribute(TEXT, "a", baseline="b").effects, expected, **TOLERANCE)
    assert attached.attribute(TEXT, 70, centred=True).logit == pytest.approx((logits[70] - logits.mean()).item())


def test_attribution_labels_latents_by_block(lm):
    attached = attach_model(make_model("per-site"), lm)

    attribution = attached.attribute(TEXT, "a")

    [largest] = attribution.list_largest(1)
    position_effects = attribution.position_effects.to_dense()
    flat_index = int(position_effects.sum(0).abs().argmax())
    assert largest.latent == (2 * (flat_index // LAYER_LATENTS), flat_index % LAYER_LATENTS)
    assert largest.effect == attribution[largest.latent] == attribution[flat_index]
    assert largest.position == position_effects[:, flat_index].abs().argmax()
    assert not position_effects[0].any()
    assert f"latent {largest.latent}" in repr(attribution)
    assert {example.latent[0] for example in attached.active(TEXT, count=100)} == {0, 2}


@pytest.mark.parametrize(
    "target, options, message",
    [("ab", {}, "has 2 tokens"), (258, {}, "from 0 to 257"), ("a", {"baseline": "b", "centred": True}, "only one")],
)
def test_attribute_rejects_invalid_target(lm, target, options, message):
    with pytest.raises(sae.UserError, match=message):
        attach_model(make_model("single"), lm).attribute(TEXT, target, **options)


@pytest.mark.parametrize("latent", [(1, 0), (2, LAYER_LATENTS), 2 * LAYER_LATENTS])
def test_ablating_rejects_latent_outside_set(lm, latent):
    with pytest.raises(sae.UserError, match="no latent"), attach_model(make_model("per-site"), lm).ablating(latent):
        pass
