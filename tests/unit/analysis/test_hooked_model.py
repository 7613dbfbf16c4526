import pytest
import torch
import transformers
from torch.testing import assert_close

import sae
from tests.helpers.factories import FAST_TRAIN_KWARGS, XSS_PAYLOAD, make_random_sae

TEXT = XSS_PAYLOAD[:20] + "🦜"
# The second sequence is padded on the left.
INPUT_IDS = torch.tensor([[0, 70, 71, 72], [0, 0, 80, 81]])
ATTENTION_MASK = torch.tensor([[1, 1, 1, 1], [0, 1, 1, 1]])
MODIFIED_MASK = torch.tensor([[0, 1, 1, 1], [0, 0, 1, 1]])[..., None]


@pytest.fixture(scope="module")
def hooked_model(text_run):
    return sae.attach(text_run.folder)


@torch.no_grad()
def capture_module_input(lm, module, **inputs):
    values = []
    with module.register_forward_pre_hook(lambda _, args: values.append(args[0])):
        lm(**inputs)
    return values[0]


def capture_site(hooked_model):
    """Return the output of block 1, which is the SAE's site, as block 2 receives it."""
    lm = hooked_model.lm
    return capture_module_input(lm, lm.transformer.h[2].ln_1, input_ids=INPUT_IDS, attention_mask=ATTENTION_MASK)


def test_attach_limits_context_length_to_model_maximum(text_run, hooked_model):
    model = sae.load(text_run.folder)
    model.origin = model.origin | {"context": 10**6}

    assert sae.attach(model).chunker.context_length == hooked_model.lm.config.n_positions


def test_active_returns_latents_with_largest_activations(hooked_model):
    input_ids = torch.tensor([[0, *hooked_model.tokenizer(TEXT)["input_ids"]]])
    x = hooked_model.lm(input_ids, output_hidden_states=True).hidden_states[2][0, 1:].detach()
    expected = hooked_model.sae.encode(x).amax(0).topk(3)

    examples = hooked_model.active(TEXT, count=3)

    assert [example.latent for example in examples] == expected.indices.tolist()
    assert [max(example.values) for example in examples] == pytest.approx(expected.values.tolist(), rel=1e-4)


def test_active_renders_text_with_highlights(hooked_model):
    examples = hooked_model.active(TEXT, count=3)

    assert examples[0].text == TEXT
    assert "«" in repr(examples)
    assert "<img" not in examples._repr_html_()


def test_steering_adds_decoder_direction_after_first_token(hooked_model):
    expected = capture_site(hooked_model) + 2.5 * hooked_model.sae.w_dec[3] * MODIFIED_MASK

    with hooked_model.steering(3, 2.5):
        actual = capture_site(hooked_model)

    assert_close(actual, expected)


def test_ablating_subtracts_contribution_after_first_token(hooked_model):
    clean = capture_site(hooked_model)
    codes = hooked_model.sae.encode(clean).detach() * MODIFIED_MASK
    latents = codes.sum((0, 1)).topk(2).indices
    expected = clean - codes[..., latents] @ hooked_model.sae.w_dec[latents]
    assert not torch.allclose(expected, clean)

    with hooked_model.ablating(*latents.tolist()):
        actual = capture_site(hooked_model)

    assert_close(actual, expected)


def test_interventions_remove_hooks_on_exit(hooked_model):
    expected = capture_site(hooked_model)

    with hooked_model.steering(3, 2.5), hooked_model.ablating(*range(64)):
        capture_site(hooked_model)

    assert_close(capture_site(hooked_model), expected)


def test_ablating_rejects_negative_latent(hooked_model):
    with pytest.raises(sae.UserError, match="no latent -1"), hooked_model.ablating(-1):
        pass


def test_steered_generation_is_independent_of_key_value_cache(hooked_model):
    with hooked_model.steering(5, 0.2):
        assert hooked_model.generate("ab", 6) == hooked_model.generate("ab", 6, use_cache=False)


def test_strong_steering_generates_promoted_token(hooked_model):
    [promoted_ids] = hooked_model.compute_promoted_tokens(slice(5, 6), count=1)

    with hooked_model.steering(5, 1e4):
        assert hooked_model.generate("ab", 1) == hooked_model.tokenizer.decode(promoted_ids)


def test_generate_rejects_model_without_head(tiny_lm_directory):
    hooked_model = sae.attach(make_random_sae(16, 4), tiny_lm_directory / "llama", site=1)

    with pytest.raises(sae.UserError, match="does not generate"):
        hooked_model.generate("a")


@pytest.mark.parametrize(
    "sites",
    [{"site": "blocks.1.hook_resid_mid"}, {"site": "layers.1.mlp:input", "target_site": "blocks.1.hook_mlp_out"}],
)
def test_steering_within_block_reaches_next_block(tiny_lm_directory, text_run, tmp_path, sites, monkeypatch):
    # The model's path is relative in training, and must still resolve from another working directory.
    monkeypatch.chdir(tiny_lm_directory)
    text_path = text_run.folder.parent / "text.txt"
    run = sae.train(model="llama", **sites, text=text_path, out=tmp_path, **FAST_TRAIN_KWARGS | {"samples": 2000})
    monkeypatch.chdir(tmp_path)
    hooked_model = sae.attach(run.sae)
    lm = hooked_model.lm
    # Disable the MLP, whose response would otherwise be added to the steering vector.
    lm.layers[1].mlp.down_proj.weight.data.zero_()
    input_ids = torch.tensor([[0, 70, 71]])
    clean = capture_module_input(lm, lm.layers[2].input_layernorm, input_ids=input_ids)

    with hooked_model.steering(1, 1.0):
        steered = capture_module_input(lm, lm.layers[2].input_layernorm, input_ids=input_ids)

    assert_close((steered - clean)[0, 1:], run.sae.w_dec[1].expand(2, -1), atol=1e-5, rtol=0)


def test_steering_applies_when_head_bypasses_base_model(hooked_model):
    model = make_random_sae(16, 4)
    model.origin = hooked_model.sae.origin | {"module": "decoder.layers.0"}
    config = transformers.OPTConfig(
        vocab_size=258, hidden_size=16, num_hidden_layers=2, num_attention_heads=2, ffn_dim=8
    )
    lm = transformers.AutoModelForCausalLM.from_config(config).eval()
    with pytest.warns(UserWarning, match="type gpt2.*type opt"):
        hooked_opt = sae.attach(model, lm, hooked_model.tokenizer)

    with hooked_opt.steering(2, 1e4):
        logits = lm(torch.tensor([[0, 70]])).logits

    assert logits[0, 1].argmax() == hooked_opt.compute_promoted_tokens(slice(2, 3), count=1)


def test_attach_rejects_sae_without_origin(trained_run):
    with pytest.raises(sae.UserError, match="does not record its model"):
        sae.attach(trained_run.sae)
