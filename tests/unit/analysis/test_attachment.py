import shutil

import pytest
import torch
import transformers
from torch.testing import assert_close

import sae
from sae.formats import sparsify
from sae.lm.hook_points import resolve_hook_point
from sae.lm.hooks import register_hook
from tests.helpers.capture import write_text_file
from tests.helpers.factories import make_random_sae
from tests.helpers.language_models import MULTIMODAL_MODEL_TYPES, make_byte_tokenizer, make_tiny_config

BOS_ID = 0
EOS_ID = 1
PACKED_IDS = torch.tensor([[BOS_ID, 70, 71, EOS_ID, BOS_ID, 72, 73]])


def make_lm(model_type="llama", seed=0):
    torch.manual_seed(seed)
    is_multimodal = model_type in MULTIMODAL_MODEL_TYPES
    model_class = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
    return model_class.from_config(make_tiny_config(model_type)).eval()


def make_tokenizer():
    return make_byte_tokenizer("<s> $A", bos_token="<s>", eos_token="</s>")


def make_sae(**origin):
    model = make_random_sae(16, 32, bias=0)
    model.origin = {"site": "0"} | origin
    return model


def save_lm(directory, model_type="llama", seed=0):
    make_lm(model_type, seed).save_pretrained(directory)
    make_tokenizer().save_pretrained(directory)
    return directory


def make_sae_of_cache(model_directory, site):
    text_path = write_text_file(model_directory.parent)
    return make_sae(**sae.cache(model_directory, site, text=text_path, out=model_directory.parent / "cache").origin)


@torch.no_grad()
def capture_site(lm, site, **inputs):
    values = []
    with register_hook(lm.base_model, resolve_hook_point(lm.base_model, site), values.append):
        lm(**inputs)
    return values[0][0]


def find_changed_positions(hooked_model, intervention, **inputs):
    clean = capture_site(hooked_model.lm, "blocks.1.hook_resid_pre", **inputs)
    with intervention:
        changed = capture_site(hooked_model.lm, "blocks.1.hook_resid_pre", **inputs)
    return (changed != clean).any(1).nonzero()[:, 0].tolist()


@pytest.mark.parametrize(
    "origin, expected",
    [
        ({}, [1, 2, 5, 6]),
        ({"keep_special": True}, [0, 1, 2, 3, 4, 5, 6]),
        ({"position_slice": [2, -1, None], "context": 7}, [2, 5]),
        ({"position_slice": [2, None, None], "context": 4}, [2, 5, 6]),
    ],
)
def test_interventions_change_only_kept_positions(origin, expected):
    hooked_model = sae.attach(make_sae(**origin), make_lm(), make_tokenizer())

    for intervention in (hooked_model.replacing(), hooked_model.steering(0, 1.0), hooked_model.ablating(*range(32))):
        assert find_changed_positions(hooked_model, intervention, input_ids=PACKED_IDS) == expected


def test_replacing_skips_first_position_of_embeddings():
    hooked_model = sae.attach(make_sae(), make_lm(), make_tokenizer())
    embeddings = hooked_model.lm.get_input_embeddings()(PACKED_IDS[:, :3])

    assert find_changed_positions(hooked_model, hooked_model.replacing(), inputs_embeds=embeddings) == [1, 2]


@pytest.mark.parametrize(
    "origin, text, prefix_ids, first_position",
    [
        ({}, "<s>ab", [BOS_ID], 1),
        ({"prepend_bos": False}, "ab", [], 1),
        ({"prepend_bos": False, "position_slice": [None, None, None]}, "ab", [], 0),
    ],
)
def test_text_is_tokenized_as_origin_records(origin, text, prefix_ids, first_position):
    lm = make_lm()
    hooked_model = sae.attach(make_sae(**origin), lm, make_tokenizer())
    input_ids = torch.tensor([prefix_ids + hooked_model.tokenizer.encode("ab", add_special_tokens=False)])
    continuation_ids = lm.generate(input_ids, max_new_tokens=4, do_sample=False)[0, input_ids.shape[1] :]

    x, _ = hooked_model.capture_text(text)

    assert_close(x, capture_site(lm, "0", input_ids=input_ids)[first_position:])
    assert hooked_model.generate(text, 4) == hooked_model.tokenizer.decode(continuation_ids)


@pytest.mark.parametrize("prepend_bos, expected", [(True, [EOS_ID]), (None, [])])
def test_prepend_bos_uses_eos_without_bos_token(prepend_bos, expected):
    hooked_model = sae.attach(make_sae(prepend_bos=prepend_bos), make_lm(), make_byte_tokenizer(eos_token="</s>"))

    assert hooked_model.chunker.tokenize_prompt("") == expected


def test_folded_value_bias_is_subtracted_and_restored():
    lm = make_lm("gpt2")
    block = lm.transformer.h[1]
    torch.nn.init.normal_(block.ln_1.bias)
    torch.nn.init.normal_(block.attn.c_attn.bias)
    value_bias = (block.attn.c_attn.bias + block.ln_1.bias @ block.attn.c_attn.weight)[32:]
    site = "blocks.1.attn.hook_z"
    hooked_model = sae.attach(make_sae(site=site, value_bias_folded=True), lm, make_tokenizer())
    input_ids = torch.tensor([hooked_model.chunker.tokenize_prompt("abc")])

    x, _ = hooked_model.capture_text("abc")
    with hooked_model.replacing(lambda rows: rows):
        logits = lm(input_ids).logits

    assert_close(x, capture_site(lm, site, input_ids=input_ids)[1:] - value_bias)
    assert_close(logits, lm(input_ids).logits)


def test_steering_at_hook_mlp_in_bypasses_residual_stream():
    lm = make_lm()
    torch.nn.init.zeros_(lm.model.layers[0].mlp.down_proj.weight)
    hooked_model = sae.attach(make_sae(site="blocks.0.hook_mlp_in"), lm, make_tokenizer())

    assert find_changed_positions(hooked_model, hooked_model.steering(0, 1.0), input_ids=PACKED_IDS) == []


@pytest.mark.parametrize("model_type", MULTIMODAL_MODEL_TYPES)
def test_multimodal_model_supports_loss_and_generation(tmp_path, model_type):
    model = make_sae_of_cache(save_lm(tmp_path / "lm", model_type), "blocks.1.hook_resid_post")
    hooked_model = sae.attach(model)
    input_ids = torch.tensor([hooked_model.chunker.tokenize_prompt("abcd")])
    logits = make_lm(model_type)(input_ids=input_ids).logits
    [promoted_ids] = hooked_model.compute_promoted_tokens(slice(5, 6), count=1)

    metrics = sae.downstream(hooked_model, write_text_file(tmp_path, "abcd"))
    with hooked_model.steering(5, 1e4):
        generated_text = hooked_model.generate("ab", 1)

    expected_loss = torch.nn.functional.cross_entropy(logits[0, 1:-1], input_ids[0, 2:])
    assert metrics["ce_clean"] == pytest.approx(expected_loss.item(), rel=1e-4)
    assert metrics["kl_sae"] > 0
    assert generated_text == hooked_model.tokenizer.decode(promoted_ids)


def test_unreached_site_raises_user_error():
    hooked_model = sae.attach(make_sae(site="vision_tower.encoder.layers.0"), make_lm("gemma3"), make_tokenizer())

    with pytest.raises(sae.UserError, match="never reaches"):
        hooked_model.active("ab")
    with pytest.raises(sae.UserError, match="never reaches"), hooked_model.steering(0, 1.0):
        hooked_model.generate("ab", 1)


def test_attach_loads_recorded_revision(monkeypatch):
    revisions = []

    def record_revision(result):
        return lambda _name, *args, **options: revisions.append(options.get("revision") or args[0]) or result

    monkeypatch.setattr("sae.analysis.attachment.is_causal_lm", record_revision(True))
    monkeypatch.setattr("sae.analysis.attachment.load_model", record_revision(make_lm()))
    monkeypatch.setattr("sae.analysis.attachment.load_tokenizer", record_revision(make_tokenizer()))

    sae.attach(make_sae(model="owner/lm", revision="step8"))

    assert revisions == ["step8"] * 3


@pytest.mark.filterwarnings("error:The SAE was trained on")
def test_attach_identifies_model_by_its_weights(tmp_path):
    model = make_sae_of_cache(save_lm(tmp_path / "lm"), "0")
    shutil.move(tmp_path / "lm", tmp_path / "moved")
    sae.attach(model, tmp_path / "moved", site="layers.1:input")
    save_lm(tmp_path / "lm", seed=1)

    with pytest.raises(sae.UserError, match=r"trained on .*lm .* but the model is .*lm"):
        sae.attach(model)
    with pytest.warns(UserWarning, match="but the model is"):
        sae.attach(model, tmp_path / "lm")
    with pytest.warns(UserWarning, match="the site 0, but is attached to 1"):
        sae.attach(model, tmp_path / "moved", site=1)


def test_downstream_accepts_token_ids_without_tokenizer(tmp_path):
    make_lm().save_pretrained(tmp_path / "lm")
    (tmp_path / "ids.jsonl").write_text('{"input_ids": [0, 70, 71, 72]}\n')

    assert sae.downstream(make_sae(model=str(tmp_path / "lm")), tmp_path / "ids.jsonl")["rows"] == 3


@pytest.mark.parametrize("template, expected", [(None, []), ("<s> $A", [BOS_ID])])
def test_sparsify_sae_gets_bos_only_if_tokenizer_adds_it(tmp_path, template, expected):
    (tmp_path / "layers.0").mkdir()
    sparsify.write_sae(make_random_sae(16, 64, arch="topk"), tmp_path / "layers.0")
    tokenizer = make_byte_tokenizer(template, bos_token="<s>")

    hooked_model = sae.attach(tmp_path / "layers.0", make_lm(), tokenizer)

    assert hooked_model.chunker.tokenize_prompt("") == expected
