import datasets
import pytest
import torch

import sae
from tests.helpers.capture import write_text_file
from tests.helpers.factories import FAST_TRAIN_KWARGS, make_random_sae

ROWS = 3 + torch.randn(96, 16, generator=torch.Generator().manual_seed(0))
CENTRED_ROWS = ROWS - ROWS.mean(1, keepdim=True)
FINE_TUNING_KWARGS = FAST_TRAIN_KWARGS | {"samples": 512, "eval_rows": 16}


@pytest.fixture(scope="module")
def caches(tiny_lm_directory, tmp_path_factory):
    """Caches of one text, by model and site."""
    directory = tmp_path_factory.mktemp("caches")
    text_path = write_text_file(directory)
    keys = [("gpt2", "1"), ("gpt2", "2"), ("gpt2", "blocks.2.hook_resid_pre"), ("llama", "1")]
    return {
        (family, site): sae.cache(tiny_lm_directory / family, site, text=text_path, out=directory / f"{family}-{site}")
        for family, site in keys
    }


def make_sae(**origin):
    model = make_random_sae(16, 64)
    model.origin = origin
    return model


def save_saelens_cache(directory, rows, first_token_ids):
    """Save `rows` as 12 sequences of 8 tokens."""
    token_ids = [[first_token_id, *range(1, 8)] for first_token_id in first_token_ids]
    columns = {"blocks.1.hook_resid_post": rows.reshape(12, 8, 16).numpy(), "token_ids": token_ids}
    datasets.Dataset.from_dict(columns).save_to_disk(directory)
    return directory


@pytest.mark.parametrize("command", ["evaluate", "examples", "report", "train", "capacity"])
@pytest.mark.parametrize(
    "key, message", [(("gpt2", "2"), "the site 1, but .* the site 2"), (("llama", "1"), "gpt2 .* but .*llama")]
)
def test_cache_of_other_site_or_model_needs_allow_mismatch(caches, tmp_path, command, key, message):
    model = make_sae(**caches["gpt2", "1"].origin)
    sae.save(model, tmp_path / "sae.safetensors")
    data = caches[key]
    run_command = {
        "evaluate": lambda **options: sae.evaluate(model, data, **options),
        "examples": lambda **options: sae.examples(model, data, **options),
        "report": lambda **options: sae.report(
            tmp_path / "sae.safetensors", data=data, out=tmp_path / "report.html", **options
        ),
        "train": lambda **options: sae.train(data, init=model, **FINE_TUNING_KWARGS, **options),
        "capacity": lambda **options: sae.capacity(sae=model, data=data, **options),
    }[command]

    with pytest.raises(sae.UserError, match=message):
        run_command()
    with torch.no_grad():
        model.b_enc.zero_()  # `capacity` needs latents that fire.
    assert run_command(allow_mismatch=True)


def test_fine_tuning_rejects_other_site_before_capture(tiny_lm_directory, tmp_path):
    capture_settings = {"model": tiny_lm_directory / "gpt2", "site": 2, "text": write_text_file(tmp_path)}

    with pytest.raises(sae.UserError, match="the site 1, but the capture holds the site 2"):
        sae.train(**capture_settings, init=make_sae(site="1"), out=tmp_path / "run")


def test_eval_command_accepts_allow_mismatch(caches, tmp_path, run_cli):
    sae.save(make_sae(site="0"), tmp_path / "sae.safetensors")

    output = run_cli("eval", tmp_path / "sae.safetensors", "--data", caches["gpt2", "1"].name, "--allow-mismatch")

    assert "xplained" in output


@pytest.mark.filterwarnings("error:The SAE was trained on")
def test_evaluate_accepts_equivalent_site_of_moved_model(caches):
    model = make_sae(**caches["gpt2", "1"].origin | {"model": "/moved/renamed"})

    assert sae.evaluate(model, caches["gpt2", "blocks.2.hook_resid_pre"]) == sae.evaluate(model, caches["gpt2", "1"])


def test_evaluate_warns_of_longer_context(caches):
    with pytest.warns(UserWarning, match="sequences of 16 tokens, but .* up to 128"):
        sae.evaluate(make_sae(context=16), caches["gpt2", "1"])


def test_evaluate_applies_position_slice_to_cache(caches):
    model = make_sae(position_slice=[3, 9, 2])
    cache = caches["gpt2", "1"]

    actual = sae.evaluate(model, cache)

    # Row 0 is at position 1.
    assert actual["explained_variance"] == pytest.approx(sae.evaluate(model, cache[2:8:2])["explained_variance"])


def test_evaluate_rejects_raw_hook_z_for_folded_value_bias(tiny_lm_directory, tmp_path):
    site = "blocks.1.attn.hook_z"
    cache = sae.cache(tiny_lm_directory / "gpt2", site, text=write_text_file(tmp_path), out=tmp_path / "cache")

    with pytest.raises(sae.UserError, match="without the value bias"):
        sae.evaluate(make_sae(site=site, value_bias_folded=True), cache)


@pytest.mark.parametrize("make_data", [lambda: ROWS, lambda: iter(ROWS.split(32))], ids=["array", "stream"])
def test_evaluate_centres_data_without_origin(make_data):
    expected = sae.evaluate(make_sae(), CENTRED_ROWS)

    actual = sae.evaluate(make_sae(centred=True), make_data())

    assert actual["explained_variance"] == pytest.approx(expected["explained_variance"])


def test_fine_tuning_centres_array_and_keeps_origin():
    model = make_sae(model="a/b", site="1", centred=True)
    expected = sae.train(CENTRED_ROWS, init=make_sae(), **FINE_TUNING_KWARGS).sae

    actual = sae.train(ROWS, init=model, **FINE_TUNING_KWARGS).sae

    torch.testing.assert_close(actual.w_dec, expected.w_dec)
    assert actual.origin == model.origin


@pytest.mark.parametrize(
    "first_token_ids, keep_special, first_position", [([0] * 12, None, 1), ([0] * 12, True, 0), (range(12), None, 0)]
)
def test_evaluate_omits_bos_rows_of_saelens_cache(tmp_path, first_token_ids, keep_special, first_position):
    model = make_sae(keep_special=keep_special)
    expected = sae.evaluate(model, ROWS.reshape(12, 8, 16)[:, first_position:])

    actual = sae.evaluate(model, save_saelens_cache(tmp_path, ROWS, first_token_ids))

    assert actual["rows"] == expected["rows"]
    assert actual["explained_variance"] == pytest.approx(expected["explained_variance"])


def test_examples_omit_bos_rows_of_saelens_cache(tmp_path):
    index = sae.examples(make_sae(), save_saelens_cache(tmp_path, ROWS, [0] * 12))

    assert {example.row % 8 for latent in range(64) for example in index[latent].top} == set(range(1, 8))


def test_saelens_cache_records_site_and_centring(caches, tmp_path):
    cache = sae.open_activations(save_saelens_cache(tmp_path, CENTRED_ROWS, range(12)))

    assert cache.origin == {"site": "blocks.1.hook_resid_post", "centred": True}
    with pytest.raises(sae.UserError, match="uncentred activations"):
        sae.evaluate(make_sae(**caches["gpt2", "1"].origin), cache)
