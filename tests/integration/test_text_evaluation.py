"""`sae.downstream`, `sae.probe`, and `sae eval` on text."""

import json

import pytest
import torch
import transformers

import sae
from sae.models import L1
from tests.helpers.capture import write_text_file
from tests.helpers.factories import FAST_TRAIN_KWARGS

TEXT = "Some text to read, café. " * 12
SITE_CASES = [
    (16, {"site": "1"}),
    (16, {"site": "blocks.1.hook_resid_pre", "centred": True}),
    (16, {"site": "blocks.1.hook_resid_mid"}),
    (8, {"site": "blocks.1.attn.hook_z", "head": 1}),
]


def make_identity_sae(width, lm_directory, **origin):
    """Return an SAE that reconstructs exactly, as relu(x) - relu(-x)."""
    model = L1(width, 2 * width)
    model.w_enc.data = torch.cat([torch.eye(width), -torch.eye(width)])
    model.w_dec.data = model.w_enc.data.clone()
    model.origin = {"model": str(lm_directory), "context": 128, **origin}
    return model


@pytest.fixture
def lm_directory(text_run):
    return text_run.folder.parent / "lm"


@pytest.fixture
def text_path(tmp_path):
    return write_text_file(tmp_path, TEXT)


@pytest.mark.parametrize("width, origin", SITE_CASES)
def test_downstream_recovers_all_loss_when_sae_is_identity(lm_directory, text_path, width, origin):
    metrics = sae.downstream(make_identity_sae(width, lm_directory, **origin), text_path, quiet=True)

    assert metrics["explained_variance"] == pytest.approx(1)
    assert metrics["kl_sae"] < metrics["kl_zero"] / 10
    assert metrics["ce_sae"] == pytest.approx(metrics["ce_clean"], abs=1e-6)
    assert metrics["loss_recovered_zero"] == pytest.approx(1, abs=0.01)
    assert metrics["loss_recovered_mean"] == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("width, origin", SITE_CASES)
def test_downstream_recovers_no_loss_when_sae_outputs_zero(lm_directory, text_path, width, origin):
    model = make_identity_sae(width, lm_directory, **origin)
    model.w_dec.data.zero_()

    metrics = sae.downstream(model, text_path, quiet=True)

    assert metrics["loss_recovered_zero"] == 0
    assert metrics["kl_recovered_zero"] == 0


@torch.no_grad()
def test_downstream_cross_entropy_matches_reference_hooks(lm_directory, text_path):
    lm = transformers.AutoModelForCausalLM.from_pretrained(lm_directory)
    tokenizer = transformers.AutoTokenizer.from_pretrained(lm_directory)
    input_ids = torch.tensor([[0, *tokenizer(TEXT)["input_ids"][:51]]])

    def compute_cross_entropy(replace_head):
        def hook(_module, args):
            head_output = args[0][0, 1:51, 8:]
            head_output.copy_(replace_head(head_output))

        with lm.transformer.h[1].attn.c_proj.register_forward_pre_hook(hook):
            return torch.nn.functional.cross_entropy(lm(input_ids).logits[0, 1:51], input_ids[0, 2:]).item()

    expected = {
        "ce_clean": compute_cross_entropy(torch.clone),
        "ce_zero": compute_cross_entropy(torch.zeros_like),
        "ce_mean": compute_cross_entropy(lambda head_output: head_output.mean(0)),
    }
    model = make_identity_sae(8, lm_directory, site="blocks.1.attn.hook_z", head=1)

    metrics = sae.downstream(model, text_path, tokens=50, quiet=True)

    assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=2e-6)


@pytest.fixture
def centred_sae(lm_directory):
    """An SAE of centred activations, whose latent 0 fires only on a row with a positive mean."""
    model = make_identity_sae(16, lm_directory, site="blocks.1.hook_resid_post", centred=True)
    model.w_enc.data[0] = 1e4
    model.b_enc.data[0] = -0.1
    return model


@pytest.fixture
def cache(lm_directory, text_path, tmp_path):
    return sae.cache(lm_directory, 1, text=text_path, out=tmp_path / "cache", quiet=True)


def test_evaluate_centres_cache_and_array_when_sae_is_centred(centred_sae, cache):
    assert centred_sae.encode(cache[:])[:, 0].any()
    assert sae.evaluate(centred_sae, cache[:], details=True)["latents"]["firing_rate"][0] == 0
    assert sae.evaluate(centred_sae, cache, details=True)["latents"]["firing_rate"][0] == 0


def test_attach_centres_activations_when_sae_is_centred(centred_sae):
    examples = sae.attach(centred_sae).active(TEXT, count=32)

    assert 0 not in [example.latent for example in examples]


def test_fine_tuning_preserves_centred_origin(centred_sae, cache):
    run = sae.train(cache, init=centred_sae, **FAST_TRAIN_KWARGS | {"latents": 32, "samples": 100})

    assert run.sae.origin["centred"]


@pytest.fixture
def probe_flags(tmp_path, text_path):
    """Flags for a CSV file, with a byte order mark and blank lines, whose label is the presence of an emoji."""
    lines = [f"café {index} 🦜,bird" if index % 2 else f"café {index},none" for index in range(40)]
    labels_path = tmp_path / "labels.CSV"
    labels_path.write_text("\ufefftext,kind\r\n" + "\r\n\r\n".join(lines), encoding="utf-8")
    return ["--probe", labels_path, "--label-column", "kind", "--text", text_path, "--quiet"]


def test_eval_probe_finds_latent_that_separates_classes(text_run, run_cli, probe_flags):
    # The run directory follows --text, which takes a list, so the parser must separate the two.
    metrics = json.loads(run_cli("eval", "--json", "--quiet", *probe_flags[:-1], text_run.folder))

    assert metrics["probe_latents_1"] == 1
    assert metrics["probe_neurons_all"] == 1
    assert "loss_recovered_mean" in metrics
    active_latents = [example.latent for example in sae.attach(text_run.sae).active("café 1 🦜", count=64)]
    assert metrics["classes"][0]["best_latents"][0] in active_latents


def test_eval_probe_prints_best_latents(text_run, run_cli, probe_flags):
    assert "best_latents" in run_cli("eval", text_run.folder, *probe_flags)


def test_probe_scores_near_chance_when_labels_are_random(text_run):
    torch.manual_seed(0)
    labels = (torch.rand(300) < 0.15).tolist()

    metrics = sae.probe(text_run.sae, [str(index) for index in range(300)], labels, quiet=True)

    assert 0.25 < metrics["probe_latents_5"] < 0.72


@pytest.mark.parametrize(
    "flags, message",
    [
        ("", "--data, --text or --probe"),
        ("--data x --tokens 5", "--tokens applies only with --text or --dataset"),
        ("--text {text} --rows 5", "--rows applies only with --data"),
        ("--text {text}", "does not record its model and site"),
        ("--text {text} --model {lm} --site 1", "has width 16, but the SAE has width 32"),
        ("--text {text} --model {bert} --site 1", "does not predict the next token"),
        ("--probe {text} --model {lm} --site 1", "a file that ends in"),
    ],
)
def test_eval_rejects_invalid_flags(run_cli, trained_run, lm_directory, tiny_lm_directory, text_path, flags, message):
    arguments = flags.format(text=text_path, lm=lm_directory, bert=tiny_lm_directory / "bert").split()

    with pytest.raises(SystemExit, match=message):
        run_cli("eval", trained_run.folder, "--quiet", *arguments)
